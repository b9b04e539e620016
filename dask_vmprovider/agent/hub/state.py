"""What the hub knows, and what each request does to it."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Callable

from ..process import DaskProcess
from ..protocol import (
    Manifest,
    NodeState,
    Overview,
    Poll,
    PollReply,
    Report,
    ReportReply,
    RosterEntry,
    SchedulerRequest,
)
from ..wire import Refused, write_atomically
from .deaths import Deaths
from .jobs import Jobs
from .lease import Lease
from .logs import Logs
from .watchdog import SCRIPT_REASON, Watchdog

_LARGEST_STATE = 100_000
_SILENT_AFTER = 4  # missed reports
_SAVE_SECONDS = 5
_MOST_FOR_BYTECODE = 50
"""More VMs would wait longer for their turn at the hub than they take to compile."""


def _claim(host: str) -> str:
    return host.partition(".")[0]


class Hub:
    def __init__(
        self,
        home: Path,
        scheduler: Callable[[], DaskProcess | None],
        jobs: Jobs,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.jobs = jobs
        self._clock = clock
        self._lease = Lease(home / "board.jsonl")
        self._winding_down = False
        self.home = home
        self.blobs = home / "blobs"
        self.logs = Logs()
        self.last_upload = 0.0
        self.scheduler_up = threading.Event()
        self._scheduler = scheduler
        self._deaths = Deaths(self._dask, jobs.tell)
        self._incarnation = uuid.uuid4().hex
        self._manifest: Manifest = self._load("manifest.json")
        self._roster: dict[str, RosterEntry] = {}
        self._names_at: dict[str, list[str]] = {}
        self._credentials = None
        self._reports: dict[str, tuple[int, NodeState]] = {}
        self._heard: dict[str, float] = {}
        self._serial = 0
        self._draining: set[str] = set()
        self._noticed: set[str] = set()
        self._watchdog = Watchdog(clock(), self._load("watchdog.json"))
        self._last_save = clock()
        self._last_look = 0.0
        self._ended: str | None = None
        self._lock = threading.Lock()
        self._polling = threading.Lock()
        self._set_roster(self._load("roster.json"))

    # For VMs. ``address`` is None for the scheduler's own.

    @functools.cached_property
    def agent(self) -> bytes:
        return (self.home / "agent.zip").read_bytes()

    def knows(self, address: str) -> bool:
        return address in self._names_at

    def report(self, address: str | None, message: Report) -> ReportReply:
        name, group = self._identify(address, message["name"])
        state = message["state"].copy()
        if len(json.dumps(state)) > _LARGEST_STATE:
            raise Refused(413, "the report is too large")
        self.logs.add(name, message["lines"])
        state = self._deaths.complete(name, state)
        with self._lock:
            self._heard[name] = self._clock()
            if name not in self._reports or self._reports[name][1] != state:
                self._serial += 1
                self._reports[name] = self._serial, state
            if "notice" in state:
                self._noticed = self._noticed | {_claim(name)}
        is_needed = _claim(name) not in self._draining and _claim(name) not in self._noticed
        return {
            "name": name,
            "group": group,
            "version": self._manifest["version"],
            "wanted": is_needed and bool(self._dask()),
            "is_early": is_needed and not self.scheduler_up.is_set(),
            "paused": self._watchdog.is_paused,
            "ended": self._ended,
            "credentials": self._credentials,
            "interval": self._interval,
        }

    def manifest(self, address: str | None) -> Manifest:
        if address is None:
            return self._manifest
        tls = {role: keys for role, keys in self._manifest["tls"].items() if role == "worker"}
        manifest: Manifest = {**self._manifest, "tls": tls, "scheduler": {}, "controller": {}}
        if len(self._roster) > _MOST_FOR_BYTECODE:
            manifest.pop("bytecode", None)
        return manifest

    # For the client.

    def missing_blobs(self, digests: list[str]) -> list[str]:
        return [digest for digest in digests if not (self.blobs / digest).exists()]

    def update_manifest(self, changes: Manifest) -> None:
        if self.missing_blobs(list(changes.get("files", {}).values())):
            raise Refused(409, "the manifest names files that were not sent")
        with self._lock:
            old = self._manifest
            manifest: Manifest = {
                **old,
                **changes,
                "version": uuid.uuid4().hex,
                "groups": {**old.get("groups", {}), **changes.get("groups", {})},
                "overrides": {**old.get("overrides", {}), **changes.get("overrides", {})},
            }
            scripts = {**old.get("script_files", {}), **changes.get("script_files", {})}
            manifest["script_files"] = {name: file for name, file in scripts.items() if file}
            write_atomically(self.home / "manifest.json", json.dumps(manifest))
            self._watchdog.saw_client(self._clock())
            self._watchdog.saw_work(self._clock())
            self._manifest = manifest

    def set_credentials(self, credentials: Any) -> None:
        self._credentials = credentials  # never on disk

    def poll(self, message: Poll) -> PollReply:
        """Take a controller's news if it leads, and give it what has changed since its cursor."""
        now = self._clock()
        incarnation, seen, read = message["cursor"] or (None, 0, None)
        is_new = incarnation != self._incarnation
        seen, read = (0, None) if is_new else (seen, read)
        with self._polling:
            control = self._lease.visit(message, read, now)
            if message["is_client"]:
                self._watchdog.saw_client(now)
            if control["accepted"]:
                self._obey(message, now)
        with self._lock:
            cursor = self._incarnation, self._serial, control["serial"]
            reports = {k: state for k, (serial, state) in self._reports.items() if serial > seen}
            limit = now - _SILENT_AFTER * self._interval
            silent = {name: now - at for name, at in self._heard.items() if at < limit}
        ended = self._ended
        return {
            **control,
            "cursor": cursor,
            "is_new": is_new,
            "reports": reports,
            "silent": silent,
            "overview": self._look(),
            "ended": ended,
            "paused_for": self._watchdog.paused_for(now),
        }

    def end(self, reason: str) -> None:
        self._lease.is_closed = True
        self._ended = self._ended or reason

    def ask_scheduler(self, message: SchedulerRequest) -> Any:
        scheduler = self._dask()
        if scheduler is None:
            raise Refused(503, "the scheduler is not running")
        return scheduler.ask(message["operation"], message["arguments"], timeout=20)

    def port_of(self, service: str) -> tuple[str, int]:
        if service == "notebook" and (jupyter := self.jobs.notebook_port()):
            return "127.0.0.1", jupyter
        scheduler = self._dask()
        if not scheduler or not scheduler.ready or service not in scheduler.ready["services"]:
            raise Refused(404, f"no {service} is running")
        host, port = scheduler.ready["services"][service]
        return host, port

    # For the agent of this VM.

    def reason_to_end(self) -> str | None:
        if self._clock() - self._last_look > 1:
            self._look()
        if self._clock() - self._last_save > _SAVE_SECONDS:
            self._save_watchdog()
        left = self.jobs.time_left()
        if self._ended or left == 0:
            return self._ended or SCRIPT_REASON
        if left and not self._winding_down:
            self._winding_down = True
            self._lease.add_order({"id": "wind-down", "verb": "wind_down", "arguments": {}})
        if left or self.jobs.are_busy:
            self._watchdog.saw_client(self._clock())
            self._watchdog.saw_work(self._clock())
        return self._watchdog.reason_to_end(self._manifest["limits"], self._clock())

    def announce_end(self, reason: str) -> None:
        """Stay just long enough for the workers to hear why, and a client to save the logs."""
        self.end(reason)
        time.sleep(2 * self._interval + 1)

    @property
    def _interval(self) -> float:
        """Seconds between a VM's reports: about 200 a second in all, at most."""
        return max(1, len(self._roster) // 200)

    def _obey(self, message: Poll, now: float) -> None:
        before = self._watchdog.dump(now)
        if message["starting"]:
            self._watchdog.saw_work(now)
        if message["spending"]:
            total, hourly = message["spending"]
            self._watchdog.saw_spending(total or 0, hourly or 0, now)
        if message["roster"] is not None:
            self._save("roster.json", message["roster"])
            self._set_roster(message["roster"])
        self._draining = set(message["draining"])
        self._watchdog.set_paused(message["paused"], now)
        after = self._watchdog.dump(now)
        if any(before[key] != after[key] for key in ("paused", "hourly")):
            self._save_watchdog()

    def _leaving(self) -> set[str]:
        return self._draining | self._noticed

    def _dask(self) -> DaskProcess | None:
        scheduler = self._scheduler()
        running = scheduler and scheduler.ready is not None and scheduler.status is None
        return scheduler if running else None

    def _look(self) -> Overview | None:
        """The scheduler's view, or None if it gives none. Also tells it which VMs must go."""
        scheduler = self._dask()
        overview: Overview | None = None
        self._last_look = self._clock()
        if scheduler:
            with contextlib.suppress(OSError):
                overview = scheduler.ask("overview", {"leaving": list(self._leaving())}, timeout=2)
        now = self._clock()
        if overview:
            self._watchdog.saw_scheduler(overview, now)
            if overview["demand"] and not overview["workers"] and self._has_booting_vm(now):
                self._watchdog.saw_work(now)
        elif self._manifest:
            self._watchdog.missed_scheduler(bool(scheduler), self._manifest["limits"], now)
        return overview

    def _has_booting_vm(self, now: float) -> bool:
        """The leader knows best whether work waits for a VM, but there may be no leader."""
        with self._lock:
            return any(
                state["stage"] != "joined"
                and "failure" not in state
                and now - self._heard[name] < _SILENT_AFTER * self._interval
                for name, (_, state) in self._reports.items()
            )

    def _identify(self, address: str | None, claimed: str | None) -> tuple[str, str]:
        if not self._manifest:
            raise Refused(503, "the bundle has not arrived")
        if address is None:
            return self._manifest["scheduler"]["name"], "scheduler"
        # A VM is known by its address. Only where VMs share one do they have to say their name.
        roster, names = self._roster, self._names_at.get(address, [])
        name = claimed or (names[0] if len(names) == 1 else None)
        if name not in roster or roster[name]["address"] != address:
            raise Refused(403, "this is no VM of the cluster")
        return name, roster[name]["group"]

    def _set_roster(self, roster: dict[str, RosterEntry]) -> None:
        names_at: dict[str, list[str]] = {}
        for name, entry in roster.items():
            names_at.setdefault(entry["address"], []).append(name)
        with self._lock:
            for name in self._roster.keys() - roster.keys():
                self._reports.pop(name, None)
                self._heard.pop(name, None)
            self._noticed = self._noticed & roster.keys()
            self._roster, self._names_at = roster, names_at

    def _load(self, name: str) -> Any:
        path = self.home / name
        try:
            return json.loads(path.read_text())
        except (FileNotFoundError, ValueError):  # a loss of power can leave a file empty
            return {}

    def _save(self, name: str, content: Any) -> None:
        with contextlib.suppress(OSError):  # it only serves a reboot
            write_atomically(self.home / name, json.dumps(content))

    def _save_watchdog(self) -> None:
        self._last_save = self._clock()
        self._save("watchdog.json", self._watchdog.dump(self._last_save))
