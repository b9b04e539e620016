"""Taking up a cluster that another process started."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dask_vmprovider import store
from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterNotFoundError,
    RecordError,
    UnreachableError,
)
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import finding, teardown
from dask_vmprovider.session.core import Deployment
from dask_vmprovider.session.recorded_options import options_of, options_on_vm, where_to_look
from dask_vmprovider.transport.hub_client import HubClient

_ATTACH_SECONDS = 30
_LONGEST_START = 600


def _clear_up_after(record: store.Record | None, provider: Provider) -> None:
    """A cluster that ended by itself could not remove its own role or firewall rules."""
    if record is None or record.swept or (record.holder and not record.has_ended):
        return
    if record.location != dict(provider.site().location):
        return
    # A young cluster may only be missing from a listing that lags, unless its VMs show as deleted.
    vms = provider.list_vms(record.cluster.id)
    is_old = time.time() - record.created > _LONGEST_START
    if not any(vm.alive for vm in vms) and (vms or record.ended or is_old):
        teardown.sweep(provider, record.cluster.id, timeout=_ATTACH_SECONDS)
        reason = "The cluster ended while no client was attached."
        store.update(record.cluster.id, lambda saved: saved.mark_gone(reason))


def by_name(
    options_class: type[Options], provider_class: Any, name: str, given: Mapping[str, Any]
) -> Deployment:
    """A deployment that is ready to ``attach``."""
    provider: Provider = provider_class(where_to_look(options_class, name, given))
    try:
        vms = finding.vms_of(provider, name)
    except ClusterNotFoundError:
        _clear_up_after(store.latest(options_class.section, name, live_first=True), provider)
        raise
    record = store.find(vms[0].cluster_id)
    if record is None or (record.boot_keys is None and not record.ended):
        raise RecordError(
            f"The cluster {name!r} exists, but this computer does not have its keys.",
            "Pass record= what export() gives where it was started. Deleting it needs no keys.",
        )
    if record.ended:
        raise ClusterEndedError(record.ended, "reap() removes what is left of it.")
    options = options_of(record, options_class, given)
    return Deployment(options, provider_class(options), record, is_founder=False)


def rebuild(record: store.Record, name: str) -> Deployment:
    """From a record alone, with nothing of any user's."""
    options = options_on_vm(record)
    provider = pkgutil.resolve_name(record.provider)(options)
    return Deployment(options, provider, record, is_founder=False, name=name)


def attach(deployment: Deployment, passive: bool = False) -> None:
    """Connect, and catch up. A ``passive`` process never leads, nor keeps the cluster alive."""
    vms = deployment.provider.list_vms(deployment.roll.cluster.id)
    deployment.line.wants_lease = not (passive or deployment.options.detached)
    deployment.line.is_client = not passive
    deployment.roll.paused = any(PAUSED_LABEL in vm.labels for vm in vms)
    try:
        if not deployment.roll.paused:
            connect(deployment, vms)
        deployment.run_fleet()
        if not deployment.roll.paused:
            await_board(deployment, _ATTACH_SECONDS)
    except BaseException:
        deployment.abandon()
        raise
    deployment.is_up = True


def connect(deployment: Deployment, vms: Sequence[VM]) -> None:
    scheduler = next((vm for vm in vms if vm.group == SCHEDULER and vm.alive), None)
    if scheduler is None:
        raise ClusterEndedError(
            "The cluster has ended: its scheduler's VM is no longer running.",
            "reap() removes what is left of it.",
        )
    private = deployment.options.connects_privately
    address = scheduler.private_address if private else scheduler.public_address
    if not address:
        raise UnreachableError(f"{scheduler} has no address yet.", "Try again in a moment.")
    assert deployment.record.boot_keys
    if deployment.line.hub:
        deployment.line.hub.close()
    deployment.line.hub = HubClient(
        address, deployment.options.hub_port, deployment.record.boot_keys
    )


def await_board(deployment: Deployment, seconds: float) -> None:
    hub = deployment.line.hub
    assert hub
    deployment.wait_until(
        lambda: deployment.line.has_read_board, seconds, f"the hub at {hub.host}:{hub.port}"
    )
