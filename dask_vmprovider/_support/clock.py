"""Time, and the threads that wait for it, as an object that a simulation can replace."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple, TypeVar

from dask_vmprovider._support.threads import in_thread

T = TypeVar("T")


class Instant(NamedTuple):
    """One moment by two clocks. The monotonic one stops while a laptop sleeps."""

    wall: float
    monotonic: float

    def since(self, earlier: Instant) -> float:
        """By whichever clock has gone further, so neither sleep nor a reset hides any time."""
        return max(self.wall - earlier.wall, self.monotonic - earlier.monotonic)


class Clock:
    def now(self) -> Instant:
        return Instant(time.time(), time.monotonic())

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start_thread(self, call: Callable[[], None], name: str | None = None) -> None:
        threading.Thread(target=call, name=name, daemon=True).start()

    def condition(self) -> threading.Condition:
        return threading.Condition()

    def wait(self, condition: threading.Condition, seconds: float) -> None:
        condition.wait(seconds)

    def run_within(self, seconds: float, call: Callable[[], T]) -> T:
        """Raise ``TimeoutError`` if it takes longer. The call then goes on unheeded."""
        try:
            future = in_thread(call)
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            return call()
        if not futures.wait([future], seconds).done:
            raise TimeoutError
        return future.result()


SYSTEM_CLOCK = Clock()
