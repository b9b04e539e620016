"""Telling the hub of a VM's troubles."""

from __future__ import annotations

import threading
import time
import uuid
from typing import Any, cast

from . import trouble
from .exits import Exit, explain
from .journal import Journal
from .link import Link
from .protocol import Death, Trouble
from .steps import Failure

_TROUBLE_PAUSE = 60
_MOST_DEATHS = 16
"""In a report. Several of a VM's workers may die between two."""
_LONGEST_LINE = 300
"""Of a death's tail, so that a report stays within what the hub takes."""


class ProcessFailure(Failure):
    """A process has ended, and nobody had asked it to."""

    def __init__(self, role: str, ended: Exit) -> None:
        found = explain(role, ended)
        tail = [line for line in found.tail if line]
        super().__init__(found.kind, found.cause, found.remedy, tail)
        self.ended = ended


class Reporter:
    """Thread-safe, since each process's log has a thread of its own."""

    def __init__(self, link: Link, journal: Journal) -> None:
        self._link = link
        self._journal = journal
        self._last_told: dict[str, float] = {}
        self._deaths: list[Trouble] = []
        self._lock = threading.Lock()

    def describe(self, failure: Failure) -> Trouble:
        described: Trouble = {
            "kind": failure.kind,
            "cause": self._journal.mask(failure.cause),
            "remedy": self._journal.mask(failure.remedy),
            "tail": [self._journal.mask(line) for line in failure.tail] or self._journal.tail(),
        }
        if not (isinstance(failure, ProcessFailure) and failure.ended.address):
            return described
        death: dict[str, Any] = {
            **described,
            "tail": [self._journal.mask(line)[:_LONGEST_LINE] for line in failure.tail],
            "id": uuid.uuid4().hex,
            "address": failure.ended.address,
            "status": failure.ended.status,
        }
        return cast(Death, death)

    def log(self, line: str) -> None:
        """Take a line from one of Dask's processes."""
        self._journal.dask(line)
        found = trouble.in_line(line)
        if found:
            self._tell_trouble(found)

    def worker_ended(self, ended: Exit) -> None:
        """After a status of 0, only the scheduler knows whether the worker closed in good order."""
        failure = ProcessFailure("worker", ended)
        described = self.describe(failure)
        if ended.status or not ended.started:
            self._journal.system(failure.cause, error=True)
        if "id" in described:
            with self._lock:
                self._deaths = [*self._deaths, described][-_MOST_DEATHS:]
                self._link.tell(deaths=self._deaths)
        elif ended.status or not ended.started:
            self._tell_trouble(failure)

    def _tell_trouble(self, found: Failure) -> None:
        with self._lock:
            now = time.time()
            if now - self._last_told.get(found.kind, 0) > _TROUBLE_PAUSE:
                self._last_told[found.kind] = now
                self._link.tell(trouble={**self.describe(found), "at": now})
