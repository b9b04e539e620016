"""A VM's worker processes, each of which ends and is started again by itself."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Callable

from .process import DaskProcess

_LONGEST_PAUSE = 60.0
"""Before a worker that keeps crashing is started again. One that lives this long has recovered."""


@dataclass
class _Slot:
    process: DaskProcess | None = None
    started_at: float = 0.0
    due_at: float = 0.0
    pause: float = 0.0


def has_crashed(process: DaskProcess) -> bool:
    """Whether a process that has exited did not start, or did not close in good order."""
    return bool(process.status) or process.ready is None


class Workers:
    """Thread-safe, since the VM may end while its workers are being started."""

    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    @property
    def processes(self) -> list[DaskProcess]:
        with self._lock:
            return [slot.process for slot in self._slots.values() if slot.process]

    @property
    def running(self) -> int:
        """How many have joined the scheduler, and have not exited."""
        return sum(each.ready is not None and each.status is None for each in self.processes)

    def take_exited(self) -> list[DaskProcess]:
        exited, now = [], time.monotonic()
        with self._lock:
            for slot in self._slots.values():
                if slot.process is None or slot.process.status is None:
                    continue
                if now - slot.started_at > _LONGEST_PAUSE:
                    slot.pause = 0
                doubled = min(max(1, 2 * slot.pause), _LONGEST_PAUSE)
                slot.pause = doubled if has_crashed(slot.process) else 0
                slot.due_at = now + slot.pause
                exited.append(slot.process)
                slot.process = None
        return exited

    def start_missing(self, count: int, spawn: Callable[[int], DaskProcess]) -> None:
        """``spawn`` gets the worker's index, which decides its name, its cores and its GPUs."""
        for index in range(count):
            with self._lock:
                slot, now = self._slots.setdefault(index, _Slot()), time.monotonic()
                if slot.process is None and now >= slot.due_at and not self._is_closed:
                    slot.process, slot.started_at = spawn(index), now

    def stop(self, for_good: bool = False) -> None:
        with self._lock:
            self._is_closed |= for_good
            processes = [slot.process for slot in self._slots.values() if slot.process]
            self._slots = {}
        for process in processes:
            process.ask_to_stop()
        for process in processes:
            process.stop()
