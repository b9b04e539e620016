"""How a batch stands: from its cluster, and after that from its results."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import time
from concurrent.futures import Future
from typing import cast

from dask_vmprovider import store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent import protocol
from dask_vmprovider.batch.results import Results
from dask_vmprovider.errors import (
    ClusterEndedError,
    ConfigurationError,
    CrashError,
    RecordError,
    UnreachableError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.manage import scripts
from dask_vmprovider.manage.account import Account, remember
from dask_vmprovider.manage.views import BatchStatus, FailedTask
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.session import notices, waits
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.jobs import AnyPath, Job
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.session.mirror import Mirror
from dask_vmprovider.ui import progress as displays
from dask_vmprovider.ui.progress import bar, board

_PAUSE = 5
"""Seconds between two looks at the prices or the storage, and between two saves of the summary."""
_PRICE_SECONDS = 10


def results_of(account: Account, name: str) -> str | None:
    record = store.latest(account.cloud.section, name, live_first=True)
    return record.results if record else None


def get(account: Account, name: str, results: AnyPath | None) -> BatchStatus:
    try:
        with account.watch(name) as session:
            job = _job_of(session)
            return of_job(job, cost_of(session))
    except scripts.GONE as error:
        return _from_results(account, name, results, error)


def wait(
    account: Account, name: str, results: AnyPath | None, timeout: float | str | None
) -> BatchStatus:
    seconds = math.inf if timeout is None else checked("timeout", parse.duration, timeout)
    end = time.monotonic() + seconds
    try:
        with account.watch(name, renews=True) as session:
            job = _job_of(session)
            status = follow(account, job, cast(protocol.BatchProgress, job._progress), end=end)
            remember(session)
            # The cluster may have ended before it was asked again, and its results know better.
            if status.stopped:
                session.check()
            return status
    except scripts.GONE as error:
        gone = error
    with bar.shown(_listener(account)) as show:
        while not (status := _from_results(account, name, results, gone)).is_over:
            show(status.succeeded + status.failed, status.total, line_for(status))
            _check_time(end)
            time.sleep(min(_PAUSE, max(0, end - time.monotonic())))
    return status


def log(account: Account, name: str, results: AnyPath | None) -> str:
    try:
        with account.watch(name) as session:
            job, texts = Job(session), list[str]()
            while any(read := job.read()):
                texts += read
            return "".join(texts)
    except scripts.GONE as error:
        data = Results(_place(account, name, results, error)).read(protocol.BATCH_LOG)
        if data is None:
            error.cause += " Its results have no log."
            raise
        return data.decode(errors="replace")


def follow(
    account: Account,
    job: Job,
    known: protocol.BatchProgress,
    mirror: Mirror | None = None,
    owns: bool = False,
    end: float = math.inf,
) -> BatchStatus:
    """Show the progress until the batch is over. ``owns`` says that it ends with this call."""
    session, written, said, stopped = job._session, "", "", "it was interrupted"
    pricing: Future[float | None] = in_thread(cost_of, session)
    cost, saved = None, -math.inf

    def save() -> None:
        if mirror:
            mirror.write(protocol.BATCH_LOG, [written.encode()])
            mirror.write(protocol.BATCH_SUMMARY, [json.dumps(known, indent=1).encode()])

    try:
        with bar.shown(session.listener if owns else _listener(account)) as show:
            for out, err in job._follow():
                written, said = written + out, (said + err)[-10_000:]
                before, known = known, cast(protocol.BatchProgress, job._progress) or known
                if known["note"] and not before["note"]:
                    notices.warn(known["note"])
                if time.monotonic() - saved > _PAUSE:
                    saved = time.monotonic()
                    save()
                    if pricing.done():
                        cost, pricing = pricing.result(), in_thread(cost_of, session)
                status = _live(session, known, cost)
                show(status.succeeded + status.failed, status.total, line_for(status))
                now = session.snapshot()
                if owns and not known["is_over"] and not waits.joined_vms(now):
                    waits.raise_if_hopeless(now, time.time())
                _check_time(math.inf if job.status is not None else end)
        if not known["is_over"]:
            raise _driver_failure(said)
        if mirror and mirror.unsaved:
            reason = f"the results of {mirror.unsaved:,} tasks could not be saved here"
            known = {**known, "stopped": known["stopped"] or reason}
    except ClusterEndedError as error:
        stopped = error.cause.rstrip(".")
    except VMProviderError as error:
        stopped = error.cause.rstrip(".")
        raise
    finally:
        if not known["is_over"]:
            known = {**known, "is_over": True, "running": 0, "stopped": stopped}
        with contextlib.suppress(VMProviderError):  # it must not hide why the batch ended
            save()
    return _live(session, known, cost)


def await_driver(job: Job) -> None:
    """Until it has written to the results, and so has shown that it can."""
    said = ""
    for _, errors in job._follow():
        if job._progress:
            return
        said += errors
    raise _driver_failure(said)


def _driver_failure(stderr: str) -> VMProviderError:
    return CrashError(
        "The batch could not go on, because its driver on the scheduler's VM failed.",
        "For results in a bucket, the VMs need s3fs or gcsfs, and the right to write there.",
        log=stderr.splitlines()[-5:],
    )


def of_job(job: Job, cost: float | None = None) -> BatchStatus:
    return _live(job._session, cast(protocol.BatchProgress, job._progress), cost)


def view(
    progress: protocol.BatchProgress,
    name: str | None,
    results: str,
    cost: float | None = None,
    waiting: str | None = None,
) -> BatchStatus:
    return BatchStatus(
        name=name,
        results=results,
        total=progress["total"],
        succeeded=progress["succeeded"],
        skipped=progress["skipped"],
        failed=progress["failed"],
        running=progress["running"],
        is_over=progress["is_over"],
        stopped=progress["stopped"],
        failures=tuple(
            FailedTask(each["input"], each["name"], each["error"], tuple(each["last_lines"]))
            for each in progress["failures"]
        ),
        seconds_left=progress["seconds_left"],
        cost=cost,
        waiting=waiting,
    )


def line_for(status: BatchStatus) -> str:
    parts = [f"{status.succeeded:,} of {status.total:,} succeeded", f"{status.failed:,} failed"]
    parts += [f"{status.running:,} running"] * (not status.is_over)
    parts += [dollars(status.cost)] * (status.cost is not None)
    if status.seconds_left and not status.is_over:
        parts.append(f"{board.clock(status.seconds_left)} left")
    return ", ".join(parts) + (f". {status.waiting}" if status.waiting else "")


def cost_of(session: Session) -> float | None:
    try:
        past = Deadline(_PRICE_SECONDS).call(
            session.history().priced, session.provider, session.options
        )
    except VMProviderError:  # a price is not worth failing for
        return None
    return past.cost(time.time()).total


def _live(session: Session, progress: protocol.BatchProgress, cost: float | None) -> BatchStatus:
    record, done = session.record, progress["succeeded"] + progress["failed"]
    queued = 0 if progress["is_over"] else progress["total"] - done - progress["running"]
    waiting = f"{queued:,} wait: {_why_tasks_wait(session)}" if queued > 0 else None
    return view(progress, record.cluster.name, record.results or "", cost, waiting)


def _why_tasks_wait(session: Session) -> str:
    group = session.snapshot().worker_groups[0]
    coming = collections.Counter(str(c.stage) for c in group.wanted if not c.is_working)
    if group.obstacle and len(group.working) < group.target:
        return group.obstacle.summary
    if coming:
        return f"VMs are on their way ({', '.join(f'{n} {s}' for s, n in coming.items())})."
    if group.policy and len(group.working) >= group.policy.maximum:
        return f"the most VMs that are allowed, {group.policy.maximum}, are at work."
    return "another VM would not be worth its boot." if group.working else "there is no VM yet."


def _job_of(session: Session) -> Job:
    if not session.record.results:
        raise ConfigurationError(
            f"{session.record.cluster.name!r} runs no batch.", "Check the name."
        )
    job = Job(session)
    await_driver(job)
    return job


def _place(account: Account, name: str, results: AnyPath | None, gone: VMProviderError) -> str:
    place = os.fspath(results) if results else results_of(account, name)
    if place is None:
        gone.remedy += " For a batch, say where its `results` are."
        raise gone
    return place.rstrip("/") if "://" in place else os.path.abspath(os.path.expanduser(place))


def _from_results(
    account: Account, name: str, results: AnyPath | None, gone: VMProviderError
) -> BatchStatus:
    place = _place(account, name, results, gone)
    # Without the cluster's keys, or a route to it, its batch may still be running.
    is_alive = isinstance(gone, RecordError | UnreachableError) and scripts.is_alive(account, name)
    summary = Results(place).summary()
    if summary is None:
        raise type(gone)(f"{gone.cause} There is no batch at {place}.", gone.remedy)
    if not is_alive and (not summary["is_over"] or summary["stopped"] == protocol.CLUSTER_ENDED):
        summary.update({"is_over": True, "running": 0, "stopped": gone.cause.rstrip(".")})
    return view(summary, name, place)


def _listener(account: Account) -> Listener:
    return displays.for_options(account.options) if "progress" in account.given else Listener()


def _check_time(end: float) -> None:
    if time.monotonic() >= end:
        raise WaitTimeoutError("The batch still runs.", "Wait again.")
