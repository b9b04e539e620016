"""The controller's one call to the hub: the lease, the state's entries and the command queue."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.agent import protocol
from dask_vmprovider.controller import outbox, wire
from dask_vmprovider.controller.claims import host_names
from dask_vmprovider.controller.events import Resolved
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.controller.term import Term

_UNKNOWN = object()
"""The mark of an entry that the hub may or may not have taken."""


@dataclass(frozen=True)
class _Write:
    """What the hub will hold if it accepts the poll that is under way."""

    marks: dict[str, Any] = field(default_factory=dict)
    events: int = 0
    roster: dict[str, protocol.RosterEntry] | None = None
    tokens: set[str] = field(default_factory=set)


class Replication:
    def __init__(
        self,
        state: ClusterState,
        name: str | None,
        run: str,
        version: int,
        is_founder: bool,
        is_capped: bool,
    ) -> None:
        """The founder holds term 0 from before there is a hub."""
        self.term = Term(0) if is_founder else None
        self.has_state = is_founder
        self.has_company = False
        self.wants_lease = True
        self.is_client = True
        self.sequence = 0
        self.outbox = outbox.Outbox(state, version)
        self._state = state
        self._name, self._run = name or run, run
        self._is_capped = is_capped
        self._cursor: Any = None
        self._write = _Write()

    def message(self, now: Instant) -> protocol.Poll:
        self.sequence += 1
        poll: protocol.Poll = {
            "name": self._name,
            "run": self._run,
            "sequence": self.sequence,
            "is_client": self.is_client,
            "wants_lease": self.wants_lease,
            "term": self.term.number if self.term else None,
            "cursor": self._cursor,
            "orders": self.outbox.to_send(now),
        }
        if self.term:
            self._add_writes(poll, self.term)
        return poll

    def absorb(self, reply: protocol.PollReply, now: Instant) -> list[Resolved]:
        """The reply to the latest ``message``."""
        state, term, write = self._state, self.term, self._write
        self._cursor, self.has_company = reply["cursor"], reply["has_company"]
        if term and reply["accepted"]:
            term.written, term.events_written = write.marks, write.events
            term.roster, term.published = write.roster, write.tokens
        if term and reply["term"] != term.number:
            self.lose_term()
        if not reply["accepted"] and reply["board"]:
            self._cursor = reply["cursor"]
            wire.read(state, reply["board"], reply["is_whole"])
            self.has_state = True

        def hub_has_result(command_id: str) -> bool:
            if term and reply["accepted"]:
                return f"result/{command_id}" in write.marks and command_id in state.results
            return command_id in state.results

        resolved = list(self.outbox.resolve(reply["orders"], hub_has_result, now))
        if self.term is None and reply["term"] is not None:
            self.term = Term.taking_over(reply["term"], state)
        return resolved

    def lose_term(self) -> None:
        """What the hub has not taken is undone by reading its whole copy again."""
        if term := self.term:
            # Or a teardown with no hub would take them for launches that may have been sent.
            known = term.published | term.launching | term.resend_at.keys()
            for claim in self._state.claims():
                if claim.launch and claim.launch.token not in known:
                    claim.launch = None
        self.term = self._cursor = None
        self.outbox.term_ended()

    def carry_out(self, orders: list[protocol.Order]) -> None:
        """For the leader: the commands in the hub's queue."""
        assert self.term
        for order in orders:
            outbox.carry_out(self._state, order)
        self.term.carried_out = [order["id"] for order in orders]
        self.outbox.forget_old_results()

    def _add_writes(self, poll: protocol.Poll, term: Term) -> None:
        state = self._state
        marks, changes = {}, {}
        for key, content, mark in wire.entries(state):
            marks[key] = mark
            if term.written.get(key, _UNKNOWN) != mark:
                changes[key] = wire.encode_entry(content)
        changes |= dict.fromkeys(term.written.keys() - marks.keys())
        # If the reply is lost, these are written again even if they have changed back.
        term.written |= dict.fromkeys(changes, _UNKNOWN)
        claims = [claim for group in state.worker_groups for claim in group.claims.values()]
        roster: dict[str, protocol.RosterEntry] = {
            name: {"address": address, "group": claim.group}
            for claim in claims
            for name, address in host_names(claim).items()
        }
        if roster != term.roster:
            term.roster = None
        # While paused, the hub counts the full rate for as long as it is on.
        spent = state.cost(state.now) if self._is_capped and not state.paused else None
        poll["board"] = changes | wire.history_entries(state, term.events_written)
        poll["carried_out"] = term.carried_out
        poll["roster"] = roster if term.roster is None else None
        # A worker that was just starting must take no task while its VM is being deleted.
        poll["draining"] = [claim.name for claim in claims if claim.leaving]
        poll["draining"] += {vm.name for vm in state.deletions.values()} - roster.keys()
        poll["starting"] = term.is_waiting_for_vms and not state.paused
        poll["spending"] = [spent.total, spent.hourly] if spent else None
        poll["paused"] = state.paused
        tokens = {claim.launch.token for claim in state.claims() if claim.launch}
        self._write = _Write(marks, len(state.history), roster, tokens)
