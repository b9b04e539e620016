"""A time limit that also holds while a cloud's API hangs."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dask_vmprovider._support.clock import SYSTEM_CLOCK, Clock
from dask_vmprovider.errors import TransientError, VMProviderError

P = ParamSpec("P")
T = TypeVar("T")

GRACE = 5.0
"""Seconds past a deadline in which calls may still finish."""


class Deadline:
    def __init__(self, seconds: float, clock: Clock = SYSTEM_CLOCK, option: str = "") -> None:
        """``option`` names the setting that the time comes from."""
        self.clock = clock
        self._at = clock.now().monotonic + seconds
        self._limit = f"{seconds:g} s ({option})" if option else f"{seconds:g} s"

    @property
    def left(self) -> float:
        return max(0, self._at - self.clock.now().monotonic)

    @property
    def has_passed(self) -> bool:
        return not self.left

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the cloud. With no answer in time the outcome is unknown: ``TransientError``."""
        seconds = self._at + GRACE - self.clock.now().monotonic
        try:
            if seconds > 0:
                return self.clock.run_within(seconds, lambda: function(*args, **kwargs))
        except TimeoutError as error:
            if isinstance(error, VMProviderError):
                raise
        raise TransientError(
            f"The cloud did not answer within {self._limit}.",
            "Check this computer's connection, and the cloud's status page.",
        )
