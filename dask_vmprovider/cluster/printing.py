"""A worker plugin that passes on what tasks print. It travels by value, and so needs only Dask."""

from __future__ import annotations

import sys
import threading
from typing import Any, TextIO

from distributed import WorkerPlugin

TOPIC = "dask-vm-print"
_LONGEST = 1 << 16


class _Tee:
    """Whole lines, so that those of calls that run at once do not mix."""

    def __init__(self, name: str, worker: Any) -> None:
        self._name = name
        self._stream: TextIO = getattr(sys, name)
        self._worker = worker
        self._unsent: dict[int, str] = {}

    def write(self, text: str) -> int:
        count, thread = self._stream.write(text), threading.get_ident()
        if thread != self._worker.thread_id:  # Dask's own words are in the logs
            self._unsent[thread] = self._unsent.get(thread, "") + text
            if "\n" in text or "\r" in text or len(self._unsent.get(thread, "")) > _LONGEST:
                self.send(thread)
        return count

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._stream.flush()
        self.send(threading.get_ident())

    def send(self, thread: int) -> None:
        if text := self._unsent.pop(thread, ""):
            self._worker.log_event(TOPIC, [self._name, text.encode(errors="replace").decode()])

    def send_finished(self) -> None:
        for thread in self._unsent.copy().keys() - self._worker.active_threads.copy().keys():
            self.send(thread)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class ForwardPrints(WorkerPlugin):
    name = TOPIC

    def setup(self, worker: Any) -> None:
        self._tees = _Tee("stdout", worker), _Tee("stderr", worker)
        sys.stdout, sys.stderr = self._tees

    def transition(self, *_: Any, **__: Any) -> None:
        for tee in self._tees:
            tee.send_finished()


def show(event: tuple[float, tuple[str, str]]) -> None:
    name, text = event[1]
    print(text, end="", file=sys.stderr if name == "stderr" else sys.stdout, flush=True)
