"""Where a session's code comes from, and the warning that the VMs have an older copy."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from dask_vmprovider._support.lazy import Module
from dask_vmprovider.environment import Environment
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.session import notices

if TYPE_CHECKING:
    from dask_vmprovider.environment import client, sources, watch
else:
    client, sources, watch = (
        Module(f"dask_vmprovider.environment.{name}") for name in ("client", "sources", "watch")
    )

_script: ContextVar[Path | None] = ContextVar("script", default=None)


@contextlib.contextmanager
def of_script(script: str | os.PathLike[str]) -> Iterator[None]:
    """A cluster that is made meanwhile gets this script's modules, and not this program's."""
    token = _script.set(Path(script).resolve())
    try:
        yield
    finally:
        _script.reset(token)


class LocalCode:
    def __init__(self, options: Options) -> None:
        self.script = _script.get()
        self.cwd = Path.cwd()
        """The program may have moved on by the time of a ``sync()``."""
        self.sent: Environment | None = None
        self._options = options
        self._watch: watch.Watch | None = None
        self._has_warned = False
        self._submissions = 0
        self._lock = threading.RLock()

    def watch(self, sent: Environment, began: float) -> None:
        """``began`` is from before the files were read."""
        # Such as .git in a folder that was named, which changes by itself.
        named = [
            path
            for name, path in sent.working_files.items()
            if "/." not in f"/{os.path.dirname(name)}"
        ]
        watching = watch.Watch([*sent.sources.values(), *named], began, self._is_sendable)
        with self._lock:
            self.sent, self._watch, self._has_warned = sent, watching, False

    def changes(self) -> list[Path]:
        with self._lock:
            return self._watch.changes() if self._watch else []

    def follow(self, submissions: int) -> None:
        """The scheduler counts them, so it is no matter which client made one."""
        before, self._submissions = self._submissions, submissions
        if submissions != before:
            self.warn_of_changes()

    def warn_of_changes(self, besides: Iterable[Path] = ()) -> None:
        """Once, until the next ``sync()``. ``besides`` are being sent right now."""
        with self._lock:
            if self._has_warned or self._watch is None:
                return
            names = sorted({path.name for path in set(self.changes()) - set(besides)})
            self._has_warned = bool(names)
            # With the time in it, Python does not take a later warning for a repeat.
            sent_at = time.strftime("%H:%M:%S", time.localtime(self._watch.sent_at))
        if names:
            notices.warn(
                f"Your code or files have changed since they were sent at {sent_at}: "
                f"{sources.listed(names)}. Tasks use the old copy until you call sync() on the "
                "cluster."
            )

    def _is_sendable(self, module: str) -> bool:
        options = self._options
        sends_modules = options.bootstrap and not options.docker_image
        return (
            sends_modules
            and options.package_sync is not False
            and self.script is None
            and module not in (client.OUR_MODULE, "__mp_main__")
            and not options.ignores(module)
        )
