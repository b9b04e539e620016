"""The changes that can be made to clusters by name. Everything blocks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from dask_vmprovider import store
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.replication import ended_because
from dask_vmprovider.controller.state import Pool
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError, RecordError
from dask_vmprovider.manage import describing
from dask_vmprovider.manage.account import CANNOT_BE_ASKED, Account
from dask_vmprovider.manage.views import Preempted, Summary
from dask_vmprovider.model import SCHEDULER, SpotPolicy, Stage
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import SPOT_ALIAS, spot_policy
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import changes, notices, pausing, teardown, waits
from dask_vmprovider.session.core import Deployment

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster

_DELETED = "it was deleted"
_SLACK_SECONDS = 60


@contextlib.contextmanager
def started(account: Account, options: Mapping[str, Any]) -> Iterator[VMCluster]:
    """A new cluster, which is deleted afterwards unless it has been detached."""
    cluster = account.cloud.cluster_class(**{**account.given, **options})
    try:
        yield cluster
    finally:
        if not cluster._deployment.is_detached:
            cluster.shutdown()


def leave_running(account: Account, cluster: VMCluster) -> Summary:
    roll = cluster._deployment.roll
    with contextlib.suppress(ClusterEndedError):  # a short script may have ended it already
        cluster.detach()
    # From the roll, since a listing may not show the newest VMs yet.
    vms = [claim.vm for claim in roll.claims() if claim.vm]
    if not (vms and cluster._deployment.is_detached):
        return describing.summary_of_ended(account.cloud.name, cluster._deployment.record)
    summary = describing.summary(account.cloud.name, vms, cluster._deployment.record)
    return dataclasses.replace(summary, state="running")


def create(account: Account, options: Mapping[str, Any]) -> Summary:
    with started(account, {"progress": "none", **account.given, **options}) as cluster:
        return leave_running(account, cluster)


def update(
    account: Account,
    name: str,
    group: str,
    size: int | None,
    maximum: int | None,
    spot: bool | str | None,
    wait: bool,
    force: bool = False,
) -> None:
    if size is None and maximum is None and spot is None:
        raise ConfigurationError("There is nothing to change.", "Give size, maximum or spot.")
    size = None if size is None else checked("size", parse.count, size)
    maximum = None if maximum is None else checked("maximum", parse.count, maximum)
    market = None if spot is None else checked("spot", _market, spot)
    if size is not None and maximum is not None and size > maximum:
        raise ConfigurationError(f"The size {size} is above the maximum {maximum}.", "Change one.")
    with account.control(name) as deployment:
        pool = changes.pool_named(deployment, group)
        if market:
            changes.set_market(deployment, group, market)
        if maximum is not None:
            deployment.order("adapt", group=group, policy=_policy(pool, size, maximum))
        elif size is not None:
            deployment.order("scale", group=group, size=size, force=force)
        deployment.flush()
        if maximum is not None and deployment.line.leads:
            notices.warn(
                "The cluster is not detached, so it adapts only while Python is attached to it."
            )
        if wait:
            _await_size(deployment, pool)


def delete(account: Account, name: str) -> Summary:
    """Needs no keys. With them, the cluster's history and report are saved first."""
    provider, vms = account.find(name)
    cluster_id = vms[0].cluster_id
    summary = describing.summary(account.cloud.name, vms, account.records().get(cluster_id))
    with contextlib.suppress(*CANNOT_BE_ASKED), account.watch(cluster_id) as deployment:
        deployment.close(_DELETED)
    teardown.sweep(provider, cluster_id, vms, timeout=account.options.close_timeout)
    with contextlib.suppress(RecordError):
        store.update(cluster_id, lambda record: record.mark_gone(ended_because(_DELETED).cause))
    return dataclasses.replace(summary, state="ended", workers=0, has_keys=False)


def cordon(account: Account, name: str, node: str, cordoned: bool) -> None:
    with account.watch(name) as deployment:
        claim = _node(deployment, node)
        if not deployment.ask_scheduler("cordon", claim=claim, cordoned=cordoned):
            raise ConfigurationError(
                f"The node {node!r} has no worker, or is being drained.",
                "See its state in nodes().",
            )


def drain(account: Account, name: str, node: str, replace: bool) -> None:
    with account.control(name) as deployment:
        wanted = _node(deployment, node)
        with deployment.roll.lock:
            claim = next(each for each in deployment.roll.claims() if each.name == wanted)
        if claim.group == SCHEDULER:
            raise ConfigurationError("The scheduler's VM cannot be drained.", "Name a worker's.")
        deployment.order("release", names=[wanted], replace=replace)
        deployment.flush()
        deployment.wait_until(
            lambda: claim.stage is Stage.DELETED or not claim.leaving,
            deployment.options.drain_timeout + _SLACK_SECONDS,
            f"{wanted} to be drained",
        )
        if claim.stage is not Stage.DELETED:
            why = [event.reason for event in deployment.roll.history if event.vm == wanted][-1]
            raise ConfigurationError(
                f"The node {node!r} was not drained. It is {why}.", "Add a worker, and try again."
            )


def preempt(account: Account, name: str) -> Preempted:
    with account.watch(name) as deployment:
        return Preempted(**deployment.ask_scheduler("preempt"))


def pause(account: Account, name: str) -> None:
    with account.control(name) as deployment:
        pausing.pause(deployment)


def resume(account: Account, name: str) -> None:
    with account.control(name) as deployment:
        pausing.resume(deployment)
        deployment.lift_client_timeout()  # this call is no client that stays


def _node(deployment: Deployment, node: str) -> str:
    with deployment.hub(), deployment.roll.lock:
        return describing.pick([claim.name for claim in deployment.roll.claims()], node)


def _market(spot: Any) -> SpotPolicy:
    market: Any = spot_policy(SPOT_ALIAS.convert(spot) if isinstance(spot, bool) else spot)
    return market  # type: ignore[no-any-return]


def _policy(pool: Pool, size: int | None, maximum: int) -> Policy:
    old = pool.policy or Policy(minimum=pool.target)
    minimum = min(old.minimum, maximum) if size is None else size
    return dataclasses.replace(old, minimum=minimum, maximum=maximum)


def _await_size(deployment: Deployment, pool: Pool) -> None:
    roll, options = deployment.roll, deployment.options
    size = pool.policy.minimum if pool.policy else pool.target
    with deployment.progress.waiting(roll):
        waits.wait(roll, lambda _: len(pool.working), size, options.start_timeout, deployment.sleep)
        deployment.wait_until(
            lambda: not any(claim.leaving for claim in list(pool.claims.values())),
            options.drain_timeout + _SLACK_SECONDS,
            "the surplus VMs to be drained",
        )
