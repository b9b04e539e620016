"""Every change that can be asked of a cluster.

The leader applies a command wholly or not at all, so each refuses before it changes anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import ClusterState, GroupSpec, GroupState
from dask_vmprovider.errors import ConfigurationError, TransientError
from dask_vmprovider.model import SCHEDULER, Offering, Price, SpotPolicy, Stage
from dask_vmprovider.options import values
from dask_vmprovider.options.declare import checked, nearest


@dataclass(frozen=True)
class Scale:
    group: str
    size: int
    force: bool = False

    def apply(self, state: ClusterState) -> None:
        group, size = _worker_group(state, self.group), checked("n", values.vm_count, self.size)
        group.policy, group.insists = None, size == 0
        _try_again(group)
        for claim in group.claims.values():
            claim.kept_until = 0
        # With no other worker to take results there is nothing to drain for.
        elsewhere = state.loads.keys() - group.claims.keys()
        state.resize(group, size, self.force or (size == 0 and not elsewhere))
        for claim in group.claims.values():
            claim.released = False  # so that this size stands if that VM has to be kept


@dataclass(frozen=True)
class Adapt:
    group: str
    policy: Policy | None
    """None keeps the group at its present size."""

    def apply(self, state: ClusterState) -> None:
        group, policy = _worker_group(state, self.group), self.policy
        if policy:
            checked("maximum", values.vm_count, max(policy.minimum, policy.maximum))
            _try_again(group)
            state.resize(group, max(policy.minimum, min(policy.maximum, group.target)))
        group.policy, group.insists = policy, False


@dataclass(frozen=True)
class Release:
    """Drain and delete these VMs. Unless they are to be replaced, their groups shrink."""

    names: Sequence[str]
    replace: bool = False

    def apply(self, state: ClusterState) -> None:
        names = set(self.names)
        for group in state.worker_groups:
            for claim in [claim for claim in group.wanted if claim.name in names]:
                state.give_up(claim)
                claim.released = True
                group.target = max(0, group.target - (not self.replace))


@dataclass(frozen=True)
class AddGroup:
    spec: GroupSpec

    def apply(self, state: ClusterState) -> None:
        if self.spec.group.name in state.groups:
            raise group_exists(self.spec.group.name)
        state.groups[self.spec.group.name] = GroupState(self.spec)


@dataclass(frozen=True)
class SetMarket:
    """For the VMs that are launched from now on."""

    group: str
    spot_policy: SpotPolicy
    prices: Mapping[str, Price]

    def apply(self, state: ClusterState) -> None:
        group = _worker_group(state, self.group)
        spec, old = group.spec, group.spec.group.shape
        ceiling = None if self.spot_policy == "on-demand" else old.max_spot_price
        shape = replace(old, spot_policy=self.spot_policy, max_spot_price=ceiling)
        prices = {**spec.prices, **self.prices}
        group.spec = GroupSpec(replace(spec.group, shape=shape), spec.offerings, prices)


@dataclass(frozen=True)
class TryAgain:
    """Reset every group's breaker."""

    def apply(self, state: ClusterState) -> None:
        for group in state.groups.values():
            _try_again(group)


@dataclass(frozen=True)
class WindDown:
    """From the hub, once the cluster's last script has finished."""

    def apply(self, state: ClusterState) -> None:
        for group in state.worker_groups:
            Scale(group.name, 0, force=True).apply(state)


@dataclass(frozen=True)
class Pause:
    """Stop deciding, since the sender is about to stop the VMs."""

    def apply(self, state: ClusterState) -> None:
        if state.paused:
            return
        placed = [claim for claim in state.claims() if not claim.is_unsent]
        refuse_unpausable(claim.offering for claim in placed)
        if state.deletions or not all(claim.is_working for claim in placed):
            raise not_at_rest()
        state.paused = True
        for claim in placed:
            state.advance(claim, Stage.PAUSED)
            state.bill(claim, state.now, paused=True)


@dataclass(frozen=True)
class Resume:
    since: float
    """When the VMs were started."""

    def apply(self, state: ClusterState) -> None:
        state.paused = False
        for claim in state.claims():
            if claim.stage is Stage.PAUSED:
                claim.launched, claim.joined, claim.absent_since = state.now, None, None
                state.advance(claim, Stage.BOOTING, "resumed")
                state.bill(claim, self.since)


Command = Scale | Adapt | Release | AddGroup | SetMarket | TryAgain | WindDown | Pause | Resume


def apply(command: Command, state: ClusterState) -> None:
    if state.paused and not isinstance(command, Pause | Resume):
        raise paused()
    command.apply(state)


def paused() -> ConfigurationError:
    return ConfigurationError("The cluster is paused.", "Call resume() first.")


def not_at_rest() -> TransientError:
    return TransientError("VMs are on their way in or out.", "Try again once they are done.")


def refuse_unpausable(offerings: Iterable[Offering | None]) -> None:
    for offering in offerings:
        if offering and (offering.spot or offering.hosts > 1):
            raise ConfigurationError(
                f"A {offering} cannot be stopped and started again.",
                "Scale its group to zero first, or close the cluster.",
            )


def group_exists(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"There is already a group {name!r}.", "Choose another name, or scale that one."
    )


def no_such_group(name: str, groups: Sequence[str]) -> ConfigurationError:
    return ConfigurationError(
        f"There is no worker group {name!r}.",
        f"{nearest(str(name), groups)}The groups are: {', '.join(groups)}.",
    )


def _worker_group(state: ClusterState, name: str) -> GroupState:
    if name == SCHEDULER or name not in state.groups:
        raise no_such_group(name, [group.name for group in state.worker_groups])
    return state.groups[name]


def _try_again(group: GroupState) -> None:
    if group.blocked:
        group.blocked, group.obstacle, group.streak = False, None, 0
        for claim in group.claims.values():
            claim.attempt = 1
