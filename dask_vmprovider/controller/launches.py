"""Turning claims into VMs, a batch to a call, with no VM doubled."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim, Launch
from dask_vmprovider.controller.events import LaunchDone, LaunchVMs
from dask_vmprovider.controller.state import ClusterState, GroupState
from dask_vmprovider.controller.term import Term
from dask_vmprovider.errors import (
    AccountHoldError,
    BudgetError,
    CapacityError,
    ConfigurationError,
    QuotaError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import SCHEDULER, VM, Offering, Stage
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost, offerings

_AT_ONCE = 4  # GCE allows ten bulk operations in a project
_RESEND_PAUSE = 2.0
_HOLD_PAUSE = 10.0


class Launches:
    def __init__(self, state: ClusterState, options: Options, new_token: Callable[[], str]) -> None:
        self._state = state
        self._options = options
        self._new_token = new_token

    def assign(self, term: Term, expires: float | None) -> None:
        """Put the claims that have no VM into batches."""
        now = self._state.now
        lifetime = max(1, round(expires - now)) if expires else None
        for group in self._state.groups.values() if now >= term.held_until else ():
            if group.blocked or not (group.name == SCHEDULER or self._hub_address):
                continue
            unsent = [claim for claim in group.claims.values() if claim.is_unsent]
            choices = term.shortages.worth_trying(self._ranked(group), now) if unsent else []
            for offering, claims in self._share_out(group, unsent, choices):
                for run in plan.runs(self._within_budget(group, offering, claims)):
                    token, first = self._new_token(), run[0].number
                    launch = Launch(token, group.name, first, len(run), offering, lifetime)
                    for claim in run:
                        claim.launch = launch

    def open(self) -> list[Launch]:
        return list({c.launch.token: c.launch for c in self._state.claims() if c.launch}.values())

    def send(self, term: Term, launches: list[Launch]) -> Iterator[LaunchVMs]:
        """The calls for those of these that are due."""
        for launch in launches:
            is_due = term.resend_at.get(launch.token, 0) <= self._state.now
            if is_due and launch.token not in term.launching and len(term.launching) < _AT_ONCE:
                yield self._call(term, launch)

    def settle(self, term: Term) -> list[LaunchVMs]:
        """Only its own token can tell whether a launch whose reply was lost took effect."""
        unanswered = term.resend_at.keys() - term.launching
        return [self._call(term, each) for each in self.open() if each.token in unanswered]

    def done(self, term: Term, event: LaunchDone) -> None:
        launch, vms, error = event.call.launch, event.result.vms, event.result.shortfall
        group, token = self._state.groups[launch.group], launch.token
        term.launching.discard(token)
        was_unanswered = token in term.resend_at
        if error and not vms and self._is_unsettled(term, event):
            term.resend_at[token] = self._state.now + _RESEND_PAUSE
            if event.is_unexpected:
                term.crashed.add(token)
            else:
                self._obstruct(group, error)
            return
        term.resend_at.pop(token, None)
        self._place(group, launch, {vm.name: vm for vm in vms}, was_unanswered)
        if len(vms) >= launch.count:
            term.shortages.recovered(launch.offering)
            if isinstance(
                group.obstacle, AccountHoldError | CapacityError | QuotaError | TransientError
            ):
                group.obstacle = None
            return
        group.blocked |= event.is_unexpected
        error = error or CapacityError(f"The cloud created too few of {launch.offering}.")
        self._fell_short(term, group, launch.offering, error)

    @property
    def _scheduler_vm(self) -> VM | None:
        scheduler = self._state.scheduler
        return scheduler.vm if scheduler and scheduler.launch is None else None

    @property
    def _hub_address(self) -> str | None:
        return self._scheduler_vm.private_address if self._scheduler_vm else None

    def _call(self, term: Term, launch: Launch) -> LaunchVMs:
        term.launching.add(launch.token)
        hub = None if launch.group == SCHEDULER else self._hub_address
        return LaunchVMs(term.number, launch, self._state.groups[launch.group].spec, hub)

    def _is_unsettled(self, term: Term, event: LaunchDone) -> bool:
        token, error = event.call.launch.token, event.result.shortfall
        if event.is_unexpected:
            return token not in term.crashed
        # A refused resend, say for want of credentials, tells nothing of the first attempt.
        is_final = isinstance(error, CapacityError | QuotaError | ConfigurationError)
        return isinstance(error, TransientError) or (token in term.resend_at and not is_final)

    def _place(
        self, group: GroupState, launch: Launch, made: dict[str, VM], was_unanswered: bool
    ) -> None:
        state, now = self._state, self._state.now
        for claim in [claim for claim in group.claims.values() if claim.launch == launch]:
            claim.launch, claim.vm = None, made.get(claim.name)
            if claim.vm:
                claim.offering, claim.launched = launch.offering, now
                state.advance(claim, Stage.BOOTING, str(launch.offering))
                if not claim.vm.queued:
                    # The cloud's clock may be rounded, and ours may be off.
                    earliest = 0 if was_unanswered else now - 60
                    state.bill(claim, min(now, max(claim.vm.created, earliest)))
            elif claim.leaving:
                state.give_up(claim)
            elif made or (was_unanswered and group.name != SCHEDULER):
                # What a part-filled batch leaves is scattered, and new numbers need only one call.
                # An unanswered attempt may yet create a VM, which must not share a name.
                state.remove(claim, "the cloud did not create it")
                state.add_claim(group, claim.attempt)

    def _ranked(self, group: GroupState) -> list[Offering]:
        home = self._scheduler_vm.zone if self._scheduler_vm else None
        return offerings.rank(
            group.spec.offerings, group.spec.group.shape, home, self._options.roams
        )

    def _within_budget(
        self, group: GroupState, offering: Offering, claims: list[Claim]
    ) -> list[Claim]:
        cap, price = self._options.max_hourly_cost, group.spec.price(offering).total
        if not cap or not price:
            return claims
        room = max(0, int((cap - self._hourly_rate()) / price + 1e-9))
        # VMs that are about to be deleted will make room.
        if room < len(claims) and not self._state.deletions:
            if not isinstance(group.obstacle, BudgetError):
                self._obstruct(
                    group,
                    BudgetError(
                        f"max_hourly_cost={cap:g} leaves no room for {len(claims) - room} more of "
                        f"{offering}, at {cost.dollars(price)} an hour each.",
                        "Ask for fewer workers, or start with a higher cap.",
                    ),
                )
        elif room >= len(claims) and isinstance(group.obstacle, BudgetError):
            group.obstacle = None
        return claims[:room]

    def _hourly_rate(self) -> float:
        """Of all that is on or on its way, VMs that the cloud has yet to delete included."""
        state = self._state
        placed = [(c.group, c.launch.offering if c.launch else c.offering) for c in state.claims()]
        unclaimed = {vm.name for vm in state.deletions.values() if vm.alive}
        unclaimed |= {name for name, until in state.kept.items() if until > state.now}
        for name in unclaimed:
            if interval := state.billing.get(f"{name}#0"):
                placed.append((interval.group, interval.offering))
        prices = (state.groups[name].spec.price(where) for name, where in placed if where)
        return sum(price.total or 0 for price in prices)

    def _share_out(
        self, group: GroupState, unsent: list[Claim], choices: list[Offering]
    ) -> list[tuple[Offering, list[Claim]]]:
        if not choices:
            return []
        if not self._options.multizone:
            return [(choices[0], unsent)]
        placed = (c.launch.offering if c.launch else c.offering for c in group.wanted)
        held = collections.Counter(offering.zone for offering in placed if offering)
        queue = iter(unsent)
        shares = offerings.spread(len(unsent), choices, held)
        return [(where, [next(queue) for _ in range(n)]) for where, n in shares.items()]

    def _fell_short(
        self, term: Term, group: GroupState, offering: Offering, error: VMProviderError
    ) -> None:
        now, ranked = self._state.now, self._ranked(group)
        if isinstance(error, AccountHoldError):
            term.held_until = now + _HOLD_PAUSE
            return self._obstruct(group, error)
        prefix = error.zone_prefix if isinstance(error, QuotaError) else None
        for each in dict.fromkeys((offering, *ranked)):
            is_alike = (each.machine_type, each.spot) == (offering.machine_type, offering.spot)
            # The other zones that share a quota would only refuse too.
            if each == offering or (
                is_alike and prefix is not None and each.zone.startswith(prefix)
            ):
                term.shortages.ran_out(each, now)
        if isinstance(error, CapacityError | QuotaError):
            if not term.shortages.all_out(ranked, now):
                self._state.note(type(error)(error.cause, "Trying the next choice."))
                return None
            if len(ranked) > 1 and prefix is None:
                tried = ", ".join(map(str, ranked[:8]))
                error = type(error)(f"{error.cause} All choices were tried: {tried}.", error.remedy)
        group.blocked |= isinstance(error, ConfigurationError)
        return self._obstruct(group, error)

    def _obstruct(self, group: GroupState, error: VMProviderError) -> None:
        group.obstacle = error
        if group.name != SCHEDULER:  # the start raises that one at once
            self._state.note(error)
