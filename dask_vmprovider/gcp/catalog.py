"""Which machines are sold where."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from dask_vmprovider._support.disk_cache import cached
from dask_vmprovider.errors import (
    ConfigurationError,
    MachineTypeError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.gcp import disks, families, gpus, names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.auth import gcloud_setting
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.model import Offering, Shape
from dask_vmprovider.placement.gpus import gpu_matches

DEFAULT_REGION = "us-central1"
_FIELDS = "guestCpus,memoryMb,architecture,accelerators,isSharedCpu,bundledLocalSsds"


def places(options: GCPOptions) -> tuple[str, ...]:
    """The permitted zones, or one region."""
    if options.zone:
        return options.zone
    usual = gcloud_setting("compute", "zone") or gcloud_setting("compute", "region")
    usual = names.last(usual or DEFAULT_REGION)
    if options.subnet_region and options.subnet_region != names.region_of(usual):
        return (options.subnet_region,)
    return (usual,)


def _offering(zone: str, machine: Json) -> Offering:
    name = machine["name"]
    # TPU chips are listed as accelerators too.
    cards = {} if families.has_tpus(name) else (machine.get("accelerators") or [{}])[0]
    if name in families.PART_OF_A_CARD:  # the guest sees one GPU, whatever the API counts
        cards = {"guestAcceleratorType": "nvidia-rtx-pro-6000", **cards, "guestAcceleratorCount": 1}
    return Offering(
        zone,
        name,
        families.architecture(name, machine.get("architecture")),
        machine["guestCpus"],
        machine["memoryMb"] * 2**20,
        gpus=cards.get("guestAcceleratorCount", 0),
        gpu_type=cards.get("guestAcceleratorType", ""),
        burstable=machine.get("isSharedCpu", False),
        local_ssd=disks.bundled(machine),
    )


class Catalog:
    def __init__(self, api: Api, places: Sequence[str]) -> None:
        self._api = api
        self._places = places
        self._offerings: dict[str, list[Offering]] = {}

    @functools.cached_property
    def zones(self) -> list[str]:
        return self._find_zones()

    def offerings(self, machine_type: str, shape: Shape) -> list[Offering]:
        """Where a named type is sold with the shape's GPUs. Raises if the two do not agree."""
        if machine_type not in self._offerings:
            self._offerings[machine_type] = self._look_up(machine_type)
        found = self._offerings[machine_type]
        first = found[0]
        if shape.arm and first.architecture != "aarch64":
            raise MachineTypeError(
                f"arm=True contradicts {machine_type}, which is x86.",
                'Drop one of them, or name an Arm type such as "c4a-standard-4".',
            )
        if not shape.gpus:
            return found
        wanted = f"{shape.gpus} x {shape.gpu_type or 'GPU'}"
        drop = "Leave the machine type out, and one that fits is picked."
        if first.gpus:
            if first.gpus >= shape.gpus and gpu_matches(shape.gpu_type, first.gpu_type):
                return found
            raise MachineTypeError(
                f"{machine_type} comes with {first.gpus} x {first.gpu_type}, not {wanted}.", drop
            )
        kind = gpus.attachable(shape.gpu_type)
        if not kind or shape.gpus not in gpus.counts(machine_type, first.cpus, kind):
            raise MachineTypeError(
                f"{machine_type} cannot take {wanted}: only N1 machines take attached GPUs (T4, "
                "P4 or V100), in a power of two that suits their cores.",
                drop,
            )
        if fitted := self._attach(found, kind, shape.gpus):
            return fitted
        raise MachineTypeError(
            f"There is no {kind} in {', '.join(self.zones)}.",
            f"`gcloud compute accelerator-types list --filter name={kind}` shows where there is.",
        )

    def everything(self, shape: Shape) -> list[Offering]:
        kind = gpus.attachable(shape.gpu_type) if shape.gpus else None
        found: list[Offering] = []
        silent: list[TransientError] = []
        for zone in self.zones:
            try:
                listed = self._listing("machineTypes.list", _FIELDS, zone)
                bare = [_offering(zone, each) for each in listed if families.is_plain(each["name"])]
                found += bare + (self._attach(bare, kind, shape.gpus) if kind else [])
            except TransientError as error:  # one zone may be down, but two point elsewhere
                if silent:
                    raise
                silent.append(error)
        if silent and not found:
            raise silent[0]
        return found

    def _attach(self, machines: Sequence[Offering], kind: str, least: int) -> list[Offering]:
        """Those that can take at least so many cards, each with as few as it may."""
        most = {
            zone: each.get("maximumCardsPerInstance", 0)
            for zone in {machine.zone for machine in machines}
            for each in self._listing("acceleratorTypes.list", "maximumCardsPerInstance", zone)
            if each["name"] == kind
        }
        fitted = []
        for machine in machines:
            counts = gpus.counts(machine.machine_type, machine.cpus, kind)
            if counts := [n for n in counts if least <= n <= most.get(machine.zone, 0)]:
                fitted.append(replace(machine, gpus=counts[0], gpu_type=kind))
        return fitted

    def _listing(self, method: str, fields: str, zone: str) -> list[Json]:
        fields = f"name,deprecated/state,{fields}"
        key = [method, fields, self._api.endpoint(), self._api.project, zone]
        listed = cached(key, lambda: list(self._api.items(method, fields, zone=zone)))
        return [e for e in listed if e.get("deprecated", {}).get("state", "ACTIVE") == "ACTIVE"]

    def _look_up(self, machine_type: str) -> list[Offering]:
        zones = self.zones
        # Unlike a listing, `get` also knows custom types.
        requests = [
            self._api.request("machineTypes.get", zone=zone, machineType=machine_type)
            for zone in zones
        ]
        found, said = [], ""
        silent = None
        for zone, reply in zip(zones, self._api.batch(requests), strict=True):
            if isinstance(reply, NotFoundError | MachineTypeError):
                said = reply.cause
            elif isinstance(reply, TransientError):  # a zone that is down is done without
                silent = reply
            elif isinstance(reply, VMProviderError):
                raise reply
            else:
                found.append(_offering(zone, {**reply, "name": machine_type}))
        if not found:
            raise silent or MachineTypeError(
                f"There is no machine type {machine_type!r} in {', '.join(zones)}. {said}",
                f"`gcloud compute machine-types list --zones {zones[0]}` shows what there is.",
            )
        return found

    def _find_zones(self) -> list[str]:
        regions = dict.fromkeys(map(names.region_of, self._places))
        known = [zone for region in regions for zone in self._zones_of(region)]
        if names.is_region(self._places[0]):
            return known
        for zone in self._places:
            if zone not in known:
                raise ConfigurationError(
                    f"There is no zone {zone!r}.", f"Choose from {', '.join(known)}."
                )
        return list(self._places)

    def _zones_of(self, region: str) -> list[str]:
        try:
            reply = self._api.call("regions.get", region=region, fields="zones")
        except NotFoundError as error:
            raise ConfigurationError(
                f"There is no region {region!r}. {error.cause}",
                "Check zone: `gcloud compute zones list` shows them all.",
            ) from error
        return sorted(map(names.last, reply.get("zones", ())))
