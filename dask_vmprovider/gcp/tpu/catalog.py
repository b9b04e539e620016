"""What the TPU API's accelerator types are made of, which the API does not say."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dask_vmprovider.errors import MachineTypeError

DISK_GB = 100


@dataclass(frozen=True)
class _Generation:
    runtimes: tuple[str, ...]
    per_chip: int
    """The number in a type's name counts cores, of which a chip may have two."""
    hosts: dict[int, tuple[int, int]]
    """Cores and GiB, by the number of chips on the host."""


# Google retires a runtime with its Ubuntu. The later names are tried once the first is gone.
_BASE = ("tpu-ubuntu2204-base", "tpu-ubuntu2404-base")
_GENERATIONS = {
    "v2": _Generation(_BASE, 2, {4: (96, 334)}),
    "v3": _Generation(_BASE, 2, {4: (96, 334)}),
    "v4": _Generation(_BASE, 2, {4: (240, 400)}),
    "v5p": _Generation(("v2-alpha-tpuv5",), 2, {4: (208, 448)}),
    "v5litepod": _Generation(
        ("v2-alpha-tpuv5-lite",), 1, {1: (24, 48), 4: (112, 192), 8: (224, 384)}
    ),
    "v6e": _Generation(
        ("v2-alpha-tpuv6e", "v6e-ubuntu-2404"), 1, {1: (44, 176), 4: (180, 720), 8: (360, 1440)}
    ),
}


@dataclass(frozen=True)
class Slice:
    generation: str
    runtimes: tuple[str, ...]
    chips: int
    hosts: int
    cpus: int
    memory: int


def is_slice(machine_type: str) -> bool:
    """Whether it is the TPU API's to make, and not Compute Engine's."""
    return bool(re.fullmatch(r"v\d[a-z]*-\d+", machine_type))


def describe(tpu_type: str) -> Slice:
    name, _, number = tpu_type.partition("-")
    if generation := _GENERATIONS.get(name):
        chips, odd = divmod(int(number), generation.per_chip)
        on_each = chips if chips in generation.hosts else 4
        if chips and not odd and not chips % on_each:
            cpus, gib = generation.hosts[on_each]
            return Slice(name, generation.runtimes, chips, chips // on_each, cpus, gib * 2**30)
    raise MachineTypeError(
        f"There is no TPU type {tpu_type!r}.",
        f'Name one such as "v5litepod-16". The generations are {", ".join(_GENERATIONS)}.',
    )
