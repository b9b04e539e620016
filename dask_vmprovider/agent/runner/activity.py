"""The work that the scheduler's tasks do not show: actors, ``client.run``, transfers and queues."""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Any, ContextManager, Iterator, Mapping

import cloudpickle  # type: ignore[import-untyped]
from distributed import Scheduler
from distributed.scheduler import heartbeat_interval

from . import calls

# Work is listed, not what is routine: a periodic call that a later Dask adds must not keep a
# cluster, and its bill, running for ever.
_SCHEDULER_CALLS = (
    "benchmark_hardware",
    "gather",
    "rebalance",
    "register_nanny_plugin",
    "register_scheduler_plugin",
    "register_worker_plugin",
    "replicate",
    "restart",
    "restart_workers",
    "run_function",
    "scatter",
    "update_data",
)
_COORDINATION = (
    "event_",
    "multi_lock_",
    "publish_",
    "queue_",
    "semaphore_acquire",
    "semaphore_release",
    "variable_",
)
"""Prefixes. Making one of these calls is work, but waiting in one is not."""
_EVERY_WORKER = "*"
_LATE_SECONDS = 5


def is_a_tasks(client: str) -> bool:
    """Whether a task made this client. Its id is ``CLASS-NAME-UUID``."""
    return client.split("-")[1:2] == ["worker"]


class Activity:
    def __init__(self, scheduler: Scheduler) -> None:
        self.running = 0
        """How many calls the scheduler itself is running or relaying."""
        self.submissions = 0
        """How many graphs have come from clients other than the tasks' own."""
        self._scheduler = scheduler
        self._changes = 0
        self._relayed: collections.Counter[str] = collections.Counter()
        self._reported: dict[str, int] = {}
        handlers = scheduler.handlers
        for name, handler in handlers.items():
            if name in _SCHEDULER_CALLS:
                handlers[name] = calls.watched(handler, self._count)
            elif name in ("broadcast", "proxy"):
                handlers[name] = calls.watched(handler, self._count_relayed)
            elif name.startswith(_COORDINATION):
                handlers[name] = calls.watched(handler, self._note)
        # A large graph takes long to unpack, before any of its tasks exists.
        streams = scheduler.stream_handlers
        streams["update-graph"] = calls.watched(streams["update-graph"], self._count_graph)
        scheduler.extensions[calls.NAME] = self
        # Through the scheduler it reaches every class of worker, and each that a nanny restarts.
        # By value, since a worker that the user starts by hand has no agent to import it from.
        cloudpickle.register_pickle_by_value(calls)
        scheduler.worker_plugins[calls.NAME] = cloudpickle.dumps(calls.WorkerCalls())

    def heartbeat(self, worker: Any, data: Mapping[str, int]) -> None:
        """Dask calls this with what ``WorkerCalls.heartbeat`` returned."""
        self._changes += data["finished"]
        if data["running"]:
            self._reported[worker.address] = data["running"]
        else:
            self._reported.pop(worker.address, None)

    def counter(self) -> int:
        """A number that differs from the last one if there has been work since, or still is."""
        self._reported = {k: n for k, n in self._reported.items() if k in self._scheduler.workers}
        self._changes += bool(self.running or self._reported)
        return int(self._scheduler.transition_counter) + self._changes

    def running_on(self, worker: Any) -> int:
        """A call that blocks a worker's event loop stops the heartbeats that would tell of it."""
        relayed = self._relayed.get(worker.address, 0) + self._relayed.get(_EVERY_WORKER, 0)
        is_blocked = bool(worker.actors) and self._is_late(worker)
        return max(relayed, self._reported.get(worker.address, 0), int(is_blocked))

    def _is_late(self, worker: Any) -> bool:
        interval = heartbeat_interval(len(self._scheduler.workers))
        return bool(time.time() - worker.last_seen > 2 * interval + _LATE_SECONDS)

    @contextlib.contextmanager
    def _note(self, arguments: object) -> Iterator[None]:
        self._changes += 1
        yield

    @contextlib.contextmanager
    def _count(self, arguments: object) -> Iterator[None]:
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._changes += 1

    def _count_graph(self, arguments: Mapping[str, Any]) -> ContextManager[None]:
        self.submissions += not is_a_tasks(arguments["client"])
        return self._count(arguments)

    @contextlib.contextmanager
    def _count_relayed(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        if arguments["msg"].get("op") not in calls.WORKER_CALLS:
            yield
            return
        named = [arguments["worker"]] if "worker" in arguments else arguments.get("workers")
        workers = collections.Counter([_EVERY_WORKER] if named is None else named)
        self._relayed += workers
        try:
            with self._count(arguments):
                yield
        finally:
            self._relayed -= workers
