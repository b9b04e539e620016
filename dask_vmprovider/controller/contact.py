"""Where the hub is, when it last answered, and what the cloud says of it when it does not."""

from __future__ import annotations

import dataclasses

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.agent import protocol
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.events import PollHub
from dask_vmprovider.controller.listings import Listing, address_of
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import newest_scheduler
from dask_vmprovider.options.cluster import Options

_SILENCE = 60.0
"""Seconds without an answer before the user is told."""


class Contact:
    def __init__(self, state: ClusterState, options: Options) -> None:
        self.exists = False
        """False while the founder has yet to deliver the bundle."""
        self.address: str | None = None
        self.answers = False
        self.answered: PollHub | None = None
        self.paused_for: float | None = None
        self.submissions = 0
        self.is_labelled_paused = False
        self.last_contact = state.now
        self.last_seen = state.now
        """When the scheduler's VM was last known to be there."""
        self.missing: Claim | None = None
        """The scheduler's claim, if the latest listing shows its VM stopped or not at all."""
        self.still_on: set[str] = set()
        """The VMs that the same listing shows running."""
        self.is_gone = False
        """The same, for a controller that has never read the cluster's state."""
        self._state = state
        self._options = options
        self._has_complained = False

    def is_fresh(self, now: Instant) -> bool:
        """From when the poll was sent, since a reply can wait in its socket during sleep."""
        return self.answered is not None and now.since(self.answered.sent) < protocol.LEASE_SECONDS

    def connect(self, address: str | None, is_paused: bool) -> None:
        self.exists, self.address, self.is_labelled_paused = True, address, is_paused
        self.last_contact = self.last_seen = self._state.now
        self.answers, self.missing = False, None

    def heard(self, poll: PollHub, reply: protocol.PollReply) -> None:
        self.answers, self.answered, self.paused_for = True, poll, reply.get("paused_for")
        self.last_contact = self.last_seen = poll.sent.wall
        self.is_labelled_paused = self._has_complained = False
        self.missing = None
        if reply["overview"]:
            self.submissions = reply["overview"].get("submissions", 0)

    def missed(self, error: VMProviderError) -> None:
        self.answers = False
        is_long = self._state.now - self.last_contact > _SILENCE
        is_expected = self._state.paused or self.is_labelled_paused
        # Only once a listing has shown that there is a VM which should answer.
        if is_long and self.last_seen > self.last_contact and not is_expected:
            if not self._has_complained:
                remedy = f"Nothing is scaled until it does. {error.remedy}"
                self._state.note(type(error)(error.cause, remedy))
            self._has_complained = True

    def look_for_hub(self, listing: Listing) -> None:
        began, known = listing.call.began.wall, self._state.scheduler
        if began < self.last_contact:
            return  # it may show a VM that has since been started, and has answered
        vm = newest_scheduler(
            vm for vm in listing.vms if not (known and known.vm) or vm.id == known.vm.id
        )
        self.missing = None
        if vm and vm.alive:
            self.address, self.last_seen = address_of(vm, self._options) or self.address, began
        elif vm and plan.is_paused(vm):
            self.address, self.is_labelled_paused = None, True
            self.last_contact = self.last_seen = began
        elif known is None:
            self.is_gone = True
        elif vm or plan.should_be_listed(known, began):
            self.missing = dataclasses.replace(known, vm=vm or known.vm, unlisted=vm is None)
            self.still_on = {each.name for each in listing.vms if each.alive}
