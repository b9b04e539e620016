"""From "8 cores and 64 GiB" to the cheapest machine types that have them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from dask.utils import format_bytes

from dask_vmprovider.abilities import Catalogue, require
from dask_vmprovider.errors import MachineTypeError
from dask_vmprovider.model import Offering, Price, Shape
from dask_vmprovider.placement import cost
from dask_vmprovider.placement.gpus import gpu_matches
from dask_vmprovider.provider import Provider

FALLBACKS = 5
_PRICED_TYPES = 60
"""Only the smallest types that fit are priced: a far larger one is never the cheapest."""
_USUAL_CPUS, _USUAL_MEMORY = 4, 15 * 2**30
_MOST_GPUS_PER_WANTED = 2
"""Cards are sold in powers of two. More than this is paid for only when asked for."""


def offerings_for(provider: Provider, shape: Shape, table: Mapping[str, float]) -> list[Offering]:
    """Best first. Machine types that are named never wait for prices."""
    if shape.machine_types:
        return _with_local_ssd(provider.offerings(shape), shape)
    if not (shape.cpus or shape.memory):
        shape = dataclasses.replace(shape, cpus=_USUAL_CPUS, memory=_USUAL_MEMORY)
    sold = require(provider, Catalogue, "Picking machines by size").catalogue(shape)  # type: ignore[type-abstract]
    found = fitting(sold, shape)
    smallest = set(_types(found)[:_PRICED_TYPES])
    found = [each for each in found if each.machine_type in smallest]
    spot = shape.spot_policy != "on-demand"
    markets = {each: dataclasses.replace(each, spot=spot) for each in found}
    prices = cost.look_up(provider, list(markets.values()), shape, table)

    def price(offering: Offering) -> float:
        known = prices.get(cost.price_key(markets[offering]), Price()).machine
        return math.inf if known is None else known

    best = _types(sorted(found, key=price))[:FALLBACKS]
    return [each for name in best for each in found if each.machine_type == name]


def _with_local_ssd(named: list[Offering], shape: Shape) -> list[Offering]:
    for offering in named if shape.local_ssd else ():
        if not offering.local_ssd:
            raise MachineTypeError(
                f"{offering.machine_type} has no local SSD, which local_ssd=True asks for.",
                "Leave the machine type out, and one that has some is picked.",
            )
    return named


def fitting(sold: Sequence[Offering], shape: Shape) -> list[Offering]:
    """Smallest first, and never empty. All have the same number of GPUs."""
    found = sorted((each for each in sold if fits(each, shape)), key=_size)
    if not found:
        raise _nothing_fits(shape, sold)
    return [each for each in found if each.gpus == found[0].gpus]


def fits(offering: Offering, shape: Shape) -> bool:
    return _has_enough(offering, shape) and offering.gpus <= _MOST_GPUS_PER_WANTED * shape.gpus


def _has_enough(offering: Offering, shape: Shape) -> bool:
    return (
        _is_of_a_kind(offering, shape)
        and offering.cpus >= shape.cpus
        and offering.memory >= shape.memory
        and offering.gpus >= shape.gpus
        and bool(offering.local_ssd or not shape.local_ssd)
        and gpu_matches(shape.gpu_type, offering.gpu_type)
    )


def _is_of_a_kind(offering: Offering, shape: Shape) -> bool:
    right_chips = (offering.architecture == "aarch64") == shape.arm
    return right_chips and not offering.burstable and bool(offering.gpus) == bool(shape.gpus)


def _size(offering: Offering) -> tuple[int, float]:
    # A core costs about as much as 8 GiB.
    return offering.gpus, offering.cpus + offering.memory / 2**33


def _types(offerings: Sequence[Offering]) -> list[str]:
    return list(dict.fromkeys(offering.machine_type for offering in offerings))


def _describe(cpus: int, memory: int, gpus: int, gpu_type: str | None) -> str:
    parts = [f"{cpus} cores" if cpus else "", format_bytes(memory) if memory else ""]
    parts.append(f"{gpus} {gpu_type or ''} GPUs".replace("  ", " ") if gpus else "")
    return ", ".join(filter(None, parts))


def _nothing_fits(shape: Shape, sold: Sequence[Offering]) -> MachineTypeError:
    asked = _describe(shape.cpus, shape.memory, shape.gpus, shape.gpu_type)
    asked += ", local SSD" if shape.local_ssd else ""
    if larger := [each for each in sold if _has_enough(each, shape)]:
        least = min(larger, key=_size)
        return MachineTypeError(
            f"The smallest machine type in these zones that has {asked} is {least.machine_type}, "
            f"with {least.gpus} GPUs to pay for.",
            f"Ask for {least.gpus} GPUs or name that type, or try another GPU, zone or spot=True.",
        )

    def shortfall(offering: Offering) -> tuple[bool, float, tuple[int, float]]:
        pairs = (offering.cpus, shape.cpus), (offering.memory, shape.memory)
        lacks = sum(max(0, 1 - has / wants) for has, wants in pairs if wants)
        lacks += max(0, 1 - offering.gpus / shape.gpus) if shape.gpus else 0
        return not _is_of_a_kind(offering, shape), lacks, _size(offering)

    nearest = {each.machine_type: each for each in sorted(sold, key=shortfall)}
    named = "; ".join(
        f"{name} ({_describe(each.cpus, each.memory, each.gpus, each.gpu_type)})"
        for name, each in list(nearest.items())[:3]
    )
    return MachineTypeError(
        f"No {'ARM ' if shape.arm else ''}machine type in these zones has {asked}.",
        f"The nearest are: {named}." if named else "Try another zone or region.",
    )
