"""``VMCluster``: what every cloud's cluster can do."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, cast, overload

from distributed import Client
from distributed.core import Status
from distributed.utils import Log, Logs
from tornado.ioloop import IOLoop

from dask_vmprovider import environment
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.cluster import awaitable, settings
from dask_vmprovider.cluster.lazy import changes, jobs, logs, pausing, planning, programs, report
from dask_vmprovider.cluster.scaling import ScalingCluster
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import VM, Resource
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import checked
from dask_vmprovider.options.values import KEEP_OUTPUT
from dask_vmprovider.placement.cost import Cost
from dask_vmprovider.session import attach, close, notices, reaper, recorded_options, regions, start
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.ui import progress


class _Planner(Protocol):
    def __call__(self, **options: Any) -> planning.Plan: ...


class _Plan:
    """``XCluster.plan(...)`` is ours, while Dask's ``cluster.plan`` is the set of wanted names."""

    @overload
    def __get__(self, cluster: None, owner: type[VMCluster]) -> _Planner: ...
    @overload
    def __get__(self, cluster: VMCluster, owner: type[VMCluster]) -> set[str]: ...
    def __get__(self, cluster: VMCluster | None, owner: type[VMCluster]) -> _Planner | set[str]:
        return owner._plan if cluster is None else set(cluster.worker_spec)


class VMCluster(ScalingCluster):
    """A Dask cluster on VMs: the base of ``GCPCluster``, ``EC2Cluster`` and ``LocalVMCluster``.

    Making one starts it, and waits for its first workers.

    Parameters
    ----------
    *place
        The options that may come without a name, such as a region and a zone.
    asynchronous
        Make no cloud call until the cluster is awaited, and return awaitables from methods.
    loop
        The event loop to use, as for any Dask cluster.
    **options
        The cluster's options, which ``help()`` on a cloud's class lists. Each can also come from a
        ``DASK_VMPROVIDER__*`` variable or from ``vmprovider:`` in Dask's YAML.
    """

    options_class: ClassVar[type[Options]]
    provider_class: ClassVar[Any]
    """Makes a ``Provider`` from the options."""
    positional: ClassVar[tuple[str, ...]] = ()
    """The options that may come without a name, as in dask-cloudprovider."""

    if TYPE_CHECKING:
        # Dask gives these no types, or one that cannot be awaited.
        name: str

        @property
        def requested(self) -> set[str]: ...

        def __enter__(self) -> Self: ...

        def get_client(self) -> Client: ...

        def close(self, timeout: float | str | None = None) -> awaitable.Nothing: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "options_class" in vars(cls):
            own = list(inspect.signature(VMCluster.__init__).parameters.values())[2:-1]
            options = cls.options_class.signature().parameters.values()
            cls.__signature__ = inspect.Signature([*options, *own])  # type: ignore[attr-defined]

    def __init__(
        self,
        *place: str,
        asynchronous: bool | None = False,
        loop: IOLoop | None = None,
        **options: Any,
    ) -> None:
        if len(place) > len(self.positional) or options.keys() & self.positional[: len(place)]:
            raise ConfigurationError("The arguments cannot be told apart.", "Give each by name.")
        options |= zip(self.positional, place, strict=False)
        parsed = self.options_class.load(options).for_start()
        if not parsed.security:
            notices.warn(
                "With security=False, traffic between the VMs is not encrypted, and any user of "
                "this computer can reach the scheduler. The port stays closed to the internet."
            )
        session = start.new(parsed, self.provider_class(parsed), progress.for_options(parsed))
        is_async = checked("asynchronous", parse.boolean, asynchronous or False)
        super().__init__(session, is_async, loop)

    @classmethod
    def from_name(  # type: ignore[override]
        cls,
        name: str,
        *,
        record: str | None = None,
        asynchronous: bool = False,
        loop: IOLoop | None = None,
        **options: Any,
    ) -> Self:
        """Attach to a running or paused cluster. Closing the result only detaches from it.

        Parameters
        ----------
        name
            The cluster's name or id.
        record
            What ``export()`` gave, if the cluster was started on another computer.
        asynchronous
            Attach only when awaited, and return awaitables from methods.
        loop
            The event loop to use.
        **options
            Those that say where to look, with which credentials, or how this process behaves are
            applied. The rest were fixed at the start, and must equal the cluster's.

        Returns
        -------
        VMCluster
            An instance of the class that it is called on.

        Raises
        ------
        ClusterNotFoundError
            If the cloud has no such cluster.
        RecordError
            If this computer does not have the cluster's keys.
        ConfigurationError
            If an option differs from the cluster's and cannot be applied.
        """
        if record:
            recorded_options.adopt(record)
        cluster = cls.__new__(cls)
        session = attach.by_name(
            cls.options_class, cls.provider_class, name, options, listener_for=progress.for_options
        )
        recorded_options.refuse_unusable(session.record, cls.options_class, options)
        is_async = checked("asynchronous", parse.boolean, asynchronous or False)
        ScalingCluster.__init__(cluster, session, is_async, loop)
        return cluster

    @classmethod
    def _plan(cls, **options: Any) -> planning.Plan:
        """Work out what these options would launch, and its price. This creates nothing.

        Call it on the class. On a cluster, ``plan`` is Dask's set of the wanted workers' names.

        Parameters
        ----------
        **options
            As for a new cluster.

        Returns
        -------
        Plan
            The machines of each group, and the hourly price.
        """
        parsed = cls.options_class.load(options)
        return _deadline(parsed).call(planning.plan, parsed, cls.provider_class(parsed))

    plan = _Plan()

    def export(self) -> str:
        """Give the record with which another computer can attach.

        Returns
        -------
        str
            For ``from_name(record=...)``. It is a secret: it lets one run code on the cluster.
        """
        self._session.check()
        return recorded_options.export(self._session.record)

    def detach(self) -> awaitable.Nothing:
        """Leave the cluster running, under its idle timeout and its lifetime."""
        return cast("awaitable.Nothing", self._end(lambda: close.detach(self._session)))

    def shutdown(self, timeout: float | str | None = None) -> awaitable.Nothing:
        """Delete the cluster, whoever started it.

        Parameters
        ----------
        timeout
            How long to try, in seconds or as text such as "30s". By default ``close_timeout``.

        Raises
        ------
        LeakError
            If something is left. The message names it, and the call may be repeated.
        """
        return cast("awaitable.Nothing", self._end(self._closing("it was shut down", timeout)))

    def pause(self) -> awaitable.Nothing:
        """Stop the VMs and keep their disks. Results in memory are lost."""
        return cast("awaitable.Nothing", self._change_power(pausing.pause))

    def resume(self) -> awaitable.Nothing:
        """Start a paused cluster's VMs, and wait for its workers. Make a new ``Client`` then."""
        return cast("awaitable.Nothing", self._change_power(pausing.resume))

    def submit_script(
        self,
        script: jobs.AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[jobs.AnyPath] = (),
        output: str | None = None,
        shutdown: bool = False,
        keep_output: float | str = KEEP_OUTPUT,
    ) -> awaitable.Job:
        """Start a Python script on the scheduler's VM, where ``Client()`` finds the cluster.

        Parameters
        ----------
        script
            The script's path on this computer.
        args
            Its command-line arguments.
        files
            Files, folders and globs to put beside it, and into every worker's working folder. The
            modules that it imports go without being named.
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        shutdown
            Have the cluster remove itself when the script ends. This needs ``detached=True``.
        keep_output
            With ``shutdown`` and no ``output``, how long the scheduler's VM stays for the output
            to be read.

        Returns
        -------
        Job
            The script, which has started.
        """
        keep = checked("keep_output", parse.duration, keep_output)
        words, inputs = parse.many(lambda each: each, commas=False)(args), list(files)

        def submit() -> jobs.Job:
            program = programs.of_script(script, words, inputs, self.options)
            return jobs.submit(
                self._session, program, output=output, ends_cluster=shutdown, keep_output=keep
            )

        return cast("awaitable.Job", self._blocking(submit))

    @property
    def cost(self) -> Cost:
        """The hourly rate and the total so far. The first use may ask the cloud for prices."""
        past, provider = self._session.history(), self._session.provider
        if past.unpriced:
            past = _deadline(self.options).call(past.priced, provider, self.options)
        return past.cost(time.time())

    @overload
    def sync(self) -> awaitable.Nothing: ...
    @overload
    def sync(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...
    def sync(self, *args: Any, **kwargs: Any) -> Any:
        """Send the code, packages and ``files`` that have changed, and restart the workers.

        Results in their memory are lost. Nothing is installed if only Python code or ``files``
        have changed.

        Parameters
        ----------
        *args
            With any argument this is Dask's own ``sync(func, ...)``, which runs a coroutine
            function on the cluster's loop.
        **kwargs
            The same.
        """
        if args or kwargs:
            return self._on_loop(*args, **kwargs)
        return self._blocking(lambda: changes.sync(self._session))

    def get_logs(
        self,
        cluster: bool = True,
        scheduler: bool = True,
        workers: bool | str | Iterable[str] = True,
        *,
        source: str | None = None,
        since: logs.Moment = None,
        until: logs.Moment = None,
        errors_only: bool = False,
    ) -> awaitable.Logs:
        """Read the logs by VM, those of VMs that have died too.

        Once the cluster has ended, these are the last lines, which this computer has kept.

        Parameters
        ----------
        cluster
            Include the cluster's own history.
        scheduler
            Include the scheduler's VM.
        workers
            Include the workers' VMs, or only these VMs, groups and workers' addresses.
        source
            Only the boot and the install ("system"), or only Dask's processes ("dask").
        since
            A datetime, a timestamp, or an age such as "10 minutes".
        until
            The same.
        errors_only
            Only errors and tracebacks.

        Returns
        -------
        Logs
            Dask's dictionary of texts, under "Cluster", "Scheduler" and the workers' names.
        """

        def read() -> Logs:
            filters = since, until, errors_only
            texts = logs.by_vm(
                self._session, scheduler, workers, source, *filters, self._worker_name
            )
            if cluster and not source:
                texts = {"Cluster": self._own_log(self.history, *filters), **texts}
            return Logs({key: Log("\n".join(text)) for key, text in texts.items()})

        return cast("awaitable.Logs", self._blocking(read))

    @property
    def history(self) -> list[Event]:
        """Every change of a VM's stage, as ``(time, vm, stage, reason)``."""
        return list(self._session.history().events)

    @property
    def errors(self) -> list[VMProviderError]:
        """The latest errors met in the background, such as a failed launch or a refused scale."""
        return list(self._session.snapshot().errors)

    @property
    def dashboard_link(self) -> str:
        """An address on this computer's loopback, tunnelled over mutual TLS.

        It follows Dask's setting ``distributed.dashboard.link``, as a proxy such as JupyterHub's
        needs.
        """
        hub = self._session.control.hub()
        if hub is None or self.status is not Status.running:
            return ""
        return settings.dashboard_link(hub.tunnel("dashboard"), self.options)

    @classmethod
    def get_cloud_init(cls, architecture: str = "x86_64", **options: Any) -> str:
        """Write a cloud-config that installs the environment, to bake an image with.

        Parameters
        ----------
        architecture
            The image's: "x86_64" or "aarch64".
        **options
            As for a new cluster. Those of the environment say what is installed.

        Returns
        -------
        str
            User-data for the VM from which the image is made.
        """
        parsed = cls.options_class.load(options)
        if parsed.vm_network:
            raise ConfigurationError(
                "User-data is no place for vm_proxy or vm_ca_file.", "Use `dask-vm bake`."
            )
        arch: Any = checked("architecture", parse.choice("x86_64", "aarch64"), architecture)
        return environment.baking_config(parsed, arch, parsed.extra_bootstrap)

    @classmethod
    def reap(
        cls, *, dry_run: bool = False, firewalls: bool = False, **options: Any
    ) -> list[VM | Resource]:
        """Delete what clusters that have ended left in the project or region.

        Parameters
        ----------
        dry_run
            Only find it.
        firewalls
            Add the shared firewall rules that no VM uses.
        **options
            Where to look, and with which credentials. ``close_timeout`` is how long to try.

        Returns
        -------
        list of VM or Resource
            What was deleted, or would be.

        Raises
        ------
        LeakError
            If something could not be deleted. The message names it.
        """
        parsed = cls.options_class.load(options)
        found = _deadline(parsed).call(regions.providers, parsed, cls.provider_class)
        return reaper.reap_all(found, dry_run, firewalls, parsed.close_timeout)

    def report(self) -> awaitable.Report:
        """Report what the cluster has done so far, or did if it has ended.

        Returns
        -------
        Report
            Its VMs, cost, tasks and errors, to save as JSON or as one HTML page.
        """
        deadline = _deadline(self.options)
        made = self._blocking(lambda: deadline.call(report.of_session, self._session))
        return cast("awaitable.Report", made)

    def _repr_html_(self, cluster_status: object = None) -> str:
        from dask_vmprovider.ui import widgets

        return widgets.summary_html(self)

    def _widget(self) -> Any:
        from dask_vmprovider.ui import widgets

        return widgets.cluster_widget(self)

    def __repr__(self) -> str:
        # Client(cluster) quotes this when it finds the cluster closed.
        if ended := self._session.control.ended:
            return f"{type(self).__name__}({self.name}, closed. {ended.cause})"
        if self._session.phase is Phase.PAUSED:
            return f"{type(self).__name__}({self.name}, paused)"
        return str(super().__repr__())  # type: ignore[no-untyped-call]

    def _own_log(
        self, history: list[Event], since: logs.Moment, until: logs.Moment, errors_only: bool
    ) -> list[str]:
        if errors_only:
            return [error.summary for error in self.errors]
        first, last = logs.moment(since, "since") or 0, logs.moment(until, "until") or math.inf
        return [
            f"{datetime.fromtimestamp(at):%F %T} {vm}: {stage} {reason}".rstrip()
            for at, vm, stage, reason in history
            if first < at <= last
        ]


def _deadline(options: Options) -> Deadline:
    return Deadline(options.start_timeout, option="start_timeout")
