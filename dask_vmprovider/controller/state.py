"""The cluster's state: its groups, what each should be, and their claims.

Only the leader changes it. The hub keeps the copy that counts, which the others read.
"""

from __future__ import annotations

import collections
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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

_MOST_ERRORS = 200
_USUAL_BOOT = 60.0
_REPEAT_AFTER = 600.0


@dataclass(frozen=True)
class GroupSpec:
    """A group, with the machines that it may be given."""

    group: Group
    offerings: Sequence[Offering] = ()
    prices: Mapping[str, Price] = field(default_factory=dict)
    """By ``cost.price_key``, if something needs them."""
    obtainability: Mapping[Offering, float] = field(default_factory=dict, compare=False)
    """The cloud's advice, by which the offerings were ranked. It is not shared."""

    def price(self, offering: Offering) -> Price:
        return self.prices.get(cost.price_key(offering), Price())

    def beside(self, workers: GroupSpec) -> GroupSpec:
        """For the scheduler, whose zone becomes everyone's and must sell the workers' machines."""
        types = list(dict.fromkeys(offering.machine_type for offering in workers.offerings))
        own_types = list(dict.fromkeys(offering.machine_type for offering in self.offerings))
        best: dict[str, tuple[int, int]] = {}
        for place, offering in enumerate(workers.offerings):
            best.setdefault(offering.zone, (types.index(offering.machine_type), place))
        shared = [offering for offering in self.offerings if offering.zone in best]
        shared.sort(key=lambda o: (best[o.zone][0], own_types.index(o.machine_type), best[o.zone]))
        return replace(self, offerings=shared) if shared else self

    @property
    def threads_per_vm(self) -> int:
        """As far as it can be known before a VM has joined."""
        asked = self.group.worker_options.get("nthreads")
        return int(asked) * self.group.processes if asked else self.offerings[0].cpus


@dataclass(eq=False)
class GroupState:
    """What the user wants of a group, and how it is doing."""

    spec: GroupSpec
    target: int = 0
    policy: Policy | None = None
    insists: bool = False
    """Whether VMs that cannot be drained go all the same, as after ``scale(0)``."""
    next_number: int = 0
    streak: int = 0
    """VMs that went early since the last one that joined."""
    obstacle: VMProviderError | None = None
    """Why workers are missing."""
    blocked: bool = False
    """Whether launches have stopped until the user asks again."""
    claims: dict[str, Claim] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.spec.group.name

    @property
    def wanted(self) -> list[Claim]:
        return [claim for claim in self.claims.values() if not claim.leaving]

    @property
    def working(self) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.is_working]


class Result(NamedTuple):
    """Of a command: done, or refused with an error."""

    time: float
    error: VMProviderError | None


class Log(NamedTuple):
    level: int
    text: str


class ClusterState:
    def __init__(self, cluster: ClusterIdentity) -> None:
        self.cluster = cluster
        self.groups: dict[str, GroupState] = {}
        self.paused = False
        self.deletions: dict[str, VM] = {}
        """VMs with no claim, by id, until the cloud has accepted their deletion."""
        self.kept: dict[str, float] = {}
        """Failed VMs that stay for debugging: until when, by name."""
        self.billing: dict[str, cost.BillingInterval] = {}
        """By ``VM#N``."""
        self.results: dict[str, Result] = {}
        self.history: list[Event] = []
        self.errors: collections.deque[VMProviderError] = collections.deque(maxlen=_MOST_ERRORS)
        # The rest is each controller's own.
        self.now = 0.0
        """The time of the step that is being taken, in seconds since the epoch."""
        self.loads: dict[str, Load] = {}
        self.log: list[Log] = []
        """For the loop to write out."""
        self._boots: collections.deque[float] = collections.deque(maxlen=20)
        self._logged: dict[tuple[type, str], float] = {}

    def claims(self) -> Iterator[Claim]:
        return itertools.chain.from_iterable(each.claims.values() for each in self.groups.values())

    @property
    def worker_groups(self) -> list[GroupState]:
        return [group for name, group in self.groups.items() if name != SCHEDULER]

    @property
    def scheduler(self) -> Claim | None:
        group = self.groups.get(SCHEDULER)
        return next(iter(group.claims.values()), None) if group else None

    @property
    def boot_seconds(self) -> float:
        """How long this cluster's VMs take to join."""
        import statistics  # slow to import, and only adaptive scaling asks

        return statistics.median(self._boots) if self._boots else _USUAL_BOOT

    def resize(self, group: GroupState, target: int, force: bool = False) -> None:
        """Set a group's size, and add or give up claims at once to match it."""
        group.target = target
        wanted = group.wanted
        # A VM that was on its way out is quicker than a new one.
        going = [c for c in group.claims.values() if c.leaving and not (c.preempted or c.released)]
        for claim in going[: max(0, target - len(wanted))]:
            self.recall(claim, "it is wanted again")
            wanted.append(claim)
        for _ in range(target - len(wanted)):
            self.add_claim(group)
        if len(wanted) > target:
            movable = [claim for claim in wanted if force or claim.kept_until <= self.now]
            stuck = len(wanted) - len(movable)
            for claim in plan.choose_surplus(movable, self.loads, max(0, target - stuck)):
                self.give_up(claim)
        for claim in group.claims.values() if force else ():
            claim.forced |= claim.leaving

    def add_claim(self, group: GroupState, attempt: int = 1) -> None:
        number, group.next_number = group.next_number, group.next_number + 1
        name = vm_name(self.cluster.id, group.name, number)
        group.claims[name] = Claim(name, group.name, number, attempt)
        self.history.append(Event(self.now, name, Stage.REQUESTED, ""))

    def give_up(self, claim: Claim) -> None:
        claim.leaving = True
        if claim.is_unsent:
            self.remove(claim, "it was not needed after all")

    def recall(self, claim: Claim, reason: str) -> None:
        claim.leaving = claim.forced = claim.released = False
        claim.draining_since = None
        if claim.stage is Stage.DRAINING:
            self.advance(claim, Stage.JOINED, reason)

    def advance(self, claim: Claim, stage: Stage, reason: str = "") -> None:
        if stage is claim.stage:
            return
        claim.stage = stage
        self.history.append(Event(self.now, claim.name, stage, reason))
        if stage is Stage.JOINED and claim.joined is None:
            claim.joined = self.now
            self._boots.append(self.now - (claim.launched or self.now))
            self.groups[claim.group].streak = 0

    def remove(
        self,
        claim: Claim,
        reason: str,
        last_seen: float | None = None,
        keep_for: float | None = None,
    ) -> None:
        """End a claim, and have its VM deleted. One that is gone is billed until ``last_seen``."""
        del self.groups[claim.group].claims[claim.name]
        self.loads.pop(claim.name, None)
        self.stop_billing(claim.name, (last_seen or self.now) + (keep_for or 0))
        if keep_for:
            self.kept[claim.name] = self.now + keep_for
            reason += " The VM is kept for debugging."
        elif claim.vm:
            self.deletions[claim.vm.id] = claim.vm
        self.advance(claim, Stage.DELETED, reason)

    def bill(self, claim: Claim, since: float, paused: bool = False) -> None:
        """Begin a claim's next billing interval."""
        assert claim.offering
        number = self.stop_billing(claim.name, since)
        if last := self.billing.get(f"{claim.name}#{number - 1}"):
            since = max(since, last.start)  # no second is billed twice
        self.billing[f"{claim.name}#{number}"] = cost.BillingInterval(
            claim.name, claim.group, claim.offering, since, paused=paused
        )

    def stop_billing(self, name: str, at: float) -> int:
        """End a VM's open interval, and return how many it has had."""
        number = next(n for n in itertools.count() if f"{name}#{n}" not in self.billing)
        last = self.billing.get(f"{name}#{number - 1}")
        if last and last.end is None:
            self.billing[f"{name}#{number - 1}"] = replace(last, end=max(at, last.start))
        return number

    def cost(self, until: float) -> cost.Cost:
        def price(interval: cost.BillingInterval) -> Price:
            return self.groups[interval.group].spec.price(interval.offering)

        return cost.add_up(self.billing.values(), price, until)

    def note(self, error: VMProviderError) -> None:
        """Keep an error of the background, and log it unless its like was logged just now."""
        self.errors.append(error)
        # A cloud's words differ from reply to reply in their request id.
        kind = type(error), error.cause[:60]
        if kind not in self._logged or self.now - self._logged[kind] > _REPEAT_AFTER:
            self._logged[kind] = self.now
            self.log.append(Log(logging.WARNING, str(error)))
