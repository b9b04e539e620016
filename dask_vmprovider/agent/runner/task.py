"""One task of a batch, as it runs on a worker."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import signal
import tempfile
import threading
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any, Mapping

from dask.system import CPU_COUNT
from distributed import Reschedule, Worker, get_worker
from distributed.core import Status

from .. import protocol
from ..exits import explain_script
from ..protocol import BatchSettings, TaskStatus
from ..wire import HubConnection, Refused, tls_context
from . import results
from .commands import Command, last_lines, shell_status
from .drain import claim_of

_HOME = Path(__file__).parents[3]
"""The agent's folder, which holds the zip file that this is imported from."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LARGEST_COPY = 1 << 20
_SHUTDOWN_SECONDS = 2
_TAIL_BYTES, _TAIL_LINES = 1000, 5
_UPLOAD_TRIES = 5
_slots = threading.local()


def run(task: str, *, job: str, settings: BatchSettings) -> None:
    """The outcome goes out as an event, so that the driver has it even if this VM then goes."""
    name, value, has_run_before, attempt = json.loads(task)
    worker = get_worker()
    slot = getattr(_slots, "slot", None)
    if slot is None or slot.job != job:
        slot = _slots.slot = _Slot(job, settings, worker)
    try:
        status, files = slot.run(name, value, attempt)
        outcome: dict[str, Any] = {"name": name, "status": status}
        if not status["error"] or attempt > settings["retries"]:
            outcome["delivery"] = _deliver(job, settings, name, status, files, has_run_before)
        if not status["error"] and not any(each.startswith("files/") for each in files):
            outcome["discarded"] = slot.written()
        worker.log_event(job, json.dumps(outcome))
    finally:
        slot.clean()


class _Slot:
    """A thread's own working folder, in which one task after another finds the user's files."""

    def __init__(self, job: str, settings: BatchSettings, worker: Worker) -> None:
        self.job = job
        self._settings = settings
        self._worker = worker
        self._logs = Path(tempfile.mkdtemp(prefix="task-", dir=worker.local_directory))
        self._work = self._logs / "work"
        self._work.mkdir()
        self._placed: dict[str, tuple[int, int] | None] = {}
        with contextlib.suppress(FileNotFoundError):
            self._placed = dict.fromkeys(json.loads((_HOME / "work.json").read_bytes()))
        self._folders = {each.as_posix() for name in self._placed for each in Path(name).parents}
        self._env = dict(os.environ)
        share = max(1, CPU_COUNT // (worker.state.nthreads * settings["processes"]))
        for variable in set(_THREAD_VARIABLES) - set(settings["variables"]):
            self._env[variable] = str(share)
        self.clean()

    def run(self, name: str, value: Any, attempt: int) -> tuple[TaskStatus, dict[str, Path]]:
        settings, began = self._settings, time.monotonic()
        fields = value if isinstance(value, dict) else {"": value}
        words = [
            "".join(part if isinstance(part, str) else fields[part[0]] for part in parts)
            for parts in settings["command"]
        ]
        env = {**self._env, **variables_for(value), "DASK_VM_TASK": name}
        env["DASK_VM_ATTEMPT"] = str(attempt)
        cwd = None if settings["in_image_folder"] else self._work
        command = Command(words, cwd, env, self._logs)
        code = command.wait(settings["timeout"])
        vm, error = claim_of(self._worker), f"exit status {code}" if code else None
        if command.timed_out:
            error = f"timed out after {settings['timeout']:g} s"
        elif code and command.has_started:
            if code < 0:
                self._give_way_to_a_shutdown()
                error = f"killed by {next((s.name for s in signal.Signals if s == -code), -code)}"
            explain_script(self._logs / "stderr", code, command.pid, vm)
        files = {stream: self._logs / stream for stream in ("stdout", "stderr")}
        try:
            pulled = self._pulled()
            results.refuse_large([*files.values(), *pulled.values()])
        except results.TooLarge as limit:
            error, files = f"its files were not brought back. {limit}", {}
        else:
            files.update({f"files/{each}": path for each, path in pulled.items()})
        status: TaskStatus = {
            "input": value,
            "generation": settings["progress"]["generation"],
            "exit_status": shell_status(code),
            "error": error,
            "attempts": attempt,
            "seconds": round(time.monotonic() - began, 3),
            "vm": vm,
            "last_lines": self._last_lines() if error else [],
        }
        return status, files

    def written(self) -> list[str]:
        """Some of the names that the task has added to its folder."""
        names = set(os.listdir(self._work)) - self._placed.keys() - self._folders
        return sorted(names - {"__pycache__"})[:5]

    def clean(self) -> None:
        """Leave nothing of a task for the next one."""
        for stream in ("stdout", "stderr"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._logs / stream)
        self._work.mkdir(exist_ok=True)
        missing = self._placed.keys() - self._sweep(self._work, "")
        for name in missing:
            source, copy = _HOME / "work" / name, self._work / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_size > _LARGEST_COPY:
                with contextlib.suppress(OSError):
                    os.link(source, copy)
            if not copy.exists():
                shutil.copy2(source, copy)
            self._placed[name] = results.stamp(copy)

    def _sweep(self, folder: Path, prefix: str) -> set[str]:
        """Remove all but the user's files that are as they were, and return those."""
        kept = set()
        with os.scandir(folder) as entries:
            for entry in list(entries):
                name, path = prefix + entry.name, Path(entry.path)
                if not entry.is_dir(follow_symlinks=False):
                    if not entry.is_symlink() and self._placed.get(name) == results.stamp(path):
                        kept.add(name)
                    else:
                        path.unlink()
                elif name in self._folders:
                    kept |= self._sweep(path, f"{name}/")
                elif entry.name != "__pycache__":
                    shutil.rmtree(path, ignore_errors=True)
        return kept

    def _pulled(self) -> dict[str, Path]:
        found = results.matches(self._work, self._settings["pull"])
        return {n: path for n, path in found.items() if self._placed.get(n) != results.stamp(path)}

    def _last_lines(self) -> list[str]:
        tails = (last_lines(self._logs / stream, _TAIL_BYTES) for stream in ("stderr", "stdout"))
        return next(filter(None, tails), [])[-_TAIL_LINES:]

    def _give_way_to_a_shutdown(self) -> None:
        """A VM that is going may end the command first, which is no fault of the command's."""
        time.sleep(_SHUTDOWN_SECONDS)
        if self._worker.status not in (Status.running, Status.paused):
            raise Reschedule


def variables_for(value: str | Mapping[str, str]) -> dict[str, str]:
    if isinstance(value, str):
        return {"DASK_VM_INPUT": value}
    columns = {protocol.column_variable(column): text for column, text in value.items()}
    return {"DASK_VM_INPUT": json.dumps(value, ensure_ascii=False), **columns}


def with_status(name: str, status: TaskStatus, files: Mapping[str, Path]) -> results.Files:
    """The status comes last, so that a task that has one has all its files."""
    text = json.dumps(status, ensure_ascii=False, indent=1) + "\n"
    named: dict[str, Path | bytes] = {f"{name}/{each}": path for each, path in files.items()}
    return {**named, f"{name}/{protocol.TASK_STATUS}": text.encode(errors="backslashreplace")}


def _deliver(
    job: str,
    settings: BatchSettings,
    name: str,
    status: TaskStatus,
    files: Mapping[str, Path],
    has_run_before: bool,
) -> protocol.Delivery | None:
    everything = with_status(name, status, files)
    if settings["results"]:
        results.store(settings["results"], everything, name if has_run_before else None)
        return None
    return results.pack(everything, functools.partial(_upload, job))


def _upload(job: str, delivery: str, files: Mapping[str, Path]) -> None:
    hub, size = _hub(), sum(path.stat().st_size for path in files.values())
    for tries_left in reversed(range(_UPLOAD_TRIES)):
        try:
            while not hub.call(protocol.ROOM, size):  # until the client has fetched others
                time.sleep(1)
            for digest, path in files.items():
                with path.open("rb") as file:
                    place = f"{protocol.HELD}{job}/{delivery}/{digest}"
                    hub.upload(place, file, path.stat().st_size)
            return
        except OSError as error:
            is_final = (
                isinstance(error, Refused) and error.status == HTTPStatus.INSUFFICIENT_STORAGE
            )
            if is_final or not tries_left:
                raise
            time.sleep(2)


@functools.lru_cache(maxsize=None)
def _hub() -> HubConnection:
    boot = json.loads((_HOME / "boot.json").read_text())
    context = tls_context((_HOME / "ca.pem").read_text(), (_HOME / "boot.pem").read_text())
    # The hub knows a VM by its address.
    own = get_worker().ip
    return HubConnection(boot["hub"] or own, boot["port"], context, own)
