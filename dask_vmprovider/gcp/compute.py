"""Listing, deleting, stopping, starting and relabelling VMs."""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dask_vmprovider.errors import ConfigurationError, TransientError, VMProviderError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.aggregated import list_everywhere
from dask_vmprovider.gcp.api import OPERATION_SECONDS, Api, Json, creation_time, locate
from dask_vmprovider.gcp.errors import BusyError, NotFoundError
from dask_vmprovider.gcp.outages import Outages
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import CLUSTER_LABEL, VM, VMState
from dask_vmprovider.retry import pauses

# Whole instances would each bring their user-data.
_FIELDS = (
    "name,zone,status,statusMessage,labels,machineType,creationTimestamp,tags/items,"
    "lastStopTimestamp,scheduling/provisioningModel,"
    "networkInterfaces(networkIP,accessConfigs/natIP)"
)
_STATES = {
    **dict.fromkeys(("PENDING", "PROVISIONING", "STAGING", "REPAIRING"), VMState.PENDING),
    "RUNNING": VMState.RUNNING,
}
SURVEY_SECONDS = 60
"""How often every zone is searched, in case another controller has launched elsewhere."""
_MOST_NAMES_IN_A_FILTER = 100


def label_filter(cluster_id: str | None) -> str:
    label = f"labels.{CLUSTER_LABEL}"
    return f"{label}:*" if cluster_id is None else f'{label} = "{cluster_id}"'


def vm_id(zone: str, name: str) -> str:
    return f"{zone}/{name}"


def to_vm(instance: Json) -> VM:
    zone = names.last(instance["zone"])
    interface = (instance.get("networkInterfaces") or [{}])[0]
    # A VM that has been started again keeps the time of its last stop.
    stopped = instance["status"] == "TERMINATED" and instance.get("lastStopTimestamp")
    return VM(
        id=vm_id(zone, instance["name"]),
        name=instance["name"],
        labels=instance.get("labels", {}),
        zone=zone,
        machine_type=names.last(instance.get("machineType", "")),
        # TERMINATED means stopped: a deleted VM is not listed at all.
        state=_STATES.get(instance["status"], VMState.STOPPED),
        created=creation_time(instance),
        spot=instance.get("scheduling", {}).get("provisioningModel") == "SPOT",
        private_address=interface.get("networkIP"),
        public_address=(interface.get("accessConfigs") or [{}])[0].get("natIP"),
        reason=instance.get("statusMessage", ""),
        queued=instance["status"] == "PENDING",
        stopped=datetime.fromisoformat(stopped).timestamp() if stopped else None,
    )


@dataclass
class _KnownZones:
    zones: set[str] = field(default_factory=set)
    surveyed: float = -math.inf


class Inventory:
    """Searching every zone is slow in a large project, so it remembers where it has launched."""

    def __init__(self, api: Api, outages: Outages, own_zones: Callable[[], Sequence[str]]) -> None:
        self._api = api
        self._own_zones = own_zones
        self._outages = outages
        self._lock = threading.Lock()
        self._clusters: dict[str | None, _KnownZones] = {}
        self._seen: set[str] = set()

    def expect(self, cluster_id: str, zone: str, *, is_scheduler: bool) -> None:
        self._outages.note(cluster_id, zone, starts=is_scheduler)
        with self._lock:
            self._clusters.setdefault(cluster_id, _KnownZones()).zones.add(zone)

    def survey_next(self) -> None:
        """Have the next listing search every zone."""
        with self._lock:
            for each in self._clusters.values():
                each.surveyed = -math.inf

    def has_seen(self, vm: VM) -> bool:
        return vm.id in self._seen

    def instances(self, cluster_id: str | None) -> tuple[list[Json], set[str]]:
        """Also the zones that were left out, and may hold more."""
        wanted, now = label_filter(cluster_id), time.monotonic()
        with self._lock:
            known = self._clusters.get(cluster_id) or _KnownZones()
            zones = sorted(known.zones) if now - known.surveyed < SURVEY_SECONDS else []
        if zones:
            return [each for zone in zones for each in self._list(wanted, zone)], set()
        found, missing = self.everywhere("instances.aggregatedList", _FIELDS, cluster_id)
        seen = {names.last(each["zone"]) for each in self._note(found)}
        if cluster_id:
            for zone in seen:
                self._outages.note(cluster_id, zone)
        hiding = self._outages.hiding(cluster_id, missing)
        with self._lock:
            known.zones.update(seen)
            known.surveyed = -math.inf if hiding else now
        return found, hiding

    def everywhere(
        self, method: str, fields: str, cluster_id: str | None
    ) -> tuple[list[Json], set[str]]:
        def likely_zones() -> set[str]:
            return {*self._own_zones(), *self._outages.used(cluster_id)}

        return list_everywhere(self._api, method, fields, label_filter(cluster_id), likely_zones)

    def named(self, cluster_id: str, zone: str, wanted: Sequence[str]) -> dict[str, VM]:
        """Those of the cluster's VMs that have these names, and are listed by now."""
        query = label_filter(cluster_id)
        if len(wanted) <= _MOST_NAMES_IN_A_FILTER:
            query = f'name eq "{"|".join(wanted)}"'
        chosen = set(wanted)
        return {vm.name: vm for vm in map(to_vm, self._list(query, zone)) if vm.name in chosen}

    def _list(self, query: str, zone: str) -> list[Json]:
        return self._note(self._api.items("instances.list", _FIELDS, zone=zone, filter=query))

    def _note(self, instances: Iterable[Json]) -> list[Json]:
        found = list(instances)
        self._seen.update([vm_id(names.last(each["zone"]), each["name"]) for each in found])
        return found


logger = logging.getLogger(__name__)
UNKNOWN_SECONDS = 30
"""For how long after its launch "not found" may mean "not yet"."""
ROUNDS = 5


class Deletions:
    """Deletes VMs, and knows which are on their way out.

    An instance's status cannot tell: STOPPING and TERMINATED are also what a power-off looks like.
    """

    def __init__(self, api: Api, inventory: Inventory) -> None:
        self._api = api
        self._inventory = inventory
        self._accepted: dict[str, dict[str, str]] = {}
        """By VM, where to find the operation that deletes it."""

    def delete(self, vms: Sequence[VM]) -> None:
        self._inventory.survey_next()
        # Asking again for each would use up the rate quota that the others need.
        standing = self._standing(vm.id for vm in vms)
        todo = list({vm.id: vm for vm in vms if vm.id not in standing}.values())
        failed: dict[str, VMProviderError] = {}
        pause = pauses()
        for round_ in range(ROUNDS):
            if round_:
                time.sleep(next(pause))
            for vm in todo:
                failed.pop(vm.id, None)
            failed |= self._try(todo)
            todo = [vm for vm in todo if isinstance(failed.get(vm.id), BusyError)]
            if not todo:
                break
        if failed:
            raise min(failed.values(), key=lambda error: isinstance(error, TransientError))

    def mark(self, instances: Sequence[Json]) -> list[VM]:
        """The instances as VMs, DELETING where a deletion was accepted and has not failed."""
        listed = [(to_vm(each), each["status"] == "STOPPING") for each in instances]
        # One that is stopping shows its deletion at work. For the others, ask the operation.
        going = {vm.id for vm, stopping in listed if stopping and vm.id in self._accepted}
        going |= self._standing(vm.id for vm, stopping in listed if not stopping)
        return [
            dataclasses.replace(vm, state=VMState.DELETING) if vm.id in going else vm
            for vm, _ in listed
        ]

    def _try(self, vms: Sequence[VM]) -> dict[str, VMProviderError]:
        requests = [
            self._api.request(
                "instances.delete", zone=vm.zone, instance=vm.name, requestId=str(uuid.uuid4())
            )
            for vm in vms
        ]
        failed = {}
        for vm, reply in zip(vms, self._api.batch(requests), strict=True):
            error = reply if isinstance(reply, VMProviderError) else self._accept(vm.id, reply)
            if isinstance(error, NotFoundError):
                error = self._not_known_yet(vm)
            if error:
                failed[vm.id] = error
        busy = [vm for vm in vms if isinstance(failed.get(vm.id), BusyError)]
        for each in self._adopt(busy):
            del failed[each]
        return failed

    def _accept(self, key: str, operation: Json) -> VMProviderError | None:
        error = self._api.failure(operation)
        if not error:
            self._accepted[key] = locate(operation)[1]
        return error

    def _not_known_yet(self, vm: VM) -> BusyError | None:
        described = vm.private_address or self._inventory.has_seen(vm) or vm.id in self._accepted
        if described or time.time() - vm.created > UNKNOWN_SECONDS:
            return None
        return BusyError(f"{vm} is too new for Compute Engine to find.", "Try again shortly.")

    def _adopt(self, busy: Sequence[VM]) -> set[str]:
        """Which of these someone else is already deleting, such as the VM itself."""
        wanted, adopted = {vm.id for vm in busy}, set()
        for zone in {vm.zone for vm in busy}:
            try:
                for operation in self._api.items(
                    "zoneOperations.list",
                    "name,zone,selfLink,targetLink",
                    zone=zone,
                    filter='(operationType = "delete") (status != "DONE")',
                ):
                    key = vm_id(zone, names.last(operation["targetLink"]))
                    if key in wanted and "/instances/" in operation["targetLink"]:
                        self._accept(key, operation)
                        adopted.add(key)
            except VMProviderError as error:
                logger.debug("The deletions in %s could not be listed: %s", zone, error)
        return adopted

    def _standing(self, keys: Iterable[str]) -> set[str]:
        """Which of these have a deletion that is known not to have failed."""
        asked = {key: where for key in keys if (where := self._accepted.get(key))}
        requests = [self._api.request("zoneOperations.get", **each) for each in asked.values()]
        standing = set()
        for key, reply in zip(asked, self._api.batch(requests), strict=True):
            if isinstance(reply, VMProviderError):
                continue
            error = self._api.failure(reply)
            if error is None or isinstance(error, NotFoundError):
                standing.add(key)
            else:
                logger.warning("Deleting VM %s failed: %s", key, error)
                self._accepted.pop(key, None)
        return standing


_STOPPED = ("TERMINATED", "STOPPED")
_STOPPING = ("PENDING_STOP", "STOPPING")
_WAIT = object()
_Step = Callable[[VM, Json], Any]
"""From a VM and its instance to a request, ``_WAIT``, or None if there is nothing left to do."""


def stop(api: Api, vms: Sequence[VM]) -> None:
    asked: set[str] = set()

    def step(vm: VM, instance: Json) -> Any:
        if instance["status"] in (*_STOPPED, *_STOPPING):
            return None
        if instance["status"] != "RUNNING" or vm.id in asked:
            return _WAIT
        # A VM with a local SSD is not stopped unless it is told what to do with that.
        return _request(api, "instances.stop", vm, discardLocalSsd=True)

    _settle(api, vms, step, "stop", accepted=asked)


def start(api: Api, vms: Sequence[VM]) -> None:
    def step(vm: VM, instance: Json) -> Any:
        if instance["status"] in _STOPPED:
            return _request(api, "instances.start", vm)
        return _WAIT if instance["status"] in _STOPPING else None

    _settle(api, vms, step, "start")


def relabel(api: Api, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
    def step(vm: VM, instance: Json) -> Any:
        old = instance.get("labels", {})
        new = {key: text for key, text in {**old, **labels}.items() if text is not None}
        body = {"labels": new, "labelFingerprint": instance["labelFingerprint"]}
        return None if new == old else _request(api, "instances.setLabels", vm, body=body)

    _settle(api, vms, step, "take their labels")


def _request(api: Api, method: str, vm: VM, **more: Any) -> Any:
    return api.request(method, zone=vm.zone, instance=vm.name, requestId=str(uuid.uuid4()), **more)


def _settle(
    api: Api, vms: Sequence[VM], step: _Step, aim: str, accepted: set[str] | None = None
) -> None:
    """Look and act until each VM is done. With ``accepted``, operations are not waited for."""
    for vm in vms:
        if tpu_catalog.is_slice(vm.machine_type):
            raise ConfigurationError(
                f"The TPU node {vm.name} cannot be paused.", "Scale its group to 0 first."
            )
    deadline, pause = time.monotonic() + OPERATION_SECONDS, pauses(0.1, 3)
    todo, failures = list(vms), []
    while todo:
        fields = "status,labels,labelFingerprint"
        looks = [
            api.request("instances.get", zone=vm.zone, instance=vm.name, fields=fields)
            for vm in todo
        ]
        seen = zip(todo, api.batch(looks), strict=True)
        steps = [(vm, r if isinstance(r, VMProviderError) else step(vm, r)) for vm, r in seen]
        todo = [vm for vm, each in steps if each is _WAIT]
        results = [(vm, each) for vm, each in steps if isinstance(each, VMProviderError)]
        acts = [
            (vm, each)
            for vm, each in steps
            if each not in (None, _WAIT) and not isinstance(each, VMProviderError)
        ]
        replies = api.batch([request for _, request in acts])
        if accepted is None:
            replies = api.finish_all(replies)
        for (vm, _), reply in zip(acts, replies, strict=True):
            if error := reply if isinstance(reply, VMProviderError) else api.failure(reply):
                results.append((vm, error))
            elif accepted is not None:
                accepted.add(vm.id)
                todo.append(vm)
        todo += [vm for vm, error in results if isinstance(error, BusyError)]
        # One that is gone shows as such in the next listing.
        failures += [e for _, e in results if not isinstance(e, BusyError | NotFoundError)]
        if todo and time.monotonic() > deadline:
            raise TransientError(
                f"{len(todo)} VMs, such as {todo[0].name}, did not {aim} in {OPERATION_SECONDS} s.",
                "`gcloud compute operations list` shows why.",
            )
        if todo:
            time.sleep(next(pause))
    if failures:
        raise failures[0]
