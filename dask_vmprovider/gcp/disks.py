"""Local SSDs, and a boot disk's throughput."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.gcp import families
from dask_vmprovider.model import Offering, Shape

LOCAL_SSD_GB, _Z3_SSD_GB = 375, 3000
HYPERDISK = "hyperdisk-balanced"
FREE_THROUGHPUT, MOST_THROUGHPUT, FREE_IOPS = 140, 2400, 3000
_IOPS_PER_THROUGHPUT, _MOST_IOPS_PER_GB = 4, 500
# The fewest local SSDs that a machine takes, by the most cores that it may then have.
_FEWEST = {
    "n1": {96: 1},
    "n2": {10: 1, 20: 2, 40: 4, 80: 8, 128: 16},
    "n2d": {16: 1, 48: 2, 80: 4, 224: 8},
    "c2": {8: 1, 16: 2, 30: 4, 60: 8},
    "c2d": {16: 1, 32: 2, 56: 4, 112: 8},
    "m3": {64: 4, 128: 8},
}
_ONE_FOR_EACH_GPU = ("a2", "g2")


def bundled(machine: Mapping[str, Any]) -> int:
    """The GB of local SSD that a machine type always has."""
    each = _Z3_SSD_GB if families.family(machine["name"]) == "z3" else LOCAL_SSD_GB
    return int(machine.get("bundledLocalSsds", {}).get("partitionCount", 0)) * each


def with_local_ssd(offering: Offering, shape: Shape) -> Offering:
    """As few as it may take, if the shape wants some and the machine has none of its own."""
    family = families.family(offering.machine_type)
    if offering.local_ssd or not shape.local_ssd or offering.burstable:
        return offering
    fitting = (count for most, count in _FEWEST.get(family, {}).items() if offering.cpus <= most)
    count = min(offering.gpus, 8) if family in _ONE_FOR_EACH_GPU else next(fitting, 0)
    return replace(offering, local_ssd=count * LOCAL_SSD_GB)


def to_attach(offering: Offering) -> int:
    """How many local SSDs a launch must ask for. The others come with their machine."""
    family = families.family(offering.machine_type)
    takes_them = family in _FEWEST or family in _ONE_FOR_EACH_GPU
    is_bundled = not takes_them or offering.machine_type.startswith("a2-ultragpu")
    return 0 if is_bundled else offering.local_ssd // LOCAL_SSD_GB


def boot_type(shape: Shape) -> str | None:
    """The boot disk's type, as far as the shape decides it."""
    named: str | None = shape.extras.get("disk_type")
    return named or (HYPERDISK if shape.disk_throughput else None)


def iops_for(throughput: int) -> int:
    return max(FREE_IOPS, _IOPS_PER_THROUGHPUT * throughput)


def objection(machine_type: str, shape: Shape) -> ConfigurationError | None:
    """Only a Hyperdisk's throughput can be set."""
    if not shape.disk_throughput:
        return None
    if not families.takes_hyperdisk(machine_type):
        size = math.ceil((shape.disk_throughput - FREE_THROUGHPUT) / 0.28)
        return ConfigurationError(
            f"disk_throughput needs a {HYPERDISK} boot disk, which {machine_type} cannot have.",
            "Leave the machine type out. Or drop disk_throughput, and pass "
            f"filesystem_size={max(size, 50)}: a pd-balanced disk of that size is as fast.",
        )
    return None


def check(shape: Shape) -> None:
    if not shape.disk_throughput:
        return
    if boot_type(shape) != HYPERDISK:
        raise ConfigurationError(
            f"disk_throughput cannot be set on a {boot_type(shape)} disk.", "Drop disk_type."
        )
    least = math.ceil(iops_for(shape.disk_throughput) / _MOST_IOPS_PER_GB)
    if (shape.disk_size or least) < least:
        raise ConfigurationError(
            f"disk_throughput={shape.disk_throughput} needs a boot disk of {least} GB.",
            "Raise filesystem_size, or leave it out.",
        )
