"""The report's data. Times are seconds since the epoch, money is USD, and None is unknown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from dask_vmprovider.placement.cost import Cost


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
    def utilization(self) -> float | None:
        """The share of the workers' threads that ran a task, over the cluster's life."""
        threads = sum(sample.threads for sample in self.samples)
        return sum(sample.running for sample in self.samples) / threads if threads else None
