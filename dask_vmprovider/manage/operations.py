"""The changes that can be made to clusters by name. Everything blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from dask_vmprovider._support.deadline import GRACE, Deadline
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.endings import Ending
from dask_vmprovider.controller.snapshot import GroupStatus
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError, VMProviderError
from dask_vmprovider.manage import describe, queries
from dask_vmprovider.manage.account import CANNOT_BE_ASKED, Account
from dask_vmprovider.manage.views import Preempted, Summary
from dask_vmprovider.model import SCHEDULER, SpotPolicy
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.cluster import SPOT_ALIAS, spot_policy
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import changes, close, endings, notices, pausing, teardown, waits
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.phase import Phase

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster

_DELETED = "it was deleted"
_SLACK_SECONDS = 60


@contextlib.contextmanager
def started(account: Account, adapt: tuple[int, int] | None) -> Iterator[VMCluster]:
    """A new cluster, which is deleted afterwards unless it has been detached."""
    if adapt is not None and account.options.adapt_range:
        raise ConfigurationError(
            "adapt and a range in n_workers both set the bounds.", "Give only one."
        )
    bounds = None if adapt is None else checked("adapt", _bounds, adapt)
    cluster = account.cloud.cluster_class(**{"progress": "none", **account.given})
    try:
        if bounds:
            cluster.adapt(minimum=bounds[0], maximum=bounds[1])
        yield cluster
    except BaseException as error:
        if isinstance(error, VMProviderError):
            shut_down(cluster, f"it was shut down after an error: {error.cause.rstrip('.')}")
        else:
            shut_down(cluster, f"it was shut down after {type(error).__name__}")
        raise
    shut_down(cluster, cluster._session.reason_to_close or "it was shut down")


def shut_down(cluster: VMCluster, reason: str) -> None:
    """Delete it unless it has been detached. The first reason goes on record."""
    if cluster._session.phase is not Phase.DETACHED:
        cluster._end(cluster._closing(reason, None))


def detached_for(wish: str, account: Account) -> Account:
    if "detached" in account.given and not account.options.detached:
        raise ConfigurationError(f"{wish} needs a detached cluster.", "Drop detached=False.")
    return account.with_options({"detached": True})


def leave_running(account: Account, cluster: VMCluster) -> Summary:
    with contextlib.suppress(ClusterEndedError):  # a short script may have ended it already
        cluster.detach()
    # From the controller, since a listing may not show the newest VMs yet.
    vms = [claim.vm for claim in cluster._session.snapshot().claims.values() if claim.vm]
    if (
        not vms
        or cluster._session.phase is not Phase.DETACHED
        or cluster._session.control.status().ended
    ):
        ending = endings.heard_by(cluster._session)
        return describe.summary_of_ended(account.cloud.name, cluster._session.record, ending)
    summary = describe.summary(account.cloud.name, vms, cluster._session.record)
    return dataclasses.replace(summary, state="running")


def create(account: Account, adapt: tuple[int, int] | None, options: Mapping[str, Any]) -> Summary:
    account = account.with_options(options)
    if adapt or account.options.adapt_range:
        account = detached_for("adapt" if adapt else "A range in n_workers", account)
    with started(account, adapt) as cluster:
        return leave_running(account, cluster)


def update(
    account: Account,
    name: str,
    group: str,
    size: int | None,
    maximum: int | None,
    spot: bool | str | None,
    wait: bool,
    force: bool,
) -> None:
    if size is None and maximum is None and spot is None:
        raise ConfigurationError("There is nothing to change.", "Give size, maximum or spot.")
    force = checked("force", parse.boolean, force)
    if force and (size is None or maximum is not None):
        raise ConfigurationError("force is for a fixed size.", "Give size, and no maximum.")
    size = None if size is None else checked("size", values.vm_count, size)
    maximum = None if maximum is None else checked("maximum", values.vm_count, maximum)
    market = None if spot is None else checked("spot", _market, spot)
    if size is not None and maximum is not None and size > maximum:
        raise ConfigurationError(f"The size {size} is above the maximum {maximum}.", "Change one.")
    with account.control(name) as session:
        before = changes.worker_group(session, group)
        if market:
            changes.set_market(session, group, market)
        if maximum is not None:
            session.execute(commands.Adapt(group, _policy(session, before, size, maximum)))
        elif size is not None:
            session.execute(commands.Scale(group, size, force))
        if maximum is not None and session.control.status().leads:
            notices.warn(
                "The cluster is not detached, so it adapts only while Python is attached to it."
            )
        if wait:
            _await_size(session, group)


def delete(account: Account, name: str) -> Summary:
    """Needs no keys. With them, the cluster's history and report are saved first."""
    deadline = account.deadline("close_timeout")
    provider, vms = deadline.call(account.find, name)
    cluster_id = vms[0].cluster_id
    record = account.records().get(cluster_id)
    summary = queries.summarize(account, provider, vms, record)
    now = time.time()
    ending = summary.ending or Ending(_DELETED, now, now)
    with contextlib.suppress(*CANNOT_BE_ASKED), account.watch(cluster_id) as session:
        close.close(session, _DELETED, account.options.close_timeout)
    deadline = Deadline(max(deadline.left, GRACE), option="close_timeout")
    teardown.sweep(provider, cluster_id, vms, deadline)
    if record:
        endings.save(record, ending, is_gone=True)
    return dataclasses.replace(summary, state="ended", workers=0, has_keys=False, ending=ending)


def cordon(account: Account, name: str, node: str, cordoned: bool) -> None:
    with account.watch(name) as session:
        claim = _node(session, node)
        if not session.ask_scheduler("cordon", claim=claim, cordoned=cordoned):
            raise ConfigurationError(
                f"The node {node!r} has no worker, or is being drained.",
                "See its state in nodes().",
            )


def drain(account: Account, name: str, node: str, replace: bool) -> None:
    with account.control(name) as session:
        wanted = _node(session, node)
        if session.snapshot().claims[wanted].group == SCHEDULER:
            raise ConfigurationError("The scheduler's VM cannot be drained.", "Name a worker's.")
        session.execute(commands.Release([wanted], replace))
        session.control.expect(
            lambda now: wanted not in now.claims or not now.claims[wanted].leaving,
            session.options.drain_timeout + _SLACK_SECONDS,
            f"{wanted} to be drained",
        )
        if wanted in (now := session.snapshot()).claims:
            why = [event.reason for event in now.history if event.vm == wanted][-1]
            raise ConfigurationError(
                f"The node {node!r} was not drained. It is {why}.", "Add a worker, and try again."
            )


def preempt(account: Account, name: str) -> Preempted:
    with account.watch(name) as session:
        return Preempted(**session.ask_scheduler("preempt"))


def pause(account: Account, name: str) -> None:
    with account.control(name) as session:
        pausing.pause(session)


def resume(account: Account, name: str) -> None:
    with account.control(name) as session:
        pausing.resume(session)
        session.lift_client_timeout()  # this call is no client that stays


def _node(session: Session, node: str) -> str:
    session.check_running()
    return describe.pick(list(session.snapshot().claims), node)


def _bounds(value: Any) -> tuple[int, int]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise ValueError("must be a minimum and a maximum, such as (0, 20)")
    least, most = map(values.vm_count, value)
    if least > most:
        raise ValueError("has a minimum above its maximum")
    return least, most


def _market(spot: Any) -> SpotPolicy:
    market: Any = spot_policy(SPOT_ALIAS.convert(spot) if isinstance(spot, bool) else spot)
    return market  # type: ignore[no-any-return]


def _policy(session: Session, group: GroupStatus, size: int | None, maximum: int) -> Policy:
    from dask_vmprovider.cluster import adaptive  # it imports distributed

    fresh = {"minimum": min(group.target, maximum), "maximum": maximum}
    old = group.policy or adaptive.policy_from(fresh, group.spec, session.options)
    minimum = min(old.minimum, maximum) if size is None else size
    return dataclasses.replace(old, minimum=minimum, maximum=maximum)


def _await_size(session: Session, name: str) -> None:
    control, options, group = session.control, session.options, session.snapshot().groups[name]
    size = group.policy.minimum if group.policy else group.target
    with session.listener.waiting(session.snapshot):
        waits.for_workers(
            control, lambda now: len(now.groups[name].working), size, options.start_timeout
        )
        control.expect(
            lambda now: not any(claim.leaving for claim in now.groups[name].claims),
            options.drain_timeout + _SLACK_SECONDS,
            "the surplus VMs to be drained",
        )
