"""The agent's entry point, and every reason for which a VM ends itself.

The agent only exits. It is the systemd unit that then powers the VM off.
"""

from __future__ import annotations

import http.client
import json
import os
import signal
import threading
import time
import traceback
from pathlib import Path

from . import imaging, trouble
from .hub.jobs import Jobs
from .hub.server import serve
from .hub.state import Hub
from .hub.watchdog import LIFETIME_REASON, SHUTTING_DOWN, ending_line, orphan_limit
from .journal import Journal
from .link import Link
from .node import Node
from .protocol import BootSettings
from .steps import Failure
from .wire import HubConnection, tls_context

_NOTICE_PAUSE = 2
_REST_OF_ERROR = 0.01  # for the other lines of a traceback
_SHUTDOWN_GRACE = 25  # the unit allows 30 s
_TEARDOWN_SECONDS = 300
stub_connection: http.client.HTTPSConnection | None = None
"""The stub leaves its connection here, since handshakes are most of a hub's work."""


class Agent:
    def __init__(self, home: Path) -> None:
        self.boot: BootSettings = json.loads((home / "boot.json").read_text())
        if self.boot.get("is_baking"):
            imaging.keep_in_memory(home)
        self.born = (home / "boot.json").stat().st_mtime
        self.started = time.monotonic()
        self.journal = Journal()
        self.changed = threading.Event()
        self.closed = False
        self.failed_at: float | None = None
        self.failure_delivered = False
        self.shutdown_at: float | None = None
        address = os.environ.get("DASK_VM_ADDRESS", "")
        keys = (home / "ca.pem").read_text(), (home / "boot.pem").read_text()
        host = self.boot["hub"] or address or "127.0.0.1"
        connection = HubConnection(host, self.boot["port"], tls_context(*keys, on_vm=True), address)
        if stub_connection:
            connection.adopt(stub_connection)
        self.link = Link(connection, home, self.journal, self.changed)
        self.node = Node(home, self.link, self.journal, self.changed)
        self.hub = None
        if not self.boot["hub"]:
            self.hub = Hub(home, lambda: self.node.scheduler, Jobs(home, self.node.spawn_job))
            self.node.on_scheduler_up = self.hub.scheduler_up.set
            serve(self.hub, address, self.boot["port"], tls_context(*keys, server=True))

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_shutdown)
        # An install can take long, and must not keep a VM from ending.
        for job in (self._run_dask, self._watch_for_preemption, self._report_errors):
            threading.Thread(target=job, daemon=True).start()
        reason = None
        while not reason:
            time.sleep(0.2)
            reason = self._reason_to_end()
        self.journal.system(ending_line(reason, time.time()))
        if self.hub and self.shutdown_at is None:
            self.hub.announce_end(reason)
        self.link.report()
        self.closed = True
        if self.shutdown_at is None:
            self.node.await_controller(_TEARDOWN_SECONDS)
        self.node.stop()
        if self.shutdown_at is None:
            self.node.cloud.delete_self()

    def _run_dask(self) -> None:
        try:
            while not self.closed and self.node.step():
                self.changed.wait(1)
                self.changed.clear()
            self.closed = True
        except Failure as failure:
            self._fail(failure)
        except Exception as error:
            for line in traceback.format_exc().splitlines():
                self.journal.system(line, error=True)
            self._fail(Failure("crash", f"The agent failed: {error!r}.", "Please report this."))

    def _fail(self, failure: Failure) -> None:
        self.link.tell(failure=self.node.describe(trouble.root_of(failure)))
        self.journal.system(failure.cause, error=True)
        self.failed_at = time.monotonic()
        while not self.link.report():
            time.sleep(1)
        self.failure_delivered = True

    def _watch_for_preemption(self) -> None:
        while not self.node.cloud.preemption_notice():
            time.sleep(_NOTICE_PAUSE)
        self.journal.system("the cloud is about to take this VM back")
        self.link.tell(notice="preempted")

    def _report_errors(self) -> None:
        """At once, since a client that meets an error may close the cluster within a second."""
        while self.journal.has_new_error.wait():
            time.sleep(_REST_OF_ERROR)
            self.journal.has_new_error.clear()
            self.link.report()
            time.sleep(self.link.orders.get("interval", 1))

    def _on_shutdown(self, *_: object) -> None:
        self.shutdown_at = time.monotonic()

    def _reason_to_end(self) -> str | None:
        now = time.monotonic()
        if self.shutdown_at is not None:
            return self._leave_gracefully(now - self.shutdown_at)
        if self.boot["lifetime"] and time.time() > self.born + self.boot["lifetime"]:
            return LIFETIME_REASON
        if not self.link.manifest:
            arrival = max(self.started, self.hub.last_upload if self.hub else 0)
            return "the bundle never arrived" if now - arrival > self.boot["patience"] else None
        limits = self.link.manifest["limits"]
        if self.failed_at is not None:
            # The scheduler's VM holds its own log, so it waits for the client to read it.
            linger = 0 if self.failure_delivered and not self.hub else limits["orphan"]
            waited = now - self.failed_at > max(linger, limits["keep_failed"] or 0)
            return "its boot or its Dask process failed" if waited else None
        if self.hub:
            return "the scheduler was shut down" if self.closed else self.hub.reason_to_end()
        if self.link.dismissed or self.link.orders.get("ended"):
            return "the cluster no longer needs this VM"
        if now - self.link.last_contact > orphan_limit(
            limits, bool(self.link.orders.get("paused"))
        ):
            return "the scheduler cannot be reached"
        return None

    def _leave_gracefully(self, waited: float) -> str | None:
        """A worker's VM stays until its results have moved, if there is anywhere to move them."""
        if not self.hub and waited < _SHUTDOWN_GRACE:
            self.link.tell(notice="shutdown")
            in_use = self.node.workers and self.link.report()
            if in_use and not (self.link.orders["ended"] or self.link.orders["paused"]):
                return None
        return SHUTTING_DOWN


def main(home: Path) -> None:
    Agent(home).run()
    os._exit(0)  # threads may still be deep in an install
