"""Which offering to try next. Spot fallback and zone failover are this one mechanism."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dask_vmprovider.model import Offering, Shape

COOL_DOWN = 180.0
"""Seconds for which an offering that ran out ranks behind the others."""
_LONGEST_PAUSE = 60.0
_MARKETS = {"on-demand": (False,), "spot": (True,), "spot_with_fallback": (True, False)}


def rank(
    offerings: Sequence[Offering], shape: Shape, home: str | None, roam: bool
) -> list[Offering]:
    """Best first: by market, then the home zone, then as given. Only ``roam`` leaves home."""
    at_home = [each for each in offerings if each.zone == home]
    away = [each for each in offerings if each.zone != home] if roam or not at_home else []
    markets = _MARKETS[shape.spot_policy]
    return [replace(each, spot=spot) for spot in markets for each in at_home + away]


def spread(count: int, choices: Sequence[Offering], held: Mapping[str, int]) -> dict[Offering, int]:
    """Share out new VMs so that the zones that sell the best choice end up level."""
    best = choices[0]
    alike = [o for o in choices if (o.machine_type, o.spot) == (best.machine_type, best.spot)]
    shares = dict.fromkeys(alike, 0)
    for _ in range(count):
        shares[min(alike, key=lambda each: held.get(each.zone, 0) + shares[each])] += 1
    return {offering: share for offering, share in shares.items() if share}


@dataclass(frozen=True)
class _Shortage:
    strikes: int
    at: float
    retry_at: float


class Shortages:
    """Which offerings have run out lately."""

    def __init__(self) -> None:
        self._known: dict[Offering, _Shortage] = {}

    def ran_out(self, offering: Offering, now: float) -> None:
        strikes = self._strikes(offering, now) + 1
        pause = min(2.0 ** min(strikes, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        self._known[offering] = _Shortage(strikes, now, now + pause)

    def recovered(self, offering: Offering) -> None:
        self._known.pop(offering, None)

    def all_out(self, ranked: Sequence[Offering], now: float) -> bool:
        return all(self._strikes(offering, now) for offering in ranked)

    def worth_trying(self, ranked: Sequence[Offering], now: float) -> list[Offering]:
        """Those that have not run out, in rank; else the one that has waited longest, if due."""
        fresh = [offering for offering in ranked if not self._strikes(offering, now)]
        if fresh:
            return fresh
        due = [offering for offering in ranked if self._known[offering].retry_at <= now]
        return sorted(due, key=lambda offering: self._known[offering].at)[:1]

    def _strikes(self, offering: Offering, now: float) -> int:
        shortage = self._known.get(offering)
        return shortage.strikes if shortage and now - shortage.at < COOL_DOWN else 0
