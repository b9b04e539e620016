"""Waiting for workers, and saying why they are missing."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.controller.loop import ControlLoop
from dask_vmprovider.controller.snapshot import GroupStatus, Snapshot
from dask_vmprovider.errors import (
    BudgetError,
    CredentialsError,
    QuotaError,
    VMProviderError,
    WaitTimeoutError,
)

_QUOTA_LAG = 120.0


def joined_vms(now: Snapshot) -> int:
    return sum(len(group.working) for group in now.worker_groups)


def joined_workers(now: Snapshot) -> int:
    """Worker processes, as Dask counts them, but for those on their way out."""
    staying = (c for c in now.claims.values() if c.is_working and c.name in now.loads)
    return sum(now.loads[claim.name].workers for claim in staying)


def for_workers(
    control: ControlLoop,
    count: Callable[[Snapshot], int],
    wanted: int,
    timeout: float,
    shortfall: tuple[int, QuotaError] | None = None,
) -> None:
    """Raise as soon as ``wanted`` cannot be reached, or after ``timeout``.

    ``shortfall`` is the size to which the start was cut, and why.
    """

    def has_enough(now: Snapshot) -> bool:
        control.raise_refusal()
        if count(now) >= wanted:
            return True
        if not now.status.open_commands:  # one of them may remove the obstacle
            raise_if_hopeless(now, control.clock.now().wall)
            groups = now.worker_groups
            is_as_started = shortfall and [(g.target, g.policy) for g in groups] == [
                (shortfall[0], None)
            ]
            if shortfall and is_as_started and not _short_groups(now):
                raise copy.copy(shortfall[1])
        return False

    if not control.wait_for(has_enough, timeout):
        now = control.snapshot()
        raise _timed_out(_short_groups(now), count(now), wanted, timeout)


def raise_if_hopeless(now: Snapshot, time: float) -> None:
    """Raise the obstacle if workers are missing and none of them can come."""
    short = _short_groups(now)
    if short and all(_is_hopeless(group, _frees_quota(now, time)) for group in short):
        assert short[0].obstacle
        raise copy.copy(short[0].obstacle) from short[0].obstacle.__cause__


def _short_groups(now: Snapshot) -> list[GroupStatus]:
    return [group for group in now.worker_groups if len(group.working) < group.target]


def _frees_quota(now: Snapshot, time: float) -> bool:
    """Whether a VM of ours is going, or went so lately that the cloud may still count it."""
    has_just_gone = any(each.end and time - each.end < _QUOTA_LAG for each in now.billing)
    return has_just_gone or bool(now.deletions) or any(c.leaving for c in now.claims.values())


def _is_hopeless(group: GroupStatus, frees_quota: bool) -> bool:
    on_their_way = any(not claim.is_unsent and not claim.is_working for claim in group.wanted)
    if group.blocked:
        return not (on_their_way and group.working)
    if isinstance(group.obstacle, QuotaError):
        return not (on_their_way or frees_quota)
    return isinstance(group.obstacle, CredentialsError | BudgetError) and not on_their_way


def _timed_out(short: list[GroupStatus], have: int, wanted: int, timeout: float) -> VMProviderError:
    cause = f"Only {have} of {wanted} workers joined within {in_words(timeout)}."
    if not short:
        return WaitTimeoutError(f"{cause} No more were asked for.", "Call scale() first.")
    waiting = [claim for group in short for claim in group.wanted if not claim.is_working]
    stages = collections.Counter(claim.stage for claim in waiting)
    cause += f" The others are: {', '.join(f'{n} {stage}' for stage, n in stages.items())}."
    obstacle = next((group.obstacle for group in short if group.obstacle), None)
    if obstacle is None:
        names = ", ".join(claim.name for claim in waiting[:3])
        return WaitTimeoutError(cause, f"Allow more time, or see get_logs() for {names}.")
    error = WaitTimeoutError(f"{cause} {obstacle.summary}", log=obstacle.log)
    error.__cause__ = obstacle
    return error
