"""Where Dask's processes find the user's code, and how they let go of old code after a change."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import pickle
import re
import sys
from typing import Any, Callable, Iterable

_IN_USE = {"dask", "distributed", "tornado", "bokeh", "__main__"}


def enter(folder: str | None) -> None:
    """A container starts in its image's folder, whose modules stay importable."""
    if folder and not os.path.samefile(folder, os.curdir):
        sys.path[:] = [folder, *(each or os.getcwd() for each in sys.path)]
        os.chdir(folder)


def forget(folder: str | None, paths: Iterable[str]) -> None:
    """Have the modules that these files belong to imported anew, at their next use."""
    enter(folder)
    importlib.invalidate_caches()
    stale = {re.split("[/.]", path)[0] for path in paths if path.endswith(".py")} - _IN_USE
    for name in list(sys.modules):
        if name.partition(".")[0] in stale:
            del sys.modules[name]


def worker_operations(worker: Any) -> dict[str, Callable[..., Any]]:
    from distributed import Nanny, Worker

    async def restart() -> None:
        if (outcome := await worker.restart(reason="dask-vm-sync")) != "OK":
            raise RuntimeError(outcome)

    async def forget_in_child(folder: str | None, paths: list[str]) -> None:
        enter(folder)  # for the next child
        arguments = pickle.dumps((folder, paths))
        await worker.rpc(worker.worker_address).run(function=pickle.dumps(forget), args=arguments)

    # A subclass or a preload may be the user's own code, of which the nanny would keep the old.
    if type(worker) is Nanny and not worker.preloads:
        return {"restart": restart, "forget": forget_in_child}
    if isinstance(worker, Nanny):
        return {"forget": forget_in_child}
    return {"forget": forget} if isinstance(worker, Worker) else {}


def _records() -> set[str]:
    """Each installed distribution's list of files, with their hashes."""
    return {each.read_text("RECORD") or "" for each in importlib.metadata.distributions()}


class ModuleWatch:
    """The scheduler unpickles graphs, and outlives a sync."""

    def __init__(self) -> None:
        self._records = _records()

    def forget_changed(self, folder: str | None, paths: list[str]) -> None:
        importlib.invalidate_caches()
        before, self._records = self._records, _records()
        for record in before - self._records:
            files = [line.partition(",")[0] for line in record.splitlines()]
            # A compiled module cannot be loaded twice.
            if not any(file.endswith(".so") for file in files):
                paths = paths + files
        forget(folder, paths)
