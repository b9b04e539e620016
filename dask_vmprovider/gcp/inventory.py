"""Listing our VMs."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api, Json, creation_time
from dask_vmprovider.model import CLUSTER_LABEL, VM, VMState

# Whole instances would each bring their user-data.
_FIELDS = (
    "name,zone,status,statusMessage,labels,machineType,creationTimestamp,tags/items,"
    "scheduling/provisioningModel,networkInterfaces(networkIP,accessConfigs/natIP)"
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
    return VM(
        id=vm_id(zone, instance["name"]),
        name=instance["name"],
        labels=instance.get("labels", {}),
        zone=zone,
        machine_type=names.last(instance["machineType"]),
        # TERMINATED means stopped: a deleted VM is not listed at all.
        state=_STATES.get(instance["status"], VMState.STOPPED),
        created=creation_time(instance),
        spot=instance.get("scheduling", {}).get("provisioningModel") == "SPOT",
        private_address=interface.get("networkIP"),
        public_address=(interface.get("accessConfigs") or [{}])[0].get("natIP"),
        reason=instance.get("statusMessage", ""),
    )


@dataclass
class _Whereabouts:
    zones: set[str] = field(default_factory=set)
    surveyed: float = -math.inf


class Inventory:
    """Searching every zone is slow in a large project, so it remembers where it has launched."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._clusters: dict[str | None, _Whereabouts] = {}
        self._seen: set[str] = set()

    def expect(self, cluster_id: str, zone: str) -> None:
        with self._lock:
            self._clusters.setdefault(cluster_id, _Whereabouts()).zones.add(zone)

    def survey_next(self) -> None:
        """Have the next listing search every zone."""
        with self._lock:
            for each in self._clusters.values():
                each.surveyed = -math.inf

    def has_seen(self, vm: VM) -> bool:
        return vm.id in self._seen

    def instances(self, cluster_id: str | None) -> list[Json]:
        wanted, now = label_filter(cluster_id), time.monotonic()
        with self._lock:
            known = self._clusters.get(cluster_id) or _Whereabouts()
            zones = sorted(known.zones) if now - known.surveyed < SURVEY_SECONDS else []
        if zones:
            return [each for zone in zones for each in self._list(wanted, zone)]
        found = self._note(self._api.items("instances.aggregatedList", _FIELDS, filter=wanted))
        with self._lock:
            known.zones.update(names.last(each["zone"]) for each in found)
            known.surveyed = now
        return found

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
