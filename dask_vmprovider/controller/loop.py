"""The controller's threads, and the one way in for everybody else.

One thread talks only to the hub, so a slow cloud cannot cost the lease. Each call to the cloud has
a thread of its own. The lock is never held over I/O, and none of this uses Dask's event loop.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
from collections.abc import Callable

from dask_vmprovider._support.clock import SYSTEM_CLOCK, Clock
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.controller import commands, events
from dask_vmprovider.controller.calls import Caller
from dask_vmprovider.controller.commands import Command
from dask_vmprovider.controller.core import Controller
from dask_vmprovider.controller.postmortems import READ_SECONDS
from dask_vmprovider.controller.snapshot import ClaimStatus, ControlStatus, Snapshot
from dask_vmprovider.errors import TransientError, VMProviderError, WaitTimeoutError
from dask_vmprovider.transport.hub_client import HubClient

logger = logging.getLogger(__name__)

COMMAND_SECONDS = 60
"""Long enough for a dead leader's lease to run out."""
_LAST_POLL_SECONDS = 3
_WATCH_PAUSE = 0.1
_LONGEST_WAIT = 0.5


class ControlLoop:
    def __init__(
        self,
        controller: Controller,
        caller: Caller,
        connect: Callable[[str], HubClient],
        new_token: Callable[[], str],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.clock = clock
        self.caller = caller
        self.stopped = threading.Event()
        self._controller = controller
        self._connect = connect
        self._new_token = new_token
        self._changed = clock.condition()
        self._steps = 0
        self._snapshot: Snapshot | None = None
        self._ending: VMProviderError | None = None
        self._hub: HubClient | None = None
        self._launches_under_way = 0
        self._awaited: dict[str, events.Resolved | None] = {}
        self._refusals: collections.deque[VMProviderError] = collections.deque()

    def start(self, watch: Callable[[], None]) -> None:
        """``watch`` is called after changes, on a thread of its own, so it may block."""
        self.clock.start_thread(self._keep_ticking, "dask-vm-hub")
        self.clock.start_thread(lambda: self._keep_watching(watch), "dask-vm-watch")

    def send(self, event: events.Input | events.Outcome) -> None:
        for call in self._step(event):
            if isinstance(call, events.PollHub):
                self._perform(call)
            else:
                self._perform_in_background(call)

    # Reading.

    def status(self) -> ControlStatus:
        with self._changed:
            return self._controller.status(self.clock.now())

    def snapshot(self) -> Snapshot:
        with self._changed:
            self._snapshot = self._snapshot or self._controller.snapshot(self.clock.now())
            return self._snapshot

    @property
    def ended(self) -> VMProviderError | None:
        """Why the cluster is over, for this process."""
        return self._ending or self.status().ended

    def check(self) -> None:
        if ended := self.ended:
            raise ended

    def hub(self, address: str | None = None) -> HubClient | None:
        """The client for this address, by default the one at which the hub was last seen."""
        with self._changed:
            address = address or self.status().hub_address
            if address and not (self._hub and self._hub.host == address):
                if self._hub:
                    self._hub.close()
                self._hub = self._connect(address)
            return self._hub if address else None

    def wait_for(self, is_done: Callable[[Snapshot], object], seconds: float) -> bool:
        """Whether it came about in time. Raises if the cluster is over, as ``is_done`` may."""

        def is_over() -> bool:
            self.check()
            return bool(is_done(self.snapshot()))

        return self._wait(is_over, Deadline(seconds, self.clock))

    def sleep(self, seconds: float) -> None:
        """Sleep, and raise as soon as the cluster is over."""
        self._wait(lambda: self.ended is not None, Deadline(seconds, self.clock))
        self.check()

    def expect(self, is_done: Callable[[Snapshot], object], seconds: float, what: str) -> None:
        if not self.wait_for(is_done, seconds):
            raise WaitTimeoutError(
                f"Gave up after {seconds:g} s of waiting for {what}.",
                "Check this computer's connection, and see get_logs().",
            )

    def last_lines(self, claim: ClaimStatus) -> tuple[str, ...]:
        """The end of a VM's log, if it can be had."""
        if claim.vm:
            call = events.ReadLog(claim.vm, bool(claim.report))
            outcome = self._outcome_within(call, READ_SECONDS)
            if isinstance(outcome, events.LogRead):
                return outcome.lines
        return ()

    # Commands.

    def submit(self, command: Command) -> None:
        """Return at once. A refusal joins the cluster's errors, and ``raise_refusal`` raises it."""
        self.check()
        self.send(events.Submit(self._new_token(), command))

    def execute(self, command: Command, seconds: float = COMMAND_SECONDS) -> None:
        """Return once the hub holds the command's effect, or raise its refusal."""
        self.check()
        command_id = self._new_token()
        self._awaited[command_id] = None
        try:
            self.send(events.Submit(command_id, command))
            what = "the cluster's controller, which may yet carry the command out"
            self.expect(lambda _: self._awaited[command_id], seconds, what)
        finally:
            with self._changed:
                result = self._awaited.pop(command_id)
        if result and result.error:
            raise result.error

    def raise_refusal(self) -> None:
        with contextlib.suppress(IndexError):
            raise self._refusals.popleft()

    def flush(self) -> None:
        """Wait until the hub holds all that this process has asked for and decided."""
        sent = self.status().polls_sent
        self.send(events.Refresh())

        def is_flushed(now: Snapshot) -> bool:
            if now.status.paused and not now.status.hub_address:
                raise commands.paused()
            return not now.status.open_commands and now.status.last_answered > sent

        self.expect(is_flushed, COMMAND_SECONDS, "the cluster's controller")

    # Ending.

    def stop(self, why: VMProviderError) -> None:
        """No launch begins after this returns. Waits raise ``why``."""
        self._ending = why
        self.stopped.set()
        self._step(events.Stop())

    def last_poll(self) -> None:
        """After ``stop``: give up the lease, and learn what another leader has under way."""
        for call in self._step(events.LastPoll()):
            if outcome := self._outcome_within(call, _LAST_POLL_SECONDS):
                self._step(outcome)

    def settle(self, deadline: Deadline) -> bool:
        """After ``stop``: learn the outcome of each launch, and say whether that worked."""
        self._wait(lambda: not self._launches_under_way, deadline)
        for _ in range(2):
            for call in self._step(events.Settle()):
                try:
                    deadline.call(self._perform, call)
                except TransientError:
                    return False
        return not (self._launches_under_way or self.status().has_unsettled_launch)

    def disconnect(self) -> None:
        if self._hub:
            self._hub.close()

    def _step(self, event: events.Input | events.Outcome) -> list[events.Call]:
        calls: list[events.Call] = []
        logs, refusals = [], []
        with self._changed:
            self._launches_under_way -= isinstance(event, events.LaunchDone)
            self._steps, self._snapshot = self._steps + 1, None
            self._changed.notify_all()
            for effect in self._controller.step(event, self.clock.now()):
                if isinstance(effect, events.Log):
                    logs.append(effect)
                elif not isinstance(effect, events.Resolved):
                    self._launches_under_way += isinstance(effect, events.LaunchVMs)
                    calls.append(effect)
                elif effect.id in self._awaited:
                    self._awaited[effect.id] = effect
                elif effect.error:
                    refusals.append(effect.error)
            self._refusals += refusals
        for level, text in logs:
            logger.log(level, "%s", text)
        for refusal in refusals:
            self._step(events.Note(refusal))
        return calls

    def _outcome(self, call: events.Call) -> events.Outcome:
        address = call.address if isinstance(call, events.PollHub) else None
        return self.caller.perform(call, self.hub(address))

    def _outcome_within(self, call: events.Call, seconds: float) -> events.Outcome | None:
        try:
            return self.clock.run_within(seconds, lambda: self._outcome(call))
        except TimeoutError:
            return None

    def _perform(self, call: events.Call) -> None:
        self.send(self._outcome(call))

    def _perform_in_background(self, call: events.Call) -> None:
        try:
            self.clock.start_thread(lambda: self._perform(call))
        except RuntimeError:  # Python is exiting
            self._perform(call)

    def _wait(self, is_done: Callable[[], bool], deadline: Deadline) -> bool:
        while True:
            steps = self._steps
            if is_done():
                return True
            if deadline.has_passed:
                return False
            with self._changed:
                if steps == self._steps:
                    self.clock.wait(self._changed, min(deadline.left, _LONGEST_WAIT))

    def _keep_ticking(self) -> None:
        while not self.stopped.is_set():
            with self._changed:
                if seconds := self._controller.seconds_to_tick(self.clock.now()):
                    self.clock.wait(self._changed, min(seconds, _LONGEST_WAIT))
                    continue
            try:
                self.send(events.Tick())
            except Exception:
                # The loop is all that keeps the bill in check, so nothing may end it.
                logger.exception("A round of the controller failed")
                self.clock.sleep(1)

    def _keep_watching(self, watch: Callable[[], None]) -> None:
        seen = -1
        while not self.stopped.is_set():
            with self._changed:
                if seen == self._steps:
                    self.clock.wait(self._changed, _LONGEST_WAIT)
                    continue
                seen = self._steps
            try:
                watch()
            except Exception:
                logger.exception("Following the cluster failed")
            self.clock.sleep(_WATCH_PAUSE)
