"""The cluster's firewall, as a network security group and an application security group."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.groups import Groups
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.firewall import Firewall
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.retry import retrying

_FIRST_COMPUTER, _LAST = 1000, 4096


def firewall_of(options: AzureOptions, cluster: ClusterIdentity) -> Firewall:
    plain = Firewall.of(options, cluster)
    return dataclasses.replace(
        plain,
        ports=tuple(sorted({*plain.ports, *options.extra_ports})),
        cluster_id=plain.cluster_id if options.resource_group else cluster.id,
    )


class SecurityGroups:
    def __init__(self, api: Api, options: AzureOptions, groups: Groups) -> None:
        self._api = api
        self._options = options
        self._groups = groups

    def ids(self, cluster: ClusterIdentity, subnet: str) -> tuple[str, str]:
        """Of the group that has the rules, and of the one that has the members. Calls nothing."""
        # The members of an application security group must all be in one network.
        name = firewall_of(self._options, cluster).name(subnet.lower().rsplit("/", 2)[0])
        group = self._groups.of(cluster.id)
        return (
            names.path(group, names.SECURITY_GROUPS, name),
            names.path(group, names.APPLICATION_GROUPS, name),
        )

    def ensure(self, cluster: ClusterIdentity, subnet: str) -> None:
        rules_id, members_id = self.ids(cluster, subnet)
        if names.state_of(self._api.find(rules_id) or {}) == "succeeded":
            return
        firewall = firewall_of(self._options, cluster)
        marks = cluster.labels() if firewall.cluster_id else {names.SHARED_TAG: "true"}
        common = {
            "location": self._groups.location(),
            "tags": names.stamped({**self._options.tags, **marks}),
        }
        self._api.put(members_id, common)
        members = {"sourceApplicationSecurityGroups": [{"id": members_id}]}
        rules = {
            "members": _rule(100, "Allow", **members),
            # Azure's own rules would admit the whole network, and all that is joined to it.
            "others": _rule(_LAST, "Deny", sourceAddressPrefix="*"),
        }
        if firewall.sources:
            rules["clients"] = _opening(200, firewall.ports, firewall.sources)
        listed = [{"name": name, "properties": each} for name, each in rules.items()]
        self._api.put(rules_id, {**common, "properties": {"securityRules": listed}})

    def admit(self, cluster: ClusterIdentity, computer: str, ranges: Sequence[str]) -> None:
        rules_id, name = self.ids(cluster, "")[0], f"me-{computer}"
        ports = firewall_of(self._options, cluster).ports

        def put() -> None:
            if not (found := self._api.find(rules_id)):
                return
            rules = found["properties"]["securityRules"]
            taken = {each["properties"]["priority"] for each in rules if each["name"] != name}
            priority = next(n for n in itertools.count(_FIRST_COMPUTER) if n not in taken)
            body = {"properties": _opening(priority, ports, ranges)}
            self._api.finish(self._api.attempt("PUT", f"{rules_id}/securityRules/{name}", body))

        retrying(put)  # another computer may take the same priority


def _opening(priority: int, ports: Sequence[int], sources: Sequence[str]) -> Json:
    rule = _rule(priority, "Allow", protocol="Tcp", sourceAddressPrefixes=list(sources))
    del rule["destinationPortRange"]
    return {**rule, "destinationPortRanges": [str(port) for port in ports]}


def _rule(priority: int, access: str, **fields: object) -> Json:
    return {
        "priority": priority,
        "access": access,
        "direction": "Inbound",
        "protocol": "*",
        "sourcePortRange": "*",
        "destinationAddressPrefix": "*",
        "destinationPortRange": "*",
        **fields,
    }
