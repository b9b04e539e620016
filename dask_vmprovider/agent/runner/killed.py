"""Putting the cause of a worker's death into the ``KilledWorker`` that its task fails with."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

import cloudpickle  # type: ignore[import-untyped]
from distributed import KilledWorker, Scheduler, SchedulerPlugin

from ..exits import UNRESPONSIVE
from ..steps import Failure
from ..trouble import in_full, name_tasks
from .calls import watched
from .drain import claim_of
from .nanny import TTL_CHECK

PREEMPTED = "The cloud preempted the VM."
_WAIT_SECONDS = 5
"""How long a task that is about to fail waits for its worker's VM to say why."""
_REMEMBERED = 5000
_ASKED_FOR = ("dask-vm-", "nanny-restart", "nanny-close", "worker-lifetime-reached")
"""How the reasons begin that a worker gives when it closes because somebody wanted it to."""
_MORE_TRIES = 'raise "distributed.scheduler.allowed-failures" in dask_config.'
_NOTICES = {
    "preempted": Failure(
        "crash",
        PREEMPTED,
        f'Use spot_policy="on-demand" or shorter tasks, or {_MORE_TRIES}',
    ),
    "shutdown": Failure(
        "crash",
        "The VM was shut down.",
        f"cluster.history says what became of it. To outlast that, {_MORE_TRIES}",
    ),
}
_VANISHED = Failure(
    "crash",
    "The worker vanished and its VM gave no cause, so the VM was probably preempted, deleted or "
    "frozen for lack of memory.",
    "cluster.history says what became of it, and cluster.get_logs() has its last lines.",
)


@dataclass
class _Ending:
    """What is known of how one worker goes."""

    vm: str
    nanny: str | None
    is_deliberate: bool = False
    closing_reason: str | None = None
    """What the worker said, if it had the time to."""
    failure: Failure | None = None
    is_explained: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[Any] = field(default_factory=list)
    is_raised: bool = False
    """Whether a client has been sent the cause in an exception."""

    def explain(self, failure: Failure) -> None:
        self.failure = failure
        self.is_explained.set()


class KilledWorkers(SchedulerPlugin):
    """Dask fails a task the moment that its worker's connection drops, before the cause is known.

    It has no hook for that, so this wraps ``remove_worker``, ``restart_workers`` and
    ``transition``.
    """

    name = "dask-vm-killed-workers"

    def __init__(self, scheduler: Scheduler, mask: Callable[[object], str]) -> None:
        self._scheduler = scheduler
        self._mask = mask
        self._endings: collections.OrderedDict[str, _Ending] = collections.OrderedDict()
        self._notices: dict[str, Failure] = {}
        self._remove_worker = self._replace("remove_worker", self._remove)
        self._restart_workers = self._replace("restart_workers", self._restart)
        self._transition = self._replace("transition", self._explained_transition)
        handlers = scheduler.handlers  # they hold the methods that were there before
        handlers["unregister"] = self._remove
        handlers["restart_workers"] = watched(handlers["restart_workers"], self._restarting)
        scheduler.add_plugin(self)

    async def worker_died(
        self, address: str, status: int, cause: str, remedy: str, tail: Sequence[str]
    ) -> dict[str, Any]:
        """Take a VM's word of an exit. ``address`` is the worker's or its nanny's."""
        workers = self._scheduler.workers.values()
        worker = next((each for each in workers if address in (each.address, each.nanny)), None)
        if worker:
            ending = self._ending_of(worker)
            ending.explain(Failure("crash", cause, remedy, tail))
            # A child of the dead process may keep its connection open.
            await self._remove(worker.address, stimulus_id="dask-vm-worker-died")
        else:
            latest = reversed(self._endings.items())
            found = next((end for key, end in latest if address in (key, end.nanny)), None)
            if found is None:
                return {"is_failure": bool(status), "tasks": "", "raised": False}
            ending = found
        is_orderly = not status and ending.closing_reason and not ending.tasks
        return {
            "is_failure": not (ending.is_deliberate or is_orderly),
            "tasks": self._mask(f"It was running {name_tasks(ending.tasks)}.")
            if ending.tasks
            else "",
            "raised": ending.is_raised,
        }

    def vm_is_going(self, vm: str, notice: str) -> None:
        self._notices[vm.partition(".")[0]] = _NOTICES.get(notice, _VANISHED)

    def log_event(self, topic: str, msg: Any) -> None:
        is_closing = isinstance(msg, dict) and msg.get("action") == "closing-worker"
        if is_closing and topic in self._scheduler.workers:
            ending = self._ending_of(self._scheduler.workers[topic])
            ending.closing_reason = str(msg.get("reason"))
            ending.is_deliberate |= ending.closing_reason.startswith(_ASKED_FOR)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._endings.pop(worker, None)  # its port may have been another's
        self._notices.pop(claim_of(scheduler.workers[worker]), None)

    def _replace(self, method: str, wrapper: Callable[..., Any]) -> Any:
        original = getattr(self._scheduler, method)
        setattr(self._scheduler, method, wrapper)
        return original

    def _ending_of(self, worker: Any) -> _Ending:
        if worker.address not in self._endings:
            self._endings[worker.address] = _Ending(claim_of(worker), worker.nanny)
            if len(self._endings) > _REMEMBERED + len(self._scheduler.workers):
                self._endings.popitem(last=False)
        return self._endings[worker.address]

    async def _restart(self, workers: list[str] | None = None, **kwargs: Any) -> Any:
        with self._restarting({**kwargs, "workers": workers}):
            return await self._restart_workers(workers, **kwargs)

    @contextlib.contextmanager
    def _restarting(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        known, chosen = self._scheduler.workers, arguments.get("workers")
        for address in known.keys() if chosen is None else known.keys() & chosen:
            ending = self._ending_of(known[address])
            if arguments.get("stimulus_id", "").startswith(TTL_CHECK):
                ending.explain(UNRESPONSIVE)
            else:
                ending.is_deliberate = True
        yield

    async def _remove(self, address: str, *, expected: bool = False, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        worker = scheduler.workers.get(scheduler.coerce_address(address))
        if worker:
            ending = self._ending_of(worker)
            ending.is_deliberate |= expected
            if not ending.is_deliberate:
                await self._await_cause(worker, ending)
            # Dask would count a restart against the tasks, and fail them after a few.
            expected = ending.is_deliberate
            if worker.address in scheduler.workers:
                likeliest = sorted(
                    worker.processing,
                    key=lambda task: (task not in worker.executing, task.priority),
                )
                ending.tasks = [task.key for task in likeliest[: worker.nthreads]]
        return await self._remove_worker(address, expected=expected, **kwargs)

    async def _await_cause(self, worker: Any, ending: _Ending) -> None:
        allowed = self._scheduler.allowed_failures
        will_fail = any(task.suspicious >= allowed for task in worker.processing)
        if will_fail and not ending.failure and ending.vm not in self._notices:
            # So that it is given nothing more meanwhile.
            self._scheduler.handle_worker_status_change("closing", worker, "dask-vm-worker-died")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(ending.is_explained.wait(), _WAIT_SECONDS)

    def _explained_transition(self, key: Any, finish: str, stimulus_id: str, **kwargs: Any) -> Any:
        ending = self._endings.get(kwargs.get("worker", ""))
        # Only the KilledWorker of remove_worker is plain bytes.
        if finish == "erred" and ending and isinstance(kwargs.get("exception"), bytes):
            error = cloudpickle.loads(kwargs["exception"])
            message = self._message(error, ending)
            kwargs.update(exception=_with_message(error, message), exception_text=message)
            clients = {each.client_key for each in self._scheduler.tasks[key].who_wants or ()}
            ending.is_raised |= clients != {"fire-and-forget"}
        return self._transition(key, finish, stimulus_id, **kwargs)

    def _message(self, error: KilledWorker, ending: _Ending) -> str:
        failure = ending.failure or self._notices.get(ending.vm)
        if not failure and ending.closing_reason:
            closed = f"The worker closed ({ending.closing_reason})."
            failure = Failure("crash", closed, "cluster.get_logs() has its last lines.")
        failure = failure or _VANISHED
        task = f"It had {name_tasks([error.task])}"
        if error.allowed_failures:
            task += f", which has now lost {error.allowed_failures + 1} workers"
        others = [key for key in ending.tasks if key != error.task]
        if others:
            task += f", and was also running {name_tasks(others)}"
        return in_full(ending.vm, f"{failure.cause} {task}.", failure.remedy, failure.tail)


def _with_message(error: KilledWorker, message: str) -> bytes:
    """The pickle of the error with another message. Loading it takes nothing but Dask."""

    # Dask's class builds its message from the arguments. A local class is pickled by value.
    class Explained(KilledWorker):
        def __str__(self) -> str:
            return message

        def __repr__(self) -> str:
            return f"KilledWorker({message!r})"

        def __reduce__(self) -> Any:
            """The standard pickle cannot find this class, so the message goes on as a note."""
            notes = [message, *getattr(self, "__notes__", ())]
            return KilledWorker, self.args, {**vars(self), "__notes__": notes}

    Explained.__name__ = Explained.__qualname__ = KilledWorker.__name__
    Explained.__module__ = KilledWorker.__module__

    class Carrier:
        def __reduce__(self) -> Any:
            return Explained, error.args

    return bytes(cloudpickle.dumps(Carrier()))
