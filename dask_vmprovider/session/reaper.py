"""Finding and removing what clusters that have ended left behind."""

from __future__ import annotations

import time
from collections.abc import Sequence

from dask_vmprovider import store
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, Resource, VMState
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import teardown

ORPHAN_AGE = 600.0
"""A running worker with no scheduler may only be a sign that a listing lags, until this age."""
_TIMEOUT = 300.0


def live_clusters(vms: Sequence[VM], now: float) -> set[str]:
    return {
        vm.cluster_id
        for vm in vms
        if (vm.alive and (vm.group == SCHEDULER or now - vm.created < ORPHAN_AGE))
        or (PAUSED_LABEL in vm.labels and vm.state is not VMState.DELETING)
    }


def reap(provider: Provider, dry_run: bool, firewalls: bool) -> list[VM | Resource]:
    resources = provider.leftovers(None)
    # VMs second, so that a cluster which starts between the two listings counts as live.
    vms = provider.list_vms(None)
    # One that this computer is starting may have its firewall and no VM yet.
    records = list(store.records())
    starting = {r.cluster.id for r in records if r.holder and not r.has_ended}
    starting -= {vm.cluster_id for vm in vms}
    # After a teardown that could not finish, the scheduler's VM may well be running.
    closed = {record.cluster.id for record in records if record.ended}
    live = (live_clusters(vms, time.time()) - closed) | starting
    found: list[VM | Resource] = [
        *(vm for vm in vms if vm.cluster_id not in live and vm.state is not VMState.DELETING),
        *(each for each in resources if each.cluster_id and each.cluster_id not in live),
        *(each for each in resources if not each.cluster_id and firewalls and not starting),
    ]
    if not dry_run:
        teardown.remove_all(provider, found, _TIMEOUT)
    return found


def reap_own(provider: Provider, cloud: str, location: dict[str, str]) -> None:
    """The cautious sweep of each start: stopped VMs of clusters that our records show as ended."""
    ended = {
        record.cluster.id: record
        for record in store.records()
        if (record.cloud, record.location) == (cloud, location)
        and record.has_ended
        and not record.swept
    }
    if not ended:
        return
    vms = provider.list_vms(None)
    over = ended.keys() - live_clusters(vms, time.time())
    stopped = [vm for vm in vms if vm.cluster_id in over and vm.state is VMState.STOPPED]
    teardown.remove_all(provider, stopped, _TIMEOUT)
    for cluster_id in over - {vm.cluster_id for vm in vms if vm.alive}:
        store.update(cluster_id, lambda record: record.mark_gone("its client went away"))
