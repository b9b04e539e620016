"""What every live display shows: a row for each VM, or for each stage of a large group."""

from __future__ import annotations

import time
from typing import NamedTuple

from dask_vmprovider.controller.snapshot import ClaimStatus, Snapshot
from dask_vmprovider.model import Stage

_MOST_ROWS = 8
STEPS = (Stage.REQUESTED, Stage.BOOTING, Stage.INSTALLING, Stage.STARTING, Stage.JOINED)
COLOURS: dict[str, str] = {
    Stage.REQUESTED: "#9aa0a6",
    Stage.BOOTING: "#e0a800",
    Stage.INSTALLING: "#e37400",
    Stage.STARTING: "#12a4b8",
    Stage.JOINED: "#1e8e3e",
    Stage.DRAINING: "#a142f4",
    Stage.PAUSED: "#7986cb",
}


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


class Row(NamedTuple):
    vms: str
    stage: Stage
    machine: str
    seconds: float | None
    """From its launch until it joined, or until now."""

    @property
    def steps_done(self) -> int:
        return STEPS.index(self.stage) + 1 if self.stage in STEPS else len(STEPS)

    @property
    def percent_done(self) -> int:
        return 100 * self.steps_done // len(STEPS)

    @property
    def colour(self) -> str:
        return COLOURS.get(self.stage, "inherit")

    @property
    def clock(self) -> str:
        return "" if self.seconds is None else clock(self.seconds)


def rows(now: Snapshot) -> list[Row]:
    found = []
    for name, group in now.groups.items():
        if len(group.claims) <= _MOST_ROWS:
            found += [_row(f"{name}-{claim.number}", claim) for claim in group.claims]
            continue
        for stage in Stage:
            if alike := [claim for claim in group.claims if claim.stage is stage]:
                found.append(_row(f"{len(alike)} x {name}", alike[0]))
    return found


def headline(now: Snapshot) -> str:
    groups = now.worker_groups
    joined, wanted = sum(len(g.working) for g in groups), sum(g.target for g in groups)
    return f"{joined} of {wanted} worker VMs joined"


def _row(label: str, claim: ClaimStatus) -> Row:
    seconds = (claim.joined or time.time()) - claim.launched if claim.launched else None
    return Row(label, claim.stage, str(claim.offering or ""), seconds)
