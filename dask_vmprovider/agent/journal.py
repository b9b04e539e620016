"""A VM's log, until the hub has it."""

from __future__ import annotations

import collections
import contextlib
import json
import re
import threading
import time
from typing import Iterable
from urllib.parse import quote

from .steps import TAIL_LINES

LONGEST_LINE = 2000
_LARGEST_BATCH = 3 << 20
"""In bytes of JSON. The hub would refuse a much larger report, and so every later one."""
_LEVEL = re.compile(r" - (DEBUG|INFO|WARNING|ERROR|CRITICAL) - ")
_ERROR_START = re.compile(
    r"Traceback \(|During handling of the above|The above exception was"
    r"|Fatal Python error|(Current thread|Thread) 0x|Stack \(most recent call first"
    r"|Exception: "  # a field of Dask's "Compute Failed", which may follow a repr of many lines
)
_ERROR_GOES_ON = re.compile(r"\s|$|(Key|State|Task): ")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(line: str) -> str:
    """The line with nothing left in it that a terminal would obey."""
    return _ESCAPES.sub("", line)


class Journal:
    def __init__(self) -> None:
        self.has_new_error = threading.Event()
        self._secrets: list[str] = []
        self._unsent: collections.deque[tuple[float, str, bool, str]] = collections.deque(
            maxlen=1000
        )
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._is_in_error = False
        self._lock = threading.Lock()

    def hide(self, secrets: Iterable[str]) -> None:
        # The log is made of lines, so a secret of several lines is hidden line by line.
        lines = {line for secret in secrets for line in secret.splitlines() if len(line) > 3}
        # Dask logs a failed task's arguments by their repr, and other programs log JSON or URLs.
        for line in list(lines):
            lines |= {repr(line)[1:-1], repr(f'"{line}')[2:-1], json.dumps(line)[1:-1]}
            lines.add(quote(line, safe="", errors="replace"))
        self._secrets = sorted({*self._secrets, *lines}, key=len, reverse=True)

    def mask(self, line: str) -> str:
        for secret in self._secrets:
            line = line.replace(secret, "***")
        return printable(line)[:LONGEST_LINE]

    def system(self, line: str, error: bool = False) -> None:
        """A line of the agent's or an installer's, which the serial console gets too."""
        line = self._add("system", error or line.lower().startswith("error"), line)
        with contextlib.suppress(OSError, ValueError):
            print(f"dask-vm: {line}", flush=True)

    def dask(self, line: str) -> None:
        """A line of a Dask process's, which may be one of the several that make up an error."""
        level = _LEVEL.search(line)
        if level:
            self._is_in_error = is_error = level.group(1) in ("ERROR", "CRITICAL")
        elif _ERROR_START.match(line):
            self._is_in_error = is_error = True
        else:
            is_error = self._is_in_error and bool(line)
            # A traceback ends with its first line that is not indented.
            self._is_in_error &= bool(_ERROR_GOES_ON.match(line))
        self._add("dask", is_error, line)

    def tail(self) -> list[str]:
        with self._lock:
            return list(self._tail)

    def take(self) -> list[tuple[float, str, bool, str]]:
        """The oldest lines that have not been sent."""
        lines, size = [], 0
        with self._lock:
            while self._unsent and size < _LARGEST_BATCH:
                lines.append(self._unsent.popleft())
                size += len(json.dumps(lines[-1]))
        return lines

    def put_back(self, lines: list[tuple[float, str, bool, str]]) -> None:
        with self._lock:
            self._unsent = collections.deque([*lines, *self._unsent], self._unsent.maxlen)

    def _add(self, source: str, error: bool, line: str) -> str:
        line = self.mask(line)
        with self._lock:
            self._unsent.append((time.time(), source, error, line))
            self._tail.append(line)
        if error:
            self.has_new_error.set()
        return line
