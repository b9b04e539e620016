"""``Manager``: the blocking functions of this package, called directly or in a thread."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    cast,
    overload,
)

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.manage import operations, queries
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import Details, Node, Page, Preempted, Summary, Utilization
from dask_vmprovider.model import WORKER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.ui.report import Report
from dask_vmprovider.ui.report.model import Change

if TYPE_CHECKING:
    # The standard library's TypeVar takes a default only from Python 3.13.
    from typing_extensions import TypeVar

    _IsAsync = TypeVar("_IsAsync", bound=bool, default=Literal[False], covariant=True)
else:
    from typing import TypeVar

    _IsAsync = TypeVar("_IsAsync", bound=bool, covariant=True)

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class _Method(Protocol[_P, _R]):
    """A method as a type checker sees it: its result, or a coroutine of that if asynchronous."""

    @overload
    def __get__(self, manager: Manager[Literal[False]], owner: Any, /) -> Callable[_P, _R]: ...
    @overload
    def __get__(
        self, manager: Manager[Literal[True]], owner: Any, /
    ) -> Callable[_P, Coroutine[Any, Any, _R]]: ...
    @overload
    def __get__(self, manager: Manager[bool], owner: Any, /) -> Callable[_P, Any]: ...
    @overload
    def __get__(self, manager: None, owner: Any, /) -> Callable[Concatenate[Any, _P], Any]: ...


def _sync_or_async(method: Callable[Concatenate[Any, _P], _R]) -> _Method[_P, _R]:
    """Changes only the method's type. It spares each method two overloads."""
    return cast("_Method[_P, _R]", method)


class Manager(Generic[_IsAsync]):
    """The clusters of one project or region, whoever started them.

    Parameters
    ----------
    cloud
        "ec2", "gce" or "local".
    asynchronous
        Return a coroutine from every method. A call that is cancelled still runs to its end.
        To annotate such a manager, write ``Manager[Literal[True]]``.
    **options
        Cluster options. ``region``, ``projectid`` and the credentials choose where to look. The
        others become defaults for the clusters that ``create`` starts.

    Examples
    --------
    >>> manager = Manager("ec2", region="us-east-2")
    >>> [cluster.name for cluster in manager.list()]
    """

    @overload
    def __init__(
        self: Manager[Literal[False]],
        cloud: str,
        asynchronous: Literal[False] = False,
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self: Manager[Literal[True]], cloud: str, asynchronous: Literal[True], **options: Any
    ) -> None: ...
    @overload
    def __init__(self: Manager[bool], cloud: str, asynchronous: bool, **options: Any) -> None: ...
    def __init__(self, cloud: str, asynchronous: bool = False, **options: Any) -> None:
        self.asynchronous: bool = checked("asynchronous", parse.boolean, asynchronous)
        self._account = Account(cloud, options)

    @_sync_or_async
    def list(
        self,
        *,
        owner: str | None = None,
        ended: bool = False,
        page_size: int = 100,
        page_token: str | None = None,
    ) -> Page:
        """List the clusters in all zones, in order of name.

        Parameters
        ----------
        owner
            Only the clusters that this user started.
        ended
            Add the clusters that have ended, if this computer has their records.
        page_size
            The most clusters to return.
        page_token
            The ``next_token`` of the previous page.

        Returns
        -------
        Page
            A ``Summary`` of each cluster, and the token for the next page.
        """
        return self._call(queries.page, page_size, page_token, owner, ended)

    @_sync_or_async
    def get(self, name: str) -> Summary:
        """Look up one cluster by the cloud's labels. This needs none of its keys.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Summary
            Its state, owner, size and zones.

        Raises
        ------
        ClusterNotFoundError
            If the cloud has no VM of such a cluster.
        """
        return self._call(queries.get, name)

    @_sync_or_async
    def details(self, name: str) -> Details:
        """Describe a cluster in full.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Details
            Its groups, nodes, utilization, cost and errors. If the cluster cannot be asked, this
            has only what the cloud knows, and ``note`` says why.
        """
        return self._call(queries.details, name)

    @_sync_or_async
    def create(self, /, name: str | None = None, **options: Any) -> Summary:
        """Start a cluster and leave it running.

        Parameters
        ----------
        name
            The cluster's name. By default one is made up.
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        Summary
            The new cluster.
        """
        return self._call(operations.create, {**options, "name": name} if name else options)

    @_sync_or_async
    def update(
        self,
        name: str,
        *,
        size: int | None = None,
        maximum: int | None = None,
        spot: bool | str | None = None,
        group: str = WORKER,
        wait: bool = False,
    ) -> None:
        """Resize a worker group, or change whether it uses spot VMs.

        Parameters
        ----------
        name
            The cluster's name or id.
        size
            A fixed number of VMs or, with ``maximum``, the fewest.
        maximum
            Let the group adapt to the demand, up to this many VMs.
        spot
            A boolean or a ``spot_policy``, for the VMs that are launched from now on.
        group
            The worker group to change.
        wait
            Return only when the new workers have joined and the surplus ones have gone.
        """
        return self._call(operations.update, name, group, size, maximum, spot, wait)

    @_sync_or_async
    def delete(self, name: str) -> Summary:
        """Delete everything that has the cluster's label. This needs none of its keys.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Summary
            The cluster, in the state "ended".

        Raises
        ------
        LeakError
            If something could not be deleted. The message names it.
        """
        return self._call(operations.delete, name)

    @_sync_or_async
    def pause(self, name: str) -> None:
        """Stop a cluster's VMs and keep their disks. Results in memory are lost.

        Parameters
        ----------
        name
            The cluster's name or id.
        """
        return self._call(operations.pause, name)

    @_sync_or_async
    def resume(self, name: str) -> None:
        """Start a paused cluster's VMs, and wait for its workers.

        Parameters
        ----------
        name
            The cluster's name or id.
        """
        return self._call(operations.resume, name)

    @_sync_or_async
    def nodes(self, name: str) -> builtins.list[Node]:
        """List a cluster's VMs.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        list of Node
            The scheduler's VM first. Without the cluster's keys, no node has a ``usage``.
        """
        return self._call(queries.nodes, name)

    @_sync_or_async
    def utilization(self, name: str) -> Utilization:
        """Ask a cluster how busy it is.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Utilization
            The workers' threads, memory and GPUs, and how many tasks are running and queued.
        """
        return self._call(queries.utilization, name)

    @_sync_or_async
    def with_room(
        self, *, cpus: int = 0, memory: int | str = 0, gpus: int = 0, on_one_node: bool = False
    ) -> builtins.list[Summary]:
        """Find the running clusters that have this much free.

        Parameters
        ----------
        cpus
            Free threads.
        memory
            Free memory, in bytes or as text such as "16 GiB".
        gpus
            Free GPUs.
        on_one_node
            All of it must be free on a single VM.

        Returns
        -------
        list of Summary
            Only clusters whose keys this computer has. One that does not answer is left out,
            with a warning.
        """
        return self._call(queries.with_room, cpus, memory, gpus, on_one_node)

    @_sync_or_async
    def cordon(self, name: str, node: str) -> None:
        """Give a node no new tasks. It finishes those that it has, and keeps its results.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        """
        return self._call(operations.cordon, name, node, True)

    @_sync_or_async
    def uncordon(self, name: str, node: str) -> None:
        """Give a cordoned node tasks again.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        """
        return self._call(operations.cordon, name, node, False)

    @_sync_or_async
    def drain(self, name: str, node: str, *, replace: bool = False) -> None:
        """Move a node's results to other workers, and delete it.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        replace
            Launch another VM in its place. Otherwise its group shrinks.

        Raises
        ------
        ConfigurationError
            If its results have nowhere to go. The node then stays.
        """
        return self._call(operations.drain, name, node, replace)

    @_sync_or_async
    def preempt(self, name: str) -> Preempted:
        """Cancel the unfinished futures, and restart the busy workers that have a nanny.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Preempted
            How many futures were cancelled, and which workers were restarted or are still busy.
        """
        return self._call(operations.preempt, name)

    @_sync_or_async
    def console_url(self, name: str) -> str | None:
        """Link to the page of the cloud's console that lists a cluster's VMs.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        str or None
            None if the cloud has no console.
        """
        return self._call(queries.console_url, name)

    @_sync_or_async
    def history(self, name: str, node: str | None = None) -> builtins.list[Change]:
        """List the changes of state of a cluster and its VMs, even after it has ended.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            Only this VM's changes. Give its name, "scheduler", or its group and number.

        Returns
        -------
        list of Change
            The oldest first, each with its reason.
        """
        return self._call(queries.history, name, node)

    @_sync_or_async
    def report(self, name: str) -> Report:
        """Report what a cluster has done, even after it has ended.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Report
            Its VMs, cost, tasks and errors, to save as JSON or as one HTML page.
        """
        return self._call(queries.report_of, name)

    def __repr__(self) -> str:
        return f"Manager({self._account.cloud.name!r})"

    def _call(
        self,
        function: Callable[Concatenate[Account, _P], _R],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _R:
        """If asynchronous, this returns a coroutine. ``_sync_or_async`` tells callers so."""

        def call() -> _R:
            return function(self._account, *args, **kwargs)

        async def in_background() -> _R:
            return await asyncio.wrap_future(in_thread(call))

        return cast("_R", in_background()) if self.asynchronous else call()
