"""The registry: each cloud's names, and its classes as dotted paths, imported on first use.

Outside the clouds' own folders and ``agent.clouds``, only this module names a cloud or one of
its options.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_vmprovider.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Cloud:
    name: str
    section: str
    """What Dask's configuration and the records call it."""
    other_names: tuple[str, ...] = ()
    options_path: str
    provider_path: str
    cluster_path: str
    listed_by: tuple[str, ...] = ()
    """The keys of a location that say which VMs a listing shows."""
    account_flags: tuple[str, ...] = ()
    """Its options that have a flag on every command."""
    creation_flags: tuple[str, ...] = ()
    """Its options that have a flag on the commands that start a cluster."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.section, *self.other_names

    # The classes belong to higher layers, so their types cannot be named here.

    @property
    def options_class(self) -> Any:
        return pkgutil.resolve_name(self.options_path)

    @property
    def provider_class(self) -> Any:
        return pkgutil.resolve_name(self.provider_path)

    @property
    def cluster_class(self) -> Any:
        return pkgutil.resolve_name(self.cluster_path)

    def same_listing(self, one: Mapping[str, str], other: Mapping[str, str]) -> bool:
        """Whether a listing at one location shows the clusters of the other."""
        return all(one.get(key) == other.get(key) for key in self.listed_by)


CLOUDS = (
    Cloud(
        name="ec2",
        section="ec2",
        other_names=("aws",),
        options_path="dask_vmprovider.aws.options:EC2Options",
        provider_path="dask_vmprovider.aws.provider:EC2Provider",
        cluster_path="dask_vmprovider.aws.cluster:EC2Cluster",
        listed_by=("region",),
        account_flags=("region", "profile"),
        creation_flags=("instance_type", "availability_zone"),
    ),
    Cloud(
        name="gce",
        section="gcp",
        options_path="dask_vmprovider.gcp.options:GCPOptions",
        provider_path="dask_vmprovider.gcp.provider:GCPProvider",
        cluster_path="dask_vmprovider.gcp.cluster:GCPCluster",
        listed_by=("projectid",),
        account_flags=("project",),
        creation_flags=("machine_type", "zone", "tunnel"),
    ),
    Cloud(
        name="azure",
        section="azure",
        options_path="dask_vmprovider.azure.options:AzureOptions",
        provider_path="dask_vmprovider.azure.provider:AzureProvider",
        cluster_path="dask_vmprovider.azure.cluster:AzureVMCluster",
        listed_by=("subscription_id", "resource_group"),
        account_flags=("subscription", "resource_group"),
        creation_flags=("vm_size",),
    ),
    Cloud(
        name="local",
        section="local",
        options_path="dask_vmprovider.local.options:LocalOptions",
        provider_path="dask_vmprovider.local.provider:LocalProvider",
        cluster_path="dask_vmprovider.local.cluster:LocalVMCluster",
    ),
)
NAMES = tuple(cloud.name for cloud in CLOUDS)

TRAITS_BY_NAME = {
    "chooses_machine": r"(?!disk_type$).*(_type|_cpu|_memory|gpus?)",
    "lists_machine_types": r"(scheduler_|worker_)?(machine|instance)_type",
    "credentials": r"profile|.*credentials.*",
    "of_this_computer": r"profile",
    "makes_resources": r"iam_policies",
}
"""For clouds from other packages: an option that leaves a trait unsaid has it by such a name."""


def named(name: str) -> Cloud:
    for cloud in CLOUDS:
        if str(name).strip().lower() in cloud.names:
            return cloud
    raise ConfigurationError(f"There is no cloud {name!r}.", f"Choose {one_of(map(repr, NAMES))}.")


def name_of(section: str) -> str:
    """What people call the cloud of a record. One from another package goes by its section."""
    return next((cloud.name for cloud in CLOUDS if cloud.section == section), section)


def cluster_name(section: str) -> str:
    """The name of a cloud's cluster class, for a message."""
    paths = (cloud.cluster_path for cloud in CLOUDS if cloud.section == section)
    return next(paths, "Cluster").rpartition(":")[2]


def one_of(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}"
