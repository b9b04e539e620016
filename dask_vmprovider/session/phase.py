"""How far a session has come, and where it may go from there."""

from __future__ import annotations

from collections.abc import Mapping, Set
from enum import StrEnum


class Phase(StrEnum):
    NEW = "new"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    DETACHED = "detached"
    """This process has let go, and the cluster lives on."""
    CLOSING = "closing"
    """Teardown is under way, or has failed and may be repeated."""
    CLOSED = "closed"

    @property
    def is_up(self) -> bool:
        return self in (Phase.RUNNING, Phase.PAUSED)


TRANSITIONS: Mapping[Phase, Set[Phase]] = {
    Phase.NEW: {Phase.STARTING, Phase.DETACHED, Phase.CLOSING},
    Phase.STARTING: {Phase.RUNNING, Phase.PAUSED, Phase.DETACHED, Phase.CLOSING},
    Phase.RUNNING: {Phase.PAUSED, Phase.DETACHED, Phase.CLOSING},
    Phase.PAUSED: {Phase.RUNNING, Phase.DETACHED, Phase.CLOSING},
    Phase.DETACHED: {Phase.CLOSING},
    Phase.CLOSING: {Phase.CLOSING, Phase.CLOSED},
    Phase.CLOSED: set(),
}
