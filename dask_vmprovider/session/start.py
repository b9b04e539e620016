"""Bringing a new cluster up."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support import codec
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import SelfControl, require
from dask_vmprovider.agent import protocol
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller import events
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import LeakError, QuotaError, TransientError, VMProviderError
from dask_vmprovider.model import VM, WORKER, ClusterIdentity, Offering
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import offerings
from dask_vmprovider.provider import Provider, Site
from dask_vmprovider.session import checkpoints, close, finding, groups, notices, reaper, waits
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.forwarding import Forwarder
from dask_vmprovider.session.handshake import Handshake
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.transport import tls
from dask_vmprovider.transport.hub_client import HubClient

_SECOND_LOOK_SECONDS = 60


def new(options: Options, provider: Provider, listener: Listener) -> Session:
    """A cluster that has a name, keys and claims, and has not called its cloud yet."""
    if options.detached:
        require(provider, SelfControl, "detached=True")  # type: ignore[type-abstract]
    cluster = ClusterIdentity.new(options.name)
    record = store.Record(
        cluster,
        options.section,
        location={},
        provider=_importable(provider),
        options_class=_importable(options),
        options={**options.as_arguments(), "security": bool(options.security)},
        withheld=options.secret_sources,
        boot_keys=tls.boot_keys(cluster.id, options.max_lifetime),
        dask_keys=tls.dask_keys(options.security, cluster.id, options.max_lifetime),
        holder=store.process_stamp(),
    )
    return Session(options, provider, record, Role.FOUNDER, listener)


def start(session: Session) -> None:
    """Return once the workers have joined. A start that fails leaves nothing behind."""
    try:
        session.move(Phase.STARTING)
        session.check()
        _start(session)
        session.move(Phase.RUNNING)
        checkpoints.start(session)
    except BaseException as error:
        reason = error.summary if isinstance(error, VMProviderError) else repr(error)
        if session.phase is Phase.STARTING and close.may_have_created(session):
            session.listener.say(f"The start failed, so its VMs are being deleted. {reason}")
        try:
            close.close(session, f"its start failed: {reason.rstrip('.')}")
        except LeakError as leak:
            raise LeakError(f"The start failed. {reason}\n{leak}") from error
        raise


def _importable(thing: object) -> str:
    return f"{type(thing).__module__}:{type(thing).__qualname__}"


def _start(session: Session) -> None:
    options, provider, control = session.options, session.provider, session.control
    deadline = Deadline(options.start_timeout, option="start_timeout")
    site = deadline.call(provider.site)
    _refuse_name_in_use(session, deadline)
    size = session.snapshot().groups[WORKER].target
    fit = deadline.call(groups.first_groups, provider, options, size)
    specs = fit.scheduler, fit.workers
    if fit.note:
        notices.warn(fit.note)
    if fit.size < size:
        session.shortfall = fit.size, QuotaError(fit.note)
    forwarder = deadline.call(Forwarder, provider) if options.forward_credentials else None
    for line in notices.opening(session.record.cluster.name, options, site):
        session.listener.say(line)
    with session.listener.waiting(session.snapshot):
        payload = _prepare(session, site, [o for spec in specs for o in spec.offerings], deadline)
        control.caller.prepared |= {spec.group.name for spec in specs}
        control.send(
            events.Found(specs, session.record.expires, fit.size if fit.size < size else None)
        )
        control.start(session.follow)
        in_thread(reaper.reap_own, provider, options.section, dict(site.location))
        handshake = Handshake(session, site)
        hub = _deliver(session, handshake, site, specs, payload, forwarder)
        control.send(events.Connect(hub.host))
        # By now listings show both of two clusters that started at the same moment.
        with contextlib.suppress(TransientError):
            _refuse_name_in_use(session, Deadline(_SECOND_LOOK_SECONDS))
        notices.check_versions(handshake.await_scheduler(hub)["versions"])
        if options.detached:
            _hand_over(session)
        _await_workers(session, deadline.left)


def _refuse_name_in_use(session: Session, deadline: Deadline) -> None:
    if name := session.options.name:
        deadline.call(finding.refuse_name_in_use, session.provider, name, session.record.cluster.id)


def _prepare(
    session: Session, site: Site, offered: list[Offering], deadline: Deadline
) -> bundle.Payload:
    record, lifetime = session.record, session.options.max_lifetime
    with session.creating:
        session.check()
        record.location = dict(site.location)
        store.create(record)
        session.is_recorded = True
        began = time.time()
        resolving = in_thread(session.resolve, offered)
        deadline.call(session.provider.prepare, record.cluster, offered)
    while not resolving.done():
        session.sleep(0.02)
    payload = resolving.result()
    session.code.watch(payload.environment, began)
    expires = time.time() + lifetime if lifetime else None
    session.update_record(lambda saved: setattr(saved, "expires", expires))
    return payload


def _deliver(
    session: Session,
    handshake: Handshake,
    site: Site,
    specs: tuple[GroupSpec, GroupSpec],
    payload: bundle.Payload,
    forwarder: Forwarder | None,
) -> HubClient:
    options, control, dask_keys = session.options, session.control, session.record.dask_keys
    vm = handshake.await_vm()
    assert dask_keys
    blobs = dict(payload.blobs)
    manifest: protocol.Manifest = {
        **bundle.settings(options, site, dask_keys, vm),
        **payload.section,
        "groups": bundle.group_sections([s.group for s in specs], options.worker_on_scheduler),
    }
    if options.detached:
        library = session.folder / "library.zip"
        library.write_bytes(bundle.library_zip())
        digest = bundle.digests({library.name: library}, 1 << 30, "")[library.name]
        blobs[digest] = library
        manifest["controller"] = {**_for_controller(session, specs[1], vm), "library": digest}

    def finish(hub: HubClient) -> None:
        if forwarder:
            forwarder.start(lambda: control.hub() or hub, control.stopped)
        hub.call(protocol.MANIFEST, manifest)

    return handshake.deliver(vm, blobs, finish)


def _for_controller(session: Session, workers: GroupSpec, scheduler: VM) -> dict[str, Any]:
    best = offerings.rank(workers.offerings, workers.group.shape, scheduler.zone, roam=False)[0]
    return {
        "record": dataclasses.replace(session.record, dask_keys=None, holder=None).dumps(),
        "hub": scheduler.private_address,
        "checks": [codec.encode([workers.group, best])],
    }


def _hand_over(session: Session) -> None:
    """Leave the lease to the controller on the scheduler's VM."""
    close.await_settled(session)
    session.control.send(events.Resign())
    session.control.flush()
    session.lift_client_timeout()


def _await_workers(session: Session, timeout: float) -> None:
    # The user may have scaled down while an asynchronous start was under way.
    wanted = min(session.options.workers_to_await, session.snapshot().groups[WORKER].target)
    try:
        waits.for_workers(session.control, waits.joined_vms, wanted, timeout)
    except VMProviderError as error:
        joined = waits.joined_vms(session.snapshot())
        if session.control.ended or not joined:
            raise
        notices.warn(f"The cluster starts with {joined} of {wanted} workers. {error}")
