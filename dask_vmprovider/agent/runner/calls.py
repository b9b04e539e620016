"""Counting the calls that run the user's code or move their data, outside of any task.

This module is pickled whole and sent to each worker, so it imports nothing else of the agent.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, Iterator, Mapping

from distributed import Worker, WorkerPlugin
from distributed.core import Status

NAME = "dask-vm-calls"
WORKER_CALLS = (
    "actor_attribute",
    "actor_execute",
    "get_data",
    "plugin-add",
    "run",
    "run_coroutine",
    "update_data",
    "upload_file",
)
_UNSTARTED = ("waiting", "ready", "constrained")


def watched(
    handler: Callable[..., Any], watch: Callable[[Mapping[str, Any]], ContextManager[None]]
) -> Callable[..., Any]:
    """A server's handler, run inside the context that ``watch`` makes of its arguments."""

    # Dask reads the signature to decide whether to pass the connection and the serializers.
    @functools.wraps(handler)
    async def handle(*args: Any, **kwargs: Any) -> Any:
        with watch(kwargs):
            result = handler(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

    return handle


class WorkerCalls(WorkerPlugin):
    """Reports a worker's calls with its heartbeats, and answers a drain's question."""

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._running = 0
        self._finished = 0
        for name in worker.handlers.keys() & WORKER_CALLS:
            worker.handlers[name] = watched(worker.handlers[name], self._count)
        worker.handlers["dask_vm_work_left"] = self._work_left
        worker.extensions[NAME] = self

    def heartbeat(self) -> dict[str, int]:
        finished, self._finished = self._finished, 0
        return {"running": self._running, "finished": finished}

    def _work_left(self) -> dict[str, Any]:
        # Until the worker has heard that it is to go, it may start any of its tasks.
        has_heard = self._worker.status is Status.closing_gracefully
        tasks = self._worker.state.tasks.values() if has_heard else ()
        return {
            "calls": self._running,
            "unstarted": [task.key for task in tasks if task.state in _UNSTARTED],
        }

    @contextlib.contextmanager
    def _count(self, arguments: object) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._finished += 1
