"""Taking up a cluster that another process started."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.controller import events
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.listings import address_of
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import (
    ClusterNotFoundError,
    RecordError,
    UnreachableError,
    WaitTimeoutError,
)
from dask_vmprovider.model import PAUSED_LABEL, VMState, newest_scheduler
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import (
    admission,
    auto_shutdown,
    checkpoints,
    close,
    endings,
    finding,
    forwarding,
    regions,
    teardown,
)
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.session.recorded_options import options_of, where_to_look
from dask_vmprovider.transport.hub_client import translated

_ATTACH_SECONDS = 30
_LONGEST_START = 600


def by_name(
    options_class: type[Options],
    provider_class: Any,
    name: str,
    given: Mapping[str, Any],
    role: Role = Role.ATTACHED,
    listener_for: Callable[[Options], Listener] = lambda _: Listener(),
) -> Session:
    """A session that is ready to ``attach``."""
    where = where_to_look(options_class, name, given)
    deadline = Deadline(where.start_timeout, option="start_timeout")
    provider = deadline.call(regions.provider_of, name, where, provider_class)
    try:
        vms = deadline.call(finding.vms_of, provider, name, options_class.section)
    except ClusterNotFoundError:
        latest = store.latest(options_class.section, name, live_first=True)
        deadline.call(_clear_up_after, latest, provider)
        raise
    record = store.find(vms[0].cluster_id)
    if record is None or (record.boot_keys is None and not record.ended):
        raise RecordError(
            f"The cluster {name!r} exists, but this computer does not have its keys.",
            "Pass record= what export() gives where it was started. Deleting it needs no keys.",
        )
    if record.ended or endings.is_over(vms):
        # What an earlier cluster of this name has left must not hide how the latest one ended.
        latest = store.latest(options_class.section, name)
        if latest and latest.ended and latest.created > record.created:
            raise endings.error(latest, endings.find_out(latest, provider, ()), has_vms=False)
        raise endings.error(record, endings.find_out(record, provider, vms), has_vms=True)
    options = options_of(record, options_class, given)
    return Session(options, provider_class(options), record, role, listener_for(options))


def attach(session: Session) -> None:
    """Connect, and catch up with the cluster's state."""
    control = session.control
    session.move(Phase.STARTING)
    try:
        connect = _find_hub(session)
        control.send(connect)
        control.start(session.follow)
        admission.follow(session)

        def has_caught_up(now: Snapshot) -> bool:
            return now.status.has_state or not now.status.hub_address

        # A paused cluster's hub may be on its way down or up. If it answers, it knows best.
        if connect.is_paused:
            control.wait_for(has_caught_up, _ATTACH_SECONDS)
        else:
            _await_hub(session, has_caught_up)
        if session.role is Role.ATTACHED:
            forwarding.take_over(session)
            auto_shutdown.follow(session)
    except BaseException:
        close.abandon(session)
        raise
    session.follow_pausing()
    if session.role is Role.ATTACHED:
        checkpoints.start(session)


def _await_hub(session: Session, has_caught_up: Callable[[Snapshot], bool]) -> None:
    hub = session.control.hub()
    assert hub

    def is_over(now: Snapshot) -> bool:
        if hub.failure and hub.failure.is_final:
            with translated(hub):
                raise hub.failure
        return has_caught_up(now)

    try:
        session.control.expect(is_over, _ATTACH_SECONDS, f"the hub at {hub.host}:{hub.port}")
    except WaitTimeoutError as error:
        if failure := hub.failure:
            error.cause += f" {failure.cause}"
            error.remedy = failure.remedy or error.remedy
        elif hub.dialer.is_direct and not session.options.runs_here:
            error.remedy += " A proxy or proxy_command is not recorded, so give it again."
        raise


def _find_hub(session: Session) -> events.Connect:
    session.check()
    deadline = Deadline(session.options.start_timeout, session.control.clock, "start_timeout")
    vms, partial = deadline.call(finding.visible, session.provider, session.record.cluster.id)
    scheduler = newest_scheduler(vm for vm in vms if vm.state is not VMState.DELETING)
    if scheduler is None and partial:
        raise partial
    is_paused = scheduler is not None and PAUSED_LABEL in scheduler.labels
    if scheduler is None or not (scheduler.alive or is_paused):
        ending = endings.find_out(session.record, session.provider, vms)
        raise endings.error(session.record, ending, has_vms=True)
    session.scheduler_vm = scheduler
    address = address_of(scheduler, session.options) if scheduler.alive else None
    if not (address or is_paused):
        raise UnreachableError(f"{scheduler} has no address yet.", "Try again in a moment.")
    return events.Connect(address, is_paused)


def _clear_up_after(record: store.Record | None, provider: Provider) -> None:
    """A cluster that ended by itself could not remove its own role or firewall rules."""
    if record is None or record.swept or record.is_held:
        return
    if record.location != dict(provider.site().location):
        return
    # A young cluster may only be missing from a listing that lags, unless its VMs show as deleted.
    vms = provider.list_vms(record.cluster.id)
    is_old = time.time() - record.created > _LONGEST_START
    is_there = any(
        vm.state is not VMState.DELETING and (vm.alive or PAUSED_LABEL in vm.labels) for vm in vms
    )
    if not is_there and (vms or record.ended or is_old):
        ending = endings.find_out(record, provider, vms)
        teardown.sweep(provider, record.cluster.id, (), Deadline(_ATTACH_SECONDS))
        endings.save(record, ending, is_gone=True)
