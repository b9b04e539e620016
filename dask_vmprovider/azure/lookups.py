"""All that a launch needs to exist: looked up first, then made, and kept."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dask_vmprovider._support.threads import together
from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.catalog import Catalog
from dask_vmprovider.azure.firewall import SecurityGroups
from dask_vmprovider.azure.groups import Groups
from dask_vmprovider.azure.guards import Guard, Guards
from dask_vmprovider.azure.images import Images
from dask_vmprovider.azure.network import Networks
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.model import ClusterIdentity, Offering


@dataclass(frozen=True)
class Placement:
    """Where a cluster's VMs go. All but the first and the last are resource ids."""

    location: str
    group: str
    subnet: str
    security_group: str | None
    application_group: str | None
    guard: Guard


class Lookups:
    def __init__(self, api: Api, options: AzureOptions) -> None:
        self.groups = groups = Groups(api, options)
        self.catalog = Catalog(api, options, groups.location)
        self.images = Images(api, options, self.catalog, groups.location)
        self.networks = Networks(api, options, groups)
        self.security_groups = SecurityGroups(api, options, groups)
        self.guards = Guards(api, options, groups)
        self.placements: dict[str, Placement] = {}
        """By cluster id."""
        self._api = api
        self._options = options
        self._lock = threading.Lock()

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        with self._lock:
            is_new = cluster.id not in self.placements
            if is_new and self._api.login.is_vm_identity:
                self.guards.await_control(cluster)
            self.catalog.load()
            for offering in offerings:
                self.images.suited_to(offering)
            if is_new:
                self.placements[cluster.id] = self._place(cluster)

    def named_security_group(self) -> str | None:
        if not self._options.security_group:
            return None
        path = names.resolve(self._options.security_group, self.groups.scope, names.SECURITY_GROUPS)
        return str(self.networks.existing(path, "network security group", "security_group")["id"])

    def ensure_network(self, cluster: ClusterIdentity, subnet: str) -> None:
        """Also just before the first VM, since a ``reap`` may have taken what clusters share."""
        if self._api.login.is_vm_identity:
            return
        steps: list[Callable[[], None]] = []
        if subnet == self.networks.made_subnet(cluster):
            steps.append(functools.partial(self.networks.ensure, cluster))
        if self._options.makes_firewall:
            steps.append(functools.partial(self.security_groups.ensure, cluster, subnet))
        together(*steps)

    def _place(self, cluster: ClusterIdentity) -> Placement:
        subnet, rules, identity = together(
            self.networks.named_subnet, self.named_security_group, self.guards.named_identity
        )
        subnet, members = subnet or self.networks.made_subnet(cluster), None
        if self._options.makes_firewall:
            rules, members = self.security_groups.ids(cluster, subnet)
        group = self.groups.ensure(cluster)
        _, guard = together(
            lambda: self.ensure_network(cluster, subnet),
            lambda: self.guards.ensure(cluster, identity),
        )
        return Placement(self.groups.location(), group, subnet, rules, members, guard)
