"""The VM sizes that a subscription may use in a region."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from dask_vmprovider._support.disk_cache import cached
from dask_vmprovider.agent.clouds import azure_release
from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import ConfigurationError, MachineTypeError, PermissionDeniedError
from dask_vmprovider.model import Offering, Shape
from dask_vmprovider.options.declare import nearest
from dask_vmprovider.placement.gpus import gpu_matches

# The list of sizes counts GPUs, but does not name them.
_GPUS = {
    r"_T4_": "T4",
    r"^Standard_N[CD].*_A100_v4": "A100 80GB",
    r"^Standard_ND96asr_v4": "A100",
    r"^Standard_NC.*_H100_v5": "H100 94GB",
    r"^Standard_ND.*_H100_v5": "H100",
    r"_H200_": "H200",
    r"^Standard_ND40rs_v2": "V100 32GB",
    r"^Standard_NV.*_A10_": "A10",
}
_CONFIDENTIAL = re.compile(r"Standard_(DC|EC|NCC)")


@dataclass(frozen=True)
class Size:
    name: str
    family: str
    cpus: int
    quota_cpus: int
    """More than ``cpus`` for a size with some cores turned off."""
    memory: int
    gpus: int
    is_arm: bool
    nvme_gb: int
    zones: Sequence[str]
    is_barred: bool
    has_spot: bool
    has_premium_disks: bool
    has_fast_network: bool
    has_generation_2: bool

    @property
    def gpu_type(self) -> str:
        return next(
            (model for pattern, model in _GPUS.items() if re.search(pattern, self.name)), ""
        )

    @property
    def boots_default_image(self) -> bool:
        """An A10 needs NVIDIA's GRID driver, which the default image lacks."""
        has_driver = not self.gpus or (self.gpu_type not in ("", "A10") and not self.is_arm)
        return self.has_generation_2 and has_driver and not _CONFIDENTIAL.match(self.name)


class Catalog:
    def __init__(self, api: Api, options: AzureOptions, location: Callable[[], str]) -> None:
        self._api = api
        self._options = options
        self._location = location
        self._sizes: dict[str, Size] = {}
        self._lock = threading.Lock()

    def sizes(self) -> dict[str, Size]:
        """By name, in lower case."""
        with self._lock:
            if not self._sizes:
                key = ["azure-sizes", azure_release.endpoint(), self._api.subscription]
                found = cached([*key, self._location()], self._fetch)
                self._sizes = {each["name"].lower(): Size(**each) for each in found}
            return self._sizes

    def load(self) -> None:
        """A VM's identity may not reach the list, which only refines a launch and its price."""
        with contextlib.suppress(PermissionDeniedError):
            self.sizes()

    def known(self, name: str) -> Size | None:
        """Calls nothing, and so needs ``load`` first."""
        return self._sizes.get(name.lower())

    def offerings(self, shape: Shape) -> list[Offering]:
        # Which of the default sizes a subscription has differs with its age and region.
        is_default = shape.machine_types == self._options.default_machine_types
        found, refusals = [], []
        for name in shape.machine_types:
            try:
                found += self._offer(self._named(name), shape)
            except MachineTypeError as error:
                refusals.append(error)
        if refusals and not (is_default and found):
            raise refusals[0]
        return found

    def catalogue(self, shape: Shape) -> list[Offering]:
        has_own_image = self._options.vm_image or self._options.marketplace_plan
        return [
            offering
            for size in self.sizes().values()
            if size.boots_default_image or (has_own_image and not _CONFIDENTIAL.match(size.name))
            if not (size.is_barred or _obstacle(size, shape))
            for offering in self._in_zones(size)
        ]

    def _named(self, name: str) -> Size:
        if size := self.sizes().get(name.lower()) or self.sizes().get(f"standard_{name.lower()}"):
            return size
        close = nearest(name, (size.name for size in self.sizes().values()))
        raise MachineTypeError(
            f"There is no VM size {name} in {self._location()}.",
            f"{close}`az vm list-skus --location {self._location()}` lists them.",
        )

    def _offer(self, size: Size, shape: Shape) -> list[Offering]:
        remedy = "Choose another vm_size or location."
        if size.is_barred:
            raise MachineTypeError(
                f"This subscription may not use {size.name} in {self._location()}.",
                f"{remedy} New subscriptions get only recent sizes, such as Standard_D4s_v5.",
            )
        if why := _obstacle(size, shape):
            raise MachineTypeError(f"{size.name} {why}.", "Choose another vm_size, or drop that.")
        if not (found := self._in_zones(size)):
            sold = f"only in zones {', '.join(size.zones)}" if size.zones else "in no zone"
            raise MachineTypeError(
                f"This subscription has {size.name} {sold} of {self._location()}.",
                f"{remedy} Or leave out zone and multizone.",
            )
        return found

    def _in_zones(self, size: Size) -> list[Offering]:
        options = self._options
        zones: Sequence[str | None] = [None]
        if options.zone:
            zones = [each[-1] for each in options.zone if each[-1] in size.zones]
        elif options.multizone:
            zones = size.zones
        return [
            Offering(
                names.zone_name(self._location(), zone),
                size.name,
                "aarch64" if size.is_arm else "x86_64",
                size.cpus,
                size.memory,
                gpus=size.gpus,
                gpu_type=size.gpu_type,
                burstable=size.name.startswith("Standard_B"),
                local_ssd=size.nvme_gb,
            )
            for zone in zones
        ]

    def _fetch(self) -> list[Json]:
        path, location = (
            names.path(self._api.subscription, "Microsoft.Compute/skus"),
            self._location(),
        )
        listed = self._api.pages(path, filter=f"location eq '{location}'")
        found = [
            asdict(_size(each)) for each in listed if each["resourceType"] == "virtualMachines"
        ]
        if not found:
            raise ConfigurationError(
                f"Azure sells no VMs in the location {location!r}.",
                "`az account list-locations` lists the regions.",
            )
        return found


def _obstacle(size: Size, shape: Shape) -> str:
    if shape.spot_policy != "on-demand" and not size.has_spot:
        return "is not sold as a spot VM"
    if shape.extras.get("disk_type") == "Premium_LRS" and not size.has_premium_disks:
        return "takes no disk_type='Premium_LRS'"
    if not shape.machine_types:
        return ""
    if shape.arm and not size.is_arm:
        return "is no ARM machine, which arm=True asks for"
    if size.gpus < shape.gpus:
        return f"has too few GPUs for the {shape.gpus} asked for"
    if size.gpu_type and not gpu_matches(shape.gpu_type, size.gpu_type):
        return f"has {size.gpu_type} GPUs, and not the gpu_type {shape.gpu_type!r}"
    return ""


def _size(sku: Json) -> Size:
    has = {each["name"]: each["value"] for each in sku.get("capabilities") or ()}
    restrictions = sku.get("restrictions") or ()
    zones = {zone for place in sku.get("locationInfo") or () for zone in place.get("zones") or ()}
    for each in restrictions:
        zones -= set(each.get("restrictionInfo", {}).get("zones") or ())
    return Size(
        name=sku["name"],
        family=sku.get("family", ""),
        cpus=int(has.get("vCPUsAvailable") or has.get("vCPUs", 0)),
        quota_cpus=int(has.get("vCPUs", 0)),
        memory=int(float(has.get("MemoryGB", 0)) * 2**30),
        gpus=int(float(has.get("GPUs", 0))),
        is_arm=has.get("CpuArchitectureType", "").lower() == "arm64",
        nvme_gb=int(has.get("NvmeDiskSizeInMiB", 0)) // 1024,
        zones=sorted(zones),
        is_barred=any(each["type"] == "Location" for each in restrictions),
        has_spot=has.get("LowPriorityCapable") == "True",
        has_premium_disks=has.get("PremiumIO") == "True",
        has_fast_network=has.get("AcceleratedNetworkingEnabled") == "True",
        has_generation_2="V2" in has.get("HyperVGenerations", ""),
    )
