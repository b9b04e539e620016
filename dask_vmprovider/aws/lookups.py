"""What VMs are launched into, looked up once: network, image, security groups and identity."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Sequence

from dask_vmprovider.aws.api import Api, Description
from dask_vmprovider.aws.capacity import find_reservation
from dask_vmprovider.aws.firewall import SecurityGroups
from dask_vmprovider.aws.iam import Roles
from dask_vmprovider.aws.images import Images
from dask_vmprovider.aws.names import is_id
from dask_vmprovider.aws.network import Network, find_network
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.request import Parts, disks, launch_arguments
from dask_vmprovider.aws.template import Templates
from dask_vmprovider.errors import NetworkError
from dask_vmprovider.firewall import Firewall
from dask_vmprovider.model import ClusterIdentity, LaunchRequest, Offering, Shape


def firewall_of(options: EC2Options, cluster: ClusterIdentity) -> Firewall:
    firewall = Firewall.of(options, cluster)
    ports = tuple(sorted({*firewall.ports, *options.extra_ports}))
    return dataclasses.replace(firewall, ports=ports)


class Lookups:
    def __init__(self, api: Api, options: EC2Options) -> None:
        self._api = api
        self._options = options
        self.templates = Templates(api, options)
        self.images = Images(api, options, self.templates)
        self.groups = SecurityGroups(api)
        self.roles = Roles(api, options)
        self.reservation = functools.cache(functools.partial(find_reservation, api))
        self._lock = threading.RLock()
        self._network: Network | None = None
        self._key_name = options.key_name
        self._users_groups: list[str] | None = None
        self._our_groups: dict[str, str] = {}

    def network(self) -> Network:
        with self._lock:
            if self._network is None:
                self._network = find_network(self._api, self._options)
            return self._network

    def boot_disk(self, offering: Offering, shape: Shape) -> Description:
        found = disks(shape, self.images.suited_to(offering), self.templates.get())
        return dict(found[0]["Ebs"])

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        for offering in offerings:
            self._subnet(offering)
            self.images.suited_to(offering)
        self._key()
        self.roles.policies()
        self.security_groups(cluster)
        self.roles.ensure(cluster)

    def arguments(self, request: LaunchRequest, trial: bool = False) -> Description:
        """Those of RunInstances. A ``trial`` does without what would have to be made."""
        options, cluster = self._options, request.cluster
        parts = Parts(
            self.images.suited_to(request.offering),
            self.templates.get(),
            self._subnet(request.offering),
            self._users() if trial else self.security_groups(cluster),
            options.iam_instance_profile if trial else self.roles.profile(cluster, request.group),
            self._key(),
        )
        return launch_arguments(request, options, parts)

    def security_groups(self, cluster: ClusterIdentity, again: bool = False) -> list[str]:
        """With none, EC2 uses the VPC's default group."""
        with self._lock:
            users = self._users()
            if not self._options.makes_security_group:
                return users
            if again or cluster.id not in self._our_groups:
                vpc, firewall = self.network().vpc, firewall_of(self._options, cluster)
                self._our_groups[cluster.id] = (
                    self.groups.find(vpc, [firewall.name(vpc)])[0]
                    if self._api.on_vm
                    else self.groups.ensure(vpc, firewall, cluster)
                )
            return list(dict.fromkeys([self._our_groups[cluster.id], *users]))

    def _users(self) -> list[str]:
        with self._lock:
            if self._users_groups is None:
                named = self._options.security_groups or self.templates.get().groups
                self._users_groups = self.groups.find(self.network().vpc, named) if named else []
            return self._users_groups

    def _subnet(self, offering: Offering) -> str:
        network = self.network()
        if offering.zone not in network.subnets:
            raise NetworkError(
                f"{network.vpc} has no usable subnet in {offering.zone}.",
                f"Use one of {', '.join(network.subnets)}.",
            )
        return network.subnets[offering.zone]

    def _key(self) -> str | None:
        with self._lock:
            if self._key_name and is_id(self._key_name, "key"):
                reply = self._api.call("describe_key_pairs", KeyPairIds=[self._key_name])
                self._key_name = reply["KeyPairs"][0]["KeyName"]
            return self._key_name
