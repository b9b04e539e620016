"""Telling the agent when a nanny's worker exits unasked."""

from __future__ import annotations

import json
import os
import weakref
from typing import Any, Callable

from distributed.core import Status
from distributed.nanny import WorkerProcess

from ..process import WORKER_EXIT

TTL_CHECK = "check-worker-ttl"
"""How the reason begins when the scheduler restarts a worker that has fallen silent."""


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
        try:
            # It is `stopping` if the nanny has asked.
            if self.status == Status.running or self in unresponsive:
                _report(self, self in unresponsive)
        finally:
            unresponsive.discard(self)
            mark_stopped(self)

    WorkerProcess.kill = note_and_kill  # type: ignore[method-assign]
    WorkerProcess.mark_stopped = report_and_mark_stopped  # type: ignore[method-assign]


def _report(worker: Any, was_unresponsive: bool) -> None:
    memory, pid = worker.on_exit.__self__.memory_manager, worker.process.pid
    news = {
        "status": worker.process.exitcode,
        "pid": pid,
        "address": worker.worker_address,
        "memory_limit": memory.memory_limit if memory._last_terminated_pid == pid else None,
        "was_unresponsive": was_unresponsive,
    }
    os.write(2, f"{WORKER_EXIT}{json.dumps(news)}\n".encode())
