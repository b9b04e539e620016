"""Telling from a VM's log what went wrong."""

from __future__ import annotations

import re
from typing import Sequence

from .steps import Failure

CRASH_HEADING = "Fatal Python error"
"""How faulthandler begins."""
SCHEDULER_VM = "The scheduler's VM"
MORE_MEMORY = "Choose a machine type with more memory, or use smaller chunks or fewer threads."
MORE_DISK = "Raise filesystem_size, or choose more memory so that Dask spills less."
_NAMED_TASKS = 3
_LONGEST_KEY = 200


def in_line(line: str) -> Failure | None:
    """Trouble that Dask survives, but that the user should hear of."""
    if re.search(r"No space left on device: .?/tmp/", line) and "/dask-vm/" not in line:
        remedy = "It may be held in memory. Write to the folder in TMPDIR, which is on disk."
        return Failure("disk", "/tmp is full.", remedy)
    if "No space left on device" in line:
        return Failure("disk", "The disk is full.", MORE_DISK)
    return None


def root_of(failure: Failure) -> Failure:
    """A step that failed on a full disk needs a larger one, whatever it was doing."""
    said = [failure.cause, *failure.tail]
    if failure.kind != "disk" and any("No space left on device" in line for line in said):
        return Failure("disk", f"The disk is full. {failure.cause}", MORE_DISK, failure.tail)
    return failure


def in_full(vm: str, cause: str, remedy: str, tail: Sequence[str]) -> str:
    """A worker's death as one message, with the place of the crash if that is known."""
    lines = tail if any(CRASH_HEADING in line for line in tail) else ()
    return "\n    ".join([f"VM {vm}: {cause} {remedy}", *lines])


def name_tasks(keys: Sequence[object]) -> str:
    names = ", ".join(repr(key)[:_LONGEST_KEY] for key in keys[:_NAMED_TASKS])
    more = f" and {len(keys) - _NAMED_TASKS} more" if len(keys) > _NAMED_TASKS else ""
    return f"the task {names}" if len(keys) == 1 else f"the tasks {names}{more}"
