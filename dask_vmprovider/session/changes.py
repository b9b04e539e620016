"""Changes to a running cluster that need the cloud or the hub before the fleet can act."""

from __future__ import annotations

import dataclasses
from typing import Any

from dask_vmprovider.boot import bundle
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import Pool
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, WORKER, Group, SpotPolicy, Stage
from dask_vmprovider.options.declare import nearest
from dask_vmprovider.session import groups as pools
from dask_vmprovider.session.core import Deployment


def pool_named(deployment: Deployment, name: str) -> Pool:
    deployment.sleep(0)
    if deployment.roll.paused:
        raise ConfigurationError("The cluster is paused.", "Call resume() first.")
    named = {pool.group.name: pool for pool in deployment.roll.worker_pools}
    if name not in named:
        raise ConfigurationError(
            f"There is no worker group {name!r}.",
            f"{nearest(str(name), named)}The groups are: {', '.join(named)}.",
        )
    return named[name]


def add_group(deployment: Deployment, group: Group) -> None:
    roll = deployment.roll
    if group.name in roll.pools:
        raise ConfigurationError(
            f"There is already a group {group.name!r}.", "Choose another name, or scale that one."
        )
    with deployment.hub() as hub:
        pool = Pool(group, [])
        pools.stock(pool, deployment.provider, deployment.options)
        deployment.provider.prepare(roll.cluster, pool.offerings)
        changes = {"groups": bundle.group_sections([pool.group], worker_on_scheduler=False)}
        served = {
            o.architecture for name in (SCHEDULER, WORKER) for o in roll.pools[name].offerings
        }
        if not {offering.architecture for offering in pool.offerings} <= served:
            # Only for this group, so that the running workers need not restart.
            payload = deployment.resolve(pool.offerings)
            hub.send_blobs(payload.blobs)
            changes["overrides"] = {group.name: payload.section}
        hub.call("/manifest", changes)
    deployment.order("add_group", pool=pool)
    deployment.flush()


def set_market(deployment: Deployment, group: str, spot_policy: SpotPolicy) -> None:
    """For the group's later VMs. Those that run stay as they are."""
    old = pool_named(deployment, group).group
    shape = dataclasses.replace(old.shape, spot_policy=spot_policy)
    trial = Pool(dataclasses.replace(old, shape=shape), [])
    pools.stock(trial, deployment.provider, deployment.options)
    deployment.order("set_market", group=group, spot_policy=spot_policy, prices=trial.prices)


def sync(deployment: Deployment) -> None:
    """Send the client's environment again, and wait until every VM runs on it."""
    roll = deployment.roll
    with deployment.hub() as hub:
        payload = deployment.resolve(deployment.offerings)
        with roll.lock:
            affected = [claim for claim in roll.claims() if claim.vm and not claim.leaving]
        hub.send_blobs(payload.blobs)
        overrides: dict[str, Any] = {name: {} for name in roll.pools}
        hub.call("/manifest", {**payload.section, "overrides": overrides}, timeout=30)
    deployment.order("try_again")

    def has_caught_up(claim: Claim) -> bool:
        if claim.leaving or claim.stage is Stage.DELETED:
            return True
        return claim.is_working and claim.report.get("generation") == payload.section["generation"]

    with deployment.progress.waiting(roll):
        deployment.wait_until(
            lambda: all(map(has_caught_up, affected)),
            deployment.options.boot_timeout,
            "the VMs to take the new environment",
        )
    lost = {claim.name for claim in affected if claim.stage is Stage.DELETED}
    for error in reversed(list(roll.errors)):
        if error.vm in lost:
            raise error
