"""Tells whether the user's code and files still are as they were sent."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.environment import client

_Stamp = tuple[int, int]


class Watch:
    """``began`` is from before the files were read. ``is_sendable`` judges a module's name."""

    def __init__(
        self, paths: Iterable[Path], began: float, is_sendable: Callable[[str], bool]
    ) -> None:
        self.sent_at = began
        self._is_sendable = is_sendable
        self._modules = set(sys.modules.copy())
        self._new: list[Path] = []
        self._files: dict[Path, tuple[_Stamp | None, str]] = {}
        for path in paths:
            self._files[path] = None, ""
            with contextlib.suppress(OSError):
                if not began < path.stat().st_mtime < time.time():  # or it changed on the way
                    self._files[path] = _stamp(path), sha256_of(path)

    def changes(self) -> list[Path]:
        """Edited and deleted files, and modules that were imported since and never sent."""
        names = set(sys.modules.copy()) - self._modules
        self._modules |= names
        if names := {name for name in names if self._is_sendable(name.partition(".")[0])}:
            known = {path.resolve() for path in self._files}
            self._new += [path for path in client.local_files(names) if path not in known]
        return [*filter(self._has_changed, self._files), *self._new]

    def _has_changed(self, path: Path) -> bool:
        stamp, digest = self._files[path]
        try:
            now = _stamp(path)
            if now != stamp and sha256_of(path) == digest:  # saved again as it was
                stamp, _ = self._files[path] = now, digest
        except OSError:
            return True
        return now != stamp


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
