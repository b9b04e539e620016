"""Telling the agent when a nanny's worker exits unasked."""

from __future__ import annotations

import asyncio
import json
import os
import weakref
from typing import Any, Callable

from distributed.core import Status
from distributed.nanny import WorkerProcess

from ..process import WORKER_EXIT

TTL_CHECK = "check-worker-ttl"
"""How the reason begins when the scheduler restarts a worker that has fallen silent."""
_REREAD_SECONDS = 0.05


def report_worker_exits() -> None:
    """For every nanny of this process, since classes such as CUDAWorker make their own."""
    kill = WorkerProcess.kill
    mark_stopped: Callable[[Any], None] = WorkerProcess.mark_stopped
    unresponsive: weakref.WeakSet[Any] = weakref.WeakSet()

    async def note_and_kill(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("reason", "").startswith(TTL_CHECK):
            unresponsive.add(self)
        await kill(self, *args, **kwargs)

    # Dask has no hook for this: a nanny only logs the status, and does so after a restart too.
    def report_and_mark_stopped(self: Any) -> None:
        is_starting = self.status == Status.starting
        # A task can kill a worker before its nanny has read that it started, or where it listens.
        if is_starting and not self.init_result_q.empty():
            asyncio.get_running_loop().call_later(_REREAD_SECONDS, self.mark_stopped)
            return
        try:
            is_restart = self.on_exit.__self__.status == Status.running
            died_unheard = is_starting and is_restart and self.process.exitcode
            # It is `stopping` if the nanny has asked.
            if self.status == Status.running or self in unresponsive or died_unheard:
                _report(self, self in unresponsive)
        finally:
            unresponsive.discard(self)
            mark_stopped(self)

    WorkerProcess.kill = note_and_kill  # type: ignore[method-assign]
    WorkerProcess.mark_stopped = report_and_mark_stopped  # type: ignore[method-assign]


def _report(worker: Any, was_unresponsive: bool) -> None:
    nanny, pid = worker.on_exit.__self__, worker.process.pid
    memory = nanny.memory_manager
    news = {
        "status": worker.process.exitcode,
        "pid": pid,
        "address": nanny.address if worker.status == Status.starting else worker.worker_address,
        "memory_limit": memory.memory_limit if memory._last_terminated_pid == pid else None,
        "was_unresponsive": was_unresponsive,
    }
    os.write(2, f"{WORKER_EXIT}{json.dumps(news)}\n".encode())
