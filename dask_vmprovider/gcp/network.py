"""Finding the subnet. Nothing here changes the user's network."""

from __future__ import annotations

from dataclasses import dataclass

from dask_vmprovider.errors import NetworkError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.options import GCPOptions


@dataclass(frozen=True)
class Subnet:
    path: str
    network: str


def find_subnet(api: Api, options: GCPOptions, region: str) -> Subnet:
    project = options.host_project or api.project
    network = names.last(options.network or "default")
    if options.subnetwork:
        subnet = _named(api, project, region, names.last(options.subnetwork))
        if options.network and names.last(subnet.network) != network:
            raise NetworkError(
                f"The subnetwork {subnet.path} belongs to {subnet.network}, not to {network!r}.",
                "Drop network: the subnetwork is enough.",
            )
        return subnet
    try:
        found = api.call("networks.get", project=project, network=network)
    except NotFoundError as error:
        if options.network == network:
            # In dask-cloudprovider, `network` really names a subnet.
            try:
                return _named(api, project, region, network)
            except NetworkError:
                pass
        create = ", or run `gcloud compute networks create default`" * (network == "default")
        raise NetworkError(
            f"Project {project} has no network {network!r}. {error.cause}",
            f"Pass network= or subnetwork= (see `gcloud compute networks subnets list`){create}.",
        ) from error
    paths = map(names.path_of, found.get("subnetworks", ()))
    local = {names.last(path): path for path in paths if names.part(path, "regions") == region}
    if network in local:
        return Subnet(local[network], names.path_of(found["selfLink"]))
    if len(local) == 1:
        return _named(api, project, region, *local)
    if local:
        raise NetworkError(
            f"The network {network!r} has several subnets in {region}: {', '.join(sorted(local))}.",
            "Choose one with subnetwork=.",
        )
    raise NetworkError(
        f"The network {network!r} has no subnet in {region}.",
        "Set zone to a region where it has one: see `gcloud compute networks subnets list`.",
    )


def _named(api: Api, project: str, region: str, name: str) -> Subnet:
    try:
        found = api.call("subnetworks.get", project=project, region=region, subnetwork=name)
    except NotFoundError as error:
        raise NetworkError(
            f"Project {project} has no subnetwork {name!r} in {region}. {error.cause}",
            "Check subnetwork, zone and network_projectid against "
            "`gcloud compute networks subnets list`.",
        ) from error
    if found.get("purpose", "PRIVATE") not in ("PRIVATE", "PRIVATE_RFC_1918"):
        raise NetworkError(
            f"The subnetwork {name!r} takes no VMs: its purpose is {found['purpose']}.",
            "Choose another with subnetwork=.",
        )
    return Subnet(names.path_of(found["selfLink"]), names.path_of(found["network"]))
