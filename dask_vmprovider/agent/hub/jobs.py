"""Scripts, commands, batches and notebooks, which run on the scheduler's VM."""

from __future__ import annotations

import base64
import contextlib
import json
import shutil
import threading
import time
from pathlib import Path
from typing import Any, Callable, Mapping

from ..exits import explain_script
from ..process import DaskProcess
from ..protocol import JobOutput, JobRead, JobRequest
from ..wire import Refused

_LARGEST_READ = 1 << 20
_LAST_READ = 2
"""Seconds in which a client that follows the output gets the status."""
_BUSY_SECONDS = 2
"""How long a notebook's word that it is in use holds."""
_RESERVE = 256 << 20
"""Disk space that results may not take from the hub and the scheduler."""
_STOP_SECONDS = 10


class Jobs:
    def __init__(self, home: Path, spawn: Callable[[Mapping[str, Any]], DaskProcess]) -> None:
        self._home = home
        self._spawn = spawn
        self._jobs: dict[str, tuple[JobRequest, DaskProcess]] = {}
        self._finished: dict[str, float] = {}
        self._explained: set[str] = set()
        self._lock = threading.Lock()

    @property
    def are_running(self) -> bool:
        return bool(self._running())

    @property
    def are_busy(self) -> bool:
        """A notebook runs all the time, and so counts only while it starts or is in use."""
        for job in self._running():
            if job.get("driver") != "notebook" or not self._progress(job["id"]):
                return True
            with contextlib.suppress(OSError):
                touched = (self._folder(job["id"]) / "busy").stat().st_mtime
                if time.time() - touched < _BUSY_SECONDS:
                    return True
        return False

    def start(self, job: JobRequest) -> None:
        """Starting the same job twice runs it once."""
        with self._lock:
            if job["id"] in self._jobs:
                return
            folder = self._folder(job["id"])
            work = self._folder("kept" if job.get("keeps_folder") else job["id"]) / "work"
            for each in (folder, work):
                each.mkdir(parents=True, exist_ok=True)
            spec = {**job, "folder": str(folder), "work": str(work)}
            self._jobs[job["id"]] = job, self._spawn(spec)

    def stop(self, job_id: str) -> None:
        """It still sends on what it has."""
        with contextlib.suppress(OSError):  # it has ended already
            self._jobs[job_id][1].ask("stop", {}, _STOP_SECONDS)

    def tell(self, message: str) -> None:
        """Add to the standard error of each script that is running."""
        for job in self._running():
            path = self._folder(job["id"]) / "stderr"
            with contextlib.suppress(OSError), path.open("ab") as log:
                log.write(f"dask-vm: {message}\n".encode(errors="replace"))

    def read(self, request: JobRead) -> JobOutput:
        """A job's output from the given offsets, and its status once all of that has been read."""
        job_id = request["id"] or next(reversed(list(self._jobs)), None)
        if job_id is None or job_id not in self._jobs:
            raise Refused(404, "the cluster has run no such job")
        for delivery in request.get("fetched", ()):
            shutil.rmtree(self.held(job_id, delivery), ignore_errors=True)
        status, texts = self._status(job_id), {}
        offsets = request["stdout"], request["stderr"], request.get("results")
        for stream, offset in zip(("stdout", "stderr", "results"), offsets):
            data = b""
            if offset is not None:
                with (self._folder(job_id) / stream).open("a+b") as file:
                    file.seek(offset)
                    data = file.read(_LARGEST_READ)
            status = None if len(data) == _LARGEST_READ else status
            texts[stream] = base64.b64encode(data).decode()
        return {
            "id": job_id,
            "stdout": texts["stdout"],
            "stderr": texts["stderr"],
            "results": texts["results"],
            "status": status,
            "progress": self._progress(job_id),
        }

    def held(self, job_id: str, delivery: str) -> Path:
        """The folder in which a delivery's files wait for the client."""
        if job_id not in self._jobs or not delivery.isalnum():
            raise Refused(404, "there is no such delivery")
        return self._folder(job_id) / "held" / delivery

    def has_room(self, size: int) -> bool:
        """False if there will be room once the client has fetched what is waiting."""
        if size + _RESERVE <= shutil.disk_usage(self._home).free:
            return True
        waiting = (path for path in self._home.glob("jobs/*/held/*/*"))
        with contextlib.suppress(FileNotFoundError):  # fetched this moment
            if not any(time.time() - path.stat().st_mtime < 3600 for path in waiting):
                remedy = "raise filesystem_size, or send the results to a bucket"
                raise Refused(507, f"the scheduler's disk has no room for the files: {remedy}")
        return False

    def notebook_port(self) -> int | None:
        ports = (self._progress(job["id"]).get("port") for job in self._running())
        return next(filter(None, ports), None)

    def time_left(self) -> float | None:
        """Once a job that ends the cluster is over: how much longer its output must be kept."""
        last = [name for name, (job, _) in list(self._jobs.items()) if job["ends_cluster"]]
        if not last or self.are_running:
            return None
        now = time.monotonic()
        left = 0.0
        for name in last:
            is_stored = (self._folder(name) / "stored").exists()
            keep = _LAST_READ if is_stored else self._jobs[name][0]["keep_output"]
            left = max(left, self._finished.setdefault(name, now) + keep - now)
        return left

    def _running(self) -> list[JobRequest]:
        return [job for job, process in list(self._jobs.values()) if process.status is None]

    def _progress(self, job_id: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder(job_id) / "progress").read_bytes()))
        except FileNotFoundError:
            return {}

    def _status(self, job_id: str) -> int | None:
        process = self._jobs[job_id][1]
        if process.status is None:
            return None
        path = self._folder(job_id) / "status"
        with contextlib.suppress(OSError, ValueError):
            return int(path.read_text())
        ended = process.exit  # the runner itself died
        with self._lock:
            if job_id not in self._explained:
                self._explained.add(job_id)
                explain_script(path.with_name("stderr"), ended.status, ended.pid)
        return 128 - ended.status if ended.status < 0 else ended.status or 1

    def _folder(self, job_id: str) -> Path:
        return self._home / "jobs" / Path(job_id).name
