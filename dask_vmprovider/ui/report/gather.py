"""From a live cluster, or from what its record kept, to a report."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dask_vmprovider import clouds
from dask_vmprovider.controller.endings import of_error, sentence
from dask_vmprovider.model import SCHEDULER, Stage
from dask_vmprovider.placement import cost
from dask_vmprovider.session import endings
from dask_vmprovider.session.history import History, last_seen
from dask_vmprovider.session.logs import group_of
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.ui.report.document import Report
from dask_vmprovider.ui.report.model import Change, Life, Sample

if TYPE_CHECKING:
    from dask_vmprovider.options.cluster import Options
    from dask_vmprovider.provider import Provider
    from dask_vmprovider.session.core import Session
    from dask_vmprovider.store import Record

_CLUSTER_STATES = {Stage.JOINED: "running", Stage.PAUSED: "paused", Stage.DELETED: "ended"}


def of_session(session: Session) -> Report:
    """Blocks, since it asks the scheduler and may ask the cloud for prices."""
    over = session.control.ended
    if not over:
        session.collect_work(timeout=10)
    is_detached = session.phase is Phase.DETACHED
    ended = sentence(of_error(over, time.time())) if over and not is_detached else None
    history = session.history().priced(session.provider, session.options)
    return _build(session.record, history, ended, None if over else time.time())


def of_record(record: Record, provider: Provider, options: Options, ended: str | None) -> Report:
    """For a cluster that cannot be asked any more."""
    return _build(record, History.decode(record.past).priced(provider, options), ended, None)


def history_of(record: Record, past: History, ended: str | None) -> list[Change]:
    """The VMs' states and, drawn from the scheduler's, the cluster's own."""
    changes = [Change(record.created, None, "starting", "")]
    state = "starting"
    for at, vm, stage, reason in past.events:
        changes.append(Change(at, vm, str(stage), reason))
        new = _CLUSTER_STATES.get(stage, "starting")
        if group_of(vm) == SCHEDULER and new not in (state, "ended"):
            state = new
            changes.append(Change(at, None, state, reason))
    if ended:
        changes.append(Change(_last_seen(record, past), None, "ended", ended))
    return changes


def _last_seen(record: Record, past: History) -> float:
    """Its end, if that is known."""
    ending = endings.on_record(record)
    return max(last_seen(record, past), (ending and ending.time) or 0)


def _build(record: Record, past: History, ended: str | None, now: float | None) -> Report:
    until = now or _last_seen(record, past)
    spent = past.cost(until)
    return Report(
        name=record.cluster.name,
        id=record.cluster.id,
        cloud=clouds.name_of(record.cloud),
        location=dict(record.location),
        created=record.created,
        until=until,
        ended=ended,
        is_complete=now is not None or past.is_whole,
        cost=cost.Cost(0.0, spent.total) if ended else spent,
        vms=list(_lives(past, until)),
        history=history_of(record, past, ended),
        errors=[error.summary for error in past.errors],
        computations=past.work.get("computations", []),
        tasks=past.work.get("tasks", []),
        exceptions=past.work.get("exceptions", []),
        events=past.work.get("events", []),
        samples=[Sample(*row) for row in past.work.get("samples", [])],
    )


def _lives(past: History, until: float) -> Iterator[Life]:
    by_vm: dict[str, list[cost.BillingInterval]] = {event.vm: [] for event in past.events}
    for interval in past.billing:
        by_vm.setdefault(interval.vm, []).append(interval)
    for name, intervals in by_vm.items():
        seconds = sum(max(0, (each.end or until) - each.start) for each in intervals)
        machine = str(intervals[-1].offering) if intervals else ""
        yield Life(name, group_of(name), machine, seconds / 3600, past.cost(until, intervals).total)
