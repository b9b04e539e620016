"""One process's hold on a cluster: its options, provider, record and control loop."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dask_vmprovider import environment, store
from dask_vmprovider._support.clock import SYSTEM_CLOCK
from dask_vmprovider.agent import protocol
from dask_vmprovider.boot import bundle
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.calls import Caller
from dask_vmprovider.controller.core import Controller, Role
from dask_vmprovider.controller.loop import ControlLoop
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.environment.versions import refuse_other_dask
from dask_vmprovider.errors import ConfigurationError, QuotaError, RecordError, VMProviderError
from dask_vmprovider.model import VM, Offering
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import routes
from dask_vmprovider.session.history import History
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.session.local_code import LocalCode
from dask_vmprovider.session.phase import TRANSITIONS, Phase
from dask_vmprovider.transport.dialers import Dialer
from dask_vmprovider.transport.hub_client import HubClient, translated

logger = logging.getLogger(__name__)


class Session:
    """Making one calls no cloud. The other modules of this package act on it."""

    def __init__(
        self,
        options: Options,
        provider: Provider,
        record: store.Record,
        role: Role,
        listener: Listener,
        control: ControlLoop | None = None,
    ) -> None:
        self.options = options
        self.provider = provider
        self.record = record
        self.role = role
        self.scheduler_vm: VM | None = None
        """Set before the hub is first dialled, for the routes that want more than an address."""
        self.control = control or self._control_loop()
        self.listener = listener
        self.on_end: Callable[[VMProviderError], None] = self.control.stop
        """Called from a background thread when the cluster turns out to have ended."""
        self.on_change: Callable[[], None] = lambda: None
        """The same, when it may have been paused or resumed."""
        self.reason_to_close: str | None = None
        """What goes on record, if the work that the cluster was started for is over."""
        self.shortfall: tuple[int, QuotaError] | None = None
        """How many workers the start made do with, and why, if it was asked for more."""
        self.is_recorded = role is not Role.FOUNDER
        self.creating = threading.RLock()
        """Held while the start creates things, and by teardown."""
        self.code = LocalCode(options)
        self._phase = Phase.NEW
        self._phase_lock = threading.RLock()
        self._pid = os.getpid()
        self._folder: Path | None = None
        self._work: dict[str, Any] = record.past.get("work", {})

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def is_forked(self) -> bool:
        """Whether this is a forked child's copy, which has none of the threads."""
        return os.getpid() != self._pid

    @property
    def has_working_folder(self) -> bool:
        """Whether the VMs' agents take files for it."""
        return self.record.format > 1

    @property
    def folder(self) -> Path:
        """For files on their way to the hub."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="dask-vm-"))
        return self._folder

    def snapshot(self) -> Snapshot:
        return self.control.snapshot()

    def move(self, phase: Phase, why: VMProviderError | None = None) -> bool:
        """Whether it may go there from its phase. With ``why``, the control loop stops too."""
        with self._phase_lock:
            if phase not in TRANSITIONS[self._phase]:
                return False
            if why:
                was_detached = self._phase is Phase.DETACHED
                self.control.stop(why if was_detached else self.control.ended or why)
            self._phase = phase
        if why and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        return True

    def check(self) -> None:
        """Raise if the cluster is over, for this process."""
        if self.is_forked:
            raise ConfigurationError(
                "This cluster object belongs to the process that this one was forked from.",
                f"Attach with from_name({self.record.cluster.name!r}).",
            )
        self.control.check()

    def check_running(self) -> None:
        self.check()
        if self.control.status().paused:
            raise commands.paused()

    def sleep(self, seconds: float) -> None:
        """Sleep, and raise as soon as the cluster is over."""
        self.control.sleep(seconds)

    def submit(self, command: commands.Command) -> None:
        """Return at once. The next wait for workers raises a refusal."""
        self.check_running()
        self.control.submit(command)

    def execute(self, command: commands.Command) -> None:
        """Return once the command is done, or raise its refusal."""
        self.check_running()
        self.control.execute(command)

    @contextlib.contextmanager
    def hub(self) -> Iterator[HubClient]:
        self.check_running()
        hub = self.control.hub()
        if hub is None:
            raise ConfigurationError("The cluster has not started yet.", "Await it first.")
        with translated(hub):
            try:
                yield hub
            except OSError:
                self.check()
                raise

    def ask_scheduler(self, operation: str, **arguments: Any) -> Any:
        request = protocol.SchedulerRequest(operation=operation, arguments=arguments)
        with self.hub() as hub:
            return hub.call(protocol.SCHEDULER, request, 30)

    def resolve(self, offerings: Iterable[Offering], reuse: bool = False) -> bundle.Payload:
        """The client's environment, for machines like these."""
        if self.record.withheld and not self.options.secret_sources:
            raise ConfigurationError(
                f"The cluster's environment depends on {self.record.withheld[0]}, which its record "
                "does not keep.",
                "Do this in the process that started it, or start a new cluster.",
            )
        if self.options.files and not self.has_working_folder:
            raise ConfigurationError(
                "The cluster was started by a release that cannot take `files`.",
                "Leave it out, or start a new cluster.",
            )
        architectures = None if self.options.runs_here else {o.architecture for o in offerings}
        code = self.code
        resolved = environment.resolve(
            self.options,
            architectures,
            self.folder,
            code.script,
            code.cwd,
            code.sent if reuse else None,
        )
        refuse_other_dask(resolved)
        for note in resolved.notes:
            self.listener.say(note)
        return bundle.Payload.of(resolved, self.options.max_bundle_size)

    def collect_work(self, timeout: float) -> None:
        """Get the scheduler's report for ``history``, if it gives one."""
        hub, status = self.control.hub(), self.control.status()
        if hub and status.hub_answers and status.scheduler_joined and not status.paused:
            with contextlib.suppress(OSError):
                request = protocol.SchedulerRequest(operation="report", arguments={})
                self._work = hub.call(protocol.SCHEDULER, request, timeout)

    def history(self) -> History:
        snapshot = self.snapshot()
        if not snapshot.status.has_state:  # attached while it is paused
            return History.decode(self.record.past)
        return History.of(snapshot, self._work)

    def save_history(self) -> None:
        """Since a cluster that nobody holds may end unseen."""
        if not self.control.status().has_state:
            return
        past, is_last_word = self.history().encode(), self.phase is Phase.CLOSING

        def keep(record: store.Record) -> None:
            if is_last_word or not record.ended:
                record.past = {**past, "work": past["work"] or record.past.get("work", {})}

        self.update_record(keep)

    def update_record(self, change: Callable[[store.Record], None]) -> None:
        """The saved record may have changed meanwhile, so it is changed and not replaced."""
        change(self.record)
        try:
            store.update(self.record.cluster.id, change)
        except RecordError as error:
            logger.warning("The cluster's record was not saved: %s", error)

    def set_holder(self, holder: list[float] | None) -> None:
        self.update_record(lambda record: setattr(record, "holder", holder))

    def lift_client_timeout(self) -> None:
        limits: protocol.Limits = {**bundle.limits(self.options), "no_client": None}
        with self.hub() as hub:
            hub.call(protocol.MANIFEST, protocol.Manifest(limits=limits))
        self.set_holder(None)

    def follow(self) -> None:
        """Catch up with what the controller has seen, which another process may have done."""
        self.listener.update(self.snapshot)
        if not self.phase.is_up:
            return
        if ended := self.control.status().ended:
            logger.warning("%s", ended)
            self.on_end(ended)
        else:
            self.follow_pausing()
            self.on_change()
            self.code.follow(self.control.status().submissions)

    def follow_pausing(self) -> None:
        with self._phase_lock:
            status = self.control.status()
            if status.paused or status.scheduler_joined or self.phase is Phase.STARTING:
                self.move(Phase.PAUSED if status.paused else Phase.RUNNING)

    def _control_loop(self) -> ControlLoop:
        options, record = self.options, self.record
        keys, cluster = record.boot_keys, record.cluster
        assert keys

        def new_token() -> str:
            return str(uuid.uuid4())

        def connect(address: str) -> HubClient:
            is_inside = self.role is Role.SCHEDULER
            dialer = Dialer() if is_inside else routes.dialer(self.options, self.provider, address)
            return HubClient(address, options.hub_port, keys, dialer, self.scheduler_vm)

        now = SYSTEM_CLOCK.now()
        controller = Controller(
            cluster, options, self.role, new_token, now, record.format, record.expires
        )
        ports = options.hub_port, options.inner_scheduler_port
        boot = Boot(keys, *ports, options.boot_timeout, options.is_baking)
        return ControlLoop(controller, Caller(cluster, self.provider, boot), connect, new_token)
