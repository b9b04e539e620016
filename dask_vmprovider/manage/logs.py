"""The logs of a cluster's VMs, once or as they come."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Self

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.controller.endings import Ending
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError, UnreachableError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import LogLine
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import last_logs, logs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.endings import heard_by

_LATEST = 120
"""Seconds by which a VM's lines may reach the hub after another's, clock skew included."""


class LogStream:
    """Log lines, oldest first. Go through them once, with ``for`` or ``async for``.

    A stream that follows holds a connection until the cluster ends. To stop sooner, use it in a
    ``with`` block or close it.
    """

    def __init__(
        self,
        batches: Iterator[list[LogLine]],
        release: Callable[[], None],
        ending: Callable[[], Ending | None],
    ) -> None:
        self._batches = batches
        self._release = release
        self._ending = ending

    @property
    def ending(self) -> Ending | None:
        """When and why the cluster has ended, if it has."""
        return self._ending()

    def __iter__(self) -> Iterator[LogLine]:
        with self:
            for batch in self._batches:
                yield from batch

    async def __aiter__(self) -> AsyncIterator[LogLine]:
        def next_batch() -> list[LogLine] | None:
            return next(self._batches, None)

        with self:
            while (batch := await asyncio.wrap_future(in_thread(next_batch))) is not None:
                for line in batch:
                    yield line

    def close(self) -> None:
        """Stop following. A loop over the stream ends, in another thread too."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    account: Account,
    name: str,
    follow: bool,
    nodes: str | Iterable[str],
    source: str | None,
    since: logs.Moment,
    until: logs.Moment,
    errors_only: bool,
) -> LogStream:
    if follow and until is not None:
        raise ConfigurationError("Logs that are followed have no end.", "Drop follow or until.")
    wanted = checked("nodes", parse.names, nodes)
    first, last = logs.moment(since, "since"), logs.moment(until, "until")
    seen: dict[str, float] = {}

    def news() -> list[LogLine]:
        names = logs.choose(reader.vms, not wanted, wanted or True)
        recent = max(seen.values(), default=0) - _LATEST
        asks = ([n for n in names if n not in seen], first), ([*seen], recent)
        lines = [
            LogLine(*line)
            for some, start in asks
            if some
            for line in reader.read(some, source, start, last, errors_only)
            if line.time > seen.get(line.vm, 0)
        ]
        seen.update({line.vm: line.time for line in lines})
        return sorted(lines, key=lambda line: line.time)

    with contextlib.ExitStack() as held:
        session, ending = None, None
        try:
            session = held.enter_context(account.watch(name))
            session.check_running()
            reader = logs.Reader(session.record, session)
        except ClusterEndedError as error:
            record, ending = account.ended(name, error)
            if not last_logs.read(record):
                error.cause += " This computer has none of its logs."
                raise
            session, reader = None, logs.Reader(record)
        at = reader.find(wanted)
        wanted = tuple(at.get(each, each) for each in wanted)
        so_far = news()
        if follow and session:
            batches = _following(session, so_far, news)
            return LogStream(batches, held.pop_all().close, functools.partial(heard_by, session))
    return LogStream(iter([so_far]), held.close, lambda: ending)


def _following(
    session: Session, so_far: list[LogLine], news: Callable[[], list[LogLine]]
) -> Iterator[list[LogLine]]:
    yield so_far
    while True:
        try:
            session.sleep(1)
            yield news()
        except UnreachableError:
            continue  # the controller finds out whether it has ended
        except ClusterEndedError:
            return
