"""Where a session's progress goes."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.controller.snapshot import Snapshot

_MOST_LINES = 4

Look = Callable[[], Snapshot]
"""A snapshot is built only for a listener that wants one."""


class Listener:
    """Shows nothing. ``ui.progress`` has the live displays."""

    def say(self, line: str) -> None:
        """Something that the user should know."""

    def update(self, look: Look) -> None:
        """Called after changes, from a background thread."""

    @contextlib.contextmanager
    def waiting(self, look: Look) -> Iterator[None]:
        """Spans a call that keeps the user waiting."""
        try:
            yield
        finally:
            self.update(look)


class PlainListener(Listener):
    """Lines for a log."""

    def __init__(self, every_vm: bool = False) -> None:
        self._every_vm = every_vm
        self._shown = 0
        self._lock = threading.Lock()
        self._born = time.time()

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the stream may have been closed
            print(time.strftime("%H:%M:%S"), printable(line), file=sys.stderr, flush=True)

    def update(self, look: Look) -> None:
        for (stage, reason), run in itertools.groupby(self.news(look), lambda e: e[2:]):
            names = [event.vm for event in run]
            if len(names) > _MOST_LINES and not self._every_vm:
                names = [f"{len(names)} VMs"]
            for name in names:
                self.say(f"{name}: {stage}" + (f" ({reason})" if reason else ""))

    def news(self, look: Look) -> list[Event]:
        with self._lock:
            history = look().history
            events, self._shown = history[self._shown :], len(history)
        # What happened before this process attached is no news.
        return [event for event in events if event.time >= self._born]
