"""Listing, deleting, deallocating and starting VMs."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from dask_vmprovider._support.threads import in_parallel, together
from dask_vmprovider.azure import errors, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.errors import (
    ConfigurationError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import CLUSTER_LABEL, VM, VMState
from dask_vmprovider.retry import pauses

logger = logging.getLogger(__name__)

PARTS = (names.CARDS, names.ADDRESSES, names.DISKS)
"""What Azure makes for a VM, in the order in which they can be deleted."""
_MOST_ASKED_SINGLY = 8
_STOP_SECONDS = 600


def list_vms(
    api: Api, scope: str, cluster_id: str | None, only: Collection[str] | None = None
) -> list[VM]:
    """Azure's list has no filter, power state or address, so four lists are joined."""
    wanted = None if only is None else set(only)
    found = [
        each
        for each in api.existing(names.path(scope, names.VMS))
        if is_marked(each, cluster_id) and (wanted is None or each["name"] in wanted)
    ]
    if not found:
        return []
    groups = {names.group_of(each["id"]).lower() for each in found}
    scope = groups.pop() if len(groups) == 1 else scope
    statuses, addresses = together(lambda: _statuses(api, found), lambda: _addresses(api, scope))
    return [
        _as_vm(each, statuses.get(each["id"].lower()), addresses.get(each["id"].lower()))
        for each in found
    ]


def is_marked(resource: Json, cluster_id: str | None) -> bool:
    mark = names.tags_of(resource).get(CLUSTER_LABEL)
    return bool(mark) and cluster_id in (None, mark)


def is_attached(part: Json) -> bool:
    has = part.get("properties", {})
    return bool(part.get("managedBy") or has.get("virtualMachine") or has.get("ipConfiguration"))


def delete(api: Api, vms: Sequence[VM]) -> None:
    replies = in_parallel(lambda vm: api.delete(vm.id, forceDeletion="true"), vms)
    gone = [vm for vm, reply in zip(vms, replies, strict=True) if reply.status == 204]
    for group in {names.group_of(vm.id) for vm in gone}:
        sweep_parts(api, group, {vm.name for vm in gone})


def sweep_parts(api: Api, group: str, vm_names: Collection[str]) -> None:
    """An eviction or a failed creation may leave them. Teardown removes any that stay."""
    for kind in PARTS:
        try:
            parts = [
                each["id"]
                for each in api.existing(names.path(group, kind))
                if names.tags_of(each).get(names.VM_TAG) in vm_names and not is_attached(each)
            ]
            in_parallel(lambda part: api.finish(api.attempt("DELETE", part)), parts)
        except VMProviderError as error:
            logger.debug("Some %s stay for now: %s", kind, error)


def deallocate(api: Api, vms: Sequence[VM]) -> None:
    """A VM that is merely stopped is billed in full."""
    in_parallel(lambda vm: api.call("POST", f"{vm.id}/deallocate"), vms)


def start(api: Api, vms: Sequence[VM]) -> None:
    def begin(vm: VM) -> None:
        deadline, pause = time.monotonic() + _STOP_SECONDS, pauses(longest=5)
        while _status(_instance_view(api, vm.id), "PowerState").get("code", "").endswith("ating"):
            if time.monotonic() > deadline:
                raise TransientError(f"{vm} is still being deallocated.", "Try again soon.")
            time.sleep(next(pause))
        api.finish(api.call("POST", f"{vm.id}/start"))  # only its end tells of a stock-out

    in_parallel(begin, vms, most=64)


def relabel(api: Api, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
    def change(vm: VM) -> None:
        merged = {key: value for key, value in labels.items() if value is not None}
        dropped = {key: vm.labels.get(key, "") for key in labels.keys() - merged.keys()}
        path = names.path(vm.id, "Microsoft.Resources/tags", "default")
        for operation, tags in (("Merge", merged), ("Delete", dropped)):
            try:
                if tags:
                    api.call("PATCH", path, {"operation": operation, "properties": {"tags": tags}})
            except ConfigurationError as error:
                if errors.refusal_of(error).status != 404:
                    raise

    in_parallel(change, vms)


def console(api: Api, vm: VM) -> str:
    try:
        links = api.attempt("POST", f"{vm.id}/retrieveBootDiagnosticsData").body
        # The link carries its own signature, so no error of this call may be shown.
        reply = api.session.get(links["serialConsoleLogBlobUri"], timeout=10)
    except (VMProviderError, OSError, KeyError) as error:
        logger.debug("No console output for %s: %s", vm, type(error).__name__)
        return ""
    return reply.content[-65536:].decode(errors="replace").replace("\0", "") if reply.ok else ""


def _instance_view(api: Api, vm_id: str) -> list[Json] | None:
    found = api.find(f"{vm_id}/instanceView")
    return None if found is None else list(found.get("statuses") or ())


def _statuses(api: Api, vms: Sequence[Json]) -> dict[str, list[Json] | None]:
    """By id. None for a VM that has gone since it was listed."""
    ids = [each["id"].lower() for each in vms if names.state_of(each) != "deleting"]
    known: dict[str, list[Json] | None] = {}
    if len(ids) > _MOST_ASKED_SINGLY:
        try:
            for each in api.existing(names.path(api.subscription, names.VMS), statusOnly="true"):
                if view := each.get("properties", {}).get("instanceView"):
                    known[each["id"].lower()] = view.get("statuses") or []
        except PermissionDeniedError as error:
            logger.debug("Asking each VM for its state: %s", error)
    rest = [each for each in ids if each not in known]
    return known | dict(
        zip(rest, in_parallel(lambda vm: _instance_view(api, vm), rest), strict=True)
    )


def _addresses(api: Api, scope: str) -> dict[str, tuple[str | None, str | None]]:
    """Each VM's private and public one, by id."""
    cards, addresses = in_parallel(
        lambda kind: api.existing(names.path(scope, kind)), (names.CARDS, names.ADDRESSES)
    )
    public = {each["id"].lower(): each["properties"].get("ipAddress") for each in addresses}
    found = {}
    for card in (each["properties"] for each in cards):
        if (
            card.get("virtualMachine")
            and card.get("ipConfigurations")
            and card.get("primary", True)
        ):
            first = card["ipConfigurations"][0]["properties"]
            outside = public.get(first.get("publicIPAddress", {}).get("id", "").lower())
            found[card["virtualMachine"]["id"].lower()] = first.get("privateIPAddress"), outside
    return found


def _status(statuses: Sequence[Json] | None, kind: str) -> Json:
    return next((each for each in statuses or () if each.get("code", "").startswith(kind)), {})


def _state(vm: Json, statuses: Sequence[Json] | None) -> VMState:
    provisioning = [*_status(statuses, "ProvisioningState").get("code", "").split("/"), "", ""][1]
    step = provisioning.lower() or names.state_of(vm)
    power = _status(statuses, "PowerState").get("code", "").partition("/")[2]
    if statuses is None or step == "deleting":
        return VMState.DELETING
    if power.startswith(("stop", "deallocat")):
        return VMState.STOPPED
    # A power state may be missing, which is no reason to give a VM up.
    if power == "running" or step in ("succeeded", "osprovisioningcomplete"):
        return VMState.RUNNING
    return VMState.STOPPED if step == "failed" else VMState.PENDING


def _as_vm(
    vm: Json, statuses: Sequence[Json] | None, addresses: tuple[str | None, str | None] | None
) -> VM:
    has, state = vm["properties"], _state(vm, statuses)
    last = _status(statuses, "ProvisioningState")
    power = _status(statuses, "PowerState").get("code", "")
    is_deallocated = power.endswith("deallocated") and "time" in last
    private, public = addresses or (None, None)
    return VM(
        id=vm["id"].lower(),
        name=vm["name"],
        labels=names.tags_of(vm),
        zone=names.zone_name(vm["location"], next(iter(vm.get("zones") or ()), None)),
        machine_type=has["hardwareProfile"]["vmSize"],
        state=state,
        created=names.created(vm) or time.time(),
        spot=has.get("priority") == "Spot",
        private_address=private,
        public_address=public,
        reason=last.get("message", "") if "/failed" in last.get("code", "") else "",
        stopped=datetime.fromisoformat(last["time"]).timestamp() if is_deallocated else None,
    )
