"""Applying the plan to the roll: replacing what is lost, draining, and following demand."""

from __future__ import annotations

import logging

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.controller import demand, plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import Pool, Roll
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Stage
from dask_vmprovider.options.cluster import Options

logger = logging.getLogger(__name__)

_PROVEN_AFTER = 300.0
"""A VM that worked this long before it failed is no part of a crash loop."""
_DRAIN_RETRY = 60.0
_LEAST_COOL_DOWN = 10.0
_UNUSED_AFTER = 5.0


class Steering:
    """Every method runs under the roll's lock."""

    def __init__(self, roll: Roll, options: Options) -> None:
        self._roll = roll
        self._options = options
        self._dampers: dict[str, tuple[demand.Policy, demand.Damper]] = {}
        self._undrainable: set[str] = set()
        self._unserved_since: float | None = None
        self._warned_unserved = False

    def lose(self, claim: Claim, verdict: plan.Verdict, now: float) -> None:
        pool, error = self._roll.pools[claim.group], verdict.error
        keep_for = self._options.keep_failed_vms if "failure" in claim.report else None
        self._roll.strike(claim, verdict.reason, keep_for)
        if claim.leaving:
            return
        if error is None:
            logger.info("VM %s is lost: %s.", claim.name, verdict.reason)
            self._after_preemption(pool, claim)
            return
        pool.streak += 1
        self._roll.note(error)
        if claim.joined is not None and now - claim.joined > _PROVEN_AFTER:
            claim.attempt = 0
        if not pool.blocked:
            pool.obstacle = error
            if plan.trips_breaker(claim, error, pool.streak, bool(pool.working)):
                pool.blocked, pool.obstacle = True, _tripped(error)
                self._roll.note(pool.obstacle)
        self._roll.mint(pool, claim.attempt + 1)

    def steer(self, seen: plan.Seen, now: float) -> None:
        if seen.loads is not None:
            self._follow_demand(seen, now)
            self._warn_if_unserved(seen, now)
        for pool in self._roll.worker_pools:
            for claim in list(pool.claims.values()):
                if "notice" in claim.report and not claim.preempted:
                    self._heed_notice(pool, claim)
            self._roll.resize(pool, pool.target)
            for claim in [c for c in pool.claims.values() if c.leaving and not c.launch]:
                self._see_off(claim, seen, now)
            if len(pool.working) >= pool.target:
                pool.obstacle, pool.blocked = None, False

    def _heed_notice(self, pool: Pool, claim: Claim) -> None:
        was_wanted = not claim.leaving
        claim.preempted = claim.leaving = True
        if was_wanted:
            self._after_preemption(pool, claim)

    def _after_preemption(self, pool: Pool, claim: Claim) -> None:
        if claim.vm and claim.vm.spot and not self._options.spot_replacement:
            pool.target = max(0, pool.target - 1)

    def _see_off(self, claim: Claim, seen: plan.Seen, now: float) -> None:
        why = "preempted" if claim.preempted else "scaled down"
        # It may have joined and taken a task since the last look, so only a fresh one counts.
        empty = claim.name not in seen.loads if seen.loads is not None else not claim.report
        if claim.forced or empty:
            self._roll.strike(claim, why)
            return
        claim.draining_since = claim.draining_since or now
        self._roll.advance(claim, Stage.DRAINING, why)
        if claim.preempted:
            return  # it has until the cloud takes it
        if seen.drains.get(claim.name) == "stuck":
            self._keep(claim, "no other worker can take what it holds", now)
        elif now - claim.draining_since > self._options.drain_timeout:
            self._keep(claim, f"it is still busy after {in_words(now - claim.draining_since)}", now)

    def _keep(self, claim: Claim, why: str, now: float) -> None:
        pool = self._roll.pools[claim.group]
        if pool.insists:
            self._roll.strike(claim, f"scaled to zero, though {why}")
            return
        pool.target = max(pool.target, len(pool.wanted) + 1) if claim.released else pool.target
        self._roll.recall(claim, f"kept, since {why}")
        claim.kept_until = now + _DRAIN_RETRY
        if claim.name not in self._undrainable:
            self._undrainable.add(claim.name)
            logger.warning(
                "VM %s could not be drained and is kept: %s. scale(n, force=True) deletes it.",
                claim.name,
                why,
            )

    def _follow_demand(self, seen: plan.Seen, now: float) -> None:
        pools = [pool for pool in self._roll.worker_pools if pool.policy]
        shares = demand.assign(seen.demand, {p.group.name: p.group.resources for p in pools})
        boot = self._roll.boot_seconds
        for pool in pools:
            name, policy = pool.group.name, pool.policy
            assert policy
            if name not in self._dampers or self._dampers[name][0] != policy:
                self._dampers[name] = policy, demand.Damper(pool.target, now)
            damper = self._dampers[name][1]
            if now - damper.looked < policy.interval:
                continue
            loads = [self._roll.loads[each] for each in pool.claims if each in self._roll.loads]
            resources = {k: v * pool.group.processes for k, v in pool.group.resources.items()}
            threads = max((load.threads for load in loads), default=0) or threads_per_vm(pool)
            duration = policy.target_duration or boot
            wish = demand.vms_worth(shares[name], loads, threads, resources, duration)
            cool_down = policy.cool_down or max(2 * boot, _LEAST_COOL_DOWN)
            pool.target = damper.settle(wish, policy, cool_down, now)
        for name in self._dampers.keys() - shares.keys():
            del self._dampers[name]

    def _warn_if_unserved(self, seen: plan.Seen, now: float) -> None:
        coming = any(pool.target or pool.policy for pool in self._roll.worker_pools)
        if seen.loads or coming or not seen.demand:
            self._unserved_since, self._warned_unserved = None, False
            return
        self._unserved_since = self._unserved_since or now
        if now - self._unserved_since > _UNUSED_AFTER and not self._warned_unserved:
            self._warned_unserved = True
            logger.warning(
                "Tasks are waiting, but the cluster has no workers. Call scale(n) or adapt()."
            )


def threads_per_vm(pool: Pool) -> int:
    """As far as it can be known before a VM has joined."""
    asked = pool.group.worker_options.get("nthreads")
    return int(asked) * pool.group.processes if asked else pool.offerings[0].cpus


def _tripped(error: VMProviderError) -> VMProviderError:
    return type(error)(
        f"VMs keep failing, so no more are launched. {error.cause}",
        f"{error.remedy} Calling scale() or adapt() tries again.",
        vm=error.vm,
        stage=error.stage,
        log=error.log,
    )
