"""The controller: events go in, effects come out, and nothing here does I/O or reads a clock.

It works in rounds. A round polls the hub and then, from that one reply, decides. So a call to the
cloud starts only just after the hub has confirmed the lease and taken the intent to make it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from enum import Enum, auto

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.agent import protocol
from dask_vmprovider.controller import endings, events, plan, wire
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.contact import Contact
from dask_vmprovider.controller.events import Effect
from dask_vmprovider.controller.launches import Launches
from dask_vmprovider.controller.listings import Listing, Listings
from dask_vmprovider.controller.postmortems import Postmortems
from dask_vmprovider.controller.reconcile import Reconciler
from dask_vmprovider.controller.replication import Replication
from dask_vmprovider.controller.reports import Reports
from dask_vmprovider.controller.snapshot import ControlStatus, Snapshot
from dask_vmprovider.controller.state import ClusterState, GroupSpec, GroupState
from dask_vmprovider.controller.term import Term
from dask_vmprovider.errors import TransientError, VMProviderError
from dask_vmprovider.model import SCHEDULER, WORKER, ClusterIdentity, Group, Stage
from dask_vmprovider.options.cluster import Options

_DELETE_PAUSE = 5.0
_AFTER_THE_END = -1
"""The number of the term in which a follower settles launches for its teardown."""


class Role(Enum):
    FOUNDER = auto()
    ATTACHED = auto()
    OBSERVER = auto()
    """Never leads, and does not keep the cluster alive."""
    SCHEDULER = auto()
    """On the scheduler's VM of a detached cluster."""


class Controller:
    def __init__(
        self,
        cluster: ClusterIdentity,
        options: Options,
        role: Role,
        new_token: Callable[[], str],
        now: Instant,
        version: int = protocol.VERSION,
        expires: float | None = None,
    ) -> None:
        state = self._state = ClusterState(cluster)
        state.now = now.wall
        is_founder = role is Role.FOUNDER
        # One name for all its lives, so that after a crash it need not wait out its own lease.
        name = "resident" if role is Role.SCHEDULER else None
        link = self._link = Replication(
            state, name, new_token(), version, is_founder, options.is_capped
        )
        link.is_client = role in (Role.FOUNDER, Role.ATTACHED)
        link.wants_lease = role is not Role.OBSERVER and not (
            role is Role.ATTACHED and options.detached
        )
        self._options = options
        self._expires = expires
        self._reports = Reports(state)
        self._listings = Listings(state, options)
        self._launches = Launches(state, options, new_token)
        self._postmortems = Postmortems()
        self._ended: VMProviderError | None = None
        self._is_running = False
        self._is_stopped = False
        self._may_have_created = not is_founder
        self._contact = Contact(state, options)
        self._poll: events.PollHub | None = None
        self._last_round = now
        self._pause = 0.0
        self._is_hurried = False
        if is_founder:
            scheduler = Group(SCHEDULER, options.shape(SCHEDULER))
            for group, size in ((scheduler, 1), (options.worker_group(), options.n_workers)):
                state.groups[group.name] = GroupState(GroupSpec(group))
                state.resize(state.groups[group.name], size)

    def step(self, event: events.Input | events.Outcome, now: Instant) -> list[Effect]:
        self._state.now = now.wall
        effects = list(self._handle(event, now))
        log, self._state.log = self._state.log, []
        return [*log, *effects]

    def seconds_to_tick(self, now: Instant) -> float:
        if not self._is_running or self._is_stopped or self._ended or self._poll:
            return math.inf
        return 0 if self._is_hurried else max(0, self._pause - now.since(self._last_round))

    def status(self, now: Instant) -> ControlStatus:
        link, term, scheduler = self._link, self._link.term, self._state.scheduler
        contact = self._contact
        return ControlStatus(
            ended=self._ended,
            paused=self._state.paused or contact.is_labelled_paused,
            paused_for=contact.paused_for if contact.answers else None,
            hub_address=contact.address,
            hub_answers=contact.answers,
            scheduler_joined=scheduler is not None and scheduler.stage is Stage.JOINED,
            has_state=link.has_state,
            leads=term is not None,
            has_company=link.has_company,
            is_alone=term is not None and contact.is_fresh(now) and not link.has_company,
            open_commands=len(link.outbox),
            polls_sent=link.sequence,
            last_answered=contact.answered.message["sequence"] if contact.answered else 0,
            may_have_created=self._may_have_created,
            has_unsettled_launch=bool(term and (term.launching or term.resend_at)),
            submissions=contact.submissions,
        )

    def snapshot(self, now: Instant) -> Snapshot:
        return Snapshot.of(self._state, self.status(now))

    def _handle(self, event: events.Input | events.Outcome, now: Instant) -> Iterator[Effect]:
        state, link, term = self._state, self._link, self._link.term
        match event:
            case events.Tick():
                if self.seconds_to_tick(now) == 0:
                    yield from self._start_round(now)
                return
            case events.PollDone():
                if event.call is self._poll:
                    self._poll = None
                    yield from self._finish_round(event, now)
                    self._schedule(now)
                return
            case events.DeleteDone():
                if term and event.call.term == term.number:
                    self._deleted(term, event.call, event.error)
            case events.LaunchDone(result=result):
                is_unknown = event.is_unexpected or isinstance(result.shortfall, TransientError)
                self._may_have_created |= bool(result.vms) or is_unknown
                if term and event.call.term == term.number:
                    self._launches.done(term, event)
            case events.ListDone():
                self._listings.done(event, link.sequence, now)
            case events.LogRead():
                self._postmortems.done(event)
            case events.Submit(command_id, command):
                leads = term is not None and link.wants_lease
                link.outbox.add(wire.encode_command(command_id, command), leads)
            case events.Note(error):
                state.note(error)
            case events.Refresh(listing=True):
                self._listings.hurry()
            case events.Found(specs, expires, most):
                for spec in specs:
                    group = state.groups[spec.group.name]
                    # VMs in a region that was passed by are on the bill too.
                    prices = {**group.spec.prices, **spec.prices}
                    group.spec = dataclasses.replace(spec, prices=prices)
                if most is not None:
                    state.resize(state.groups[WORKER], min(most, state.groups[WORKER].target))
                self._expires, self._is_running = expires, True
            case events.Suspend():
                self._is_running = False
            case events.Relocate(reason):
                self._relocate(reason)
            case events.Connect(address, is_paused):
                self._contact.connect(address, is_paused)
                self._is_running = True
            case events.Resign():
                link.wants_lease = False
            case events.Stop():
                self._is_stopped = True
            case events.LastPoll() if self._contact.address:
                link.wants_lease = False
                yield self._new_poll(self._contact.address, now)
            case events.Settle():
                link.term = term = term or Term.taking_over(_AFTER_THE_END, state)
                self._poll = None  # a late reply must not take the term away
                yield from self._launches.settle(term)
            case events.Swept():
                for claim in list(state.claims()):
                    state.remove(claim, "the cluster has ended")
                state.deletions.clear()
        self._is_hurried = True

    def _relocate(self, reason: str) -> None:
        state = self._state
        for group in state.groups.values():
            for claim in [claim for claim in group.claims.values() if claim.vm]:
                state.remove(claim, reason)
            group.obstacle, group.blocked = None, False
            state.resize(group, group.target)
        state.deletions.clear()
        self._listings = Listings(state, self._options)
        self._may_have_created = False

    def _start_round(self, now: Instant) -> Iterator[Effect]:
        self._is_hurried, self._last_round = False, now
        if self._contact.address:
            yield self._new_poll(self._contact.address, now)
            return
        listing, term = self._listings.take(math.inf), self._link.term
        if term and not self._contact.exists:
            yield from self._lead(term, plan.Observation(), listing, now)
        else:
            yield from self._without_hub(listing, now)
        self._schedule(now)

    def _new_poll(self, address: str, now: Instant) -> events.PollHub:
        self._poll = events.PollHub(address, self._link.message(now), now)
        return self._poll

    def _finish_round(self, done: events.PollDone, now: Instant) -> Iterator[Effect]:
        state, link, poll, reply = self._state, self._link, done.call, done.reply
        listing = self._listings.take(poll.message["sequence"])
        if isinstance(reply, VMProviderError):
            if not self._is_stopped:
                self._contact.missed(reply)
                yield from self._without_hub(listing, now)
            return
        self._contact.heard(poll, reply)
        earlier = link.term
        yield from link.absorb(reply, now)
        seen, term = self._reports.observe(poll.message, reply), link.term
        if term is not earlier:
            self._listings.hurry()
        if self._is_stopped:
            return
        if not self._contact.is_fresh(now):
            self._is_hurried = True
        elif reply["ended"] and not (state.scheduler and "failure" in state.scheduler.report):
            self._ended = endings.ended_because(reply["ended"])
        elif term and link.wants_lease and not reply["ended"]:
            link.carry_out(reply["orders"])
            self._is_hurried |= bool(reply["orders"]) or term is not earlier
            if not state.paused:
                self._reports.follow(seen)
                yield from self._lead(term, seen, listing, now)
        elif state.scheduler:
            yield from self._judge_scheduler(state.scheduler, seen, now)

    def _schedule(self, now: Instant) -> None:
        claims = list(self._state.claims())
        at_rest = not (self._state.deletions or self._link.outbox) and all(
            claim.stage in (Stage.JOINED, Stage.PAUSED) for claim in claims
        )
        # A round's cost grows with the cluster, so its share of a core stays level.
        self._last_round, self._pause = now, max(1.0 if at_rest else 0.2, len(claims) / 2000)

    def _lead(
        self, term: Term, seen: plan.Observation, listing: Listing | None, now: Instant
    ) -> Iterator[Effect]:
        state, scheduler = self._state, self._state.scheduler
        assert scheduler
        if listing:
            self._listings.absorb(listing, term)
        yield from self._judge_scheduler(scheduler, seen, now)
        if self._ended or (self._expires is not None and now.wall >= self._expires - 1):
            return  # the VMs are ending themselves
        hub_up, timeout = scheduler.joined or now.wall, self._options.boot_timeout
        verdicts = [
            (claim, verdict)
            for claim in state.claims()
            if claim.vm and not claim.launch and claim is not scheduler
            if (verdict := plan.judge(claim, seen, now.wall, hub_up, timeout))
        ]
        ready, reads = self._postmortems.complete(verdicts, now)
        yield from reads
        reconciler = Reconciler(state, term, self._options, seen)
        for claim, verdict in ready:
            reconciler.lose(claim, verdict)
        self._ended = endings.overspent(state, self._options, now.wall)
        if self._ended:
            return
        reconciler.reconcile()
        self._launches.assign(term, self._expires)
        yield from self._call_cloud(term, now)

    def _call_cloud(self, term: Term, now: Instant) -> Iterator[Effect]:
        """Launches and deletions go to the hub first, so that a successor can finish them."""
        launches, deletions = self._launches.open(), list(self._state.deletions.values())
        wanted = len(launches) + len(deletions)
        if self._contact.exists:  # before that, no other controller can lead
            launches = [each for each in launches if each.token in term.published]
            deletions = [vm for vm in deletions if term.written.get(f"deletion/{vm.id}") == vm]
        self._is_hurried |= len(launches) + len(deletions) < wanted
        yield from self._launches.send(term, launches)
        if deletions and not term.is_deleting and now.wall >= term.delete_at:
            term.is_deleting = True
            yield events.DeleteVMs(term.number, deletions)
        yield from self._listings.start_if_due(term, False, now)

    def _deleted(self, term: Term, call: events.DeleteVMs, error: VMProviderError | None) -> None:
        term.is_deleting = False
        if error:
            term.delete_at = self._state.now + _DELETE_PAUSE
            self._state.note(error)
            return
        for vm in call.vms:
            self._state.deletions.pop(vm.id, None)
            term.deleted[vm.id] = self._state.now

    def _without_hub(self, listing: Listing | None, now: Instant) -> Iterator[Effect]:
        """The cluster may be over, paused, at a new address or under another leader."""
        state, contact = self._state, self._contact
        was_running, last_seen = not (state.paused or contact.is_labelled_paused), contact.last_seen
        if listing:
            contact.look_for_hub(listing)
        if was_running and contact.is_labelled_paused:
            self._link.lose_term()  # another leader has paused it unseen
            for claim in state.claims():
                if claim.vm and claim.offering:
                    state.bill(claim, last_seen, paused=True)
        if contact.is_gone:
            self._ended = endings.ended_because("its scheduler's VM has been deleted")
        elif contact.missing:
            yield from self._judge_scheduler(contact.missing, plan.Observation(), now)
        if not self._ended:
            yield from self._listings.start_if_due(self._link.term, True, now)

    def _judge_scheduler(
        self, claim: Claim, seen: plan.Observation, now: Instant
    ) -> Iterator[Effect]:
        state, options, contact = self._state, self._options, self._contact
        if claim.launch or not claim.vm:
            return
        if claim.joined is None and claim.report.get("stage") == Stage.JOINED:
            claim = dataclasses.replace(claim, joined=now.wall)  # the leader has yet to write that
        verdict = plan.judge(claim, seen, now.wall, now.wall, options.boot_timeout)
        ready, reads = self._postmortems.complete([(claim, verdict)] if verdict else [], now)
        yield from reads
        if not (verdict and ready):
            return
        if options.keep_failed_vms and "failure" in claim.report:
            state.kept[claim.name] = now.wall + options.keep_failed_vms
        self._ended = endings.of_lost_scheduler(
            state, options, claim, verdict, contact.last_contact, self._expires
        )
        for each in state.claims() if contact.missing else ():
            if each.name not in contact.still_on:
                state.stop_billing(each.name, contact.last_seen)
