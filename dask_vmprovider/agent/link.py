"""A VM's line to the hub: reports go up, and orders come back."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, Mapping, cast

from . import protocol
from .journal import Journal
from .steps import Failure
from .trouble import MORE_DISK
from .wire import HubConnection, Refused


class Link:
    def __init__(
        self, hub: HubConnection, home: Path, journal: Journal, changed: threading.Event
    ) -> None:
        self.hub = hub
        self.orders = cast(protocol.ReportReply, {})
        """The hub's last reply: this VM's name and group, and what it should do. Empty at first."""
        self.manifest: protocol.Manifest = {}
        self.last_contact = time.monotonic()
        self.dismissed = False
        """Whether the hub has stopped counting this VM as one of the cluster's."""
        self._credentials: Mapping[str, Any] = {}
        self._home = home
        self._journal = journal
        self._changed = changed
        self._state: protocol.NodeState = {"stage": "booting"}
        """Replaced whole and never changed, so a report reads it with no lock."""
        self._telling = threading.Lock()
        self._urgent = threading.Event()
        self._sending = threading.Lock()
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def tell(self, **news: Any) -> None:
        with self._telling:
            state = cast(protocol.NodeState, {**self._state, **news})
            if json.dumps(state) != json.dumps(self._state):
                self._state = state
                self._urgent.set()

    def report(self) -> bool:
        """Send what is new now, and say whether the hub took it."""
        with self._sending:
            lines = self._journal.take()
            name = self.orders.get("name") or os.environ.get("DASK_VM_NAME")
            try:
                orders = self.hub.call(
                    protocol.REPORT, protocol.Report(name=name, state=self._state, lines=lines)
                )
                lines = []
                if orders["version"] != self.manifest.get("version"):
                    manifest: protocol.Manifest = self.hub.call(protocol.MANIFEST)
                    self.manifest = {**manifest, **manifest["overrides"].get(orders["group"], {})}
            except OSError as error:
                self._journal.put_back(lines)
                if isinstance(error, Refused) and error.status == 403 and self.orders:
                    self.dismissed = True
                    self._changed.set()
                return False
            self.last_contact = time.monotonic()
            # A hub that has restarted has none until the client sends them again.
            self._credentials = orders["credentials"] or self._credentials
            if orders != self.orders:
                self.orders = orders
                self._changed.set()
            return True

    def credentials(self) -> Mapping[str, Any]:
        """The forwarded token, or nothing. The hub may have got its first since the last report."""
        if not self._credentials:
            self.report()
        return self._credentials

    def fetch(self, manifest: protocol.Manifest, name: str) -> Path:
        """A file of the manifest that is being installed, which may no longer be the newest."""
        digest = manifest["files"][name]
        path = self._home / "files" / digest[:16] / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(self.blob(name, digest), path)
        return path

    def blob(self, name: str, digest: str) -> Path:
        blob = self._home / "blobs" / digest
        attempts = 5
        while not blob.exists():
            try:
                self.hub.download(digest, blob.parent)
            except OSError as error:
                attempts -= 1
                if error.errno == errno.ENOSPC:
                    raise Failure("disk", f"There is no room for {name}.", MORE_DISK) from error
                if not attempts:
                    raise Failure("crash", f"{name} did not arrive: {error}.") from error
                time.sleep(1)
        return blob

    def report_once_scheduler_is_up(self) -> None:
        """So that the order to start comes at once, and not with the next regular report."""

        def wait() -> None:
            with contextlib.suppress(OSError):
                while not self.hub.call(protocol.SCHEDULER_UP, timeout=60):
                    continue
                self._urgent.set()

        threading.Thread(target=wait, daemon=True).start()

    def bytecode(self) -> Path | None:
        """The client's, if the hub has it by now."""
        digest = self.manifest.get("bytecode")
        with contextlib.suppress(Failure):
            return self.blob("The client's bytecode", digest) if digest else None
        return None

    def _keep_reporting(self) -> None:
        while True:
            self._urgent.clear()
            self.report()
            self._urgent.wait(self.orders.get("interval", 0.1))
