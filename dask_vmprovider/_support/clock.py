"""Time, as an object that a simulation can replace."""

from __future__ import annotations

import time
from typing import NamedTuple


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


SYSTEM_CLOCK = Clock()
