"""What can outlive a cluster's VMs: disks, spot requests, groups, roles, unfinished images."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Sequence

from dask_vmprovider.aws import compute
from dask_vmprovider.aws.api import Api, Description, filters, tags_of
from dask_vmprovider.aws.baking import IMAGE, SNAPSHOT, BakedImages
from dask_vmprovider.aws.errors import IN_USE, code_of
from dask_vmprovider.aws.firewall import SecurityGroups, creation_time
from dask_vmprovider.aws.iam import ROLE, Roles, removal_lines
from dask_vmprovider.errors import PermissionDeniedError, TransientError, VMProviderError
from dask_vmprovider.firewall import NAME_PREFIX
from dask_vmprovider.model import CLUSTER_LABEL, FORMAT_LABEL, VM, Resource
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)

DISK, SPOT_REQUEST, GROUP = "disk", "spot request", "security group"
_REMOVAL = {
    SPOT_REQUEST: "cancel-spot-instance-requests --spot-instance-request-ids",
    DISK: "delete-volume --volume-id",
    GROUP: "delete-security-group --group-id",
    IMAGE: "deregister-image --delete-associated-snapshots --image-id",
    SNAPSHOT: "delete-snapshot --snapshot-id",
}
_NOT_TERMINATED = ["pending", "running", "stopping", "stopped", "shutting-down"]


class Leftovers:
    def __init__(self, api: Api, groups: SecurityGroups, roles: Roles, baked: BakedImages) -> None:
        self._baked = baked
        self._api = api
        self._groups = groups
        self._roles = roles
        self._forbidden: set[str] = set()

    def find(self, cluster_id: str | None) -> list[Resource]:
        mark = compute.marked(cluster_id)
        requests = self._if_permitted(
            "describe_spot_instance_requests",
            "SpotInstanceRequests",
            mark | {"state": ["open", "disabled"]},
        )
        disks = self._if_permitted("describe_volumes", "Volumes", mark | {"status": ["available"]})
        return [
            *(_billed(SPOT_REQUEST, r["SpotInstanceRequestId"], r) for r in requests),
            *(_billed(DISK, d["VolumeId"], d) for d in disks),
            # A VM cannot outlive its own group.
            *([] if self._api.on_vm else self._security_groups(cluster_id)),
            *self._roles.find(cluster_id),
            *([] if self._api.on_vm else self._baked.leftovers(cluster_id)),
        ]

    def remove(self, resource: Resource) -> None:
        if resource.kind == ROLE:
            self._roles.remove(resource)
        elif resource.kind == IMAGE and resource.cluster_id:
            self._baked.delete(resource.id, resource.cluster_id)
        elif resource.kind == SNAPSHOT:
            self._baked.delete_snapshot(resource.id)
        elif busy := retrying(lambda: self._try_to_remove(resource)):
            raise busy
        self._groups.made.pop(resource.id, None)

    def _try_to_remove(self, resource: Resource) -> TransientError | None:
        """Returns the error that takes minutes to pass, which is the caller's to wait out."""
        calls: dict[str, tuple[str, Description]] = {
            SPOT_REQUEST: (
                "cancel_spot_instance_requests",
                {"SpotInstanceRequestIds": [resource.id]},
            ),
            DISK: ("delete_volume", {"VolumeId": resource.id}),
            GROUP: ("delete_security_group", {"GroupId": resource.id}),
        }
        try:
            self._api.attempt(*calls[resource.kind])
        except VMProviderError as error:
            if isinstance(error, TransientError) and code_of(error) in IN_USE:
                return error
            if not code_of(error).endswith(".NotFound"):
                raise
            if self._groups.is_new(resource.id):
                return TransientError(f"EC2 does not show the new {resource} yet.", "Try again.")
        return None

    def command(self, things: Sequence[VM | Resource]) -> str:
        profile = ["--profile", self._api.profile] if self._api.profile else []
        aws = shlex.join(["aws", *profile, "--region", self._api.region])
        vms = [each.id for each in things if isinstance(each, VM)]
        others = [each for each in things if isinstance(each, Resource)]
        steps = ["terminate-instances", *(["wait instance-terminated"] if others else [])]
        lines = [
            f"{aws} ec2 {step} --instance-ids {shlex.join(vms[start : start + compute.BATCH])}"
            for step in steps
            for start in range(0, len(vms), compute.BATCH)
        ]
        for each in others:
            if each.kind == ROLE:
                lines += removal_lines(aws, each.id)
            else:
                lines.append(f"{aws} ec2 {_REMOVAL[each.kind]} {shlex.quote(each.id)}")
        return "\n".join(lines)

    def _if_permitted(
        self, method: str, key: str, wanted: dict[str, list[str]]
    ) -> list[Description]:
        """Our launches leave none of these unaided, so a narrow policy need not fail a close."""
        try:
            return self._api.pages(method, key, Filters=filters(wanted))
        except PermissionDeniedError as error:
            if method not in self._forbidden:
                self._forbidden.add(method)
                logger.warning("Not looking for leftover %s. %s", key, error)
            return []

    def _security_groups(self, cluster_id: str | None) -> list[Resource]:
        mark = compute.marked(cluster_id) if cluster_id else {"tag-key": [FORMAT_LABEL]}
        wanted = filters(mark | {"group-name": [NAME_PREFIX + "*"]})
        listed = self._api.pages("describe_security_groups", "SecurityGroups", Filters=wanted)
        for group in listed:
            # From now on, "not found" means that it has been deleted.
            self._groups.made.pop(group["GroupId"], None)
        owners = {
            each: owner
            for each, (owner, _) in self._groups.made.copy().items()
            if owner and cluster_id in (None, owner) and self._groups.is_new(each)
        }
        groups = {**owners, **{group["GroupId"]: _cluster(group) for group in listed}}
        used = self._in_use([group for group, owner in groups.items() if owner is None])
        created = {group["GroupId"]: creation_time(group) for group in listed}
        return [
            Resource(GROUP, each, owner, created=created.get(each, time.time()), prepared=True)
            for each, owner in groups.items()
            if each not in used
        ]

    def _in_use(self, groups: list[str]) -> set[str]:
        if not groups:
            return set()
        wanted = {"instance.group-id": groups, "instance-state-name": _NOT_TERMINATED}
        users = compute.describe(self._api, wanted)
        return {group["GroupId"] for each in users for group in each.get("SecurityGroups", [])}


def _billed(kind: str, id: str, description: Description) -> Resource:
    zone, created = description.get("AvailabilityZone", ""), description["CreateTime"]
    return Resource(kind, id, _cluster(description), zone, created.timestamp())


def _cluster(description: Description) -> str | None:
    return tags_of(description).get(CLUSTER_LABEL)
