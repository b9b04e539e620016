"""Choosing the last lines of a cluster's logs, to fit a size."""

from __future__ import annotations

import json
from typing import Mapping, Sequence, Tuple

Entry = Tuple[float, str, bool, str]
"""A line's time, its source, whether it is part of an error, and its text."""

MOST_VMS = 20
WORKER_START = "Start worker at:"
"""Dask's line with a worker's address, by which its VM is found."""


def tail(logs: Mapping[str, Sequence[Entry]], size: int) -> dict[str, list[Entry]]:
    """At most ``size`` bytes of JSON: of the scheduler, of VMs with errors, and of the latest."""

    def rank(name: str) -> tuple[bool, float, float]:
        last_error = next((entry[0] for entry in reversed(logs[name]) if entry[2]), 0)
        return name.split("-")[2:-1] == ["scheduler"], last_error, logs[name][-1][0]

    names = sorted((name for name in logs if logs[name]), key=rank, reverse=True)[:MOST_VMS]
    kept = {}
    # Shortest first, so that what a short log leaves over goes to the long ones.
    for index, name in enumerate(sorted(names, key=lambda name: len(logs[name]))):
        kept[name], used = _last(logs[name], size // (len(names) - index))
        size -= used
    return kept


def _last(entries: Sequence[Entry], size: int) -> tuple[list[Entry], int]:
    """Errors have first claim on half of it, or chatter after a failure would push them out."""
    newest_first = range(len(entries) - 1, -1, -1)
    important = (i for i in newest_first if entries[i][2] or WORKER_START in entries[i][3])
    chosen: set[int] = set()
    used = 0
    for indexes, limit in ((important, size // 2), (newest_first, size)):
        for index in indexes:
            length = 0 if index in chosen else len(json.dumps(entries[index])) + len(", ")
            if used + length > limit:
                break
            chosen.add(index)
            used += length
    return [entries[index] for index in sorted(chosen)], used
