"""When a cluster that nobody uses should end."""

from __future__ import annotations

import calendar
import re
import time
from typing import Any, Mapping

from ..protocol import Limits, Overview

LONGEST_SILENCE = 3600
"""Seconds for which a scheduler that gives no answer is taken to be busy, and not hung."""

LIFETIME_REASON = "it reached its max_lifetime"
SCRIPT_REASON = "its script has finished"
SHUTTING_DOWN = "the VM is shutting down"
_TIME = "%Y-%m-%dT%H:%M:%SZ"
_ENDING = re.compile(r"dask-vm: ending: (.+?)(?:, at (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ))?\s*$")


def in_words(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1)):
        amount = round(seconds / length, 1)
        if amount >= 2 or amount == 1 or length == 1:
            return f"{amount:g} {unit}{'' if amount == 1 else 's'}"
    raise AssertionError


def no_client_reason(limit: float) -> str:
    return f"no client was in touch for {in_words(limit)} (no_client_timeout)"


def idle_reason(limit: float) -> str:
    return f"it was idle for {in_words(limit)} (idle_timeout)"


def max_cost_reason(limit: float) -> str:
    return f"it has spent its max_cost of ${limit:g}"


def ending_line(reason: str, at: float) -> str:
    """For the serial console, where a client that comes later may still read it."""
    return f"ending: {reason}, at {time.strftime(_TIME, time.gmtime(at))}"


def ending_in(console: str) -> tuple[str | None, float | None]:
    """Why and when the VM last ended, as far as its console says. Version 1 gave no time."""
    since_start = console.rpartition("dask-vm: starting the scheduler")[2]  # a pause ends it too
    for line in reversed(since_start.splitlines()):
        found = _ENDING.search(line)
        if found:
            return found[1], calendar.timegm(time.strptime(found[2], _TIME)) if found[2] else None
    return None, None


def orphan_limit(limits: Limits, is_paused: bool) -> float:
    """How long a worker outlives its hub. EC2 takes a power-off for a termination."""
    return limits["orphan"] + (limits["boot"] if is_paused else 0)


class Watchdog:
    """Time comes in as an argument, from one monotonic clock."""

    def __init__(self, now: float, saved: Mapping[str, Any]) -> None:
        """``saved`` is what ``dump`` gave before the VM was last stopped, or empty."""
        self._client_seen: float = now - saved.get("no_client", 0)
        self._work_seen: float = now - saved.get("idle", 0)
        self._spending: tuple[float, float, float] = (
            now,
            saved.get("spent", 0),
            saved.get("hourly", 0),
        )
        self._paused_since = now if saved.get("paused") else None
        self._answered = self._asked = now
        self._activity = None
        self._holds_results = False

    @property
    def is_paused(self) -> bool:
        return self._paused_since is not None

    def paused_for(self, now: float) -> float:
        return 0 if self._paused_since is None else now - self._paused_since

    def dump(self, now: float) -> dict[str, Any]:
        return {
            "no_client": now - self._client_seen,
            "idle": now - self._work_seen,
            "spent": self._spent(now),
            "hourly": self._spending[2],
            "paused": self.is_paused,
        }

    def set_paused(self, paused: bool, now: float) -> None:
        if paused != self.is_paused:
            self._paused_since = now if paused else None
            self.saw_client(now)
            self.saw_work(now)

    def saw_spending(self, total: float, hourly: float, now: float) -> None:
        self._spending = now, total, hourly

    def saw_client(self, now: float) -> None:
        self._client_seen = max(self._client_seen, now)

    def saw_work(self, now: float) -> None:
        self._work_seen = now

    def saw_scheduler(self, overview: Overview, now: float) -> None:
        workers = overview["workers"].values()
        if overview["calls"] or any(worker["running"] for worker in workers):
            self.saw_client(now)
            self.saw_work(now)
        if self._activity not in (None, overview["activity"]):
            self.saw_work(now)
        if overview["client_silence"] is not None:
            self.saw_client(now - overview["client_silence"])
        self._activity = overview["activity"]
        self._holds_results = any(worker["results"] for worker in workers)
        self._answered = self._asked = now

    def missed_scheduler(self, is_running: bool, limits: Limits, now: float) -> None:
        """No answer is not idleness, so the timers stand still for a while."""
        if now - self._answered < max(LONGEST_SILENCE, limits["boot"]):
            unseen = now - self._asked
            self._work_seen = min(now, self._work_seen + unseen)
            if is_running:  # then it may have clients, whose heartbeats we cannot see
                self._client_seen = min(now, self._client_seen + unseen)
        self._asked = now

    def reason_to_end(self, limits: Limits, now: float) -> str | None:
        # The VMs are about to be stopped, or have just been started. If not, they are guarded.
        if self.is_paused and self.paused_for(now) < limits["boot"]:
            return None
        if limits["cost"] and self._spent(now) >= limits["cost"]:
            return max_cost_reason(limits["cost"])
        if limits["no_client"] and now - self._client_seen > limits["no_client"]:
            return no_client_reason(limits["no_client"])
        idle = limits["idle_with_results"] if self._holds_results else limits["idle"]
        if idle and now - self._work_seen > idle:
            return idle_reason(idle)
        return None

    def _spent(self, now: float) -> float:
        # With nobody to launch more, the last known rate can only be too high.
        at, total, hourly = self._spending
        return total + hourly * (now - at) / 3600
