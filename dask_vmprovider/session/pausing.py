"""Stopping a cluster's VMs while keeping their disks, and starting them again.

The hub is told first, and holds off its limits for ``boot_timeout``. A change that fails is undone.
If that fails too, or this process dies, the VMs that are on come under the limits again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.abilities import Pausing, require
from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.agent.protocol import LEASE_SECONDS
from dask_vmprovider.controller import commands, events
from dask_vmprovider.controller.listings import address_of
from dask_vmprovider.controller.loop import COMMAND_SECONDS
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import (
    ConfigurationError,
    TransientError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, VMState
from dask_vmprovider.retry import pauses
from dask_vmprovider.session import forwarding, notices, waits
from dask_vmprovider.session.core import Session

_NAMED = 5


def pause(session: Session) -> None:
    power = _Power(session, "Pausing")
    holder, is_finishing = session.record.holder, power.await_turn()

    def undo() -> None:
        if not is_finishing:
            power.undo_pause()
            session.set_holder(holder)

    with power.undoing("pause", undo):
        if not is_finishing:
            _order_pause(session)
            notices.warn("Pausing loses the results in memory, and ends every client's connection.")
        session.set_holder(None)
        power.stop()
    with power.undoing("pause", None):
        power.await_vms(lambda vms: not any(vm.alive for vm in vms), "stop")
    session.control.send(events.Connect(None, is_paused=True))
    session.follow_pausing()


def resume(session: Session) -> None:
    power, control = _Power(session, "Resuming"), session.control
    expires = session.record.expires
    if control.status().paused and expires and control.clock.now().wall > expires:
        raise ConfigurationError("The cluster is past its max_lifetime.", "Delete it.")
    if not power.await_turn():
        return session.follow_pausing()
    with power.undoing("resume", power.undo_resume):
        power.start()
        power.unlabel()
    with power.undoing("resume", None):
        power.order_resume()
    with session.listener.waiting(session.snapshot):
        seconds = session.options.boot_timeout
        control.expect(lambda now: now.status.scheduler_joined, seconds, "the scheduler")
        session.follow_pausing()
        wanted = min(len(power.vms) - 1, sum(g.target for g in session.snapshot().worker_groups))
        return waits.for_workers(control, waits.joined_vms, wanted, session.options.start_timeout)


def _order_pause(session: Session) -> None:
    # The leader checks the same, but for a leader of protocol version 1.
    def is_at_rest(now: Snapshot) -> bool:
        commands.refuse_unpausable(claim.offering for claim in now.claims.values())
        is_still = all(claim.is_unsent or claim.is_working for claim in now.claims.values())
        return now.status.paused or (is_still and not now.deletions)

    deadline = Deadline(session.options.boot_timeout, session.control.clock)
    while session.control.wait_for(is_at_rest, deadline.left) and not deadline.has_passed:
        with contextlib.suppress(TransientError):
            return session.control.execute(commands.Pause())
        session.sleep(0.2)
    raise commands.not_at_rest()


class _Power:
    """One attempt to stop or start the VMs, and what it has done so far."""

    def __init__(self, session: Session, wish: str) -> None:
        session.check()
        self.vms: list[VM] = []
        """As last listed."""
        self._session = session
        self._control = session.control
        self._provider = require(session.provider, Pausing, wish)  # type: ignore[type-abstract]
        self._deadline = self._new_deadline()
        self._began = session.control.clock.now().wall
        self._paused_before = 0.0
        self._has_labelled = False
        self._stopping: set[str] = set()
        """The VMs that the cloud has agreed to stop."""
        self._may_stop_later = False
        self._started: dict[str, VM] = {}

    @contextlib.contextmanager
    def undoing(self, verb: str, undo: Callable[[], None] | None) -> Iterator[None]:
        """Undo a failure, and make its error say what is running."""
        try:
            yield
        except BaseException as error:
            if self._control.ended or not (
                self._control.status().paused or self._control.status().open_commands or self.vms
            ):
                raise
            outcome = self._undo(verb, undo)
            self._session.follow_pausing()
            if not isinstance(error, VMProviderError):
                error.add_note(outcome)
                raise
            raise type(error)(f"{error.cause} {outcome}", error.remedy) from error

    def await_turn(self) -> bool:
        """Whether it is paused, once any other process's pause or resume has had its time."""
        # This process may have slept through a pause.
        sent = self._control.status().polls_sent
        self._control.send(events.Refresh())
        self._control.expect(
            lambda now: now.status.paused or now.status.last_answered > sent,
            COMMAND_SECONDS,
            "the scheduler's VM",
        )
        if not self._control.status().paused:
            return False
        self._connect(self.await_vms(lambda _: True, "list"))

        def is_ours(now: Snapshot) -> bool:
            status = now.status
            if status.hub_answers and status.paused and status.paused_for is not None:
                return status.paused_for > self._turn_seconds + LEASE_SECONDS
            return status.hub_answers or not status.hub_address

        self._control.expect(is_ours, self._deadline.left, "another pause or resume to finish")
        status = self._control.status()
        self._deadline, self._paused_before = self._new_deadline(), status.paused_for or 0
        return status.paused

    def stop(self) -> None:
        count = sum(bool(claim.vm) for claim in self._session.snapshot().claims.values())
        vms = self.await_vms(lambda vms: len(vms) >= count, "list")
        # The label first: a stopped VM without it is taken for lost.
        self._label(vms)
        # The hub last: it guards the workers for as long as they are on.
        for some in _workers(vms), _schedulers(vms):
            if on := [vm for vm in some if vm.alive]:
                self._confirm_turn()
                try:
                    self._deadline.call(self._provider.stop, on)
                except TransientError:
                    self._may_stop_later = True
                    raise
                self._stopping |= {vm.id for vm in on}

    def start(self) -> None:
        vms = self.await_vms(lambda vms: not any(self._is_stopping(vm) for vm in vms), "stop")
        # The hub first: a worker that cannot reach it ends itself.
        if self._start(_schedulers(vms)):
            self._connect(self.await_vms(self._scheduler_address, "start"))
        self._control.expect(
            lambda now: now.status.hub_answers and now.status.has_state,
            self._deadline.left,
            "the scheduler's VM to boot",
        )
        forwarding.send_fresh(self._session)  # a hub that has been off has no token
        if self._start(_workers(vms)):
            self.await_vms(lambda vms: all(vm.alive for vm in vms), "start")

    def unlabel(self) -> None:
        self._deadline.call(self._provider.relabel, self.vms, {PAUSED_LABEL: None})

    def order_resume(self) -> None:
        now, paused_for = self._control.clock.now().wall, self._control.status().paused_for
        since = min(self._began, now - (paused_for or 0))
        # A detached cluster's controller has to boot first.
        self._control.execute(commands.Resume(since), max(self._deadline.left, COMMAND_SECONDS))

    def undo_pause(self) -> None:
        if self._has_labelled:
            self.start()
        # A label on a running cluster does no harm, and saves a VM whose stop comes late.
        if self._has_labelled and not self._may_stop_later:
            with contextlib.suppress(VMProviderError):
                self.unlabel()
        self.order_resume()

    def undo_resume(self) -> None:
        if not (self._started and self._control.status().paused):
            return
        vms = self.await_vms(lambda _: True, "list")
        if not all(PAUSED_LABEL in vm.labels for vm in vms):
            self._label(vms)
        for some in _workers(vms), _schedulers(vms):
            if started := [vm for vm in some if vm.id in self._started and vm.alive]:
                self._deadline.call(self._provider.stop, started)
        self.await_vms(
            lambda vms: not any(vm.alive and vm.id in self._started for vm in vms), "stop"
        )

    def await_vms(self, is_done: Callable[[Sequence[VM]], object], verb: str) -> list[VM]:
        cluster_id, pause = self._session.record.cluster.id, pauses(longest=5)
        while True:
            try:
                listed = self._deadline.call(self._session.provider.list_vms, cluster_id)
            except TransientError:
                if self._deadline.has_passed:
                    raise
            else:
                self.vms = [vm for vm in listed if vm.state is not VMState.DELETING]
                if is_done(self.vms):
                    return self.vms
                if self._deadline.has_passed:
                    raise WaitTimeoutError(f"The VMs did not {verb} in time.", "Try again.")
            self._session.sleep(next(pause))

    @property
    def _turn_seconds(self) -> float:
        """How long a process has to send its stops, and so how long others keep out of its way."""
        for_labels = len(self._session.snapshot().claims) / 5
        return min(60 + for_labels, self._session.options.boot_timeout / 2)

    def _confirm_turn(self) -> None:
        """A process that has slept must not stop what another has resumed."""
        if not self._control.status().hub_address:
            return
        self._control.flush()
        status = self._control.status()
        if not status.paused or (status.paused_for or 0) - self._paused_before > self._turn_seconds:
            raise WaitTimeoutError("The pause took too long to begin.", "Try again.")

    def _undo(self, verb: str, undo: Callable[[], None] | None) -> str:
        self._deadline, failure = self._new_deadline(), ""
        try:
            if undo:
                undo()
        except VMProviderError as error:
            failure = f" It could not be undone either: {error.cause}"
        on = [vm.name for vm in self.vms if vm.alive]
        names = ", ".join(on[:_NAMED]) + (f" and {len(on) - _NAMED} more" if on[_NAMED:] else "")
        running = f"These VMs are running: {names}." if on else ""
        if not self._control.status().paused:
            return f"The {verb} failed, and the cluster is not paused. {running}".rstrip()
        if self.vms and not on:
            return f"The {verb} failed.{failure} The cluster is paused, with no VM running."
        limit = in_words(self._session.options.boot_timeout)
        return (
            f"The {verb} is half done.{failure} {running or 'VMs may be running.'} Call pause() or "
            f"resume() to finish it, or the cluster's limits apply again within {limit}."
        )

    def _label(self, vms: Sequence[VM]) -> None:
        self._has_labelled = True
        self._deadline.call(self._provider.relabel, vms, {PAUSED_LABEL: "true"})
        self.await_vms(lambda vms: all(PAUSED_LABEL in vm.labels for vm in vms), "take their label")

    def _start(self, vms: Sequence[VM]) -> bool:
        stopped = [vm for vm in vms if not vm.alive]
        if stopped:
            self._started |= {vm.id: vm for vm in stopped}
            self._deadline.call(self._provider.start, stopped)
        return bool(stopped)

    def _is_stopping(self, vm: VM) -> bool:
        return vm.alive and vm.id in self._stopping

    def _scheduler_address(self, vms: Sequence[VM]) -> str | None:
        on = (vm for vm in _schedulers(vms) if vm.alive)
        return next((address_of(vm, self._session.options) for vm in on), None)

    def _connect(self, vms: Sequence[VM]) -> None:
        self._control.send(events.Connect(self._scheduler_address(vms), is_paused=True))

    def _new_deadline(self) -> Deadline:
        return Deadline(self._session.options.boot_timeout, self._control.clock, "boot_timeout")


def _schedulers(vms: Sequence[VM]) -> list[VM]:
    return [vm for vm in vms if vm.group == SCHEDULER]


def _workers(vms: Sequence[VM]) -> list[VM]:
    return [vm for vm in vms if vm.group != SCHEDULER]
