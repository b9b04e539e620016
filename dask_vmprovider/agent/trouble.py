"""Telling from a VM's log and a process's status what went wrong."""

from __future__ import annotations

import re
from typing import Sequence

from .steps import Failure

_MORE_MEMORY = "Choose a machine type with more memory, or use smaller chunks or fewer threads."
MORE_DISK = "Raise filesystem_size, or choose more memory so that Dask spills less."
_SIGNS = (
    (r"exceeded \d+% memory budget", "memory", "A worker ran out of memory and was restarted."),
    (
        r"Worker process \d+ was killed by signal 9",
        "memory",
        "A worker was killed by signal 9, which is how the kernel answers a lack of memory.",
    ),
    (r"No space left on device", "disk", "The disk is full."),
)


def in_line(line: str) -> Failure | None:
    """Trouble that Dask survives, but that the user should hear of."""
    if re.search(r"No space left on device: .?/tmp/", line) and "/dask-vm/" not in line:
        remedy = "It may be held in memory. Write to the folder in TMPDIR, which is on disk."
        return Failure("disk", "/tmp is full.", remedy)
    for sign, kind, cause in _SIGNS:
        if re.search(sign, line):
            return Failure(kind, cause, _MORE_MEMORY if kind == "memory" else MORE_DISK)
    return None


def root_of(failure: Failure) -> Failure:
    """A step that failed on a full disk needs a larger one, whatever it was doing."""
    said = [failure.cause, *failure.tail]
    if failure.kind != "disk" and any("No space left on device" in line for line in said):
        return Failure("disk", f"The disk is full. {failure.cause}", MORE_DISK, failure.tail)
    return failure


def of_exit(role: str, status: int, started: bool, tail: Sequence[str]) -> Failure:
    if status in (-9, 137):  # 137 is how Docker says it
        cause = f"The {role} was killed by signal 9, which is how the kernel answers"
        return Failure("memory", f"{cause} a lack of memory.", _MORE_MEMORY)
    if any("No space left on device" in line for line in tail):
        return Failure("disk", f"The {role} exited because the disk is full.", MORE_DISK)
    if started:
        return Failure("crash", f"The {role} exited with status {status}.", "Its log says why.")
    options = "scheduler_options" if role == "scheduler" else "worker_class, worker_options"
    return Failure(
        "crash",
        f"The {role} exited with status {status} as it started.",
        f"Check {options} and dask_config, and that the VM has Dask and what they import.",
    )
