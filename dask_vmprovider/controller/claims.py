"""A claim is one wished-for VM, from the moment that it is named until it is deleted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from dask_vmprovider.agent.protocol import NodeState, Overview
from dask_vmprovider.model import VM, Offering, Stage


@dataclass(frozen=True)
class Launch:
    """A batch whose outcome is not known yet. Sending it again is safe."""

    token: str
    group: str
    first: int
    count: int
    offering: Offering
    lifetime: float | None


@dataclass(eq=False)
class Claim:
    name: str
    group: str
    number: int
    attempt: int = 1
    """One more than that of the short-lived VM which it replaces."""
    stage: Stage = Stage.REQUESTED
    launch: Launch | None = None
    offering: Offering | None = None
    vm: VM | None = None
    launched: float | None = None
    joined: float | None = None
    listed: bool = False
    """Whether a listing has ever shown its VM."""
    unlisted: bool = False
    """Whether the latest listing left its VM out."""
    report: NodeState = field(default_factory=NodeState)
    """Its agent's latest report. Each controller has it from the hub."""
    absent_since: float | None = None
    """Since when the scheduler has lacked the workers that had joined."""
    leaving: bool = False
    forced: bool = False
    released: bool = False
    """The user named this very VM to go."""
    preempted: bool = False
    draining_since: float | None = None
    kept_until: float = 0.0
    """It could not be drained, and is not tried again before this."""

    @property
    def is_unsent(self) -> bool:
        return self.vm is None and self.launch is None

    @property
    def is_working(self) -> bool:
        return self.stage is Stage.JOINED and not self.leaving and self.absent_since is None


class Event(NamedTuple):
    """A line of the cluster's history."""

    time: float
    vm: str
    stage: Stage
    reason: str


class Load(NamedTuple):
    """What the scheduler says of one claim's workers, added up."""

    workers: int = 0
    hosts: int = 0
    threads: int = 0
    running: int = 0
    results: int = 0
    bytes: int = 0
    memory_limit: int = 0
    actors: int = 0


_NO_LOAD = Load()


def loads_of(overview: Overview) -> dict[str, Load]:
    loads: dict[str, Load] = {}
    hosts: dict[str, set[str]] = {}
    for worker in overview["workers"].values():
        name = worker["claim"]
        hosts.setdefault(name, set()).add(worker["address"].rpartition(":")[0])
        so_far = loads.get(name, _NO_LOAD)
        loads[name] = Load(
            so_far.workers + 1,
            len(hosts[name]),
            so_far.threads + worker["threads"],
            so_far.running + worker["running"],
            so_far.results + worker["results"],
            so_far.bytes + worker["bytes"],
            so_far.memory_limit + worker["memory_limit"],
            so_far.actors + worker.get("actors", 0),
        )
    return loads


def host_names(claim: Claim) -> dict[str, str]:
    """The private address of each of a claim's hosts, by the name that the hub gives it."""
    if not (claim.vm and claim.vm.private_address):
        return {}
    others = {f"{claim.name}.h{n}": host for n, host in enumerate(claim.vm.hosts) if n}
    return {claim.name: claim.vm.private_address, **others}


def merge_reports(reports: list[NodeState]) -> NodeState:
    """A claim has come as far as its slowest host, and has the troubles of them all."""
    if len(reports) == 1 or not any(reports):
        return reports[0] if reports else {}
    stages: list[str] = list(Stage)
    slowest = min(reports, key=lambda each: stages.index(each.get("stage", Stage.BOOTING)))
    merged: NodeState = {}
    for report in (*reports, slowest):
        merged.update(report)
    if any(each.get("generation") != merged.get("generation") for each in reports):
        merged["generation"] = None
    if batches := merged.get("batches"):
        merged["batches"] = [
            b for b in batches if all(b in each.get("batches", ()) for each in reports)
        ]
    return {**merged, "stage": slowest.get("stage", Stage.BOOTING)}
