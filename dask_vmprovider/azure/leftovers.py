"""All that is no VM: a cluster's own resource group, or what it has made in the user's."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence

from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.azure import compute, iam, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.groups import Groups
from dask_vmprovider.azure.names import Json
from dask_vmprovider.errors import PermissionDeniedError
from dask_vmprovider.model import CLUSTER_LABEL, VM, Resource

GROUP = "resource group"
_KINDS = {
    names.SCHEDULES: "shutdown schedule",
    names.CARDS: "network interface",
    names.ADDRESSES: "public address",
    names.DISKS: "disk",
    names.SECURITY_GROUPS: "network security group",
    names.APPLICATION_GROUPS: "application security group",
    names.NETWORKS: "virtual network",
    names.IDENTITIES: "managed identity",
}
"""In the order in which they can be deleted."""


class Leftovers:
    def __init__(self, api: Api, groups: Groups) -> None:
        self._api = api
        self._groups = groups

    def find(self, cluster_id: str | None) -> list[Resource]:
        if self._api.login.is_vm_identity and not self._groups.named:
            return []  # the group goes with the scheduler's VM
        own = [] if self._groups.named else self._own_groups(cluster_id)
        found = [_resource(GROUP, each) for each in own if names.state_of(each) != "deleting"]
        return found if own and cluster_id else [*self._in_other_groups(cluster_id), *found]

    def remove(self, resource: Resource) -> None:
        if resource.kind == GROUP:  # that takes minutes, and needs nothing more of us
            self._api.delete(resource.id, forceDeletionTypes=names.VMS)
        else:
            self._api.finish(self._api.delete(resource.id))

    def command(self, things: Sequence[VM | Resource]) -> str:
        kinds: dict[str, list[str]] = {}
        for thing in things:
            kinds.setdefault("VM" if isinstance(thing, VM) else thing.kind, []).append(thing.id)
        lines = []
        for kind, ids in kinds.items():
            if kind == GROUP:
                start = ["az", "group", "delete", "--yes", "--subscription"]
                lines += [
                    [*start, each.split("/")[2], "--name", names.name_of(each)] for each in ids
                ]
            else:
                start = (
                    ["az", "vm", "delete", "--yes"]
                    if kind == "VM"
                    else ["az", "resource", "delete"]
                )
                lines.append([*start, "--ids", *ids])
        return "\n".join(map(shlex.join, lines))

    def _own_groups(self, cluster_id: str | None) -> list[Json]:
        condition = f"tagName eq '{CLUSTER_LABEL}'"
        if cluster_id:
            condition += f" and tagValue eq '{cluster_id}'"
        found = self._api.pages(f"{self._api.subscription}/resourcegroups", filter=condition)
        if cluster_id and all(names.state_of(each) == "deleting" for each in found):
            # A search by tag lags. To most users, a group that is missing is a forbidden one.
            with contextlib.suppress(PermissionDeniedError):
                found += filter(None, [self._api.find(self._groups.of(cluster_id))])
        # The name too, since a tag can be copied to a group that is not ours.
        return [
            each
            for each in found
            if compute.is_marked(each, cluster_id)
            and names.is_own_group(each["id"], names.tags_of(each)[CLUSTER_LABEL])
        ]

    def _in_other_groups(self, cluster_id: str | None) -> list[Resource]:
        listed = dict(zip(_KINDS, in_parallel(self._list, _KINDS), strict=True))
        in_use = {
            names.name_of(each["id"])
            for kind in (names.SECURITY_GROUPS, names.NETWORKS)
            for each in listed[kind]
            if _has_members(each)
        }

        def is_left(resource: Json) -> bool:
            tags = names.tags_of(resource)
            if compute.is_attached(resource) or names.state_of(resource) == "deleting":
                return False
            if compute.is_marked(resource, cluster_id):
                return not names.is_own_group(names.group_of(resource["id"]), tags[CLUSTER_LABEL])
            return not cluster_id and names.SHARED_TAG in tags and resource["name"] not in in_use

        found = [(kind, each) for kind in _KINDS for each in listed[kind] if is_left(each)]
        # An address is attached to its card, even if that has no VM.
        cards = {each["id"].lower() for kind, each in found if kind == names.CARDS}
        held = [
            (names.ADDRESSES, each)
            for each in listed[names.ADDRESSES]
            if compute.is_marked(each, cluster_id) and _card_of(each) in cards
        ]
        ordered = sorted([*found, *held], key=lambda pair: list(_KINDS).index(pair[0]))
        return [_resource(_KINDS[kind], each) for kind, each in ordered]

    def _list(self, kind: str) -> list[Json]:
        try:
            return self._api.existing(names.path(self._groups.scope, kind))
        except PermissionDeniedError:
            # Whoever may not make one has not left one.
            if iam.callers_rights(self._api, self._groups.scope).allow(f"{kind}/write"):
                raise
            return []


def _has_members(resource: Json) -> bool:
    has = resource["properties"]
    subnets = (each.get("properties", {}) for each in has.get("subnets") or ())
    is_joined = has.get("networkInterfaces") or has.get("virtualNetworkPeerings")
    return bool(is_joined) or any(each.get("ipConfigurations") or not each for each in subnets)


def _card_of(address: Json) -> str:
    configuration = address["properties"].get("ipConfiguration", {}).get("id", "")
    return str(configuration).lower().rsplit("/", 2)[0]


def _resource(kind: str, found: Json) -> Resource:
    tags = names.tags_of(found)
    return Resource(
        kind,
        found["id"],
        tags.get(CLUSTER_LABEL),
        created=names.created(found),
        prepared=kind not in {_KINDS[each] for each in (*compute.PARTS, names.SCHEDULES)},
    )
