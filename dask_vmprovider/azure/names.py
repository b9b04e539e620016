"""Resource ids and tags. Azure ignores their letter case, and gives them back in any."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from dask_vmprovider.agent.clouds import azure_release
from dask_vmprovider.firewall import NAME_PREFIX

Json = dict[str, Any]

VMS = "Microsoft.Compute/virtualMachines"
DISKS = "Microsoft.Compute/disks"
CARDS = "Microsoft.Network/networkInterfaces"
ADDRESSES = "Microsoft.Network/publicIPAddresses"
NETWORKS = "Microsoft.Network/virtualNetworks"
SECURITY_GROUPS = "Microsoft.Network/networkSecurityGroups"
APPLICATION_GROUPS = "Microsoft.Network/applicationSecurityGroups"
IDENTITIES = "Microsoft.ManagedIdentity/userAssignedIdentities"
ASSIGNMENTS = "Microsoft.Authorization/roleAssignments"
ROLES = "Microsoft.Authorization/roleDefinitions"
SCHEDULES = "Microsoft.DevTestLab/schedules"
DEPLOYMENTS = "Microsoft.Resources/deployments"
GROUPS = "Microsoft.Resources/subscriptions/resourceGroups"

VM_TAG = "dask-vm-vm"
"""On a VM and on its disk, network card and address: the VM's name."""
CREATED_TAG = "dask-vm-created"
"""Seconds since the epoch, on what has no such field."""
SHARED_TAG = "dask-vm-shared"
SSH_TAG = "dask-vm-ssh"
"""On a VM that has a key of the user's."""
IDENTITY_TAG = azure_release.IDENTITY_TAG
SHUTDOWN_TAG = azure_release.SHUTDOWN_TAG

_VERSIONS = {
    DISKS: "2026-03-02",
    "Microsoft.Compute/skus": "2021-07-01",
    "Microsoft.Compute": azure_release.COMPUTE_VERSION,
    "Microsoft.Network": "2026-05-01",
    "Microsoft.ManagedIdentity": "2024-11-30",
    "Microsoft.Authorization": "2022-04-01",
    "Microsoft.DevTestLab": "2018-09-15",
    "Microsoft.Storage": "2026-09-01",
    DEPLOYMENTS: "2026-06-01",
}


def api_version(kind: str) -> str:
    """For a resource type, or what follows ``/providers/`` in a path."""
    found = (
        version for name, version in _VERSIONS.items() if kind.lower().startswith(name.lower())
    )
    return next(found, azure_release.GROUPS_VERSION)


def path(scope: str, kind: str, name: str = "") -> str:
    return f"{scope}/providers/{kind}/{name}".rstrip("/")


def resolve(name: str, group: str, kind: str) -> str:
    """The id of something that the user gave by name or by id."""
    return name if name.startswith("/") else path(group, kind, name)


def name_of(resource_id: str) -> str:
    return resource_id.rpartition("/")[2]


def group_of(resource_id: str) -> str:
    return "/".join(resource_id.split("/")[:5])


def own_group_name(cluster_id: str, location: str = "") -> str:
    """The region is in it, since a start may move on while its first group is being deleted."""
    return f"{NAME_PREFIX}{cluster_id}-{location}"


def is_own_group(group: str, cluster_id: str) -> bool:
    return name_of(group).lower().startswith(own_group_name(cluster_id))


def tags_of(resource: Mapping[str, Any]) -> dict[str, str]:
    return {key.lower(): value for key, value in (resource.get("tags") or {}).items()}


def stamped(tags: Mapping[str, str]) -> dict[str, str]:
    return {**tags, CREATED_TAG: str(int(time.time()))}


def created(resource: Mapping[str, Any]) -> float | None:
    if stamp := resource.get("properties", {}).get("timeCreated"):
        return datetime.fromisoformat(stamp).timestamp()
    tag = tags_of(resource).get(CREATED_TAG, "")
    return float(tag) if tag.isdecimal() else None


def state_of(resource: Mapping[str, Any]) -> str:
    return str(resource.get("properties", {}).get("provisioningState", "")).lower()


def zone_name(location: str, zone: str | None) -> str:
    """``eastus-1``, or the region's own name for a VM that is in no zone."""
    return f"{location}-{zone}" if zone else location
