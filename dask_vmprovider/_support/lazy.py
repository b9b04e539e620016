"""Exports that are imported on first use, so that one cloud never loads another's SDK."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dask_vmprovider._support.dask_import import import_dask


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's ``__getattr__``. ``homes`` gives each name's module, relative to it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with _collector_paused():
            import_dask()
            return getattr(importlib.import_module(homes[name], package), name)

    return find


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports make many objects and little garbage, so collecting meanwhile only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This makes them old with no scan, where the next collection would scan them all.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


class Module:
    """Stands for a module, which is imported when one of its names is first used."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._path), name)
