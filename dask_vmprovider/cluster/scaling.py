"""The methods that change how many workers a cluster has."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import distributed
from distributed.utils import NoOpAwaitable
from tornado.ioloop import IOLoop

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.cluster import adaptive, awaitable
from dask_vmprovider.cluster.lazy import changes, logs
from dask_vmprovider.cluster.speccluster import SessionCluster
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import SCHEDULER, WORKER, claim_name
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.declare import checked, nearest
from dask_vmprovider.session import waits
from dask_vmprovider.session.core import Session


class ScalingCluster(SessionCluster):
    def __init__(self, session: Session, asynchronous: bool, loop: IOLoop | None) -> None:
        self._adapting: dict[str, adaptive.Adaptive] = {}
        """What the latest ``adapt()`` returned, by group."""
        self._users_adaptive: distributed.Adaptive | None = None
        self._range = session.options.adapt_range if session.role is Role.FOUNDER else None
        """From ``n_workers=[2, 20]``, unless the user scales or adapts before the start ends."""
        if self._range:  # a bad setting of Dask's is refused before there is a VM
            spec = session.snapshot().groups[WORKER].spec
            adaptive.policy_from(_bounds(self._range), spec, session.options)
        super().__init__(session, asynchronous, loop)

    async def _start_once(self) -> None:
        await super()._start_once()
        # Only now, or a slow start would lose the workers that it waits for.
        if self._range:
            self.adapt(group=WORKER, **_bounds(self._range))

    def scale(  # type: ignore[override]
        self,
        n: int = 0,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        group: str = WORKER,
        force: bool = False,
    ) -> awaitable.Nothing:
        """Ask for a number of worker VMs, and return at once. This ends adaptive scaling.

        If the cluster refuses the request later, the error goes to ``errors`` and is raised by
        the next ``wait_for_workers``.

        Parameters
        ----------
        n
            How many VMs. A group has 10,000 at most.
        memory
            At least enough VMs for this much memory, in bytes or as text such as "1 TiB".
        cores
            At least enough VMs for this many cores.
        group
            The worker group to resize.
        force
            Delete surplus VMs without draining them. Otherwise one that cannot be drained is
            kept, unless ``n`` is 0.
        """
        spec = changes.worker_group(self._session, group).spec
        cores, size = checked("cores", parse.count, cores or 0), memory or 0
        enough = adaptive.vms_for(spec, cores, checked("memory", parse.size, size), math.ceil)
        count = max(checked("n", values.vm_count, n), adaptive.within_limit(enough))
        self._session.submit(commands.Scale(group, count, bool(force)))
        self._supersede(group)
        return cast("awaitable.Nothing", NoOpAwaitable() if self.asynchronous else None)

    scale_up = scale

    def scale_down(self, workers: Iterable[str]) -> awaitable.Nothing:
        """Ask for these workers' VMs to be drained and deleted, and return at once.

        Parameters
        ----------
        workers
            The names of VMs, as in ``workers``, or the names or addresses of Dask workers on them.

        Raises
        ------
        ConfigurationError
            If the cluster has never had one of them. Nothing is deleted then.
        """
        given = checked("workers", parse.names, workers)
        vms = {each: claim_name(self._worker_name(each)) for each in given}
        self._session.check_running()
        # One that has gone meanwhile is no mistake of the caller's.
        had = {event.vm for event in self._session.snapshot().history}
        known = {vm for vm in had if logs.group_of(vm) != SCHEDULER}
        for name in (each for each, vm in vms.items() if vm not in known):
            if vms[name] in had:
                raise ConfigurationError(
                    f"{name!r} is on the scheduler's VM, which cannot be scaled down.",
                    "Leave it out.",
                )
            raise ConfigurationError(
                f"The cluster has had no worker {name!r}.",
                f"{nearest(name, known)}cluster.workers has their names.",
            )
        self._session.submit(commands.Release(list(vms.values())))
        return cast("awaitable.Nothing", NoOpAwaitable() if self.asynchronous else None)

    def adapt(self, *, group: str | None = None, **bounds: Any) -> adaptive.Adaptive:  # type: ignore[override]
        """Let the number of worker VMs follow the demand.

        Parameters
        ----------
        group
            The worker group. With none, the bounds are the default group's, and each other
            group that does not adapt yet may grow from zero to the same maximum.
        **bounds
            ``minimum`` and ``maximum`` count VMs, 10,000 at most. ``minimum_cores``,
            ``maximum_cores``, ``minimum_memory`` and ``maximum_memory`` are other ways to say
            them. ``interval``, ``wait_count`` and ``target_duration`` set the pace. One that is
            left out comes from ``distributed.adaptive`` in Dask's configuration, if you have
            changed it there. ``worker_key`` may group workers by VM or more finely.
            ``Adaptive`` takes your own subclass of ``distributed.Adaptive``, on a cluster that
            has one worker on each VM and one group, and is not detached. It runs as on any Dask
            cluster, and its instance is returned.

        Returns
        -------
        Adaptive
            The bounds in VMs, and a way to stop. It is never awaited.
        """
        chosen = changes.worker_group(self._session, group or WORKER)
        if kind := adaptive.users_class(bounds.pop("Adaptive", None), self._session):
            return cast(adaptive.Adaptive, self._adapt_with(kind, bounds, chosen.spec))
        policy = adaptive.policy_from(bounds, chosen.spec, self.options)
        self._session.submit(commands.Adapt(chosen.name, policy))
        if self._users_adaptive:
            self._users_adaptive.stop()
        from_zero = dataclasses.replace(policy, minimum=0)
        for other in [] if group else self._session.snapshot().worker_groups:
            if other.name != chosen.name and other.policy is None:
                self._session.submit(commands.Adapt(other.name, from_zero))
        self._supersede(chosen.name)
        handle = adaptive.Adaptive(self._session, chosen.name, policy)
        self._adaptive = self._adapting[chosen.name] = handle
        return handle

    def _adapt_with(
        self, kind: type[distributed.Adaptive], arguments: Mapping[str, Any], spec: GroupSpec
    ) -> distributed.Adaptive:
        # It drives the cluster through scale() and scale_down(), which drains before it deletes.
        made = kind(self, **adaptive.keywords_for_class(arguments, spec, self.options))
        self._session.submit(commands.Adapt(WORKER, None))
        self._supersede(WORKER)
        if self._users_adaptive:
            self._users_adaptive.stop()
        self._adaptive = self._users_adaptive = made
        return made

    async def _close_comms(self) -> None:
        if self._users_adaptive:
            self._users_adaptive.stop()
        await super()._close_comms()

    def _supersede(self, group: str) -> None:
        if group == WORKER:
            self._range = None
        if earlier := self._adapting.pop(group, None):
            earlier._is_over = True

    def add_worker_group(
        self,
        name: str,
        n_workers: int | Sequence[int] = 0,
        *,
        resources: Mapping[str, float] | None = None,
        **options: Any,
    ) -> awaitable.Nothing:
        """Add workers of another kind. This does not wait for them to join.

        Parameters
        ----------
        name
            The group's name, for ``scale`` and ``adapt``.
        n_workers
            How many VMs to start with, 10,000 at most, or a range to adapt in, such as ``[0, 5]``.
        resources
            Dask resources that each worker process offers. Tasks that ask for them run only here.
        **options
            The options that may differ between groups. The rest are as for the default group.
        """
        if self._users_adaptive and self._users_adaptive.periodic_callback:
            raise ConfigurationError(
                f"{type(self._users_adaptive).__name__} is scaling the cluster, and knows nothing "
                "of worker groups.",
                "Call stop() on it first.",
            )
        usual = self.options
        if self._session.role is not Role.FOUNDER:
            # The record leaves these out, but the default group has them.
            keywords = dict(changes.worker_group(self._session, WORKER).spec.group.worker_options)
            keywords.pop("resources", None)
            usual = dataclasses.replace(usual, worker_options=keywords)
        own = usual.for_group(options)
        group = own.worker_group(checked("name", values.group_name, name))
        changes.check_release(self._session, own)
        if resources:
            offered = checked("resources", values.resources, resources)
            keywords = {**group.worker_options, "resources": offered}
            group = dataclasses.replace(group, worker_options=keywords)
        counts = checked("n_workers", values.vm_count_or_range, n_workers)
        size, policy = counts if isinstance(counts, int) else counts[-2], None
        if not isinstance(counts, int):
            policy = adaptive.policy_from(_bounds(counts), GroupSpec(group), self.options)

        def add() -> None:
            changes.add_group(self._session, group)
            self._session.execute(commands.Scale(group.name, size))
            if policy:
                self._session.execute(commands.Adapt(group.name, policy))

        return cast("awaitable.Nothing", self._blocking(add))

    def wait_for_workers(  # type: ignore[override]
        self, n_workers: int, timeout: float | str | None = None
    ) -> awaitable.Nothing:
        """Wait until this many worker processes have joined.

        Parameters
        ----------
        n_workers
            How many processes, over all groups.
        timeout
            In seconds or as text such as "5 minutes". By default ``start_timeout``. With 0 it
            checks once.

        Raises
        ------
        WaitTimeoutError
            If they have not joined in time. The message says where the others are.
        VMProviderError
            At once if they cannot come, or if an earlier ``scale`` was refused.
        """
        wanted = checked("n_workers", parse.count, n_workers)
        given = self.options.start_timeout if timeout is None else timeout
        seconds = 0 if given in (0, "0", "0s") else checked("timeout", parse.duration, given)
        session = self._session

        def wait(abandoned: Callable[[], None]) -> None:
            def count(now: Snapshot) -> int:
                abandoned()
                return waits.joined_workers(now)

            session.check_running()
            with session.listener.waiting(session.snapshot):
                waits.for_workers(session.control, count, wanted, seconds, session.shortfall)
            # scheduler_info hears of the same workers by another route, a moment later.
            patience = time.monotonic() + 5
            while len(self.scheduler_info["workers"]) < wanted and time.monotonic() < patience:
                session.sleep(0.02)
                abandoned()
            if any(
                each["status"] == "init" for each in list(self.scheduler_info["workers"].values())
            ):
                with contextlib.suppress(OSError):  # a timeout too: the workers have joined
                    self._on_loop(self._refresh_workers, asynchronous=False, callback_timeout=5)

        if self.asynchronous:
            return cast("awaitable.Nothing", _until_cancelled(wait))
        wait(lambda: None)
        return cast("awaitable.Nothing", None)


def _bounds(counts: Sequence[int]) -> dict[str, Any]:
    return {"minimum": counts[0], "maximum": counts[-1]}


async def _until_cancelled(wait: Callable[[Callable[[], None]], None]) -> None:
    """Run a wait in a thread, and end it when nobody awaits it any more."""
    awaited = True

    def abandoned() -> None:
        if not awaited:
            raise VMProviderError("The wait was cancelled.")

    try:
        await asyncio.wrap_future(in_thread(wait, abandoned))
    finally:
        awaited = False
