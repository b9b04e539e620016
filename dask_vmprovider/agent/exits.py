"""Telling from a process's exit status and last lines why it ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import time
from pathlib import Path
from typing import NamedTuple, Sequence

from . import missing
from .steps import Failure
from .trouble import CRASH_HEADING, MORE_DISK, MORE_MEMORY, SCHEDULER_VM

UNRESPONSIVE = Failure(
    "crash",
    "The worker stopped answering the scheduler, which then gave it up.",
    "Either its VM was lost or frozen, or a task held Python's global lock all that time. For "
    'such tasks, raise "distributed.scheduler.worker-ttl" in dask_config.',
)
_KERNEL_LOG = "/dev/kmsg"
_RECENT_SECONDS = 30
_FAULTING_THREAD = ("Current thread", "Stack (")
"""How faulthandler heads its calls: among all threads, and alone."""
_LAST_LINES = 8
_LAST_BYTES = 1 << 16
_NATIVE_CODE = (
    "That is a fault in compiled code. Try another version of the library that was called, or "
    'one thread to a process (worker_options={"nthreads": 1}) in case it is not thread-safe.'
)
_SIGNALS = {
    "SIGSEGV": ("a segmentation fault", _NATIVE_CODE),
    "SIGFPE": ("an arithmetic fault", _NATIVE_CODE),
    "SIGABRT": (
        "an abort",
        "Compiled code gave up, as it does when an assertion fails or memory is refused. Check "
        "the input, or try another version of the library that was called.",
    ),
    "SIGBUS": (
        "a bus error",
        "A memory-mapped file was cut short, or the disk or /dev/shm is full. Raise "
        'filesystem_size or, with docker_image, pass docker_args="--shm-size=8g".',
    ),
    "SIGILL": (
        "an illegal instruction",
        "A library was built for a CPU with instructions that this VM's lacks. Choose a newer "
        "machine type, or install a build of the library for older CPUs.",
    ),
}


class Exit(NamedTuple):
    status: int
    """Negative for a signal."""
    pid: int | None = None
    """As the kernel knows it, which from inside a container cannot be told."""
    lines: Sequence[str] = ()
    """The last that it wrote to standard error."""
    started: bool = True
    address: str | None = None
    """A worker's or a nanny's."""
    memory_limit: int | None = None
    """Set if its nanny ended it for coming too near this many bytes."""
    was_unresponsive: bool = False


def explain(role: str, ended: Exit) -> Failure:
    """Why a worker, the scheduler or a script ended when nobody had asked it to."""
    if ended.was_unresponsive:
        return UNRESPONSIVE
    found = _by_signal(role, ended) if ended.status < 0 else _by_status(role, ended)
    if ended.started:  # or else the VM's whole log says more
        found.tail = _crash_site(ended.lines) or list(ended.lines[-_LAST_LINES:])
    return found


def explain_script(stderr: Path, status: int, pid: int | None, vm: str = "") -> None:
    """Add to a script's standard error why it ended, unless its own last words say enough.

    ``status`` is negative for a signal.
    """
    # On a full disk the status must still be given.
    with contextlib.suppress(OSError), stderr.open("a+b") as log:
        log.seek(max(0, log.tell() - _LAST_BYTES))
        said = log.read().decode(errors="replace")
        if status < 0:
            found: Failure | None = _by_signal("script", Exit(status, pid))
        else:
            found = missing.in_traceback(said) if status else None
        if found:
            where = f"VM {vm}" if vm else SCHEDULER_VM
            start = "\n" if said[-1:] not in "\n" else ""
            log.write(f"{start}dask-vm: {where}: {found.cause} {found.remedy}\n".encode())


def _by_signal(role: str, ended: Exit) -> Failure:
    if ended.memory_limit:
        cause = f"The {role} ran out of memory: its nanny ended it near its memory_limit of"
        return Failure("memory", f"{cause} {ended.memory_limit / 2**30:.2f} GiB.", MORE_MEMORY)
    number = -ended.status
    name = next((each.name for each in signal.Signals if each == number), "a signal")
    killed = f"The {role} was killed by {name} (signal {number})"
    if name == "SIGKILL":
        return _by_kernel_log(role, killed, ended.pid)
    if name in _SIGNALS:
        meaning, remedy = _SIGNALS[name]
        return Failure("crash", f"{killed}, {meaning}.", remedy)
    return Failure("crash", f"{killed}.", "Look for a task, a program or a person that sent it.")


def _by_kernel_log(role: str, killed: str, pid: int | None) -> Failure:
    remedy = MORE_MEMORY if role == "worker" else "Raise scheduler_memory."
    try:
        line = _out_of_memory_line(pid)
    except OSError:
        cause = f"{killed}, which most often means that the VM ran out of memory."
        return Failure("memory", cause, remedy)
    if line:
        return Failure("memory", f'{killed} for lack of memory. The kernel said: "{line}".', remedy)
    return Failure(
        "crash",
        f"{killed}, and the kernel logged no lack of memory.",
        "Look for a task, a program or a person that sent it.",
    )


def _out_of_memory_line(pid: int | None) -> str | None:
    """Raises OSError where the kernel's log is closed to this process."""
    found = None
    for record in _kernel_records():
        kill = re.match(r"\d+,\d+,(\d+),[^;]*;(.*Killed process (\d+) .*)", record)
        if kill:
            is_recent = time.monotonic() - int(kill.group(1)) / 1e6 < _RECENT_SECONDS
            if int(kill.group(3)) == pid or (pid is None and is_recent):
                found = kill.group(2).partition(", file-rss")[0]
    return found


def _kernel_records() -> list[str]:
    data = []
    descriptor = os.open(_KERNEL_LOG, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    with open(descriptor, "rb", buffering=0) as log:
        while chunk := log.read(8192):  # one record, or None after the last
            data.append(chunk)
    return b"".join(data).decode(errors="replace").splitlines()


def _by_status(role: str, ended: Exit) -> Failure:
    exited = f"The {role} exited with status {ended.status}"
    last = ended.lines[-30:]
    if ended.status and any("No space left on device" in line for line in last):
        return Failure("disk", f"The {role} exited because the disk is full.", MORE_DISK)
    if ended.started:
        remedy = "Look for a call of sys.exit() or os._exit(), or of exit() in compiled code."
        return Failure("crash", f"{exited}.", remedy if role == "worker" else "Its log says why.")
    options = "scheduler_options" if role == "scheduler" else "worker_class, worker_options"
    remedy = f"Check {options} and dask_config, and that the VM has Dask and what they import."
    lack = missing.in_text("\n".join(last))
    if lack:
        remedy = f"{lack.cause} {lack.remedy} {remedy}"
    return Failure("crash", f"{exited} as it started.", remedy)


def _crash_site(lines: Sequence[str]) -> list[str]:
    """Of what faulthandler wrote: the words before it, and the calls of the thread at fault."""
    starts = [n for n, line in enumerate(lines) if CRASH_HEADING in line]
    if not starts:
        return []
    start = starts[-1]
    before = [
        line for line in lines[max(0, start - 2) : start] if line and " - INFO - " not in line
    ]
    thread = itertools.dropwhile(lambda line: not line.startswith(_FAULTING_THREAD), lines[start:])
    calls = itertools.takewhile(
        lambda line: line and not re.search(r"/dask/_task_spec\.py|/distributed/worker\.py", line),
        thread,
    )
    return [*before, lines[start], *itertools.islice(calls, _LAST_LINES)]
