"""The report's data. Times are seconds since the epoch, money is USD, and None is unknown."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_vmprovider.model import Stage
from dask_vmprovider.placement.cost import Cost

_STARTING = ("requested", "booting", "installing", "starting")


@dataclass(frozen=True)
class Change:
    """The cluster, or one of its VMs, came into a state."""

    time: float
    vm: str | None
    """None for the cluster itself."""
    state: str
    reason: str


@dataclass(frozen=True)
class Life:
    """One VM's."""

    name: str
    group: str
    machine: str
    hours: float
    cost: float | None


class StageTime(NamedTuple):
    """How many seconds a group's VMs spent in a stage of their start."""

    group: str
    stage: str
    vms: int
    median: float
    longest: float


class Sample(NamedTuple):
    """Added up over the workers."""

    time: float
    threads: float
    running: float
    cpu_percent: float
    memory: float
    memory_limit: float
    queued: float


@dataclass(frozen=True, repr=False)
class ReportData:
    name: str
    id: str
    cloud: str
    location: dict[str, str]
    created: float
    until: float
    """When it ended, or when it was last seen."""
    ended: str | None
    """Why it ended."""
    is_complete: bool
    """False if the cluster went on after ``until`` with nobody here watching."""
    cost: Cost
    vms: list[Life]
    history: list[Change]
    errors: list[str]
    computations: list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    exceptions: list[dict[str, Any]]
    events: list[dict[str, Any]]
    samples: list[Sample]

    @property
    def stage_times(self) -> list[StageTime]:
        """From each VM's request until it first joined. "requested" includes the preparations."""
        groups = {life.name: life.group for life in self.vms}
        latest: dict[str, Change] = {}
        seconds: dict[tuple[str, str], list[float]] = {}
        for change in self.history:
            if change.vm is None:
                continue
            before = latest.get(change.vm)
            if before and before.state not in _STARTING:
                continue
            if before and change.state != Stage.DELETED:
                began = max(before.time, self.created)
                seconds.setdefault((groups[change.vm], before.state), []).append(
                    change.time - began
                )
            latest[change.vm] = change
        return [
            StageTime(group, stage, len(times), statistics.median(times), max(times))
            for group in dict.fromkeys(groups.values())
            for stage in _STARTING
            if (times := seconds.get((group, stage)))
        ]

    @property
    def utilization(self) -> float | None:
        """The share of the workers' threads that ran a task, over the cluster's life."""
        threads = sum(sample.threads for sample in self.samples)
        return sum(sample.running for sample in self.samples) / threads if threads else None
