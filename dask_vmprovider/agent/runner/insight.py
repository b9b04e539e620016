"""What the management API and the report ask of the scheduler."""

from __future__ import annotations

import asyncio
import collections
import itertools
import logging
import time
from typing import Any, Callable, Sequence

from distributed import Scheduler
from tornado.ioloop import PeriodicCallback

from . import notes
from .drain import claim_of
from .killed import KilledWorkers

logger = logging.getLogger(__name__)

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
_SAMPLE = 256
_MOST_SAMPLES = 600
_MOST_ENTRIES = 100
_LONGEST_TEXT = 4000
_RESTART_SECONDS = 15  # the hub waits 20 for an answer
_ROUTINE = {"worker-status-change", "add-client", "remove-client", "update-graph", "update_graph"}


def operations(scheduler: Scheduler, secrets: Sequence[str] = ()) -> dict[str, Callable[..., Any]]:
    recorder = Recorder(scheduler, secrets)
    killed = KilledWorkers(scheduler, recorder.text)
    notes.watch_scheduler(scheduler)
    return {
        "worker_died": killed.worker_died,
        "vm_is_going": killed.vm_is_going,
        "usage": lambda: usage(scheduler),
        "preempt": lambda: preempt(scheduler),
        "report": recorder.report,
    }


def usage(scheduler: Scheduler) -> dict[str, Any]:
    workers = [
        {
            "claim": claim_of(worker),
            "status": worker.status.name,
            "threads": worker.nthreads,
            "running": _running(worker),
            "assigned": len(worker.processing),
            "cpu": worker.metrics.get("cpu", 0),
            "memory": worker.memory.process,
            "memory_limit": worker.memory_limit or 0,
            "gpus": worker.resources.get("GPU", 0),
            "gpus_used": worker.used_resources.get("GPU", 0),
        }
        for worker in scheduler.workers.values()
    ]
    behind_others = sum(each["assigned"] - each["running"] for each in workers)
    return {
        "workers": workers,
        "queued": len(scheduler.queued) + len(scheduler.unrunnable) + behind_others,
    }


def _running(worker: Any) -> int:
    """How many of the tasks that a worker has been given fit its threads and resources.

    Its heartbeats would miss every task that is shorter than their interval.
    """
    left, count = dict(worker.resources), 0
    for task in itertools.islice(worker.processing, _SAMPLE):
        if count == worker.nthreads:
            break
        needs = task.resource_restrictions or {}
        if all(left.get(name, 0) >= amount for name, amount in needs.items()):
            left.update({name: left.get(name, 0) - amount for name, amount in needs.items()})
            count += 1
    return count


async def preempt(scheduler: Scheduler) -> dict[str, Any]:
    """Cancel every unfinished future, and stop the tasks that run where that is possible."""
    busy = [worker for worker in scheduler.workers.values() if worker.processing]
    wanted = collections.defaultdict(list)
    for task in scheduler.tasks.values():
        for client in (task.who_wants or ()) if task.state in _UNFINISHED else ():
            wanted[client.client_key].append(task.key)
    keys = list({key for each in wanted.values() for key in each})
    # While the clients still want the keys, for that is how the scheduler knows whom to tell.
    news = {"op": "cancelled-keys", "reason": "preempted", "msg": "The work was preempted."}
    for client_key, its_keys in wanted.items():
        scheduler.client_send(client_key, {**news, "keys": its_keys})
        scheduler.client_releases_keys(its_keys, client_key, "dask-vm-preempt")
    scheduler.log_event("all", {"action": "preempt", "count": len(keys)})
    # A thread cannot be interrupted, so only a restart frees its core.
    restartable = [worker for worker in busy if worker.nanny]
    if restartable:
        restart = scheduler.restart_workers(
            [worker.address for worker in restartable],
            wait_for_workers=False,
            on_error="return",
            stimulus_id="dask-vm-preempt",
        )
        await asyncio.wait([asyncio.ensure_future(restart)], timeout=_RESTART_SECONDS)
    return {
        "cancelled": len(keys),
        "restarted": [str(worker.name) for worker in restartable],
        "still_busy": [str(worker.name) for worker in busy if not worker.nanny],
    }


class Recorder:
    """Samples the cluster's load for its whole life, in a fixed amount of memory."""

    def __init__(self, scheduler: Scheduler, secrets: Sequence[str]) -> None:
        self._scheduler = scheduler
        # As in the logs: line by line, and not what is too short to be a secret.
        lines = {line for secret in secrets for line in secret.splitlines() if len(line) > 3}
        self._secrets = sorted(lines, key=len, reverse=True)
        self._samples: list[list[float]] = []
        self._pending: list[list[float]] = []
        self._stride = 1
        callback = PeriodicCallback(self._sample, 1000)
        scheduler.periodic_callbacks["dask-vm-recorder"] = callback
        callback.start()

    def report(self) -> dict[str, Any]:
        work: dict[str, Any] = {"time": time.time(), "samples": list(self._samples)}
        parts = {
            "computations": self._computations,
            "tasks": self._tasks,
            "exceptions": self._exceptions,
            "events": self._events,
        }
        for name, gather in parts.items():
            try:
                work[name] = gather()
            except AttributeError:
                logger.exception("This version of Dask does not give the report's %s", name)
        return work

    def _sample(self) -> None:
        seen = usage(self._scheduler)
        columns = ("threads", "running", "cpu", "memory", "memory_limit")
        sums = [sum(worker[column] for worker in seen["workers"]) for column in columns]
        self._pending.append([time.time(), *sums, seen["queued"]])
        if len(self._pending) >= self._stride:
            self._samples.append(_mean(self._pending))
            self._pending = []
        if len(self._samples) >= _MOST_SAMPLES:
            self._samples = [_mean(self._samples[n : n + 2]) for n in range(0, _MOST_SAMPLES, 2)]
            self._stride *= 2

    def _computations(self) -> list[dict[str, Any]]:
        return [
            {
                "start": each.start,
                "stop": each.stop if each.stop >= each.start else None,
                "tasks": sum(each.states.values()),
                "seconds": sum(group.all_durations["compute"] for group in each.groups),
                "names": sorted({self.text(group.prefix.name) for group in each.groups})[:8],
            }
            for each in self._scheduler.computations
            if each.groups
        ]

    def _tasks(self) -> list[dict[str, Any]]:
        kinds: list[dict[str, Any]] = [
            {
                "name": self.text(name),
                "finished": prefix.state_counts.get("memory", 0),
                "failed": prefix.state_counts.get("erred", 0),
                "seconds": prefix.all_durations["compute"],
            }
            for name, prefix in self._scheduler.task_prefixes.items()
        ]
        return sorted(kinds, key=lambda kind: kind["seconds"], reverse=True)[:_MOST_ENTRIES]

    def _exceptions(self) -> list[dict[str, Any]]:
        return [
            {
                "time": task.timestamp,
                "task": self.text(task.key),
                "exception": self.text(task.exception_text),
                "traceback": self.text(task.traceback_text),
            }
            for task in reversed(list(self._scheduler.erred_tasks)[:_MOST_ENTRIES])
        ]

    def _events(self) -> list[dict[str, Any]]:
        # Only what happened and where: an event's other fields may hold anything of the user's.
        events = [
            {
                "time": at,
                "action": self.text(event["action"]),
                "worker": self.text(event.get("worker") or ""),
            }
            for at, event in self._scheduler.get_events().get("all", ())
            if isinstance(event, dict) and "action" in event and event["action"] not in _ROUTINE
        ]
        return events[-_MOST_ENTRIES:]

    def text(self, value: object) -> str:
        """Short, and with the secrets masked."""
        text = str(value)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[-_LONGEST_TEXT:]


def _mean(rows: Sequence[Sequence[float]]) -> list[float]:
    return [round(sum(column) / len(rows), 2) for column in zip(*rows)]
