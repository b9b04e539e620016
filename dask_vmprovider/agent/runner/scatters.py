"""Letting ``scatter`` on a cluster with no worker ask for one, and wait until it has booted."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler

_POLL_SECONDS = 0.1
_STILL_ASKING = 2
"""A client that scatters directly asks for the workers ten times a second, until there is one."""


class Scatters:
    def __init__(self, scheduler: Scheduler, boot_timeout: float) -> None:
        self._scheduler = scheduler
        self._boot_timeout = boot_timeout
        self._waiting = 0
        self._last_asked = -math.inf
        scatter, list_workers = (scheduler.handlers[n] for n in ("scatter", "ncores_running"))

        @functools.wraps(scatter)
        async def scatter_once_there_is_a_worker(**arguments: Any) -> Any:
            if arguments.get("workers") is None:
                await self._await_worker(arguments.get("client"), arguments.get("timeout"))
            return await scatter(**arguments)

        @functools.wraps(list_workers)
        def note_the_question(**arguments: Any) -> Any:
            if arguments.get("workers") is None and not scheduler.running:
                self._last_asked = time.monotonic()
            return list_workers(**arguments)

        scheduler.handlers["scatter"] = scatter_once_there_is_a_worker
        scheduler.handlers["ncores_running"] = note_the_question

    @property
    def need_a_worker(self) -> bool:
        is_asked = time.monotonic() - self._last_asked < _STILL_ASKING
        return not self._scheduler.running and (bool(self._waiting) or is_asked)

    async def _await_worker(self, client: str | None, timeout: float | None) -> None:
        # A call with no timeout sends the one for connecting, which is shorter than a boot.
        usual = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        seconds = max(usual, self._boot_timeout) if timeout in (None, usual) else timeout
        deadline = time.monotonic() + seconds
        self._waiting += 1
        try:
            while not self._scheduler.running:
                if time.monotonic() > deadline or client not in self._scheduler.clients:
                    raise TimeoutError(
                        f"No worker could take the scattered data within {seconds:g} s. Call "
                        "scale(n) or adapt() on the cluster, or see its errors for why none came."
                    )
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._waiting -= 1
