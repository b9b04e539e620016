"""The methods that change how many workers a cluster has."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distributed.utils import NoOpAwaitable

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.cluster import adaptive
from dask_vmprovider.cluster.speccluster import DeployedCluster
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import WORKER, claim_name
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import (
    changes,
    waits,
)


class ScalingCluster(DeployedCluster):
    def scale(
        self,
        n: int = 0,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        group: str = WORKER,
        force: bool = False,
    ) -> Any:
        """Ask for ``n`` worker VMs, or enough for so much memory or so many cores.

        Returns at once, and ends adaptive scaling of the group. VMs that go are drained first;
        one that cannot be is kept, unless ``force`` is set or ``n`` is 0.
        """
        pool = changes.pool_named(self._deployment, group)
        cores, size = checked("cores", parse.count, cores or 0), memory or 0
        enough = adaptive.vms_for(pool, cores, checked("memory", parse.size, size), math.ceil)
        count = max(checked("n", parse.count, n), enough)
        self._deployment.order("scale", group=group, size=count, force=bool(force))
        return NoOpAwaitable() if self.asynchronous else None

    scale_up = scale

    def scale_down(self, workers: Iterable[str]) -> Any:
        """Drain and delete the VMs of the workers with these names."""
        self._deployment.order("release", names=list(map(claim_name, parse.names(workers))))
        return NoOpAwaitable() if self.asynchronous else None

    def adapt(self, *, group: str | None = None, **bounds: Any) -> adaptive.Adaptive:  # type: ignore[override]
        """Follow the demand, between ``minimum`` and ``maximum`` VMs.

        With no ``group``, the bounds are the default group's, and each other group that has no
        policy yet may grow from zero to the same maximum. docs/scaling.md has the keywords.
        """
        pool = changes.pool_named(self._deployment, group or WORKER)
        policy = adaptive.policy_from(bounds, pool)
        self._deployment.order("adapt", group=pool.group.name, policy=policy)
        from_zero = dataclasses.replace(policy, minimum=0)
        for other in [] if group else self._deployment.roll.worker_pools:
            if other is not pool and other.policy is None:
                self._deployment.order("adapt", group=other.group.name, policy=from_zero)
        self._adaptive = adaptive.Adaptive(self._deployment, pool.group.name, policy)
        return self._adaptive

    def add_worker_group(
        self,
        name: str,
        n_workers: int = 0,
        *,
        resources: Mapping[str, float] | None = None,
        **options: Any,
    ) -> Any:
        """Add workers of another kind. What ``options`` leave out is as for the default group.

        Tasks that ask for ``resources``, which each worker process offers, run only here.
        """
        usual = self.options
        if not self._deployment.is_founder:
            # The record leaves these out, but the default group has them.
            keywords = dict(changes.pool_named(self._deployment, WORKER).group.worker_options)
            keywords.pop("resources", None)
            usual = dataclasses.replace(usual, worker_options=keywords)
        group = usual.for_group(options).worker_group(checked("name", values.group_name, name))
        if resources:
            offered = checked("resources", values.resources, resources)
            keywords = {**group.worker_options, "resources": offered}
            group = dataclasses.replace(group, worker_options=keywords)
        size = checked("n_workers", parse.count, n_workers)

        def add() -> None:
            changes.add_group(self._deployment, group)
            self._deployment.order("scale", group=group.name, size=size, force=False)

        return self._blocking(add)

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Wait for this many worker processes, by default for ``start_timeout`` at most.

        Raises at once, with the cause, when they cannot come.
        """
        wanted = checked("n_workers", parse.count, n_workers)
        seconds = checked("timeout", parse.duration, timeout or self.options.start_timeout)
        deployment = self._deployment

        def wait(abandoned: Callable[[], None]) -> None:
            def pause(seconds: float) -> None:
                deployment.sleep(seconds)
                abandoned()

            with deployment.progress.waiting(deployment.roll):
                waits.wait(deployment.roll, waits.joined_workers, wanted, seconds, pause)
            # scheduler_info hears of the same workers by another route, a moment later.
            patience = time.monotonic() + 5
            while len(self.scheduler_info["workers"]) < wanted and time.monotonic() < patience:
                pause(0.02)

        if not self.asynchronous:
            return wait(lambda: None)
        return _until_cancelled(wait)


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
