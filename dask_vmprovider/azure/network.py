"""The subnet that the VMs join: the user's, or one that is made."""

from __future__ import annotations

import time

from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.groups import Groups
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import NetworkError
from dask_vmprovider.firewall import NAME_PREFIX
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.retry import pauses

_RANGE = "10.213.0.0/16"
_SUBNET = "dask"
_RESERVED = ("gatewaysubnet", "azurebastion", "azurefirewall", "routeserversubnet")
_UPDATE_SECONDS = 60
"""After this the launch is tried anyway, and Azure's refusal says why."""


class Networks:
    def __init__(self, api: Api, options: AzureOptions, groups: Groups) -> None:
        self._api = api
        self._options = options
        self._groups = groups

    def named_subnet(self) -> str | None:
        """The id of the user's subnet, once it is checked. None if a network is to be made."""
        options = self._options
        if options.subnet and options.subnet.startswith("/"):
            network_id = options.subnet.rsplit("/", 2)[0]
        elif options.vnet:
            network_id = names.resolve(options.vnet, self._groups.scope, names.NETWORKS)
        else:
            return None
        if (
            options.vnet
            and names.name_of(options.vnet).lower() != names.name_of(network_id).lower()
        ):
            raise NetworkError(f"subnet is not in the vnet {options.vnet}.", "Give only subnet.")
        subnet = self._choose(self.existing(network_id, "virtual network", "vnet"))
        self._check_way_out(subnet)
        return str(subnet["id"])

    def existing(self, resource_id: str, kind: str, option: str) -> Json:
        """Something of the user's that must be in the cluster's region."""
        if not (found := self._once_updated(resource_id)):
            raise NetworkError(
                f"There is no {kind} {resource_id}.",
                f"Check {option}, or leave it out, and one is made.",
            )
        if found["location"] != self._groups.location():
            raise NetworkError(
                f"The {kind} {found['name']} is in {found['location']}, and the cluster in "
                f"{self._groups.location()}.",
                f"Pass location={found['location']!r}.",
            )
        return found

    def made_subnet(self, cluster: ClusterIdentity) -> str:
        """Calls nothing. Clusters in the user's group share a network."""
        name = f"shared-{self._groups.location()}" if self._groups.named else cluster.id
        network = names.path(self._groups.of(cluster.id), names.NETWORKS, NAME_PREFIX + name)
        return f"{network}/subnets/{_SUBNET}"

    def ensure(self, cluster: ClusterIdentity) -> None:
        network = self.made_subnet(cluster).rsplit("/", 2)[0]
        if names.state_of(self._api.find(network) or {}) == "succeeded":
            return
        marks = {names.SHARED_TAG: "true"} if self._groups.named else cluster.labels()
        # Without this, a new subnet has no internet for VMs that have no public address.
        subnet = {"addressPrefix": _RANGE, "defaultOutboundAccess": True}
        body = {
            "location": self._groups.location(),
            "tags": names.stamped({**self._options.tags, **marks}),
            "properties": {
                "addressSpace": {"addressPrefixes": [_RANGE]},
                "subnets": [{"name": _SUBNET, "properties": subnet}],
            },
        }
        self._api.put(network, body)

    def _once_updated(self, resource_id: str) -> Json | None:
        """Azure refuses a VM whose network or security group is being changed."""
        deadline, pause = time.monotonic() + _UPDATE_SECONDS, pauses(0.2, 5)
        while True:
            found = self._api.find(resource_id)
            if names.state_of(found or {}) != "updating" or time.monotonic() > deadline:
                return found
            time.sleep(next(pause))

    def _choose(self, network: Json) -> Json:
        subnets: list[Json] = network["properties"].get("subnets") or []
        wanted = names.name_of(self._options.subnet or "").lower()
        for each in subnets:
            if each["name"].lower() == wanted or (not wanted and _holds_vms(each)):
                return each
        raise NetworkError(
            f"The virtual network {network['name']} has no subnet {wanted or 'for VMs'}.",
            f"Its subnets are: {', '.join(each['name'] for each in subnets) or 'none'}.",
        )

    def _check_way_out(self, subnet: Json) -> None:
        has, options = subnet["properties"], self._options
        is_closed = has.get("defaultOutboundAccess") is False
        if is_closed and not (
            has.get("natGateway")
            or has.get("routeTable")
            or options.worker_public_ip
            or options.vm_proxy
        ):
            raise NetworkError(
                f"The subnet {subnet['name']} has no way to the internet, which the VMs need to "
                "install packages and to delete themselves.",
                "Give it a NAT gateway, or pass worker_public_ip=True or vm_proxy.",
            )


def _holds_vms(subnet: Json) -> bool:
    is_reserved = subnet["name"].lower().startswith(_RESERVED)
    return not (is_reserved or subnet["properties"].get("delegations"))
