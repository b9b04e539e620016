"""Changes to a running cluster that need the cloud or the hub before the controller can act."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.agent import protocol
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller import commands, events
from dask_vmprovider.controller.snapshot import GroupStatus, Snapshot
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, WORKER, Group, SpotPolicy
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.session import groups
from dask_vmprovider.session.core import Session

_HURRY_SECONDS = 15
_HURRIED_PAUSE = 0.2


def worker_group(session: Session, name: str) -> GroupStatus:
    session.check_running()
    return session.snapshot().worker_group(name)


def check_release(session: Session, options: Options) -> None:
    """The first release's agents and controller would pass over these wishes of a new group."""
    shape = options.shape(WORKER)
    asks_more = shape.local_ssd or shape.disk_throughput or options.needs_worker_vm
    if asks_more and session.record.format == 1:
        raise ConfigurationError(
            "The cluster was started by a release that has no fast disks, reservations or queues.",
            "Leave that option out, or start a new cluster.",
        )


def add_group(session: Session, group: Group) -> None:
    existing = session.snapshot().groups
    if group.name in existing:
        raise commands.group_exists(group.name)
    with session.hub() as hub:
        spec = _spec_for(session, group)
        spec = _deadline(session).call(
            groups.with_advice, spec, session.provider, session.options, 1
        )
        _deadline(session).call(session.provider.prepare, session.record.cluster, spec.offerings)
        changes = protocol.Manifest(groups=bundle.group_sections([spec.group], False))
        served = {o.architecture for n in (SCHEDULER, WORKER) for o in existing[n].spec.offerings}
        if not {offering.architecture for offering in spec.offerings} <= served:
            # Only for this group, so that the running workers need not restart.
            payload = session.resolve(spec.offerings)
            hub.send_blobs(payload.blobs)
            changes["overrides"] = {group.name: payload.section}
        hub.call(protocol.MANIFEST, changes)
    session.execute(commands.AddGroup(spec))


def set_market(session: Session, group: str, spot_policy: SpotPolicy) -> None:
    """For the group's later VMs. Those that run stay as they are."""
    old = worker_group(session, group).spec.group
    shape = dataclasses.replace(old.shape, spot_policy=spot_policy)
    trial = _spec_for(session, dataclasses.replace(old, shape=shape))
    session.execute(commands.SetMarket(group, spot_policy, trial.prices))


def sync(session: Session) -> None:
    """Send the client's environment again, and wait until every VM runs on it."""
    began = time.time()
    with session.hub() as hub:
        specs = {name: group.spec for name, group in session.snapshot().groups.items()}
        payload = session.resolve(
            (offering for spec in specs.values() for offering in spec.offerings),
            # With no edit to explain the call, it may be for a new release on an index.
            reuse=bool(session.code.changes()),
        )
        affected = [c.name for c in session.snapshot().claims.values() if c.vm and not c.leaving]
        hub.send_blobs(payload.blobs)
        changes: protocol.Manifest = {**payload.section, "overrides": {name: {} for name in specs}}
        # A script's older copies would hide these.
        sent = payload.environment
        changes["script_files"] = dict.fromkeys([*sent.sources, *sent.working_files])
        hub.call(protocol.MANIFEST, changes, timeout=30)
    session.code.watch(sent, began)
    session.execute(commands.TryAgain())

    def have_caught_up(now: Snapshot) -> bool:
        return all(
            claim.is_working and claim.report.get("generation") == payload.section["generation"]
            for name in affected
            if (claim := now.claims.get(name)) and not claim.leaving
        )

    with session.listener.waiting(session.snapshot):
        await_vms(session, have_caught_up, "the VMs to take the new environment")
    now = session.snapshot()
    for error in reversed(now.errors):
        if error.vm in affected and error.vm not in now.claims:
            raise error


def await_vms(session: Session, is_done: Callable[[Snapshot], bool], what: str) -> None:
    """The user is waiting for something short, so the hub is asked more often at first."""
    control, hurry = session.control, Deadline(min(_HURRY_SECONDS, session.options.boot_timeout))
    while not hurry.has_passed and not control.wait_for(is_done, _HURRIED_PAUSE):
        control.send(events.Refresh())
    control.expect(is_done, session.options.boot_timeout, what)


def _spec_for(session: Session, group: Group) -> GroupSpec:
    return _deadline(session).call(groups.spec_for, group, session.provider, session.options)


def _deadline(session: Session) -> Deadline:
    return Deadline(session.options.start_timeout, option="start_timeout")
