"""``Manager``: the blocking functions of this package, called directly or in a thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.manage import changing, reading
from dask_vmprovider.manage.account import Account
from dask_vmprovider.model import WORKER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked


class Manager:
    """The clusters of one project or region, whoever started them.

    >>> manager = Manager("ec2", region="us-east-2")
    >>> [cluster.name for cluster in manager.list()]

    A cluster goes by its name or its id. The results are the classes of ``manage.views``.

    Parameters
    ----------
    cloud
        "ec2", "gce" or "local".
    asynchronous
        Return a coroutine from every method. A call that is cancelled still runs to its end.
    **options
        The cloud's options: where to look and with which credentials, and defaults for ``create``.
    """

    def __init__(self, cloud: str, asynchronous: bool = False, **options: Any) -> None:
        self.asynchronous = checked("asynchronous", parse.boolean, asynchronous)
        self._account = Account(cloud, options)

    def list(
        self,
        *,
        owner: str | None = None,
        ended: bool = False,
        page_size: int = 100,
        page_token: str | None = None,
    ) -> Any:
        """A ``Page`` of the clusters in all zones, by name. ``ended`` adds those on record here."""
        return self._call(reading.page, page_size, page_token, owner, ended)

    def get(self, name: str) -> Any:
        """A ``Summary``, from the cloud's labels alone."""
        return self._call(reading.get, name)

    def details(self, name: str) -> Any:
        """``Details``: its groups, nodes, utilization, cost and errors."""
        return self._call(reading.details, name)

    def create(self, name: str | None = None, **options: Any) -> Any:
        """Start a cluster and leave it running. Returns its ``Summary``."""
        return self._call(changing.create, {**options, "name": name} if name else options)

    def update(
        self,
        name: str,
        *,
        size: int | None = None,
        maximum: int | None = None,
        spot: bool | str | None = None,
        group: str = WORKER,
        wait: bool = False,
    ) -> Any:
        """Give a group a fixed ``size``, or with ``maximum`` let it adapt from ``size`` up to that.

        ``spot`` is a boolean or a ``spot_policy``, for the VMs that are launched from now on.
        With ``wait``, returns when the workers have joined.
        """
        return self._call(changing.update, name, group, size, maximum, spot, wait)

    def delete(self, name: str) -> Any:
        """Delete all that bears the cluster's label. Needs no record."""
        return self._call(changing.delete, name)

    def pause(self, name: str) -> Any:
        """Stop its VMs and keep their disks. Results in memory are lost."""
        return self._call(changing.pause, name)

    def resume(self, name: str) -> Any:
        """Start a paused cluster's VMs, and wait for its workers."""
        return self._call(changing.resume, name)

    def nodes(self, name: str) -> Any:
        """A ``Node`` for each VM."""
        return self._call(reading.nodes, name)

    def utilization(self, name: str) -> Any:
        """The ``Utilization`` of its workers, with the tasks that run and that are queued."""
        return self._call(reading.utilization, name)

    def with_room(
        self, *, cpus: int = 0, memory: int | str = 0, gpus: int = 0, on_one_node: bool = False
    ) -> Any:
        """The ``Summary`` of each cluster that has this much free, and whose keys are here."""
        return self._call(reading.with_room, cpus, memory, gpus, on_one_node)

    def cordon(self, name: str, node: str) -> Any:
        """Give a node no new tasks. It finishes those that it has, and keeps its results."""
        return self._call(changing.cordon, name, node, True)

    def uncordon(self, name: str, node: str) -> Any:
        """Give a node tasks again."""
        return self._call(changing.cordon, name, node, False)

    def drain(self, name: str, node: str, *, replace: bool = False) -> Any:
        """Move a node's results away and delete it. Unless it is replaced, its group shrinks."""
        return self._call(changing.drain, name, node, replace)

    def preempt(self, name: str) -> Any:
        """Cancel the unfinished futures, and restart the busy workers that have a nanny."""
        return self._call(changing.preempt, name)

    def console_url(self, name: str) -> Any:
        """The page of the cloud's console that lists its VMs. None if there is no console."""
        return self._call(reading.console_url, name)

    def history(self, name: str, node: str | None = None) -> Any:
        """Every ``Change`` of state of the cluster and its VMs, or of one. It outlasts them."""
        return self._call(reading.history, name, node)

    def report(self, name: str) -> Any:
        """Its ``Report``. Also once it has ended."""
        return self._call(reading.report_of, name)

    def __repr__(self) -> str:
        return f"Manager({self._account.cloud.name!r})"

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async def in_background() -> Any:
            return await asyncio.wrap_future(in_thread(function, self._account, *arguments))

        return in_background() if self.asynchronous else function(self._account, *arguments)
