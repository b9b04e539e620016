"""The leader's plan for the workers: replacing what is lost, draining, and following demand."""

from __future__ import annotations

import logging
import math

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.controller import demand, plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import ClusterState, GroupState, Log
from dask_vmprovider.controller.term import Term
from dask_vmprovider.errors import BudgetError, VMProviderError
from dask_vmprovider.model import SCHEDULER, Stage
from dask_vmprovider.options.cluster import Options

_DRAIN_RETRY = 60.0
_LEAST_COOL_DOWN = 10.0
_UNSERVED_AFTER = 5.0


class Reconciler:
    """For one observation."""

    def __init__(
        self, state: ClusterState, term: Term, options: Options, seen: plan.Observation
    ) -> None:
        self._state = state
        self._term = term
        self._options = options
        self._seen = seen
        self._now = state.now

    def lose(self, claim: Claim, verdict: plan.Verdict) -> None:
        assert claim.vm
        group = self._state.groups[claim.group]
        if verdict.was_queued and group.spec.group.shape.queue_attempts:
            self._queue_again(claim, group)
            return
        keep_for = self._options.keep_failed_vms if "failure" in claim.report else None
        last_seen = None
        if claim.unlisted or not claim.vm.alive:
            silence = self._seen.silent.get(claim.name, 0)
            last_seen = min(claim.absent_since or self._now, self._now - silence)
        if not claim.leaving:
            if verdict.error:
                self._state.note(verdict.error)
            else:
                self._log(logging.INFO, f"VM {claim.name} is lost: {verdict.reason}.")
            self._count_loss(claim, verdict)
        self._state.remove(claim, verdict.reason, last_seen, keep_for)
        if not claim.leaving:
            self._replace(claim, verdict)

    def reconcile(self) -> None:
        if self._seen.loads is not None:
            self._follow_demand()
            self._warn_if_unserved()
        short = []
        for group in self._state.worker_groups:
            for claim in [c for c in group.claims.values() if "notice" in c.report]:
                self._heed_notice(claim)
            self._state.resize(group, group.target)
            for claim in [c for c in group.claims.values() if c.leaving and not c.launch]:
                self._drain(claim)
            if len(group.working) >= group.target:
                group.obstacle, group.blocked = None, False
            elif not (group.blocked or isinstance(group.obstacle, BudgetError)):
                short.append(group)
        self._term.short_since = (self._term.short_since or self._now) if short else None
        self._term.is_waiting_for_vms = self._is_waiting_for(short)

    def _queue_again(self, claim: Claim, group: GroupState) -> None:
        """A long wait is several short requests, so that none outlives a cluster that is left."""
        shape = group.spec.group.shape
        self._state.remove(claim, "its time in the cloud's queue was up")
        if claim.leaving:
            return
        self._state.add_claim(group, claim.attempt + 1)
        if claim.attempt >= shape.queue_attempts and not group.blocked:
            group.blocked, group.obstacle = True, plan.queue_error(claim, shape)
            self._state.note(group.obstacle)

    def _heed_notice(self, claim: Claim) -> None:
        was_wanted = not claim.leaving
        claim.preempted = claim.leaving = True
        if was_wanted:
            verdict = plan.Verdict("it was told to shut down")
            self._count_loss(claim, verdict)
            self._replace(claim, verdict)

    def _count_loss(self, claim: Claim, verdict: plan.Verdict) -> None:
        """Every VM that goes early counts toward the breaker, whatever took it."""
        group = self._state.groups[claim.group]
        if claim.joined is not None and self._now - claim.joined > plan.PROVEN_AFTER:
            claim.attempt = 0
        group.streak += verdict.error is not None or claim.joined is None
        if claim.joined is None and claim.offering and claim.offering.spot and not verdict.error:
            # As for a stockout, which paces the replacements and lets other offerings in.
            self._term.shortages.ran_out(claim.offering, self._now)
        if group.blocked:
            return
        group.obstacle = verdict.error or group.obstacle
        error = verdict.error or plan.short_life_error(claim, verdict.reason)
        if plan.trips_breaker(claim, error, group.streak, bool(group.working)):
            group.blocked, group.obstacle = True, _tripped(error)
            self._state.note(group.obstacle)

    def _replace(self, claim: Claim, verdict: plan.Verdict) -> None:
        group = self._state.groups[claim.group]
        is_preempted = claim.vm and claim.vm.spot and not verdict.error
        if is_preempted and not self._options.spot_replacement:
            group.target = max(0, group.target - 1)
        else:
            self._state.add_claim(group, claim.attempt + 1)

    def _drain(self, claim: Claim) -> None:
        seen, why = self._seen, "preempted" if claim.preempted else "scaled down"
        if claim.forced or self._is_empty(claim):
            self._state.remove(claim, why)
            return
        claim.draining_since = claim.draining_since or self._now
        if claim.joined is not None or claim.name in self._state.loads:
            self._state.advance(claim, Stage.DRAINING, why)
        if claim.preempted:
            return  # it has until the cloud takes it
        busy_for = self._now - claim.draining_since
        if seen.drains.get(claim.name) == "stuck":
            self._keep(claim, "no other worker can take what it holds")
        elif busy_for > self._options.drain_timeout:
            self._keep(claim, f"it is still busy after {in_words(busy_for)}")

    def _is_empty(self, claim: Claim) -> bool:
        seen = self._seen
        if not seen.hub_answered:
            return True  # there is no hub yet
        # Until the hub knows that it is leaving, it can still join and be given work.
        if claim.name not in seen.draining:
            return False
        if seen.loads is None:
            return claim.joined is None and claim.stage not in (Stage.STARTING, Stage.DRAINING)
        return claim.name not in seen.loads

    def _keep(self, claim: Claim, why: str) -> None:
        group = self._state.groups[claim.group]
        if group.insists:
            self._state.remove(claim, f"scaled to zero, though {why}")
            return
        group.target = max(group.target, len(group.wanted) + 1) if claim.released else group.target
        self._state.recall(claim, f"kept, since {why}")
        claim.kept_until = self._now + _DRAIN_RETRY
        if claim.name not in self._term.warned_of:
            self._term.warned_of.add(claim.name)
            self._log(
                logging.WARNING,
                f"VM {claim.name} could not be drained and is kept: {why}. "
                "scale(n, force=True) deletes it.",
            )

    def _follow_demand(self) -> None:
        state, dampers = self._state, self._term.dampers
        groups = [group for group in state.worker_groups if group.policy]
        shares = demand.assign(self._seen.demand, {g.name: g.spec.group.resources for g in groups})
        owners = state.groups[SCHEDULER].claims if SCHEDULER in state.groups else ()
        spare = sum(state.loads[each].threads for each in owners if each in state.loads)
        for group in groups:
            policy, described, boot = group.policy, group.spec.group, state.boot_seconds
            assert policy
            if group.name not in dampers or dampers[group.name][0] != policy:
                dampers[group.name] = policy, demand.Damper(group.target, self._now)
            damper = dampers[group.name][1]
            if self._now - damper.looked < policy.interval:
                continue
            loads = [state.loads[each] for each in group.claims if each in state.loads]
            resources = {k: v * described.processes for k, v in described.resources.items()}
            threads = max((load.threads for load in loads), default=0) or group.spec.threads_per_vm
            duration = policy.target_duration or boot
            wish = demand.vms_worth(shares[group.name], loads, threads, resources, duration, spare)
            cool_down = policy.cool_down or max(2 * boot, _LEAST_COOL_DOWN)
            group.target = damper.settle(wish, policy, cool_down, self._now)
        for name in dampers.keys() - shares.keys():
            del dampers[name]

    def _is_waiting_for(self, short: list[GroupState]) -> bool:
        """Whether tasks, or a cluster with no worker yet, wait for VMs that can still come."""
        if not short:
            return False
        shares = demand.assign(self._seen.demand, {g.name: g.spec.group.resources for g in short})
        if any(shares.values()):
            return True
        claims = [claim for group in self._state.worker_groups for claim in group.claims.values()]
        if any(claim.joined for claim in claims):
            return False
        waited = self._now - (self._term.short_since or self._now)
        return waited < self._options.start_timeout or any(claim.vm for claim in claims)

    def _warn_if_unserved(self) -> None:
        term, seen = self._term, self._seen
        coming = any(group.target or group.policy for group in self._state.worker_groups)
        if seen.loads or coming or not seen.demand:
            term.unserved_since = None
            return
        term.unserved_since = term.unserved_since or self._now
        if self._now - term.unserved_since > _UNSERVED_AFTER:
            term.unserved_since = math.inf  # once is enough
            text = "Tasks are waiting, but the cluster has no workers. Call scale(n) or adapt()."
            self._log(logging.WARNING, text)

    def _log(self, level: int, text: str) -> None:
        self._state.log.append(Log(level, text))


def _tripped(error: VMProviderError) -> VMProviderError:
    return type(error)(
        f"VMs keep failing, so no more are launched. {error.cause}",
        f"{error.remedy} Calling scale() or adapt() tries again.",
        vm=error.vm,
        stage=error.stage,
        log=error.log,
    )
