"""The adaptive policy: how many VMs the waiting tasks are worth."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dask_vmprovider.agent.protocol import Demand
from dask_vmprovider.controller.claims import Load

DEFAULT_MAXIMUM = 20
_MEMORY_TARGET = 0.6  # where Dask's workers start to spill


@dataclass(frozen=True)
class Policy:
    minimum: int = 0
    maximum: int = DEFAULT_MAXIMUM
    interval: float = 1.0
    """Seconds between two looks at the demand."""
    cool_down: float | None = None
    """Seconds for which demand must stay lower before VMs go. By default two boots."""
    target_duration: float | None = None
    """Seconds in which the waiting work should be done. By default one boot."""


def serves(offered: Mapping[str, float], asked: Mapping[str, float]) -> bool:
    return all(offered.get(name, 0) >= amount for name, amount in asked.items())


def assign(
    demand: Sequence[Demand], groups: Mapping[str, Mapping[str, float]]
) -> dict[str, list[Demand]]:
    """Give each kind of task to the group that has what it asks for, and least besides."""
    shares: dict[str, list[Demand]] = {name: [] for name in groups}
    for kind in demand:
        able = [name for name, offered in groups.items() if serves(offered, kind["resources"])]
        if able:
            shares[min(able, key=lambda name: len(groups[name]))].append(kind)
    return shares


def vms_worth(
    kinds: Sequence[Demand],
    loads: Sequence[Load],
    threads: int,
    resources: Mapping[str, float],
    target_duration: float,
    other_threads: int = 0,
) -> int:
    """For a group's share of the demand. ``threads`` and ``resources`` are one VM's.

    ``other_threads`` are those of a worker on the scheduler's VM, which is there anyway.
    """
    for_work, is_unserved = 0.0, False
    for kind in kinds:
        fits = [resources[name] // need for name, need in kind["resources"].items() if need]
        slots = max(1, min([threads, *fits]))
        helpers = 0 if kind["resources"] else other_threads
        for_work += max(0, min(kind["tasks"], kind["seconds"] / target_duration) - helpers) / slots
        is_unserved |= not helpers
    limit = max((load.memory_limit for load in loads), default=0)
    held = sum(load.bytes for load in loads)
    for_memory = held / (_MEMORY_TARGET * limit) if limit else 0
    busy = sum(load.running > 0 for load in loads)
    needed = is_unserved or any(load.results for load in loads)
    return max(math.ceil(for_work), math.ceil(for_memory), busy, int(needed))


class Damper:
    """Follows a rise at once, and a fall only when it has lasted."""

    def __init__(self, size: int, now: float) -> None:
        self.looked = -math.inf
        self._recent = collections.deque([(now, size)])

    def settle(self, wish: int, policy: Policy, cool_down: float, now: float) -> int:
        self.looked = now
        while self._recent and self._recent[-1][1] <= wish:
            self._recent.pop()
        self._recent.append((now, wish))
        while now - self._recent[0][0] > cool_down:
            self._recent.popleft()
        return max(policy.minimum, min(policy.maximum, self._recent[0][1]))
