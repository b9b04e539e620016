"""Reaching a new scheduler VM, and telling "not booted" from "unreachable" if that fails."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.listings import address_of
from dask_vmprovider.controller.snapshot import ClaimStatus
from dask_vmprovider.errors import (
    AccountHoldError,
    BootError,
    BootTimeoutError,
    OutOfDiskError,
    TransientError,
    UnreachableError,
)
from dask_vmprovider.model import SCHEDULER, VM, Stage
from dask_vmprovider.provider import Site
from dask_vmprovider.session import waits
from dask_vmprovider.session.core import Session
from dask_vmprovider.transport.dialers import Dial, Dialer, DialError
from dask_vmprovider.transport.hub_client import HubClient

_LISTENING = "dask-vm: listening for the client"
_CONSOLE_PAUSE = 10.0
"""A booting VM drops packets just as a firewall does. Only its console tells the two apart."""
_KNOCK_SECONDS = 2.0


class Handshake:
    def __init__(self, session: Session, site: Site) -> None:
        self._session = session
        self._control = session.control
        self._options = session.options
        self._site = site
        self._began = time.time()

    def await_vm(self) -> VM:
        """The scheduler's VM, once it has an address."""
        while not ((vm := self._claim.vm) and address_of(vm, self._options)):
            obstacle = self._session.snapshot().groups[SCHEDULER].obstacle
            if isinstance(obstacle, AccountHoldError):
                self._await_account(obstacle)
                continue
            if obstacle and (not isinstance(obstacle, TransientError) or self._is_late):
                raise obstacle
            if self._is_late:
                raise self._late()
            self._pause(0.05)
        return vm

    def deliver(
        self, vm: VM, blobs: Mapping[str, Path], finish: Callable[[HubClient], None]
    ) -> HubClient:
        """Send the agent to the stub, then the files to the hub, and call ``finish``."""
        self._session.scheduler_vm = vm
        hub = self._control.hub(address_of(vm, self._options))
        assert hub
        agent, reached = bundle.agent_zip(), False
        look_at, was_listening = time.time() + _CONSOLE_PAUSE, False
        while True:
            try:
                if not reached:
                    # Briefly, since a booting VM drops packets and the cloud may have news.
                    hub.knock(_KNOCK_SECONDS)
                    hub.upload(protocol.AGENT, agent, len(agent), timeout=10)
                    reached = True
                hub.send_blobs(blobs)
                finish(hub)
                return hub
            except OSError as error:
                if isinstance(error, Refused) and error.status == 507:
                    raise OutOfDiskError(
                        "The bundle does not fit on the disk.",
                        "Raise filesystem_size.",
                        vm=self._claim.name,
                        stage=Stage.BOOTING,
                    ) from error
                if isinstance(error, DialError) and error.is_final:
                    raise self._unreachable(hub.host, hub.port, error, ()) from error
                if not reached and (self._is_late or time.time() > look_at):
                    log = self._control.last_lines(self._claim)
                    is_listening = any(_LISTENING in line for line in log)
                    if is_listening and (was_listening or self._is_late):
                        raise self._unreachable(hub.host, hub.port, error, log) from error
                    # Ever more rarely while it boots, since each look is a call to the cloud.
                    booting_for = 0 if is_listening else min(time.time() - self._began, 50)
                    look_at = time.time() + _CONSOLE_PAUSE + booting_for
                    was_listening = is_listening
                if self._is_late:
                    raise self._late(
                        f" Connecting to {hub.host}:{hub.port} gave: {str(error).rstrip('.')}."
                    ) from error
            # Each try costs a proxy a line in its log, or a bastion a login.
            self._pause(0.05 if reached else 1 if self._options.is_indirect else 0.2)

    def await_scheduler(self, hub: HubClient) -> dict[str, Any]:
        """What the scheduler says of itself, once it runs and can be reached."""
        while self._claim.stage is not Stage.JOINED:
            if self._is_late:
                raise self._late()
            self._pause(0.05)
        if hub.dialer.is_direct and not self._options.pipes_scheduler:
            port = self._options.scheduler_port
            try:
                Dialer().connect(Dial(hub.host, port, None, 10)).close()
            except OSError as error:
                raise self._unreachable(hub.host, port, error, ()) from error
        return dict(self._claim.report["ready"])

    def _await_account(self, hold: AccountHoldError) -> None:
        """No VM is billed meanwhile, so it has the whole of ``start_timeout``."""
        self._session.listener.say(f"{hold.summary} The launch is tried until start_timeout.")
        seconds = self._options.start_timeout - (time.time() - self._began)
        if not self._control.wait_for(
            lambda now: not isinstance(now.groups[SCHEDULER].obstacle, AccountHoldError), seconds
        ):
            raise hold

    def _pause(self, seconds: float) -> None:
        self._session.sleep(seconds)
        # The scheduler may take minutes yet, and the start would fail then for this very reason.
        if self._options.workers_to_await:
            waits.raise_if_hopeless(self._session.snapshot(), time.time())

    @property
    def _claim(self) -> ClaimStatus:
        claim = self._session.snapshot().scheduler
        self._session.check()
        assert claim
        return claim

    @property
    def _is_late(self) -> bool:
        now = time.time()
        booting_for = now - (self._claim.launched or self._began)
        overall = now - self._began > self._options.start_timeout
        return overall or booting_for > self._options.boot_timeout

    def _late(self, detail: str = "") -> BootError:
        claim, timeout = self._claim, min(self._options.boot_timeout, self._options.start_timeout)
        if claim.vm is None:
            return BootTimeoutError(
                f"The cloud did not answer the launch within {in_words(timeout)}.",
                "Check this computer's connection, and the cloud's status page.",
            )
        error = plan.late_error(claim.name, claim.stage, timeout)
        error.cause += detail
        error.log = self._control.last_lines(self._claim)
        if detail and not error.log:
            error.remedy += f" It may also be up, behind a firewall. {self._site.firewall_hint}"
        return error

    def _unreachable(
        self, host: str, port: int, error: OSError, log: tuple[str, ...]
    ) -> UnreachableError:
        cause = (
            f"The VM has booted, but this computer cannot reach {host}:{port} ({error}). "
            "A firewall is in the way."
        )
        remedy = (
            f"{self._site.firewall_hint} If your own network lets only HTTPS out, pass "
            "scheduler_port=443, hub_port=443. If it has a proxy, pass proxy."
        )
        if isinstance(error, DialError):
            cause = f"The VM has booted, but its firewall is in the way. {error.cause}"
            if error.remedy:
                cause = f"This computer cannot reach the VM. {error.cause}"
            remedy = error.remedy or self._site.firewall_hint
        claim = self._claim
        return UnreachableError(cause, remedy, vm=claim.name, stage=claim.stage, log=log)
