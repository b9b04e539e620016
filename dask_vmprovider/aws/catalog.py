"""Machine types, and the zones that sell them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from dask_vmprovider._support.disk_cache import cached
from dask_vmprovider.aws.api import Api, Description, filters
from dask_vmprovider.errors import MachineTypeError, PermissionDeniedError
from dask_vmprovider.model import Architecture, Offering, Shape
from dask_vmprovider.placement import picking
from dask_vmprovider.placement.gpus import gpu_matches, gpu_name

logger = logging.getLogger(__name__)
ARCHITECTURES: dict[str, Architecture] = {"x86_64": "x86_64", "arm64": "aarch64"}
_ACCELERATORS = ("NeuronInfo", "InferenceAcceleratorInfo", "FpgaInfo", "MediaAcceleratorInfo")


@dataclass(frozen=True)
class MachineType:
    name: str
    architecture: Architecture | None
    cpus: int
    memory: int
    gpus: int
    gpu_type: str
    burstable: bool
    spot: bool
    plain: bool
    """Whether it boots our default images in the usual time, with all its parts in use."""
    current: bool
    zones: list[str] | None
    """Where it is sold, or None if we may not ask."""
    local_ssd: int

    def offerings(self, zones: Sequence[str]) -> list[Offering]:
        return [
            Offering(
                zone,
                self.name,
                self.architecture,
                self.cpus,
                self.memory,
                gpus=self.gpus,
                gpu_type=self.gpu_type,
                burstable=self.burstable,
                local_ssd=self.local_ssd,
            )
            for zone in zones
            if self.architecture and (self.zones is None or zone in self.zones)
        ]

    def lack(self, shape: Shape) -> str:
        """How it contradicts the shape, as the end of a sentence, or ""."""
        if self.architecture is None:
            return "does not run Linux"
        if shape.spot_policy == "spot" and not self.spot:
            return "is not sold as a spot VM"
        if shape.arm and self.architecture != "aarch64":
            return "is not an ARM machine, which arm=True asks for"
        if self.gpus < shape.gpus:
            return f"has {self.gpus} whole NVIDIA GPUs, not {shape.gpus}"
        if not gpu_matches(shape.gpu_type, self.gpu_type):
            return f"has {self.gpu_type or 'no'} GPUs, not {shape.gpu_type}"
        if self.cpus < shape.cpus or self.memory < shape.memory:
            return f"has only {self.cpus} cores and {self.memory / 2**30:g} GiB"
        return ""


class Catalog:
    def __init__(self, api: Api, expected: Sequence[str]) -> None:
        """``expected`` are looked up along with the first that is asked for, to save calls."""
        self._api = api
        self._expected = expected
        self._lock = threading.Lock()
        self._types: dict[str, MachineType] = {}

    def offerings(self, shape: Shape, zones: Sequence[str]) -> list[Offering]:
        with self._lock:
            if not all(name in self._types for name in shape.machine_types):
                new = sorted({*shape.machine_types, *self._expected} - self._types.keys())
                # A filter tolerates a name that does not exist, so each can be blamed on its own.
                self._types |= {each.name: each for each in self._fetch({"instance-type": new})}
        return [each for name in shape.machine_types for each in self._offer(name, shape, zones)]

    def catalogue(self, shape: Shape, zones: Sequence[str]) -> list[Offering]:
        # A zone's name stands for different places in different accounts.
        key = ["ec2 machine types", 3, *self._api.place(), self._api.account()]
        with self._lock:
            rows = cached(key, lambda: [asdict(each) for each in self._fetch({})])
            machines = [MachineType(**row) for row in rows]
        usable = [
            machine
            for machine in machines
            if machine.plain and (machine.spot or shape.spot_policy != "spot")
        ]
        every = [each for zone in zones for machine in usable for each in machine.offerings([zone])]
        names = {machine.name for machine in usable if machine.current}
        current = [each for each in every if each.machine_type in names]
        return current if any(picking.fits(each, shape) for each in current) else every

    def _offer(self, name: str, shape: Shape, zones: Sequence[str]) -> list[Offering]:
        region = self._api.region
        if name not in self._types:
            raise MachineTypeError(
                f"There is no machine type {name!r} in {region}.",
                f"`aws ec2 describe-instance-type-offerings --region {region}` lists them.",
            )
        machine = self._types[name]
        if lack := machine.lack(shape):
            raise MachineTypeError(
                f"{name} {lack}.", "Choose another instance_type, or leave it out."
            )
        if found := machine.offerings(zones):
            return found
        raise MachineTypeError(
            f"{name} is not sold in {', '.join(zones)}.",
            f"Choose another instance_type, or a zone or subnet in {', '.join(machine.zones)}."
            if machine.zones
            else "Choose another instance_type or region.",
        )

    def _fetch(self, wanted: dict[str, list[str]]) -> list[MachineType]:
        which: Description = {"Filters": filters(wanted)} if wanted else {}
        found = self._api.pages("describe_instance_types", "InstanceTypes", MaxResults=100, **which)
        zones: dict[str, list[str]] = {}
        try:
            for each in self._api.pages(
                "describe_instance_type_offerings",
                "InstanceTypeOfferings",
                LocationType="availability-zone",
                MaxResults=1000,
                **which,
            ):
                zones.setdefault(each["InstanceType"], []).append(each["Location"])
        except PermissionDeniedError as error:
            # A launch in a zone that lacks the type counts as a stock-out, and moves on.
            logger.debug("Taking every zone to sell every machine type: %s", error)
            return [_read(each, None) for each in found]
        return [_read(each, sorted(zones.get(each["InstanceType"], []))) for each in found]


def _read(machine: Description, zones: list[str] | None) -> MachineType:
    name, supported = machine["InstanceType"], machine["ProcessorInfo"]["SupportedArchitectures"]
    cards = machine.get("GpuInfo", {}).get("Gpus", [])
    # A slice of a GPU counts as none, and needs a driver that the default image lacks.
    gpu: Description = next(
        (each for each in cards if each.get("Manufacturer") == "NVIDIA" and each.get("Count")), {}
    )
    markets = machine.get("SupportedUsageClasses", [])
    gpu_gib = round(gpu.get("MemoryInfo", {}).get("SizeInMiB", 0) / 1024)
    current = machine.get("CurrentGeneration", False)
    store = machine.get("InstanceStorageInfo", {})
    is_nvme = store.get("NvmeSupport") == "required"
    is_ssd = all(disk.get("Type") == "ssd" for disk in store.get("Disks", ()))
    return MachineType(
        name=name,
        architecture=next((ARCHITECTURES[a] for a in supported if a in ARCHITECTURES), None),
        cpus=machine["VCpuInfo"]["DefaultVCpus"],
        memory=machine["MemoryInfo"]["SizeInMiB"] * 2**20,
        gpus=gpu.get("Count", 0),
        gpu_type=gpu_name(gpu.get("Name", ""), gpu_gib),
        # Flex types promise only a share of their cores' speed.
        burstable=machine.get("BurstablePerformanceSupported", False) or "-flex." in name,
        spot="spot" in markets,
        plain=(current or machine.get("Hypervisor") == "nitro")
        and "on-demand" in markets
        and not machine.get("BareMetal")
        and not any(kind in machine for kind in _ACCELERATORS)
        and bool(gpu or not cards),
        current=current,
        zones=zones,
        local_ssd=store.get("TotalSizeInGB", 0) if is_nvme and is_ssd else 0,
    )
