"""Running the controller of a detached cluster, from the copy of the library in the bundle."""

from __future__ import annotations

import asyncio
import importlib
import sys
import zipfile
from pathlib import Path
from typing import Any, Mapping


class Controller:
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    async def finished(self) -> None:
        while self._controller and not self._controller.is_done():
            await asyncio.sleep(0.2)

    async def close(self) -> None:
        """Its state is on the hub."""


async def start(spec: Mapping[str, Any], operations: object) -> tuple[Controller, dict[str, Any]]:
    folder = Path(spec["library"]).parents[1] / "library"
    with zipfile.ZipFile(spec["library"]) as library:
        library.extractall(folder)
    sys.path.insert(0, str(folder))
    errors = importlib.import_module("dask_vmprovider.errors")
    detached = importlib.import_module("dask_vmprovider.session.detached")
    try:
        return Controller(
            detached.DetachedController(spec["record"], spec["hub"], spec["checks"])
        ), {}
    except errors.VMProviderError as error:
        return Controller(None), {"refusal": {"cause": error.cause, "remedy": error.remedy}}
