"""Telling the agent when a nanny's worker exits unasked."""

from __future__ import annotations

import json
import os
from typing import Any

from distributed.core import Status
from distributed.nanny import WorkerProcess

from ..process import WORKER_EXIT


def report_worker_exits() -> None:
    """For every nanny of this process, since classes such as CUDAWorker make their own."""
    mark_stopped = WorkerProcess.mark_stopped

    # Dask has no hook for this: a nanny only logs the status, and does so after a restart too.
    def report_and_mark_stopped(self: Any) -> None:
        try:
            if self.status == Status.running:  # it is `stopping` if the nanny has asked
                _report(self)
        finally:
            mark_stopped(self)

    WorkerProcess.mark_stopped = report_and_mark_stopped  # type: ignore[method-assign]


def _report(worker: Any) -> None:
    memory, pid = worker.on_exit.__self__.memory_manager, worker.process.pid
    news = {
        "status": worker.process.exitcode,
        "pid": pid,
        "address": worker.worker_address,
        "memory_limit": memory.memory_limit if memory._last_terminated_pid == pid else None,
    }
    os.write(2, f"{WORKER_EXIT}{json.dumps(news)}\n".encode())
