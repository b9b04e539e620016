"""Bringing a new cluster up."""

from __future__ import annotations

import contextlib
import dataclasses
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
from dask_vmprovider.errors import (
    LeakError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import VM, WORKER, ClusterIdentity
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import offerings
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import (
    admission,
    auto_shutdown,
    bytecode,
    checkpoints,
    close,
    founding,
    notices,
    waits,
)
from dask_vmprovider.session.core import Session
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
        options=founding.recorded(options),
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
    deadline = Deadline(session.options.start_timeout, option="start_timeout")
    with contextlib.ExitStack() as progress:
        launched = founding.launch(session, deadline, progress)
        hub = _deliver(session, launched)
        session.control.send(events.Connect(hub.host))
        admission.follow(session)
        auto_shutdown.follow(session)
        # By now listings show both of two clusters that started at the same moment.
        with contextlib.suppress(TransientError):
            founding.refuse_name_in_use(session, Deadline(_SECOND_LOOK_SECONDS))
        notices.check_versions(launched.handshake.await_scheduler(hub)["versions"])
        if session.options.detached:
            _hand_over(session)
        _await_workers(session, deadline.left)


def _deliver(session: Session, launched: founding.Launch) -> HubClient:
    site, specs, payload, forwarder, handshake = launched
    options, control, dask_keys = session.options, session.control, session.record.dask_keys
    compiled = bytecode.pack(payload.environment.imported, session.folder)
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

    hub = handshake.deliver(vm, blobs, finish)
    if compiled:
        in_thread(bytecode.send, compiled, hub)
    return hub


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
