"""``VMCluster``: what every cloud's cluster can do."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, ClassVar, Self

from distributed.core import Status
from distributed.utils import Log, Logs
from tornado.ioloop import IOLoop

from dask_vmprovider import environment
from dask_vmprovider.cluster.scaling import ScalingCluster
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, Resource
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import checked
from dask_vmprovider.placement.cost import Cost
from dask_vmprovider.session import (
    attach,
    changes,
    close,
    groups,
    jobs,
    logs,
    notices,
    pausing,
    reaper,
    recorded_options,
    start,
)
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.ui import progress


class _Plan:
    """``XCluster.plan(...)`` is ours, while Dask's ``cluster.plan`` is the set of wanted names."""

    def __get__(self, cluster: VMCluster | None, owner: type[VMCluster]) -> Any:
        return owner._plan if cluster is None else set(cluster.worker_spec)


class VMCluster(ScalingCluster):
    """A Dask cluster on VMs. A cloud's subclass names its options and its provider.

    Parameters
    ----------
    asynchronous
        Make no cloud call until the cluster is awaited, and return awaitables from methods.
    loop
        The event loop to use, as for any Dask cluster.
    **options
        See docs/options.md. Each can also come from a ``DASK_VMPROVIDER__*`` variable or from
        ``vmprovider:`` in Dask's YAML.
    """

    options_class: ClassVar[type[Options]]
    provider_class: ClassVar[Any]
    """Makes a ``Provider`` from the options."""
    positional: ClassVar[tuple[str, ...]] = ()
    """The options that may come without a name, as in dask-cloudprovider."""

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
        parsed = self.options_class.load(options)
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
        """Attach to a running or paused cluster.

        On another computer, pass as ``record`` what ``export()`` gave. ``options`` say where to
        look and with which credentials; the rest are the cluster's own.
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
    def _plan(cls, **options: Any) -> groups.Plan:
        """What these options would create, and its hourly price. Creates nothing."""
        parsed = cls.options_class.load(options)
        return groups.plan(parsed, cls.provider_class(parsed))

    plan = _Plan()

    def export(self) -> str:
        """The record for ``from_name`` elsewhere. It is a secret: it lets one run code here."""
        self._session.check()
        return recorded_options.export(self._session.record)

    def detach(self) -> Any:
        """Leave the cluster running, under its idle timeout and its lifetime."""
        return self._end(lambda: close.detach(self._session))

    def shutdown(self, timeout: float | str | None = None) -> Any:
        """Delete the cluster, whoever started it."""
        return self._end(self._closing("it was shut down", timeout))

    def pause(self) -> Any:
        """Stop the VMs and keep their disks. Results in memory are lost."""
        return self._change_power(pausing.pause)

    def resume(self) -> Any:
        """Start a paused cluster's VMs, and wait for its workers. Make a new ``Client`` then."""
        return self._change_power(pausing.resume)

    def submit_script(
        self,
        script: jobs.AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[jobs.AnyPath] = (),
        output: str | None = None,
        shutdown: bool = False,
        keep_output: float | str = jobs.KEEP_OUTPUT,
    ) -> Any:
        """Start a Python script on the scheduler's VM, where ``Client()`` finds the cluster.

        Returns a ``Job``. ``files`` are put beside the script. Its output and status also go to
        ``output``, an fsspec URL. With ``shutdown``, a detached cluster then removes itself;
        if there is no ``output``, the scheduler's VM alone stays for ``keep_output``.
        """
        keep = checked("keep_output", parse.duration, keep_output)
        words, inputs = parse.many(lambda each: each, commas=False)(args), list(files)
        return self._blocking(
            lambda: jobs.submit(self._session, script, words, inputs, output, shutdown, keep)
        )

    @property
    def cost(self) -> Cost:
        """The hourly rate and the total so far. The first use may ask the cloud for prices."""
        session = self._session
        return session.history().priced(session.provider, self.options).cost(time.time())

    def sync(self, *args: Any, **kwargs: Any) -> Any:
        """Send what has changed in the local environment to the VMs, and restart the workers.

        Results in their memory are lost. With arguments, this is Dask's own ``sync``, which runs
        a coroutine function on the cluster's loop.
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
    ) -> Any:
        """The logs by VM, those of VMs that have died too.

        ``workers`` may name VMs or groups. ``source`` is "system" or "dask". ``since`` and
        ``until`` take a datetime, or an age such as "10 minutes".
        """

        def read() -> Logs:
            history = self.history
            names = logs.choose(dict.fromkeys(e.vm for e in history), scheduler, workers)
            texts: dict[str, list[str]] = {}
            if cluster and not source:
                texts["Cluster"] = self._own_log(history, since, until, errors_only)
            if names:
                with self._session.hub() as hub:
                    lines = logs.read(hub, names, source, since, until, errors_only)
                for line in lines:
                    key = "Scheduler" if logs.group_of(line.vm) == SCHEDULER else line.vm
                    texts.setdefault(key, []).append(line.text)
            return Logs({key: Log("\n".join(text)) for key, text in texts.items()})

        return self._blocking(read)

    @property
    def history(self) -> list[Event]:
        """Every change of a VM's stage, as ``(time, vm, stage, reason)``."""
        return list(self._session.history().events)

    @property
    def errors(self) -> list[VMProviderError]:
        """The latest errors that the cluster has met in the background."""
        return list(self._session.snapshot().errors)

    @property
    def dashboard_link(self) -> str:
        """An address on this computer's loopback, tunnelled over mutual TLS."""
        hub = self._session.control.hub()
        if hub is None or self.status is not Status.running:
            return ""
        return f"http://127.0.0.1:{hub.tunnel('dashboard')}/status"

    @classmethod
    def get_cloud_init(cls, architecture: str = "x86_64", **options: Any) -> str:
        """A cloud-config that installs the environment, to bake an image with."""
        parsed = cls.options_class.load(options)
        arch: Any = checked("architecture", parse.choice("x86_64", "aarch64"), architecture)
        return environment.baking_config(parsed, arch, parsed.extra_bootstrap)

    @classmethod
    def reap(
        cls, *, dry_run: bool = False, firewalls: bool = False, **options: Any
    ) -> list[VM | Resource]:
        """Delete and return what clusters that have ended left in the project or region.

        ``firewalls`` adds the shared rules that no VM uses. ``options`` say where to look.
        """
        return reaper.reap(cls.provider_class(cls.options_class.load(options)), dry_run, firewalls)

    def report(self) -> Any:
        """What the cluster has done so far, or did, to save as JSON or as one HTML page."""
        from dask_vmprovider.ui import report

        return self._blocking(lambda: report.of_session(self._session))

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
