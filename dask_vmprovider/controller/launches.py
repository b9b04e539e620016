"""Turning claims into VMs, a batch to a call, with no VM doubled."""

from __future__ import annotations

import collections
import threading
import time
import uuid
from collections.abc import Callable

from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim, Launch
from dask_vmprovider.controller.state import Pool, Roll
from dask_vmprovider.errors import (
    BudgetError,
    CapacityError,
    ConfigurationError,
    QuotaError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import SCHEDULER, LaunchRequest, Offering, Stage
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost, offerings
from dask_vmprovider.provider import Launched, Provider

_AT_ONCE = 4  # GCE allows ten bulk operations in a project
_RESEND_PAUSE = 2.0


class Launcher:
    def __init__(
        self,
        roll: Roll,
        provider: Provider,
        options: Options,
        boot: Boot,
        expires: float | None,
        wake: Callable[[], None],
    ) -> None:
        self.may_have_created = False
        self._roll = roll
        self._provider = provider
        self._options = options
        self._boot = boot
        self._expires = expires
        self._wake = wake
        self._shortages = offerings.Shortages()
        self._sending: dict[str, threading.Thread] = {}
        self._resend_at: dict[str, float] = {}
        self._hub_address: str | None = None
        self._home: str | None = None
        self._prepared: set[str] = set()

    def count_as_prepared(self, group: str) -> None:
        self._prepared.add(group)

    def inherit(self) -> None:
        """Another fleet may have sent the open launches. Under the roll's lock."""
        self._find_home()
        self.may_have_created = True
        for launch in self._open_launches():
            self._resend_at.setdefault(launch.token, 0)

    def assign(self, now: float) -> None:
        """Put the claims that have no VM into batches. Under the roll's lock."""
        self._find_home()
        for pool in self._roll.pools.values():
            if pool.blocked or not (pool.group.name == SCHEDULER or self._hub_address):
                continue
            unsent = [claim for claim in pool.claims.values() if claim.is_unsent]
            choices = self._shortages.worth_trying(self.ranked(pool), now) if unsent else []
            for offering, claims in self._share_out(pool, unsent, choices):
                for run in plan.runs(self._within_budget(pool, offering, claims)):
                    lifetime = max(1, round(self._expires - now)) if self._expires else None
                    token = str(uuid.uuid4())
                    launch = Launch(
                        token, run[0].group, run[0].number, len(run), offering, lifetime
                    )
                    for claim in run:
                        claim.launch = launch

    def send(self, now: float, may_send: Callable[[str], bool]) -> None:
        """Start the calls for the batches that are due. Under the roll's lock."""
        for launch in self._open_launches():
            if not may_send(launch.token):
                self._wake()
                continue
            due = self._resend_at.get(launch.token, 0) <= now
            if due and launch.token not in self._sending and len(self._sending) < _AT_ONCE:
                thread = threading.Thread(target=self._launch, args=(launch,), daemon=True)
                thread.start()
                self._sending[launch.token] = thread

    def settle(self, timeout: float) -> bool:
        """Learn the outcome of each launch that was sent, and say whether that worked."""
        deadline = time.monotonic() + timeout
        with self._roll.lock:
            threads = list(self._sending.values())
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        # Only its own token can tell whether a launch whose reply was lost took effect.
        for launch in self._unsettled():
            if launch.token not in self._sending:
                self._launch(launch)
        return not self._unsettled()

    def ranked(self, pool: Pool) -> list[Offering]:
        roam = self._options.multizone or len(self._options.named_zones) > 1
        return offerings.rank(pool.offerings, pool.group.shape, self._home, roam)

    def _find_home(self) -> None:
        scheduler = self._roll.scheduler
        if scheduler and scheduler.vm and scheduler.launch is None:
            self._hub_address, self._home = scheduler.vm.private_address, scheduler.vm.zone

    def _within_budget(self, pool: Pool, offering: Offering, claims: list[Claim]) -> list[Claim]:
        cap, price = self._options.max_hourly_cost, pool.price(offering).total
        if not cap or not price:
            return claims
        rate = sum(
            each.price(placed).total or 0
            for each in self._roll.pools.values()
            for claim in each.claims.values()
            if (placed := claim.launch.offering if claim.launch else claim.offering)
        )
        room = max(0, int((cap - rate) / price + 1e-9))
        if room < len(claims) and not isinstance(pool.obstacle, BudgetError):
            self._obstruct(
                pool,
                BudgetError(
                    f"max_hourly_cost={cap:g} leaves no room for {len(claims) - room} more of "
                    f"{offering}, at {cost.dollars(price)} an hour each.",
                    "Ask for fewer workers, or start with a higher cap.",
                ),
            )
        return claims[:room]

    def _unsettled(self) -> list[Launch]:
        with self._roll.lock:
            sent = self._resend_at.keys() | self._sending.keys()
            return [launch for launch in self._open_launches() if launch.token in sent]

    def _open_launches(self) -> list[Launch]:
        return list({c.launch.token: c.launch for c in self._roll.claims() if c.launch}.values())

    def _share_out(
        self, pool: Pool, unsent: list[Claim], choices: list[Offering]
    ) -> list[tuple[Offering, list[Claim]]]:
        if not choices:
            return []
        if not self._options.multizone:
            return [(choices[0], unsent)]
        placed = (c.launch.offering if c.launch else c.offering for c in pool.wanted)
        held = collections.Counter(offering.zone for offering in placed if offering)
        queue = iter(unsent)
        shares = offerings.spread(len(unsent), choices, held)
        return [(where, [next(queue) for _ in range(n)]) for where, n in shares.items()]

    def _launch(self, launch: Launch) -> None:
        pool = self._roll.pools[launch.group]
        hub = None if launch.group == SCHEDULER else self._hub_address
        try:
            if launch.group not in self._prepared:
                self._provider.prepare(self._roll.cluster, pool.offerings)
                self._prepared.add(launch.group)
            request = LaunchRequest(
                self._roll.cluster,
                pool.group,
                launch.first,
                launch.count,
                launch.offering,
                self._boot.user_data(hub, launch.lifetime),
                launch.token,
                launch.lifetime,
            )
            result = self._provider.launch(request)
        except VMProviderError as error:
            result = Launched([], error)
        except Exception as error:
            # A fault of ours or of the SDK, which may have struck after the cloud acted.
            result = Launched([], TransientError(f"The launch failed: {error!r}."))
        with self._roll.lock:
            self._sending.pop(launch.token, None)
            self._record(pool, launch, result)
        self._wake()

    def _record(self, pool: Pool, launch: Launch, result: Launched) -> None:
        now, error = time.time(), result.shortfall
        claims = [claim for claim in pool.claims.values() if claim.launch == launch]
        # A refused resend, say for want of credentials, tells nothing of the first attempt.
        unanswered = launch.token in self._resend_at and not isinstance(
            error, CapacityError | QuotaError | ConfigurationError | None
        )
        if not result.vms and (isinstance(error, TransientError) or unanswered):
            assert error
            self.may_have_created = True
            self._resend_at[launch.token] = now + _RESEND_PAUSE
            self._obstruct(pool, error)
            return
        self._resend_at.pop(launch.token, None)
        self.may_have_created |= bool(result.vms)
        made = {vm.name: vm for vm in result.vms}
        for claim in claims:
            claim.launch = None
            claim.vm = claim.vm or made.get(claim.name)
            if claim.vm:
                claim.offering, claim.launched = launch.offering, now
                self._roll.advance(claim, Stage.BOOTING, str(launch.offering))
                if not claim.vm.queued:
                    # The cloud's clock may be rounded, and ours may be off.
                    self._roll.bill(claim, min(now, max(claim.vm.created, now - 60)))
            elif claim.leaving:
                self._roll.give_up(claim)
            elif made:
                # What a part-filled batch leaves is scattered. New numbers need only one call.
                self._roll.strike(claim, "the cloud did not create it")
                self._roll.mint(pool, claim.attempt)
        if len(made) < launch.count:
            error = error or CapacityError(f"The cloud created too few of {launch.offering}.")
            self._fell_short(pool, launch.offering, error, now)
        else:
            self._shortages.recovered(launch.offering)
            if isinstance(pool.obstacle, CapacityError | QuotaError | TransientError):
                pool.obstacle = None

    def _fell_short(
        self, pool: Pool, offering: Offering, error: VMProviderError, now: float
    ) -> None:
        self._shortages.ran_out(offering, now)
        ranked = self.ranked(pool)
        if isinstance(error, CapacityError | QuotaError):
            if not self._shortages.all_out(ranked, now):
                self._roll.note(type(error)(error.cause, "Trying the next choice."))
                return
            if len(ranked) > 1:
                tried = ", ".join(map(str, ranked[:8]))
                error = type(error)(f"{error.cause} All choices were tried: {tried}.", error.remedy)
        pool.blocked |= isinstance(error, ConfigurationError)
        self._obstruct(pool, error)

    def _obstruct(self, pool: Pool, error: VMProviderError) -> None:
        pool.obstacle = error
        if pool.group.name != SCHEDULER:  # the start raises that one at once
            self._roll.note(error)
