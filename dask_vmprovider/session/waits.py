"""Waiting for workers, and saying why they are missing."""

from __future__ import annotations

import collections
import copy
import time
from collections.abc import Callable

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.controller.state import Pool, Roll
from dask_vmprovider.errors import (
    BudgetError,
    CredentialsError,
    QuotaError,
    VMProviderError,
    WaitTimeoutError,
)


def joined_vms(roll: Roll) -> int:
    return sum(len(pool.working) for pool in roll.worker_pools)


def joined_workers(roll: Roll) -> int:
    """Worker processes, as Dask counts them, but for those on their way out."""
    staying = (c for c in roll.claims() if c.is_working and c.name in roll.loads)
    return sum(roll.loads[claim.name].workers for claim in staying)


def wait(
    roll: Roll,
    count: Callable[[Roll], int],
    wanted: int,
    timeout: float,
    pause: Callable[[float], None],
) -> None:
    """Raise as soon as ``wanted`` cannot be reached, or after ``timeout``."""
    deadline = time.monotonic() + timeout
    while True:
        pause(0)
        with roll.lock:
            have = count(roll)
            if have >= wanted:
                return
            raise_if_hopeless(roll)
            if time.monotonic() > deadline:
                raise _timed_out(_short_pools(roll), have, wanted, timeout)
        pause(0.1)


def raise_if_hopeless(roll: Roll) -> None:
    """Raise the obstacle if workers are missing and none of them can come."""
    with roll.lock:
        short = _short_pools(roll)
        if short and all(_is_hopeless(pool) for pool in short):
            assert short[0].obstacle
            raise copy.copy(short[0].obstacle) from short[0].obstacle.__cause__


def _short_pools(roll: Roll) -> list[Pool]:
    return [pool for pool in roll.worker_pools if len(pool.working) < pool.target]


def _is_hopeless(pool: Pool) -> bool:
    on_their_way = any(not claim.is_unsent and not claim.is_working for claim in pool.wanted)
    if pool.blocked:
        return not (on_their_way and pool.working)
    # Quota comes back as VMs are deleted, but not if the group has none to begin with.
    has_vms = any(claim.vm for claim in pool.claims.values())
    if isinstance(pool.obstacle, QuotaError):
        return not has_vms and not on_their_way
    return isinstance(pool.obstacle, CredentialsError | BudgetError) and not on_their_way


def _timed_out(short: list[Pool], have: int, wanted: int, timeout: float) -> VMProviderError:
    cause = f"Only {have} of {wanted} workers joined within {in_words(timeout)}."
    if not short:
        return WaitTimeoutError(f"{cause} No more were asked for.", "Call scale() first.")
    waiting = [claim for pool in short for claim in pool.wanted if not claim.is_working]
    stages = collections.Counter(claim.stage for claim in waiting)
    cause += f" The others are: {', '.join(f'{n} {stage}' for stage, n in stages.items())}."
    obstacle = next((pool.obstacle for pool in short if pool.obstacle), None)
    if obstacle is None:
        names = ", ".join(claim.name for claim in waiting[:3])
        return WaitTimeoutError(cause, f"Allow more time, or see get_logs() for {names}.")
    error = WaitTimeoutError(f"{cause} {obstacle.summary}", log=obstacle.log)
    error.__cause__ = obstacle
    return error
