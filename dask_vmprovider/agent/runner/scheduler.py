"""Starting the scheduler, and telling the controller what it sees."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import itertools
import platform
import time
from typing import Any, Callable, Mapping

from distributed import Scheduler

from ..protocol import Demand, Overview
from . import insight, security_of
from .activity import Activity, is_a_tasks
from .drain import Drains, claim_of
from .modules import ModuleWatch
from .scatters import Scatters

_SAMPLE = 2000
_UNKNOWN_TASK_SECONDS = 0.5  # as Dask assumes
_BOOT_TIMEOUT = 600


async def start(
    spec: Mapping[str, Any], operations: dict[str, Callable[..., Any]]
) -> tuple[Scheduler, dict[str, Any]]:
    options = {
        "host": spec["host"],
        "port": spec["port"],
        "protocol": "tls" if spec["tls"] else "tcp",
        "security": security_of(spec),
        "dashboard": importlib.util.find_spec("bokeh") is not None,
        # The dashboard asks for no certificate, so the hub's pipe is the only way to it.
        "dashboard_address": "127.0.0.1:0",
    }
    scheduler: Any = Scheduler(**{**options, **spec["options"]})
    # Before it listens, since workers may be waiting for it.
    drains, activity = Drains(scheduler), Activity(scheduler)
    # Around Activity's handler, since waiting for a worker is demand and not yet work.
    scatters = Scatters(scheduler, spec.get("boot_timeout", _BOOT_TIMEOUT))
    await scheduler
    operations["overview"] = functools.partial(_overview, scheduler, drains, activity, scatters)
    operations["cordon"] = drains.cordon
    operations.update(insight.operations(scheduler, spec["secrets"]))
    operations["forget_changed_modules"] = ModuleWatch().forget_changed
    return scheduler, {
        "services": {
            "scheduler": (spec["host"], scheduler.port),
            "dashboard": ("127.0.0.1", scheduler.http_server.port),
        },
        "versions": {
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in ("dask", "distributed")},
        },
    }


def _overview(
    scheduler: Scheduler, drains: Drains, activity: Activity, scatters: Scatters, leaving: list[str]
) -> Overview:
    drains.update(set(leaving))
    # An open connection proves nothing when a laptop sleeps. Heartbeats do.
    heartbeats = [
        client.last_seen
        for name, client in scheduler.clients.items()
        if name in scheduler.client_comms and not is_a_tasks(name)
    ]
    return {
        "workers": {
            str(worker.name): {
                "claim": claim_of(worker),
                "address": worker.address,
                "status": worker.status.name,
                "threads": worker.nthreads,
                "running": len(worker.processing) + activity.running_on(worker),
                "actors": len(worker.actors),
                "results": len(worker.has_what),
                "bytes": worker.nbytes,
                "memory_limit": worker.memory_limit or 0,
            }
            for worker in scheduler.workers.values()
        },
        "drains": drains.states,
        "demand": _demand(scheduler, scatters),
        "activity": activity.counter(),
        "calls": activity.running,
        "submissions": activity.submissions,
        "client_silence": max(0, time.time() - max(heartbeats)) if heartbeats else None,
    }


def _demand(scheduler: Scheduler, scatters: Scatters) -> list[Demand]:
    """The tasks that could run now, by the resources that they ask for."""
    demand: dict[tuple[Any, ...], Demand] = {}
    if scatters.need_a_worker:
        demand[()] = {"resources": {}, "tasks": 1, "seconds": _UNKNOWN_TASK_SECONDS}
    pools: list[Any] = [scheduler.queued, scheduler.unrunnable]
    pools += [worker.processing for worker in scheduler.workers.values()]
    for pool in filter(None, pools):
        # The newest too: a few tasks that need a rare resource may be at the back.
        sample = list(itertools.islice(pool, _SAMPLE))
        if len(pool) > _SAMPLE and isinstance(pool, dict):
            sample += itertools.islice(reversed(pool), min(_SAMPLE, len(pool) - _SAMPLE))
        weight = len(pool) / len(sample)
        for task in sample:
            resources = task.resource_restrictions or {}
            entry = demand.setdefault(
                tuple(sorted(resources.items())), {"resources": resources, "tasks": 0, "seconds": 0}
            )
            entry["tasks"] += weight
            entry["seconds"] += weight * _duration(task.prefix)
    return list(demand.values())


def _duration(prefix: Any) -> float:
    if prefix.duration_average >= 0:
        return float(prefix.duration_average)
    # None has finished yet, so the longest that one has run is the best guess.
    return float(max(2 * prefix.max_exec_time, _UNKNOWN_TASK_SECONDS))
