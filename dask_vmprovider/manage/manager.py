"""``Manager``: the blocking functions of this package, called directly or in a thread."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TextIO,
    cast,
    overload,
)

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Finding
from dask_vmprovider.manage import (
    access,
    logs,
    maintenance,
    operations,
    queries,
    scripts,
    smoke_test,
)
from dask_vmprovider.manage.access import Tunnel
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.logs import LogStream
from dask_vmprovider.manage.views import (
    Details,
    Elsewhere,
    Node,
    Page,
    Preempted,
    SmokeTest,
    StartedScript,
    Summary,
    Utilization,
)
from dask_vmprovider.model import SCHEDULER, VM, WORKER, Resource
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.provider import Site
from dask_vmprovider.session.groups import Plan
from dask_vmprovider.session.jobs import KEEP_OUTPUT, AnyPath
from dask_vmprovider.session.logs import Moment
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

    If the cloud's API hangs, a method raises ``TransientError`` after ``start_timeout``.
    ``delete`` and ``reap`` give up after ``close_timeout``.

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
    def list_elsewhere(self) -> builtins.list[Elsewhere]:
        """List the clusters that this computer knows in the cloud's other projects or regions.

        Returns
        -------
        list of Elsewhere
            Those that may still run, going by their records. ``list`` does not show them.
        """
        return self._call(queries.elsewhere)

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
    def create(
        self, /, name: str | None = None, *, adapt: tuple[int, int] | None = None, **options: Any
    ) -> Summary:
        """Start a cluster and leave it running.

        Parameters
        ----------
        name
            The cluster's name. By default one is made up.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
            This implies ``detached=True``, since something has to do the scaling.
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        Summary
            The new cluster.
        """
        return self._call(operations.create, adapt, {**options, "name": name} if name else options)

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
        force: bool = False,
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
        force
            With a fixed ``size``, delete the surplus VMs without draining them.
        """
        return self._call(operations.update, name, group, size, maximum, spot, wait, force)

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

    @_sync_or_async
    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        nodes: str | Iterable[str] = (),
        source: Literal["system", "dask"] | None = None,
        since: Moment = None,
        until: Moment = None,
        errors_only: bool = False,
    ) -> LogStream:
        """Read the logs of a running cluster's VMs, those of VMs that have died too.

        Parameters
        ----------
        name
            The cluster's name or id.
        follow
            Go on with new lines until the cluster ends or the stream is closed.
        nodes
            Only these VMs or groups, such as "worker-3" or "scheduler".
        source
            Only the boot and the install ("system"), or only Dask's processes ("dask").
        since
            A datetime, a timestamp, or an age such as "10 minutes".
        until
            The same. It cannot be combined with ``follow``.
        errors_only
            Only errors and tracebacks.

        Returns
        -------
        LogStream
            A ``LogLine`` for each line, oldest first.
        """
        return self._call(logs.stream, name, follow, nodes, source, since, until, errors_only)

    @_sync_or_async
    def run_script(
        self,
        /,
        script: AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[AnyPath] = (),
        output: str | None = None,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> int:
        """Run a script on a new cluster, print its output, and delete the cluster.

        Parameters
        ----------
        script
            The path of a Python script. It runs on the scheduler's VM, where ``Client()`` finds
            the cluster.
        args
            Its command-line arguments.
        files
            Files and folders to put beside it.
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        int
            The script's exit status.
        """
        return self._call(scripts.run, script, args, files, output, adapt, options)

    @_sync_or_async
    def start_script(
        self,
        /,
        script: AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[AnyPath] = (),
        output: str | None = None,
        keep_output: float | str = KEEP_OUTPUT,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> StartedScript:
        """Start a script on a new detached cluster, which removes itself when the script ends.

        Parameters
        ----------
        script
            The path of a Python script. It runs on the scheduler's VM, where ``Client()`` finds
            the cluster.
        args
            Its command-line arguments.
        files
            Files and folders to put beside it.
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        keep_output
            With no ``output``, how long the scheduler's VM then stays for ``script_output``.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        StartedScript
            The cluster, and what it costs to keep the output on it.
        """
        return self._call(scripts.start, script, args, files, output, keep_output, adapt, options)

    @_sync_or_async
    def has_script(self, name: str) -> bool:
        """Ask a running cluster whether it has been given a script.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        bool
            True if a script runs on it, or has run.
        """
        return self._call(scripts.exists, name)

    @_sync_or_async
    def script_output(
        self,
        name: str,
        *,
        follow: bool = False,
        timeout: float | str | None = None,
        output: str | None = None,
        out: TextIO | None = None,
        err: TextIO | None = None,
    ) -> int | None:
        """Print the output of a cluster's latest script, from its beginning.

        Parameters
        ----------
        name
            The cluster's name or id.
        follow
            Go on until the script ends.
        timeout
            How long to follow at most.
        output
            The URL that the script was started with. It is read if the cluster has gone.
        out
            Where its standard output goes. By default ``sys.stdout``.
        err
            Where its standard error goes. By default ``sys.stderr``.

        Returns
        -------
        int or None
            Its exit status, or None if it still runs.

        Raises
        ------
        WaitTimeoutError
            If it still runs after ``timeout``. It is left running.
        """
        return self._call(scripts.copy_output, name, follow, timeout, output, out, err)

    @_sync_or_async
    def dashboard(self, name: str, *, port: int = 0) -> Tunnel:
        """Open a tunnel to a cluster's dashboard. It does not keep an idle cluster alive.

        Parameters
        ----------
        name
            The cluster's name or id.
        port
            The port on this computer's loopback. By default a free one.

        Returns
        -------
        Tunnel
            It has the ``url``. Close it when you are done.
        """
        return self._call(access.dashboard, name, port)

    @_sync_or_async
    def ssh_command(self, name: str, node: str = SCHEDULER) -> builtins.list[str]:
        """Give the command that opens a shell on a VM. This needs none of the cluster's keys.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, "scheduler", or its group and number, as in "worker-3".

        Returns
        -------
        list of str
            The program and its arguments.

        Raises
        ------
        ConfigurationError
            If the VM takes no login. The message says which options would allow one.
        """
        return self._call(access.ssh_command, name, node)

    @_sync_or_async
    def export(self, name: str) -> str:
        """Give the record with which another computer can use a cluster.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        str
            For ``adopt`` or ``from_name``. It is a secret: it lets one run code on the cluster.
        """
        return self._call(access.export, name)

    @_sync_or_async
    def adopt(self, name: str, record: str) -> Summary:
        """Save an exported record on this computer, and check that it opens this cluster.

        Parameters
        ----------
        name
            The cluster's name or id.
        record
            What ``export`` gave on the other computer.

        Returns
        -------
        Summary
            The cluster, whose keys this computer now has.
        """
        return self._call(access.adopt, name, record)

    @_sync_or_async
    def plan(self, /, **options: Any) -> Plan:
        """Work out what ``create`` would launch, and its price. This creates nothing.

        Parameters
        ----------
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        Plan
            The machines of each group, and the hourly price.
        """
        return self._call(maintenance.plan, options)

    @_sync_or_async
    def diagnose(self) -> builtins.list[Finding]:
        """Check that a cluster with the manager's options could start. This creates nothing.

        Returns
        -------
        list of Finding
            One for each check of credentials, APIs, permissions, network, quota and the folder
            of records. One that has not passed has its ``fix``.
        """
        return self._call(maintenance.diagnose)

    @_sync_or_async
    def smoke_test(self, *, confirm: Callable[[str], bool] | None = None) -> SmokeTest | None:
        """Start the smallest cluster, run a task, replace a worker, close, and look for leftovers.

        It costs under 0.10 USD, and is refused if the manager's options would make it dearer.

        Parameters
        ----------
        confirm
            Is told what would run and what that costs, before anything starts. False stops it.

        Returns
        -------
        SmokeTest or None
            Each step's time and error, or None if it was not confirmed.
        """
        return self._call(smoke_test.run, confirm)

    @_sync_or_async
    def reap(
        self,
        *,
        dry_run: bool = False,
        firewalls: bool = False,
        only: Iterable[VM | Resource] | None = None,
    ) -> builtins.list[VM | Resource]:
        """Delete what clusters that have ended left behind.

        Parameters
        ----------
        dry_run
            Only find it.
        firewalls
            Add the shared firewall rules that no VM uses.
        only
            What a dry run returned, or a part of it. Nothing else is deleted, and of this only
            what is still left over.

        Returns
        -------
        list of VM or Resource
            What was deleted, or would be.

        Raises
        ------
        LeakError
            If something could not be deleted. The message names it.
        """
        return self._call(maintenance.reap, dry_run, firewalls, only)

    @_sync_or_async
    def site(self) -> Site:
        """Say where the manager looks, which may come from the cloud's own configuration.

        Returns
        -------
        Site
            Its ``description`` is for people, and its ``location`` has the options that name it.
        """
        return self._call(queries.site)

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
