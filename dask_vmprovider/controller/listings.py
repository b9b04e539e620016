"""Asking the cloud which VMs there are, no more often than is needed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.events import ListDone, ListVMs
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.controller.term import Term
from dask_vmprovider.errors import TransientError, VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, Stage, VMState
from dask_vmprovider.options.cluster import Options

# Seconds between listings, which count against the cloud's rate limits.
_WHEN_UNSURE = 1.0
_WHILE_BOOTING = 5.0
_AT_REST = 30.0


class Listing(NamedTuple):
    call: ListVMs
    vms: Sequence[VM]
    after_poll: int
    """The last poll that had been sent when it arrived."""


def address_of(vm: VM, options: Options) -> str | None:
    """Where this computer connects to a VM."""
    return vm.private_address if options.connects_privately else vm.public_address


class Listings:
    def __init__(self, state: ClusterState, options: Options) -> None:
        self._state = state
        self._options = options
        self._is_under_way = False
        self._arrived: Listing | None = None
        self._ended: Instant | None = None
        self._unsure_since: Instant | None = None

    def hurry(self) -> None:
        self._ended = self._unsure_since = None

    def start_if_due(self, term: Term | None, hub_is_lost: bool, now: Instant) -> Iterator[ListVMs]:
        if self._is_under_way or self._arrived:
            return
        claims = [claim for claim in self._state.claims() if claim.vm and not claim.launch]
        if not (claims or hub_is_lost):
            return
        if (now.since(self._ended) if self._ended else math.inf) >= self._pause(
            claims, hub_is_lost, now
        ):
            self._is_under_way = True
            expected = frozenset(each.name for each in claims if each.stage is not Stage.PAUSED)
            yield ListVMs(term.number if term else None, now, expected)

    def done(self, event: ListDone, last_poll: int, now: Instant) -> None:
        self._is_under_way, self._ended = False, now
        if not isinstance(event.vms, VMProviderError):
            self._arrived = Listing(event.call, event.vms, last_poll)
        elif not isinstance(event.vms, TransientError):
            self._state.note(event.vms)

    def take(self, poll: float) -> Listing | None:
        """A listing counts only beside a later poll: a VM tells the hub why before it stops."""
        listing = self._arrived
        if listing is None or poll <= listing.after_poll:
            return None
        self._arrived = None
        return listing

    def absorb(self, listing: Listing, term: Term) -> None:
        """For the leader."""
        if listing.call.term != term.number:
            return self.hurry()
        state, began, expected = self._state, listing.call.began.wall, listing.call.expected
        claims = {claim.name: claim for claim in state.claims()}
        missing = set(expected)
        for vm in listing.vms:
            claim = claims.get(vm.name)
            if claim and claim.launch:
                continue  # the launch's own reply will tell
            if not (claim and claim.vm and claim.vm.id == vm.id):
                if self._is_stray(vm, term, began):
                    state.deletions.setdefault(vm.id, vm)
            elif vm.name in missing:
                if claim.vm.queued and not vm.queued:
                    claim.launched = began
                    state.bill(claim, began)
                claim.vm, claim.listed, claim.unlisted = vm, True, False
                missing.remove(vm.name)
        for name in missing & claims.keys():
            claim = claims[name]
            claim.unlisted = bool(claim.report) or plan.should_be_listed(claim, began)
        term.deleted = {k: at for k, at in term.deleted.items() if began - at < plan.LISTING_LAG}
        return None

    def _pause(self, claims: list[Claim], hub_is_lost: bool, now: Instant) -> float:
        if not hub_is_lost and not any(map(self._is_unsure, claims)):
            self._unsure_since = None
            return _WHILE_BOOTING if any(c.joined is None for c in claims) else _AT_REST
        self._unsure_since = self._unsure_since or now
        # A cluster that is resumed elsewhere must be found before it misses its client.
        longest = min(_AT_REST / 2, (self._options.no_client_timeout or math.inf) / 3)
        return min(_WHEN_UNSURE + now.since(self._unsure_since) / 5, max(longest, _WHEN_UNSURE))

    def _is_unsure(self, claim: Claim) -> bool:
        assert claim.vm
        if claim.group == SCHEDULER and not address_of(claim.vm, self._options):
            return True
        return not claim.vm.private_address or bool(claim.absent_since)

    def _is_stray(self, vm: VM, term: Term, now: float) -> bool:
        kept = vm.alive and self._state.kept.get(vm.name, 0) > now
        just_deleted = now - term.deleted.get(vm.id, -math.inf) < _AT_REST
        return vm.state is not VMState.DELETING and not kept and not just_deleted
