"""Ranking scarce machines by how likely their cloud says that they are to be had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask_vmprovider.abilities import CapacityAdvice
from dask_vmprovider.model import Offering, Shape

_UNLIKELY = 0.35
"""Below this, a picked machine type goes behind dearer ones."""
_UNKNOWN = 0.5


def ask(
    provider: object, offerings: Sequence[Offering], shape: Shape, count: int
) -> Mapping[Offering, float]:
    """Nothing for plain on-demand machines, which seldom run out, or where there is no choice."""
    is_scarce = shape.spot_policy != "on-demand" or any(each.gpus for each in offerings)
    if is_scarce and len(offerings) > 1 and isinstance(provider, CapacityAdvice):
        return provider.obtainability(offerings, shape, max(count, 1))
    return {}


def ranked(
    offerings: Sequence[Offering], scores: Mapping[Offering, float], shape: Shape, keep_zones: bool
) -> list[Offering]:
    """An order that the user gave, of machine types or of zones, is kept."""
    types = list(dict.fromkeys(each.machine_type for each in offerings))
    likely = {each.machine_type for each in offerings if scores.get(each, _UNKNOWN) >= _UNLIKELY}

    def rank(offering: Offering) -> tuple[bool, int, float]:
        is_demoted = not shape.machine_types and offering.machine_type not in likely
        score = 0 if keep_zones else scores.get(offering, _UNKNOWN)
        return is_demoted, types.index(offering.machine_type), -score

    return sorted(offerings, key=rank)
