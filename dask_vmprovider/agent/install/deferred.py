"""Installs some packages after Dask's start, and has an import of one of them wait for that.

This file's text is also run by the environment's own Python, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

_MODULE = "_dask_vm_deferred"
_DELAY = 15
"""Seconds, unless one is asked for. Even on an idle core, the install slows the first task."""
_NICENESS = 19
"""Only on idle cores. A task that waits for one of these packages leaves its own idle."""
_running: list[threading.Thread] = []


def start(prefix: Path, modules: Mapping[str, Iterable[str]], install: Callable[[], None]) -> None:
    """``modules`` has the top-level modules of each package that ``install`` will bring."""
    import pkgutil

    site = next(prefix.glob("lib/*/site-packages"))
    # pip would take them for missing, and install them at the same time.
    names = sorted({"pip", *modules, *(name for each in modules.values() for name in each)})
    wanted = site / f"{_MODULE}.wanted"
    wanted.unlink(missing_ok=True)
    (site / f"{_MODULE}.py").write_bytes(pkgutil.get_data(__package__, "deferred.py") or b"")
    (site / f"{_MODULE}.pth").write_text(f"import {_MODULE}; {_MODULE}.hold({names!r})\n")

    def run() -> None:
        os.nice(_NICENESS)  # on Linux, of this thread and what it starts
        try:
            begin = time.monotonic() + _DELAY
            while time.monotonic() < begin and not wanted.exists():
                time.sleep(0.05)
            install()
        finally:
            _release(prefix)

    _running.append(threading.Thread(target=run, daemon=True))
    _running[-1].start()


def finish(prefix: Path) -> None:
    """Wait for the install. One that a loss of power cut short must not hold imports for good."""
    while _running:
        for site in prefix.glob("lib/*/site-packages"):
            _ask(site)
        _running.pop().join()
    _release(prefix)


def _ask(site: Path) -> None:
    with contextlib.suppress(OSError):  # then it only takes longer
        (site / f"{_MODULE}.wanted").touch()


def _release(prefix: Path) -> None:
    for hook in prefix.glob(f"lib/*/site-packages/{_MODULE}.pth"):
        with contextlib.suppress(FileNotFoundError):
            hook.unlink()


def hold(names: Iterable[str]) -> None:
    """Called as the environment's Python starts, for as long as the .pth file is there."""
    sys.meta_path.insert(0, _Finder(names))


class _Finder:
    """Finds nothing, but takes its time over the packages that are on their way."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self._names:
            _ask(Path(__file__).parent)
            while Path(__file__).with_suffix(".pth").exists():
                time.sleep(0.05)
            self._names = set()
            importlib.invalidate_caches()

    def find_distributions(self, context: Any = None) -> list[Any]:
        name = getattr(context, "name", None) or ""
        if name != "pip":
            self.find_spec(re.sub(r"[-_.]+", "-", name).lower())
        return []
