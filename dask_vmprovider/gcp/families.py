"""What each family of machines allows. One that is not listed is left to the service to judge."""

from __future__ import annotations

import re

from dask_vmprovider.model import Architecture

# Left alone, these boot from a hard disk. Every later family defaults to an SSD that suits it.
_HARD_DISK_BY_DEFAULT = {
    *("f1", "g1", "e2", "n1", "n2", "n2d", "t2d", "t2a", "c2", "c2d", "m1", "m2", "a2")
}
_HYPERDISK_ONLY = {"n4", "n4a", "n4d", "c4", "c4a", "c4d", "m4", "x4", "a4", "a4x", "g4"}
_HYPERDISK_ONLY |= {"c4n", "m4n", "h4d", "ct6e", "tpu7x"}
_NO_HARD_DISK = {"c3", "c3d", "g2", "a3", "h3", "m3"}
_NO_HYPERDISK = {"e2", "n1"}
_ARM = {"t2a", "c4a", "n4a", "a4x"}
_NO_LIVE_MIGRATION = {"a2", "a3", "a4", "a4x", "g2", "g4", "h3", "h4d"}
_NO_PLACEMENT = {"e2", "n1", "t2d", "t2a", "f1", "g1"}
# They need a reservation, a commitment or a sole-tenant node.
_NOT_PLAIN = re.compile(r"^(a4|a4x|x4|m2|a3-ultragpu|a3-edgegpu)-|-(metal|node)\b")
_SPOT_ONLY = {"a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g"}
PART_OF_A_CARD = {"g4-standard-6": 1 / 8, "g4-standard-12": 1 / 4, "g4-standard-24": 1 / 2}


def family(machine_type: str) -> str:
    return "n1" if machine_type.startswith("custom-") else machine_type.partition("-")[0]


def architecture(machine_type: str, reported: str | None) -> Architecture:
    return "aarch64" if reported == "ARM64" or family(machine_type) in _ARM else "x86_64"


def default_disk_type(machine_type: str) -> str | None:
    """An SSD, or None where the service's own choice is one."""
    if family(machine_type) in _HARD_DISK_BY_DEFAULT | {"g2"}:
        return "pd-balanced"
    return None


def billed_disk_type(machine_type: str) -> str | None:
    """What a VM boots from when the user names no type, if that is known."""
    name = family(machine_type)
    if name in _HYPERDISK_ONLY | {"a3", "h3", "z3"}:
        return "hyperdisk-balanced"
    return "pd-balanced" if name in _HARD_DISK_BY_DEFAULT | _NO_HARD_DISK else None


def has_tpus(machine_type: str) -> bool:
    return bool(re.match(r"(ct|tpu)\d", machine_type))


def is_plain(machine_type: str) -> bool:
    """Whether anyone may launch it, and might want it without naming it."""
    is_special = has_tpus(machine_type) or machine_type in PART_OF_A_CARD
    return not (is_special or _NOT_PLAIN.search(machine_type))


def is_spot_only(machine_type: str) -> bool:
    """Asked for on demand, it can look like a stock-out."""
    return machine_type in _SPOT_ONLY


def takes_placement(machine_type: str) -> bool:
    return family(machine_type) not in _NO_PLACEMENT


def takes_flex_start(machine_type: str) -> bool:
    """So does an N1 with attached GPUs."""
    return family(machine_type) in _NO_LIVE_MIGRATION - {"h3", "a4x"} or has_tpus(machine_type)


def takes_hyperdisk(machine_type: str) -> bool:
    """Whether it is known to boot from one."""
    return family(machine_type) in _HYPERDISK_ONLY | {"c3", "c3d", "a3", "h3", "m3", "z3"}


def boots_from(machine_type: str, disk_type: str) -> bool:
    if disk_type.startswith("hyperdisk-"):
        return family(machine_type) not in _NO_HYPERDISK
    if disk_type == "pd-standard" and family(machine_type) in _NO_HARD_DISK:
        return False
    return family(machine_type) not in _HYPERDISK_ONLY and not machine_type.startswith("a3-ultra")


def required_maintenance(machine_type: str, spot: bool, gpus: int = 0) -> str | None:
    """The only ``onHostMaintenance`` that such a VM accepts, or None if it has a choice."""
    is_tied = family(machine_type) in _NO_LIVE_MIGRATION or machine_type.endswith("-metal")
    if spot or gpus or is_tied or has_tpus(machine_type):
        return "TERMINATE"
    return "MIGRATE" if family(machine_type) == "e2" else None
