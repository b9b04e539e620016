"""Emptying a VM's workers so that no result is lost and no task runs twice."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed import Scheduler
from distributed.core import Status

_STIMULUS = "dask-vm-drain"


def claim_of(worker: Any) -> str:
    return str(worker.name).partition(".")[0]


class Drains:
    def __init__(self, scheduler: Scheduler) -> None:
        self.states: dict[str, str] = {}
        """By claim: draining, drained, or stuck (it holds an actor, or results that have
        nowhere to go for now)."""
        self._scheduler = scheduler
        self._addresses: dict[str, list[str]] = {}
        """The workers of each claim that is leaving, as of the last update."""
        self._tasks: dict[str, asyncio.Future[None]] = {}
        self._cordoned: set[str] = set()
        scheduler.stream_handlers["worker-status-change"] = self._on_status_change

    def update(self, leaving: set[str]) -> None:
        """Drain these claims, and put any other that was draining back to work."""
        recalled = self._addresses.keys() - leaving
        self._addresses = {claim: [] for claim in leaving}
        for claim in recalled:
            del self.states[claim]
            if claim in self._tasks:
                self._tasks.pop(claim).cancel()
        staying = []
        for worker in self._scheduler.workers.values() if leaving or recalled else ():
            claim = claim_of(worker)
            if claim in leaving:
                self._addresses[claim].append(worker.address)
            elif claim in recalled:
                staying.append(worker)
        # All before any drain runs, so that nothing moves to a worker that is about to go too.
        for claim, addresses in self._addresses.items():
            if not addresses:
                self.states[claim] = "drained"
            elif claim not in self._tasks or self._tasks[claim].done():
                for worker in self._workers(claim):
                    self._set_status(worker, Status.closing_gracefully)
                self.states[claim] = "draining"
                self._tasks[claim] = asyncio.ensure_future(self._drain(claim))
        for worker in staying:
            self._set_status(worker, Status.running)

    def cordon(self, claim: str, cordoned: bool) -> int:
        """Give a claim's workers no new tasks, or give them tasks again. Returns how many."""
        workers = [each for each in self._scheduler.workers.values() if claim_of(each) == claim]
        if claim in self._addresses:
            return 0
        if cordoned and workers:
            self._cordoned.add(claim)
        else:
            self._cordoned.discard(claim)
        # The workers are not told, so they finish what they were given.
        for worker in workers:
            self._on_status_change(Status.running.name, worker.address, "dask-vm-cordon")
        return len(workers)

    def _on_status_change(self, status: str, worker: str, stimulus_id: str) -> None:
        """Hold back a worker that says it is running: it has just joined, or has memory again."""
        known = self._scheduler.workers.get(worker)
        if known and status == Status.running.name:
            claim = claim_of(known)
            if claim in self._addresses or claim in self._cordoned:
                status = Status.closing_gracefully.name
        self._scheduler.handle_worker_status_change(status, worker, stimulus_id)

    async def _drain(self, claim: str) -> None:
        while workers := self._workers(claim):
            # Results first: a preempted VM may not live to see its running tasks end.
            moved = await self._retire(workers, remove=False, close_workers=False)
            if moved and not any(await asyncio.gather(*map(self._is_busy, workers))):
                moved = await self._retire(workers, close_workers=True)
            self.states[claim] = "draining" if moved else "stuck"
            if self._workers(claim):
                await asyncio.sleep(1 if moved else 2)

    async def _retire(self, workers: list[Any], **how: Any) -> bool:
        """Dask refuses a worker that holds an actor, or the only copy of a result."""
        addresses = [worker.address for worker in workers]
        retired = await self._scheduler.retire_workers(workers=addresses, **how)
        return all(each in retired or each not in self._scheduler.workers for each in addresses)

    async def _is_busy(self, worker: Any) -> bool:
        """Give the tasks that a worker has not started to others, and say whether work is left."""
        if worker.address not in self._scheduler.workers:
            return False
        try:
            left = await self._scheduler.rpc(worker.address).dask_vm_work_left()
        except OSError:
            return True  # a call may be blocking it, and Dask removes a worker that is dead
        if left is None:  # it is still starting, and has no such handler yet
            return bool(worker.processing)
        # They would wait there until the worker closes, and a running task may wait for them.
        unstarted = set(left["unstarted"])
        for key in [task.key for task in worker.processing if task.key in unstarted]:
            self._scheduler.stream_handlers["reschedule"](
                key=key, worker=worker.address, stimulus_id=_STIMULUS
            )
        return bool(worker.processing or left["calls"])

    def _workers(self, claim: str) -> list[Any]:
        workers = self._scheduler.workers
        return [workers[address] for address in self._addresses[claim] if address in workers]

    def _set_status(self, worker: Any, status: Status) -> None:
        # What Scheduler.retire_workers does first. A worker that is not running starts no task.
        message = {"status": status.name, "stimulus_id": _STIMULUS}
        self._scheduler.worker_send(worker.address, {"op": "worker-status-change", **message})
        self._on_status_change(worker=worker.address, **message)
