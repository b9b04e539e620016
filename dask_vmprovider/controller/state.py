"""The fleet's state: the groups, what each should be, and their claims. No I/O."""

from __future__ import annotations

import collections
import itertools
import logging
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dask_vmprovider._support.codec import UNSHARED
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim, Event, Load
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import (
    SCHEDULER,
    VM,
    ClusterIdentity,
    Group,
    Offering,
    Price,
    Stage,
    vm_name,
)
from dask_vmprovider.placement import cost

logger = logging.getLogger(__name__)

_MOST_ERRORS = 200
_USUAL_BOOT = 60.0


@dataclass(eq=False)
class Pool:
    """A group, with what the user wants of it and how it is doing."""

    group: Group
    offerings: list[Offering]
    prices: dict[str, Price] = field(default_factory=dict)
    """By ``cost.price_key``, once something has needed them. Replaced, never changed."""
    target: int = 0
    policy: Policy | None = None
    insists: bool = False
    """Whether VMs that cannot be drained go all the same, as after ``scale(0)``."""
    next_number: int = 0
    streak: int = 0
    """Failed VMs since the last one that joined."""
    obstacle: VMProviderError | None = None
    """Why workers are missing."""
    blocked: bool = False
    """Whether launches have stopped until the user asks again."""
    claims: dict[str, Claim] = field(default_factory=dict, metadata=UNSHARED)

    def price(self, offering: Offering) -> Price:
        return self.prices.get(cost.price_key(offering), Price())

    @property
    def wanted(self) -> list[Claim]:
        return [claim for claim in self.claims.values() if not claim.leaving]

    @property
    def working(self) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.is_working]


class Roll:
    """Hold ``lock`` to read or change anything."""

    def __init__(self, cluster: ClusterIdentity, is_capped: bool = False) -> None:
        self.cluster = cluster
        self.is_capped = is_capped
        self.paused = False
        self.spells: dict[str, cost.Spell] = {}
        """By ``VM#N``."""
        self.lock = threading.RLock()
        self.pools: dict[str, Pool] = {}
        self.loads: dict[str, Load] = {}
        self.history: list[Event] = []
        self.errors: collections.deque[VMProviderError] = collections.deque(maxlen=_MOST_ERRORS)
        self.doomed: dict[str, VM] = {}
        """VMs with no claim, by id, until the cloud has accepted their deletion."""
        self.kept: dict[str, float] = {}
        """Failed VMs that stay for debugging: until when, by name."""
        self.ended: VMProviderError | None = None
        self._boots: collections.deque[float] = collections.deque(maxlen=20)
        self._said: dict[tuple[type, str], float] = {}

    def claims(self) -> Iterator[Claim]:
        return itertools.chain.from_iterable(pool.claims.values() for pool in self.pools.values())

    @property
    def worker_pools(self) -> list[Pool]:
        return [pool for name, pool in self.pools.items() if name != SCHEDULER]

    @property
    def scheduler(self) -> Claim | None:
        pool = self.pools.get(SCHEDULER)
        return next(iter(pool.claims.values()), None) if pool else None

    @property
    def boot_seconds(self) -> float:
        """How long this cluster's VMs take to join."""
        return statistics.median(self._boots) if self._boots else _USUAL_BOOT

    def resize(self, pool: Pool, target: int, force: bool = False) -> None:
        """Set a group's size, and name or give up claims at once to match it."""
        pool.target = target
        wanted = pool.wanted
        # A VM that was on its way out is quicker than a new one.
        going = [c for c in pool.claims.values() if c.leaving and not (c.preempted or c.released)]
        for claim in going[: max(0, target - len(wanted))]:
            self.recall(claim, "it is wanted again")
            wanted.append(claim)
        for _ in range(target - len(wanted)):
            self.mint(pool)
        if len(wanted) > target:
            now = time.time()
            stuck = 0 if force else sum(claim.kept_until > now for claim in wanted)
            movable = [claim for claim in wanted if force or claim.kept_until <= now]
            for claim in plan.choose_surplus(movable, self.loads, max(0, target - stuck)):
                self.give_up(claim)
        for claim in pool.claims.values():
            claim.forced |= force and claim.leaving

    def mint(self, pool: Pool, attempt: int = 1) -> Claim:
        number, pool.next_number = pool.next_number, pool.next_number + 1
        name = vm_name(self.cluster.id, pool.group.name, number)
        claim = pool.claims[name] = Claim(name, pool.group.name, number, attempt)
        self.history.append(Event(time.time(), name, Stage.REQUESTED, ""))
        return claim

    def give_up(self, claim: Claim) -> None:
        claim.leaving = True
        if claim.is_unsent:
            self.strike(claim, "it was not needed after all")

    def recall(self, claim: Claim, reason: str) -> None:
        claim.leaving = claim.forced = claim.released = False
        claim.draining_since = None
        if claim.stage is Stage.DRAINING:
            self.advance(claim, Stage.JOINED, reason)

    def advance(self, claim: Claim, stage: Stage, reason: str = "") -> None:
        if stage is claim.stage:
            return
        now = time.time()
        claim.stage = stage
        self.history.append(Event(now, claim.name, stage, reason))
        if stage is Stage.JOINED and claim.joined is None:
            claim.joined = now
            self._boots.append(now - (claim.launched or now))
            self.pools[claim.group].streak = 0

    def bill(self, claim: Claim, since: float, paused: bool = False) -> None:
        """Begin a claim's next spell."""
        assert claim.offering
        number = self.stop_billing(claim.name, since)
        spell = cost.Spell(claim.name, claim.group, claim.offering, since, paused=paused)
        self.spells[f"{claim.name}#{number}"] = spell

    def stop_billing(self, name: str, at: float) -> int:
        """End a VM's open spell, and return how many it has had."""
        number = next(n for n in itertools.count() if f"{name}#{n}" not in self.spells)
        last = self.spells.get(f"{name}#{number - 1}")
        if last and last.end is None:
            self.spells[f"{name}#{number - 1}"] = replace(last, end=at)
        return number

    def cost(self, now: float) -> cost.Cost:
        return cost.add_up(
            self.spells.values(), lambda spell: self.pools[spell.group].price(spell.offering), now
        )

    def strike(self, claim: Claim, reason: str, keep_for: float | None = None) -> None:
        """End a claim, and doom its VM."""
        del self.pools[claim.group].claims[claim.name]
        self.loads.pop(claim.name, None)
        # A VM that the cloud took was last known to run when its workers left the scheduler.
        is_gone = claim.vm and (claim.unlisted or not claim.vm.alive)
        ended = claim.absent_since if is_gone and claim.absent_since else time.time()
        self.stop_billing(claim.name, ended + (keep_for or 0))
        if keep_for:
            self.kept[claim.name] = time.time() + keep_for
            reason += " The VM is kept for debugging."
        elif claim.vm:
            self.doomed[claim.vm.id] = claim.vm
        self.advance(claim, Stage.DELETED, reason)

    def note(self, error: VMProviderError) -> None:
        """Keep an error of the background, and log it unless its like was logged just now."""
        self.errors.append(error)
        # A cloud's words differ from reply to reply in their request id.
        kind, now = (type(error), error.cause[:60]), time.monotonic()
        if now - self._said.get(kind, -1e9) > 600:
            self._said[kind] = now
            logger.warning("%s", error)
