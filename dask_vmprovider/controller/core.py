"""The loop: observe, decide, then launch and delete in batches."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from dask_vmprovider.agent.hub.watchdog import max_cost_reason, no_client_reason
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.agent.steps import TAIL_LINES
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.launches import Launcher
from dask_vmprovider.controller.listings import Lister
from dask_vmprovider.controller.reconcile import Steering
from dask_vmprovider.controller.replication import HubLine, ended_because
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.errors import UnreachableError, VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, Stage
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider

logger = logging.getLogger(__name__)

_LOGS_A_TICK = 3
"""When a whole batch fails, a few logs say as much as all of them."""
_DELETE_PAUSE = 5.0
_SILENCE = 60.0


class Fleet:
    def __init__(
        self,
        roll: Roll,
        line: HubLine,
        provider: Provider,
        options: Options,
        boot: Boot,
        expires: float | None,
        after_tick: Callable[[], None],
    ) -> None:
        self.roll = roll
        self._wakeup = threading.Event()
        self.line = line
        self.lister = Lister(roll, provider, options.connects_privately)
        self.launcher = Launcher(roll, provider, options, boot, expires, self.wake)
        self._steering = Steering(roll, options)
        self._provider = provider
        self._options = options
        self._expires = expires
        self._after_tick = after_tick
        self._stopped = False
        self._deleter: threading.Thread | None = None
        self._delete_at = 0.0
        self._silent_for = 0.0
        self._has_led = line.leads
        self._ticking = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="dask-vm-fleet", daemon=True).start()

    def wake(self) -> None:
        self._wakeup.set()

    def stop(self) -> None:
        """No launch begins after this returns."""
        with self.roll.lock:
            self._stopped = True
        self.wake()

    def last_word(self) -> None:
        """After ``stop``: give up the lease, and learn what another leader has under way."""
        self.line.wants_lease = False
        if self._ticking.acquire(timeout=3):
            try:
                self.line.poll(timeout=3)
            finally:
                self._ticking.release()

    def known_vms(self) -> list[VM]:
        with self.roll.lock:
            return [*self.roll.doomed.values(), *(c.vm for c in self.roll.claims() if c.vm)]

    def last_lines(self, claim: Claim) -> tuple[str, ...]:
        """From the hub's log or, where the VM never answered, from its serial console."""
        lines = []
        if claim.report and self.line.hub:
            with contextlib.suppress(OSError):
                logs = self.line.hub.call("/logs", {"names": [claim.name]})
                lines = [entry[3] for entry in logs.get(claim.name, [])]
        if not lines and claim.vm:
            with contextlib.suppress(VMProviderError):
                lines = self._provider.console(claim.vm).splitlines()
        return tuple(printable(line) for line in lines[-TAIL_LINES:])

    def _run(self) -> None:
        while not self._stopped:
            self._wakeup.clear()
            try:
                with self._ticking:
                    self.tick()
                self._after_tick()
            except Exception:
                # The loop is all that keeps the bill in check, so nothing may end it.
                logger.exception("A tick of the fleet failed")
                time.sleep(1)
            self._wakeup.wait(self._pause())

    def tick(self) -> None:
        # The listing first: a VM that fails tells the hub why before it powers off.
        if not self.roll.paused and (self.line.leads or self.line.is_lost):
            self.lister.list_if_due(self.line.is_lost)
        seen = self.line.poll()
        now = time.time()
        with self.roll.lock:
            if self.line.leads and not self._has_led:
                self.launcher.inherit()
                self.lister.hurry()
            self._has_led = self.line.leads
            if self.roll.paused:
                return
            lost = self._judge(seen, now)
        mute = [(c, v.error) for c, v in lost if v.error and not v.error.log]
        for claim, error in mute[:_LOGS_A_TICK]:
            error.log = self.last_lines(claim)
        with self.roll.lock:
            if self._stopped:
                return
            # Those with a log last, since the last error is the one that a wait raises.
            for claim, verdict in reversed(lost):
                if claim.group == SCHEDULER:
                    self._lose_scheduler(claim, verdict, now)
                elif not self.roll.ended and not self._has_expired(now):
                    self._steering.lose(claim, verdict, now)
            if self._has_overspent(now) and not self.roll.ended:
                self.roll.ended = ended_because(max_cost_reason(self._options.max_cost or 0))
            if self.roll.ended or not (self.line.leads and self.line.wants_lease):
                return
            # With the hub out of reach the cluster may be over, or have another leader.
            if self.line.is_lost:
                self._mention_silence(now)
                return
            self._steering.steer(seen, now)
            self.launcher.assign(now)
            self.launcher.send(now, self.line.may_send)
            self._start_deleting(now)

    def _judge(self, seen: plan.Seen, now: float) -> list[tuple[Claim, plan.Verdict]]:
        scheduler = self.roll.scheduler
        hub_up = scheduler.joined if scheduler and scheduler.joined else now
        in_charge = self.line.leads and not self.line.is_lost
        return [
            (claim, verdict)
            for claim in self.roll.claims()
            if claim.vm and not claim.launch and (in_charge or claim is scheduler)
            if (verdict := plan.judge(claim, seen, now, hub_up, self._options.boot_timeout))
        ]

    def _mention_silence(self, now: float) -> None:
        hub = self.line.hub
        if hub and now - self.line.last_contact > _SILENCE > self._silent_for:
            self.roll.note(
                UnreachableError(
                    f"The scheduler's VM at {hub.host}:{hub.port} has stopped answering.",
                    "Nothing is scaled until it does. Check this computer's connection.",
                )
            )
        self._silent_for = now - self.line.last_contact

    def _has_expired(self, now: float) -> bool:
        return self._expires is not None and now >= self._expires - 1

    def _has_overspent(self, now: float) -> bool:
        cap = self._options.max_cost
        return cap is not None and (self.roll.cost(now).total or 0) >= cap

    def _lose_scheduler(self, claim: Claim, verdict: plan.Verdict, now: float) -> None:
        if self.roll.ended:
            return
        if self._options.keep_failed_vms and "failure" in claim.report:
            self.roll.kept[claim.name] = now + self._options.keep_failed_vms
        patience = self._options.no_client_timeout
        if self._has_expired(now):
            self.roll.ended = ended_because("it reached its max_lifetime")
        elif verdict.error and claim.joined is None:
            self.roll.ended = verdict.error
        elif verdict.error:
            self.roll.ended = ended_because(verdict.error.summary.rstrip("."))
            self.roll.ended.log, self.roll.ended.__cause__ = verdict.error.log, verdict.error
        elif self._has_overspent(now):
            self.roll.ended = ended_because(max_cost_reason(self._options.max_cost or 0))
        elif patience and now - self.line.last_contact > patience:
            self.roll.ended = ended_because(no_client_reason(patience))
        else:
            self.roll.ended = ended_because(f"the scheduler's VM is lost, as {verdict.reason}")

    def _start_deleting(self, now: float) -> None:
        idle = self._deleter is None or not self._deleter.is_alive()
        if self.roll.doomed and idle and now >= self._delete_at:
            vms = list(self.roll.doomed.values())
            self._deleter = threading.Thread(target=self._delete, args=(vms,), daemon=True)
            self._deleter.start()

    def _delete(self, vms: list[VM]) -> None:
        try:
            self._provider.delete(vms)
        except VMProviderError as error:
            with self.roll.lock:
                self._delete_at = time.time() + _DELETE_PAUSE
                self.roll.note(error)
            return
        with self.roll.lock:
            for vm in vms:
                self.roll.doomed.pop(vm.id, None)
                self.lister.deleted[vm.id] = time.time()

    def _pause(self) -> float:
        with self.roll.lock:
            claims = list(self.roll.claims())
            at_rest = not (self.roll.doomed or self.line.has_open_orders) and all(
                claim.stage in (Stage.JOINED, Stage.PAUSED) for claim in claims
            )
        # A tick's cost grows with the fleet, so its share of a core stays level.
        return max(1.0 if at_rest else 0.2, len(claims) / 2000)
