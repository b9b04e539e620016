"""What the management API returns. Times are seconds since the epoch, and None is unknown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from dask_vmprovider.controller.endings import Ending as Ending
from dask_vmprovider.placement.cost import Cost


@dataclass(frozen=True)
class Summary:
    """What the cloud's labels say of a cluster."""

    name: str
    id: str
    cloud: str
    owner: str
    state: str
    """starting, running, paused, leftover (it has ended, but VMs remain) or ended."""
    workers: int
    """Worker VMs that are on, or paused."""
    zones: tuple[str, ...]
    created: float
    has_keys: bool
    """Whether this computer can connect to it."""
    ending: Ending | None = None
    """When and why it ended, if it has and this computer has its record."""


@dataclass(frozen=True)
class Page:
    """Some clusters. A loop over the page goes through them."""

    clusters: list[Summary]
    next_token: str | None
    """Pass it to ``list`` for the next page. None on the last."""

    def __iter__(self) -> Iterator[Summary]:
        return iter(self.clusters)

    def __len__(self) -> int:
        return len(self.clusters)


@dataclass(frozen=True)
class Amount:
    """How much there is of one resource."""

    total: float = 0
    used: float = 0
    free: float = 0
    """What new tasks can have: nothing, on a node that takes none."""

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.total + other.total, self.used + other.used, self.free + other.free)


@dataclass(frozen=True)
class Usage:
    """Of the Dask workers on a node, or in a cluster."""

    cpu: Amount = Amount()
    """In threads. A running task uses one."""
    memory: Amount = Amount()
    """In bytes."""
    gpu: Amount = Amount()
    """The Dask resource ``GPU``."""
    cpu_percent: float = 0
    """As measured. 100 is one core."""
    running_tasks: int = 0


@dataclass(frozen=True)
class Utilization(Usage):
    """A whole cluster's ``Usage``, and the work that waits."""

    queued_tasks: int = 0
    """Ready to run, and waiting for a thread or a resource."""


@dataclass(frozen=True)
class Node:
    """One VM of a cluster."""

    name: str
    group: str
    state: str
    """Its stage, or "cordoned". If the cluster cannot be asked, the cloud's word."""
    address: str | None = None
    public_address: str | None = None
    machine_type: str | None = None
    zone: str | None = None
    spot: bool = False
    usage: Usage | None = None
    """None while it has no worker, or the cluster cannot be asked."""


@dataclass(frozen=True)
class WorkerGroup:
    """Worker VMs of one kind, which are scaled together."""

    name: str
    size: int
    """The VMs that are wanted."""
    joined: int
    minimum: int | None
    maximum: int | None
    """Both are None unless the group adapts."""
    spot_policy: str
    obstacle: str | None
    """Why VMs are missing."""


@dataclass(frozen=True)
class Details:
    """All that is known of a cluster."""

    cluster: Summary
    nodes: list[Node]
    console_url: str | None
    groups: list[WorkerGroup] = field(default_factory=list)
    utilization: Utilization | None = None
    cost: Cost | None = None
    detached: bool | None = None
    expires: float | None = None
    errors: list[str] = field(default_factory=list)
    note: str = ""
    """Why the cluster could not be asked, which leaves only what the cloud knows."""


@dataclass(frozen=True)
class Preempted:
    """What ``preempt`` has done."""

    cancelled: int
    """Futures."""
    restarted: list[str]
    """Workers. The results that only they held are computed again."""
    still_busy: list[str]
    """Workers with no nanny, whose running tasks go on to their end."""


@dataclass(frozen=True)
class Elsewhere:
    """A cluster in another project or region, as this computer has it on record."""

    name: str
    id: str
    location: dict[str, str]
    """The options for a ``Manager`` that finds it."""


@dataclass(frozen=True)
class LogLine:
    """A line of a VM's log, with no terminal escapes."""

    time: float
    vm: str
    source: str
    """``"system"`` for the boot and the install, or ``"dask"``."""
    error: bool
    """Whether it is part of an error or a traceback."""
    text: str


@dataclass(frozen=True)
class StartedScript:
    """A script that runs on a detached cluster."""

    cluster: Summary
    output: str | None
    """Where its output and status will be stored."""
    keep_output: float
    """For how many seconds the scheduler's VM stays after the script, if nothing is stored."""
    keep_output_cost: float | None
    """What that stay costs, in USD. It is looked up only if there is no ``output``."""
    note: str = ""
    """Why the price could not be looked up."""


@dataclass(frozen=True)
class FailedTask:
    """A task of a batch that has used up its tries."""

    input: str | dict[str, str]
    folder: str
    """Where its output is, under the results."""
    error: str
    last_lines: tuple[str, ...]
    """Of its standard error, or else of its standard output."""


@dataclass(frozen=True)
class BatchStatus:
    """How a batch stands, or how it ended."""

    name: str | None
    """Its cluster's."""
    results: str
    total: int
    succeeded: int
    skipped: int
    """How many of the successes are from earlier runs."""
    failed: int
    running: int
    is_over: bool
    stopped: str | None
    """Why it ended before all its work was done."""
    failures: tuple[FailedTask, ...]
    """The first 100."""
    seconds_left: float | None
    cost: float | None
    """Of this run, in USD. Only a running cluster and ``run_batch`` know it."""
    waiting: str | None
    """How many tasks wait, and why."""

    @property
    def ok(self) -> bool:
        """Whether it is over, and every task has succeeded."""
        return self.is_over and self.succeeded == self.total and not self.stopped


@dataclass(frozen=True)
class Step:
    """One step of a ``SmokeTest``."""

    name: str
    seconds: float
    error: str | None


@dataclass(frozen=True)
class SmokeTest:
    """It holds no secret, account number or address, and so is fit for a bug report."""

    cloud: str
    versions: dict[str, str]
    machines: list[str]
    most_cost: float | None
    """In USD, had its VMs run for as long as they could."""
    steps: list[Step]

    @property
    def passed(self) -> bool:
        """Whether no step has an error."""
        return all(step.error is None for step in self.steps)


@dataclass(frozen=True)
class Subtotal:
    """What some VMs and their disks have cost."""

    cost: float | None
    """In USD, for the hours whose price is known. None if no price is."""
    hours: float
    """Added up over the VMs. Those of a paused VM count, since its disk is billed."""
    unpriced_hours: float
    """Those of ``hours`` that ``cost`` leaves out."""
    is_complete: bool
    """False if a price is unknown, or a cluster went on unseen."""
    clusters: list[str]
    """The ids of the clusters that it counts."""


@dataclass(frozen=True)
class Spend:
    """What the clusters on record on this computer have cost. It is an estimate, not a bill."""

    total: Subtotal
    by_day: dict[str, Subtotal]
    """By ISO date in this computer's time zone, the earliest first."""
    by_name: dict[str, Subtotal]
    """The dearest first. Clusters that were given no name are together under ""."""
    notes: list[str]
    """What the figures leave out, or have had to assume."""
