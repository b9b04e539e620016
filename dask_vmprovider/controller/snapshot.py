"""The cluster as one controller knew it at one moment. This is all that others may read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dask_vmprovider.agent.protocol import NodeState
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.claims import Claim, Event, Load
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import ClusterState, GroupSpec, GroupState
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, ClusterIdentity, Offering, Stage
from dask_vmprovider.placement.cost import BillingInterval


class ControlStatus(NamedTuple):
    """How a controller stands with its cluster. Cheap, however large that is."""

    ended: VMProviderError | None
    paused: bool
    paused_for: float | None
    """For how long the hub has been on though paused, if it answers and says so."""
    hub_address: str | None
    hub_answers: bool
    scheduler_joined: bool
    has_state: bool
    leads: bool
    has_company: bool
    is_alone: bool
    """Whether it holds a fresh lease, and no other process is attached."""
    open_commands: int
    polls_sent: int
    last_answered: int
    may_have_created: bool
    has_unsettled_launch: bool
    submissions: int
    """How many graphs clients have sent to the scheduler."""


class ClaimStatus(NamedTuple):
    name: str
    group: str
    number: int
    stage: Stage
    offering: Offering | None
    vm: VM | None
    launched: float | None
    joined: float | None
    report: NodeState
    leaving: bool
    preempted: bool
    is_unsent: bool
    is_launching: bool
    is_working: bool

    @classmethod
    def of(cls, claim: Claim) -> ClaimStatus:
        return cls(
            claim.name,
            claim.group,
            claim.number,
            claim.stage,
            claim.offering,
            claim.vm,
            claim.launched,
            claim.joined,
            claim.report,
            claim.leaving,
            claim.preempted,
            claim.is_unsent,
            claim.launch is not None,
            claim.is_working,
        )


@dataclass(frozen=True)
class GroupStatus:
    name: str
    spec: GroupSpec
    target: int
    policy: Policy | None
    obstacle: VMProviderError | None
    blocked: bool
    claims: Sequence[ClaimStatus]

    @classmethod
    def of(cls, group: GroupState) -> GroupStatus:
        claims = tuple(map(ClaimStatus.of, group.claims.values()))
        wishes = group.target, group.policy
        return cls(group.name, group.spec, *wishes, group.obstacle, group.blocked, claims)

    @property
    def wanted(self) -> list[ClaimStatus]:
        return [claim for claim in self.claims if not claim.leaving]

    @property
    def working(self) -> list[ClaimStatus]:
        return [claim for claim in self.claims if claim.is_working]


@dataclass(frozen=True)
class Snapshot:
    cluster: ClusterIdentity
    status: ControlStatus
    groups: Mapping[str, GroupStatus]
    loads: Mapping[str, Load]
    deletions: Sequence[VM]
    kept: Mapping[str, float]
    billing: Sequence[BillingInterval]
    history: Sequence[Event]
    errors: Sequence[VMProviderError]

    @classmethod
    def of(cls, state: ClusterState, status: ControlStatus) -> Snapshot:
        return cls(
            state.cluster,
            status,
            {name: GroupStatus.of(group) for name, group in state.groups.items()},
            dict(state.loads),
            tuple(state.deletions.values()),
            dict(state.kept),
            tuple(state.billing.values()),
            tuple(state.history),
            tuple(state.errors),
        )

    @cached_property
    def claims(self) -> Mapping[str, ClaimStatus]:
        return {claim.name: claim for group in self.groups.values() for claim in group.claims}

    @property
    def worker_groups(self) -> list[GroupStatus]:
        return [group for name, group in self.groups.items() if name != SCHEDULER]

    def worker_group(self, name: str) -> GroupStatus:
        if name == SCHEDULER or name not in self.groups:
            raise commands.no_such_group(name, [group.name for group in self.worker_groups])
        return self.groups[name]

    @property
    def scheduler(self) -> ClaimStatus | None:
        group = self.groups.get(SCHEDULER)
        return group.claims[0] if group and group.claims else None

    @property
    def known_vms(self) -> list[VM]:
        return [*self.deletions, *(claim.vm for claim in self.claims.values() if claim.vm)]

    @property
    def is_settled(self) -> bool:
        """Whether no launch, drain or deletion would be left half done if this process went."""
        open_ended = any(
            claim.is_launching
            or (claim.vm and not (claim.vm.private_address or claim.vm.queued))
            or (claim.leaving and not claim.preempted)
            or (claim.is_unsent and not group.obstacle)
            for group in self.groups.values()
            for claim in group.claims
        )
        return self.status.paused or not (self.status.leads and (open_ended or self.deletions))
