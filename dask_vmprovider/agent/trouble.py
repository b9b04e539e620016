"""Telling from a VM's log what went wrong."""

from __future__ import annotations

import re

from .steps import Failure

MORE_MEMORY = "Choose a machine type with more memory, or use smaller chunks or fewer threads."
MORE_DISK = "Raise filesystem_size, or choose more memory so that Dask spills less."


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
