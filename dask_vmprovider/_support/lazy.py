"""Exports that are imported on first use, so that one cloud never loads another's SDK."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from dask_vmprovider._support.dask_import import import_dask


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's ``__getattr__``. ``homes`` gives each name's module, relative to it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        import_dask()
        return getattr(importlib.import_module(homes[name], package), name)

    return find
