"""Scripts that run on the scheduler's VM."""

from __future__ import annotations

import base64
import contextlib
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
        return any(process.status is None for _, process in list(self._jobs.values()))

    def start(self, job: JobRequest) -> None:
        """Starting the same job twice runs it once."""
        with self._lock:
            if job["id"] in self._jobs:
                return
            folder = self._folder(job["id"])
            for name, digest in job["files"].items():
                path = folder / "work" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._home / "blobs" / digest, path)
            self._jobs[job["id"]] = job, self._spawn({**job, "folder": str(folder)})

    def tell(self, message: str) -> None:
        """Add to the standard error of each script that is running."""
        for job_id, (_, process) in list(self._jobs.items()):
            if process.status is None:
                path = self._folder(job_id) / "stderr"
                with contextlib.suppress(OSError), path.open("ab") as log:
                    log.write(f"dask-vm: {message}\n".encode(errors="replace"))

    def read(self, request: JobRead) -> JobOutput:
        """A job's output from the given offsets, and its status once all of that has been read."""
        job_id = request["id"] or next(reversed(list(self._jobs)), None)
        if job_id is None or job_id not in self._jobs:
            raise Refused(404, "the cluster has run no such job")
        status = self._status(job_id)
        texts = []
        for stream, offset in (("stdout", request["stdout"]), ("stderr", request["stderr"])):
            with (self._folder(job_id) / stream).open("a+b") as file:
                file.seek(offset)
                data = file.read(_LARGEST_READ)
            status = None if len(data) == _LARGEST_READ else status
            texts.append(base64.b64encode(data).decode())
        return {"id": job_id, "stdout": texts[0], "stderr": texts[1], "status": status}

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
