"""The logs of all VMs, dead ones too, within a fixed amount of memory."""

from __future__ import annotations

import collections
import threading
from typing import Any, Iterable, Sequence

from ..journal import LONGEST_LINE
from .tail import tail

PER_VM = 1 << 20
IN_ALL = 32 << 20
_OVERHEAD = 200  # roughly what Python spends on an entry besides its text


class Logs:
    def __init__(self) -> None:
        self._lines: dict[str, collections.deque[tuple[float, str, bool, str]]] = {}
        self._sizes: collections.Counter[str] = collections.Counter()
        self._total = 0
        self._lock = threading.Lock()

    def add(self, name: str, lines: Iterable[Sequence[Any]]) -> None:
        entries = [
            (float(at), "dask" if source == "dask" else "system", bool(error), text[:LONGEST_LINE])
            for at, source, error, text in lines
            if isinstance(text, str)
        ]
        size = sum(len(entry[3]) + _OVERHEAD for entry in entries)
        with self._lock:
            self._lines.setdefault(name, collections.deque()).extend(entries)
            self._sizes[name] += size
            self._total += size
            self._trim(name, PER_VM)
            if self._total > IN_ALL:
                for each in self._lines:
                    self._trim(each, IN_ALL * 3 // 4 // len(self._lines))

    def read(
        self,
        names: Sequence[str] | None = None,
        source: str | None = None,
        since: float | None = None,
        until: float | None = None,
        errors_only: bool = False,
        containing: str = "",
        size: int | None = None,
    ) -> dict[str, list[tuple[float, str, bool, str]]]:
        with self._lock:
            kept = {k: list(v) for k, v in self._lines.items() if names is None or k in names}
        found = {
            name: [
                entry
                for entry in entries
                if source in (None, entry[1])
                and (since is None or entry[0] > since)
                and (until is None or entry[0] <= until)
                and (entry[2] or not errors_only)
                and containing in entry[3]
            ]
            for name, entries in kept.items()
        }
        return found if size is None else tail(found, size)

    def _trim(self, name: str, budget: int) -> None:
        while self._sizes[name] > budget:
            size = len(self._lines[name].popleft()[3]) + _OVERHEAD
            self._sizes[name] -= size
            self._total -= size
