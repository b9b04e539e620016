"""Finding and removing what clusters that have ended left behind."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from dask_vmprovider import store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, Resource, VMState
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import endings, teardown

ORPHAN_AGE = 600.0
"""A VM or a disk with no scheduler may only be a sign that a listing lags, until this age."""
PREPARED_AGE = 3600.0
"""A role or a firewall with no scheduler may belong to a start that is slow, until this age."""
_TIMEOUT = 300.0


def live_clusters(vms: Sequence[VM], now: float) -> set[str]:
    """The clusters that are running, starting or paused, as far as this listing can tell."""
    schedulers = [vm for vm in vms if vm.group == SCHEDULER]
    listed = {vm.cluster_id for vm in schedulers}
    kept = {vm.cluster_id for vm in schedulers if vm.state is not VMState.DELETING}

    def shows_life(vm: VM) -> bool:
        is_young = now - vm.created < ORPHAN_AGE
        if vm.alive and (vm.group == SCHEDULER or is_young):
            return True
        # Labels change a VM at a time, so one is enough. With no scheduler nothing can resume.
        can_resume = vm.cluster_id in kept or (is_young and vm.cluster_id not in listed)
        return PAUSED_LABEL in vm.labels and vm.state is not VMState.DELETING and can_resume

    return {vm.cluster_id for vm in vms if shows_life(vm)}


def reap(
    provider: Provider,
    dry_run: bool,
    firewalls: bool,
    timeout: float = _TIMEOUT,
    only: Collection[str] | None = None,
) -> list[VM | Resource]:
    """What ended clusters have left, or as much of that as has these ids."""
    found = Deadline(timeout, option="close_timeout").call(_find, provider, firewalls)
    found = [each for each in found if only is None or each.id in only]
    if not dry_run:
        _save_endings(provider, [each for each in found if isinstance(each, VM)])
        teardown.remove_all(provider, found, timeout)
    return found


def reap_all(
    providers: Sequence[Provider],
    dry_run: bool,
    firewalls: bool,
    timeout: float,
    only: Collection[str] | None = None,
) -> list[VM | Resource]:
    """A region that fails does not spare the others. Its error is raised after all were tried."""
    found, failures = [], []
    for provider in providers:
        try:
            found += reap(provider, dry_run, firewalls, timeout, only)
        except VMProviderError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return found


def _save_endings(provider: Provider, vms: Sequence[VM]) -> None:
    """Before the VMs go, since they may be all that still knows."""
    ids = {vm.cluster_id for vm in vms}
    for record in store.records():
        if record.cluster.id in ids and not (record.ended or record.is_held):
            endings.save(record, endings.find_out(record, provider, vms))


def _find(provider: Provider, firewalls: bool) -> list[VM | Resource]:
    """Raises on a partial listing, in which a live cluster may look like orphans."""
    resources = provider.leftovers(None)
    # VMs second, so that a cluster which starts between the two listings counts as live.
    vms, now = provider.list_vms(None), time.time()
    records, listed = list(store.records()), {vm.cluster_id for vm in vms}
    held = {record.cluster.id for record in records if record.is_held}
    # One that this computer is starting may have its firewall and no VM yet.
    starting = held - listed
    # After a teardown that could not finish, the scheduler's VM may well be running.
    closed = {record.cluster.id for record in records if record.ended}
    live = (live_clusters(vms, now) - closed) | starting
    past_starting = {record.cluster.id for record in records} - held

    def may_await_a_vm(resource: Resource) -> bool:
        if resource.created is None or resource.cluster_id in past_starting:
            return False
        if resource.prepared:  # a listed VM may be a failed try, with another zone to come
            return now - resource.created < PREPARED_AGE
        return now - resource.created < ORPHAN_AGE and resource.cluster_id not in listed

    # One young firewall or role also vouches for those of its cluster whose age is unknown.
    young = [each for each in resources if each.cluster_id and may_await_a_vm(each)]
    preparing = {each.cluster_id for each in young if each.prepared}

    def is_spared(resource: Resource) -> bool:
        if resource.cluster_id is None:
            # Age says nothing of who needs a shared rule, so a start makes a lost one again.
            return not firewalls or bool(starting)
        vouched_for = resource.prepared and resource.cluster_id in preparing
        return resource.cluster_id in live or vouched_for or resource in young

    return [
        *(vm for vm in vms if vm.cluster_id not in live and vm.state is not VMState.DELETING),
        *(each for each in resources if not is_spared(each)),
    ]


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
    gone = [ended[each] for each in over - {vm.cluster_id for vm in vms if vm.alive}]
    found = [(record, endings.find_out(record, provider, vms)) for record in gone]
    teardown.remove_all(provider, stopped, _TIMEOUT)
    for record, ending in found:
        endings.save(record, ending, is_gone=True)
