"""The fleet's one call to the hub each tick: the lease, the board, orders and reports."""

from __future__ import annotations

import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any

from dask_vmprovider.controller import commands as orders
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim, host_names, loads_of, merge_reports
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.controller.wire import Board
from dask_vmprovider.errors import ClusterEndedError
from dask_vmprovider.model import SCHEDULER, Stage, claim_name
from dask_vmprovider.transport.hub_client import HubClient

logger = logging.getLogger(__name__)

RESIDENT = "resident"
"""The name of the fleet that runs on the scheduler's VM."""


class HubLine:
    def __init__(self, roll: Roll, is_founder: bool, name: str | None = None) -> None:
        """The founder leads from before there is a hub."""
        self.hub: HubClient | None = None
        self.name = name or uuid.uuid4().hex
        self.wants_lease = True
        self.is_client = name != RESIDENT
        """Whether its calls hold off ``no_client_timeout``."""
        self.is_lost = False
        self.has_company = False
        self.last_contact = time.time()
        """When the latest poll that was answered began."""
        self.has_read_board = is_founder
        self._term: int | None = 0 if is_founder else None
        self._roll = roll
        self._board = Board(roll)
        self._cursor: Any = None
        self._roster: dict[str, dict[str, str]] | None = None
        self._reports: dict[str, dict[str, Any]] = {}
        self._outbox: list[dict[str, Any]] = []
        self._awaited: set[str] = set()
        self._carried_out: list[str] = []
        self._published: set[str] = set()

    @property
    def leads(self) -> bool:
        return self._term is not None

    @property
    def has_open_orders(self) -> bool:
        return bool(self._awaited)

    def may_send(self, token: str) -> bool:
        """A launch goes on the board before it goes to the cloud, so a successor can settle it."""
        return self.hub is None or token in self._published

    def order(self, verb: str, **arguments: Any) -> None:
        """Under the roll's lock."""
        order: dict[str, Any] = {"id": uuid.uuid4().hex, "verb": verb, "arguments": arguments}
        # A leader that has been out of touch may have been replaced without knowing it.
        is_sure = self.hub is None or time.time() - self.last_contact < 5
        if self.leads and self.wants_lease and is_sure and not self._awaited:
            orders.carry_out(self._roll, order)
        else:
            self._outbox.append(order)
            self._awaited.add(order["id"])

    def poll(self, timeout: float = 8) -> plan.Seen:
        if self.hub is None:
            return plan.Seen()
        with self._roll.lock:
            asked, message = time.time(), self._message()
            tokens = {claim.launch.token for claim in self._roll.claims() if claim.launch}
        try:
            reply = self.hub.call("/poll", message, timeout=timeout)
        except OSError as error:
            logger.debug("The hub did not answer: %s", error)
            self.is_lost = True
            return plan.Seen()
        with self._roll.lock:
            # Not the time now: a reply can wait in its socket while a laptop sleeps.
            self.is_lost, self.last_contact = False, asked
            self.has_company = reply["has_company"]
            self._published = tokens if reply["accepted"] else set()
            self._absorb_control(message, reply)
            return self._absorb_news(reply)

    def _message(self) -> dict[str, Any]:
        message: dict[str, Any] = {
            "name": self.name,
            "is_client": self.is_client,
            "wants_lease": self.wants_lease,
            "term": self._term,
            "cursor": self._cursor,
            "orders": list(self._outbox),
        }
        if not self.leads:
            return message
        claims = [claim for pool in self._roll.worker_pools for claim in pool.claims.values()]
        roster = {
            name: {"address": address, "group": claim.group}
            for claim in claims
            for name, address in host_names(claim).items()
        }
        spending = self._roll.cost(time.time()) if self._roll.is_capped else None
        return message | {
            "board": self._board.changes(),
            "carried_out": list(self._carried_out),
            "roster": None if roster == self._roster else roster,
            "draining": [claim.name for claim in claims if claim.draining_since],
            # The wait for a first worker is not idleness.
            "starting": any(c.vm for c in claims) and not any(c.joined for c in claims),
            "spending": spending and [spending.total, spending.hourly],
            "paused": self._roll.paused,
        }

    def _absorb_control(self, message: Mapping[str, Any], reply: Mapping[str, Any]) -> None:
        del self._outbox[: len(message["orders"])]
        if reply["accepted"]:
            self._board.accepted()
            self._roster = self._roster if message["roster"] is None else message["roster"]
        else:
            self._roster = None
            if reply["board"]:
                self._board.read(reply["board"], reply["is_whole"])
                self.has_read_board = True
        self._term, self._cursor, self._carried_out = reply["term"], reply["cursor"], []
        self._awaited &= {order["id"] for order in (*reply["orders"], *self._outbox)}
        for order in reply["orders"] if self.leads else ():
            self._carried_out.append(order["id"])
            orders.carry_out(self._roll, order)

    def _absorb_news(self, reply: Mapping[str, Any]) -> plan.Seen:
        roll, overview = self._roll, reply["overview"]
        silent: dict[str, float] = {}
        for name, seconds in reply["silent"].items():
            silent[claim_name(name)] = max(seconds, silent.get(claim_name(name), 0))
        seen = plan.Seen(True, silent=silent)
        if overview:
            roll.loads = loads_of(overview)
            seen = plan.Seen(True, dict(roll.loads), overview["drains"], silent, overview["demand"])
        if reply["is_new"]:
            self._reports.clear()
        self._reports |= reply["reports"]
        if not roll.paused:
            for claim in roll.claims():
                self._follow(claim, seen)
            if len(self._reports) > 2 * len(roll.loads) + 100:
                names = {claim.name for claim in roll.claims()}
                self._reports = {k: v for k, v in self._reports.items() if claim_name(k) in names}
        scheduler = roll.scheduler
        if reply["ended"] and not (scheduler and "failure" in scheduler.report):
            roll.ended = roll.ended or ended_because(reply["ended"])
        return seen

    def _follow(self, claim: Claim, seen: plan.Seen) -> None:
        reports = [self._reports.get(name, {}) for name in host_names(claim)]
        before, claim.report = claim.report, merge_reports(reports)
        if not (self.leads and claim.report) or claim.launch:
            return
        trouble = claim.report.get("trouble")
        if trouble and trouble != before.get("trouble"):
            self._roll.note(plan.reported_error(claim, trouble))
        load = self._roll.loads.get(claim.name)
        is_whole = claim.group == SCHEDULER or bool(load and load.hosts >= len(reports))
        if seen.loads is not None and claim.joined is not None:
            claim.absent_since = None if is_whole else claim.absent_since or time.time()
        stage = Stage(claim.report["stage"])
        # The scheduler has the last word on whether a worker has joined.
        if stage is Stage.JOINED and claim.stage is not Stage.JOINED and not is_whole:
            stage = Stage.STARTING
        if claim.stage is not Stage.DRAINING:
            self._roll.advance(claim, stage)


def ended_because(reason: str) -> ClusterEndedError:
    return ClusterEndedError(f"The cluster has ended: {reason}.", "Start a new one.")
