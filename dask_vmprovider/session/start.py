"""Bringing a new cluster up."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support import codec
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import SelfControl, require
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller.state import Pool
from dask_vmprovider.errors import LeakError, VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, WORKER, ClusterIdentity, Group
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import offerings
from dask_vmprovider.provider import Provider, Site
from dask_vmprovider.session import finding, notices, reaper, waits
from dask_vmprovider.session import groups as pools
from dask_vmprovider.session.core import Deployment
from dask_vmprovider.session.forwarding import Forwarder
from dask_vmprovider.session.handshake import Handshake
from dask_vmprovider.transport import tls
from dask_vmprovider.transport.hub_client import HubClient


def new(options: Options, provider: Provider) -> Deployment:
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
    deployment = Deployment(options, provider, record, is_founder=True)
    scheduler = Group(SCHEDULER, options.shape(SCHEDULER))
    for group, size in ((scheduler, 1), (options.worker_group(), options.n_workers)):
        pool = deployment.roll.pools[group.name] = Pool(group, [])
        deployment.roll.resize(pool, size)
    return deployment


def plan(options: Options, provider: Provider) -> pools.Plan:
    scheduler = Pool(Group(SCHEDULER, options.shape(SCHEDULER)), [], target=1)
    workers = Pool(options.worker_group(), [], target=options.n_workers)
    pools.stock_first(scheduler, workers, provider, options)
    for pool in (scheduler, workers):
        pool.prices = pool.prices or pools.prices_of(pool, provider, options)
    return pools.plan_of([scheduler, workers])


def start(deployment: Deployment) -> None:
    """Return once the workers have joined. A start that fails leaves nothing behind."""
    try:
        _start(deployment)
    except BaseException as error:
        reason = error.summary if isinstance(error, VMProviderError) else repr(error)
        if not deployment.stopping.is_set() and deployment.may_have_created:
            deployment.progress.say(f"The start failed, so its VMs are being deleted. {reason}")
        try:
            deployment.close(f"its start failed: {reason.rstrip('.')}")
        except LeakError as leak:
            raise LeakError(f"The start failed. {reason}\n{leak}") from error
        raise


def _importable(thing: object) -> str:
    return f"{type(thing).__module__}:{type(thing).__qualname__}"


def _start(deployment: Deployment) -> None:
    options, provider, roll = deployment.options, deployment.provider, deployment.roll
    began = time.monotonic()
    site = provider.site()
    if options.name:
        finding.refuse_name_in_use(provider, options.name)
    pools.stock_first(roll.pools[SCHEDULER], roll.pools[WORKER], provider, options)
    forwarder = Forwarder(provider) if options.forward_credentials else None
    for line in notices.opening(roll.cluster.name, options, site):
        deployment.progress.say(line)
    with deployment.progress.waiting(roll):
        payload = _prepare(deployment, site)
        fleet = deployment.run_fleet()
        in_thread(reaper.reap_own, provider, options.section, dict(site.location))
        handshake = Handshake(fleet, options, site, deployment.sleep)
        hub = deployment.line.hub = _deliver(deployment, handshake, site, payload, forwarder)
        fleet.wake()
        notices.check_versions(handshake.await_scheduler(hub)["versions"])
        if options.detached:
            deployment.hand_over()
        _await_workers(deployment, options.start_timeout - (time.monotonic() - began))
    deployment.is_up = True


def _prepare(deployment: Deployment, site: Site) -> bundle.Payload:
    record, lifetime = deployment.record, deployment.options.max_lifetime
    with deployment.creating:
        deployment.sleep(0)
        resolving = in_thread(deployment.resolve, deployment.offerings)
        record.location = dict(site.location)
        store.create(record)
        deployment.is_recorded = True
        deployment.provider.prepare(record.cluster, deployment.offerings)
    while not resolving.done():
        deployment.sleep(0.02)
    payload = resolving.result()
    with deployment.creating:
        deployment.sleep(0)
        expires = record.expires = time.time() + lifetime if lifetime else None
        store.update(record.cluster.id, lambda saved: setattr(saved, "expires", expires))
    return payload


def _deliver(
    deployment: Deployment,
    handshake: Handshake,
    site: Site,
    payload: bundle.Payload,
    forwarder: Forwarder | None,
) -> HubClient:
    options, record = deployment.options, deployment.record
    boot_keys, dask_keys = record.boot_keys, record.dask_keys
    vm = handshake.await_vm()
    assert boot_keys
    assert dask_keys
    groups = [pool.group for pool in deployment.roll.pools.values()]
    blobs = dict(payload.blobs)
    manifest = {
        **bundle.settings(options, site, dask_keys, vm),
        **payload.section,
        "groups": bundle.group_sections(groups, options.worker_on_scheduler),
    }
    if options.detached:
        library = deployment.folder / "library.zip"
        library.write_bytes(bundle.library_zip())
        digest = bundle.digests({library.name: library}, 1 << 30, "")[library.name]
        blobs[digest] = library
        manifest["controller"] = {**_for_controller(deployment, vm), "library": digest}

    def finish(hub: HubClient) -> None:
        if forwarder:
            forwarder.start(lambda: deployment.line.hub or hub, deployment.stopping)
        hub.call("/manifest", manifest)

    return handshake.deliver(boot_keys, blobs, finish)


def _for_controller(deployment: Deployment, scheduler: VM) -> dict[str, Any]:
    pool = deployment.roll.pools[WORKER]
    best = offerings.rank(pool.offerings, pool.group.shape, scheduler.zone, roam=False)[0]
    return {
        "record": dataclasses.replace(deployment.record, dask_keys=None, holder=None).dumps(),
        "hub": scheduler.private_address,
        "checks": [codec.encode([pool.group, best])],
    }


def _await_workers(deployment: Deployment, timeout: float) -> None:
    roll = deployment.roll
    # The user may have scaled down while an asynchronous start was under way.
    wanted = min(deployment.options.workers_to_await, roll.pools[WORKER].target)
    try:
        waits.wait(roll, waits.joined_vms, wanted, max(timeout, 0), deployment.sleep)
    except VMProviderError as error:
        with roll.lock:
            joined = waits.joined_vms(roll)
        if roll.ended or not joined:
            raise
        notices.warn(f"The cluster starts with {joined} of {wanted} workers. {error}")
