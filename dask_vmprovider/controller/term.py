"""What a leader knows beyond the cluster's state. It is dropped whole with the lease."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider.agent.protocol import RosterEntry
from dask_vmprovider.controller import demand, wire
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.placement.offerings import Shortages


@dataclass
class Term:
    number: int

    # What the hub has accepted.
    written: dict[str, Any] = field(default_factory=dict)
    """Each entry's mark, by key."""
    events_written: int = 0
    roster: dict[str, RosterEntry] | None = None
    published: set[str] = field(default_factory=set)
    """The tokens of launches, which may therefore go to the cloud."""
    carried_out: list[str] = field(default_factory=list)
    """Commands in the hub's queue that have a result."""

    # Launches, by token.
    launching: set[str] = field(default_factory=set)
    resend_at: dict[str, float] = field(default_factory=dict)
    """Those that may have reached the cloud, with no answer."""
    crashed: set[str] = field(default_factory=set)
    """Those that have raised an unexpected exception once."""
    shortages: Shortages = field(default_factory=Shortages)
    held_until: float = 0.0
    """The cloud is checking the account, and nothing new is launched before this."""

    # Deletions.
    is_deleting: bool = False
    delete_at: float = 0.0
    deleted: dict[str, float] = field(default_factory=dict)
    """When the cloud accepted them, by VM id."""

    # Demand.
    dampers: dict[str, tuple[demand.Policy, demand.Damper]] = field(default_factory=dict)
    is_waiting_for_vms: bool = False
    short_since: float | None = None
    unserved_since: float | None = None
    warned_of: set[str] = field(default_factory=set)

    @classmethod
    def taking_over(cls, number: int, state: ClusterState) -> Term:
        """From the hub's copy alone. An earlier leader may have sent any of its launches."""
        return cls(
            number,
            written={key: mark for key, _, mark in wire.entries(state)},
            events_written=len(state.history),
            resend_at={claim.launch.token: 0 for claim in state.claims() if claim.launch},
        )
