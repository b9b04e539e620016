"""Applying commands at most once, and keeping one's own until the hub holds their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.agent.protocol import Order
from dask_vmprovider.controller import commands, wire
from dask_vmprovider.controller.events import Resolved
from dask_vmprovider.controller.state import ClusterState, Result
from dask_vmprovider.errors import UnreachableError, VMProviderError

RESULT_SECONDS = 600.0
"""How long a result is kept, and so for how long a repeat of its command is known for one."""
_RESEND_SECONDS = RESULT_SECONDS / 2


def carry_out(state: ClusterState, order: Order) -> None:
    """For the leader. The result goes to the hub in the same write as the effect."""
    if order["id"] in state.results:
        return
    refusal = None
    try:
        commands.apply(wire.decode_command(order), state)
    except VMProviderError as error:
        refusal = error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        refusal = VMProviderError(f"The command {order['verb']!r} makes no sense: {error!r}.")
    state.results[order["id"]] = Result(state.now, refusal)


@dataclass
class _Pending:
    order: Order
    is_applied: bool = False
    """By this controller, in its present term."""
    is_queued: bool = False
    """At the hub, which keeps it until a leader has carried it out."""
    first_sent: Instant | None = None


class Outbox:
    def __init__(self, state: ClusterState, version: int) -> None:
        self._state = state
        self._version = version
        self._pending: dict[str, _Pending] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, order: Order, leads: bool) -> None:
        """A leader applies it at once, unless that would overtake an earlier one."""
        is_next = leads and all(each.is_applied for each in self._pending.values())
        self._pending[order["id"]] = _Pending(order, is_applied=is_next)
        if is_next:
            carry_out(self._state, order)

    def term_ended(self) -> None:
        for each in self._pending.values():
            each.is_applied = False

    def to_send(self, now: Instant) -> list[Order]:
        orders = []
        for each in self._pending.values():
            each.first_sent = each.first_sent or now
            if not (each.is_applied or each.is_queued or self._is_old(each, now)):
                orders.append(each.order)
        return orders

    def resolve(
        self, queue: Sequence[Order], hub_has_result: Callable[[str], bool], now: Instant
    ) -> Iterator[Resolved]:
        """After a reply, and before any command in its queue is carried out."""
        queued = {order["id"] for order in queue}
        for command_id, each in list(self._pending.items()):
            error: VMProviderError | None = None
            if hub_has_result(command_id):
                error = self._state.results[command_id].error
            elif command_id in queued:
                each.is_queued = True
                continue
            elif each.is_applied or not (each.is_queued or self._is_old(each, now)):
                continue
            elif not (each.is_queued and self._version == 1):  # whose leaders write no results
                error = UnreachableError(
                    f"This process was out of touch for too long to know whether its command "
                    f"{each.order['verb']!r} took effect.",
                    "Look at the cluster, and give it again if need be.",
                )
            del self._pending[command_id]
            yield Resolved(command_id, error)

    def forget_old_results(self) -> None:
        """For the leader."""
        state = self._state
        for command_id, result in list(state.results.items()):
            if state.now - result.time > RESULT_SECONDS and command_id not in self._pending:
                del state.results[command_id]

    def _is_old(self, pending: _Pending, now: Instant) -> bool:
        return pending.first_sent is not None and now.since(pending.first_sent) > _RESEND_SECONDS
