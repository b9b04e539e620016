"""Who controls the cluster: one controller at a time, with the state that the next one needs."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import Any, Mapping

from ..protocol import LEASE_SECONDS, LeaseReply, Order, Poll
from ..wire import Refused


class Lease:
    def __init__(self, path: Path) -> None:
        self.is_closed = False
        """Once the cluster is ending nobody leads, and so nobody launches."""
        self._path = path
        self._term = 0
        self._orders: dict[str, Order] = {}
        self._board: dict[str, tuple[int, Any]] = {}
        self._serial = 0
        self._holder: str | None = None
        self._seen: dict[str, float] = {}
        self._sequences: dict[str, int] = {}
        self._lock = threading.Lock()
        self._replay()

    def add_order(self, order: Order) -> None:
        with self._lock:
            self._orders[order["id"]] = order

    def visit(self, poll: Poll, since: int | None, now: float) -> LeaseReply:
        """Take a controller's writes if it still leads, or else let it catch up."""
        name = poll["name"]
        with self._lock:
            # A poll that its sender gave up on would write old entries over newer ones.
            if poll["sequence"] <= self._sequences.get(poll["run"], -1):
                raise Refused(409, "a later poll has overtaken this one")
            self._sequences[poll["run"]] = poll["sequence"]
            self._seen = {k: at for k, at in self._seen.items() if now - at < LEASE_SECONDS}
            self._seen[name] = now
            if self._holder not in self._seen:
                self._holder = None
            is_free = self._holder in (None, name) and not self.is_closed
            # A term that has passed means that somebody else has led in between.
            accepted = is_free and poll["term"] == self._term
            before = self._term, self._serial, list(self._orders)
            self._orders.update({order["id"]: order for order in poll["orders"]})
            if accepted:
                self._write(poll["board"], poll["carried_out"])
            leads = is_free and poll["wants_lease"] and bool(accepted or self._board)
            if is_free:
                self._holder = name if leads else None
                self._term += leads and not accepted
            if before != (self._term, self._serial, list(self._orders)):
                self._append(poll["board"] if accepted else {})
            # A leader that was turned away holds changes that the board never had.
            since = since if poll["term"] is None else None
            return {
                "accepted": accepted,
                "term": self._term if leads else None,
                "board": {} if accepted else self._read(since),
                "is_whole": since is None,
                "serial": self._serial,
                "orders": list(self._orders.values()),
                "has_company": len(self._seen) > 1,
            }

    def _write(self, changes: Mapping[str, Any], carried_out: list[str]) -> None:
        self._serial += bool(changes)
        self._board.update({key: (self._serial, data) for key, data in changes.items()})
        for order in carried_out:
            self._orders.pop(order, None)

    def _read(self, since: int | None) -> dict[str, Any]:
        if since is None:
            return {key: data for key, (_, data) in self._board.items() if data is not None}
        if since == self._serial:
            return {}
        return {key: data for key, (serial, data) in self._board.items() if serial > since}

    def _append(self, changes: Mapping[str, Any]) -> None:
        """For a reboot. A full disk must not stop the hub from answering."""
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as journal:
            journal.write("\n" + json.dumps([self._term, self._orders, changes]))
            journal.flush()
            os.fsync(journal.fileno())  # the leader acts on what was accepted

    def _replay(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open(encoding="utf-8") as journal:
            for line in journal:
                with contextlib.suppress(ValueError):  # cut short by a loss of power
                    self._term, self._orders, changes = json.loads(line)
                    self._write(changes, [])
