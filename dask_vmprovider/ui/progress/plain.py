"""Progress as silence, and as lines for a log."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.controller.state import Roll

_MOST_LINES = 4


class Progress:
    """Shows nothing."""

    def say(self, line: str) -> None:
        """Something that the user should know."""

    def update(self, roll: Roll) -> None:
        """Called after each tick of the fleet, from its thread."""

    @contextlib.contextmanager
    def waiting(self, roll: Roll) -> Iterator[None]:
        """Spans a call that keeps the user waiting."""
        try:
            yield
        finally:
            self.update(roll)


class PlainProgress(Progress):
    def __init__(self, every_vm: bool = False) -> None:
        self._every_vm = every_vm
        self._shown = 0
        self._born = time.time()

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the stream may have been closed
            print(time.strftime("%H:%M:%S"), printable(line), file=sys.stderr, flush=True)

    def update(self, roll: Roll) -> None:
        for (stage, reason), run in itertools.groupby(self.news(roll), lambda e: e[2:]):
            names = [event.vm for event in run]
            if len(names) > _MOST_LINES and not self._every_vm:
                names = [f"{len(names)} VMs"]
            for name in names:
                self.say(f"{name}: {stage}" + (f" ({reason})" if reason else ""))

    def news(self, roll: Roll) -> list[Event]:
        with roll.lock:
            events, self._shown = roll.history[self._shown :], len(roll.history)
        # What happened before this process attached is no news.
        return [event for event in events if event.time >= self._born]
