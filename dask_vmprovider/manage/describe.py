"""From listings, a snapshot and the scheduler's figures to views. No I/O."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from dask_vmprovider.controller.plan import is_paused
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.manage.views import (
    Amount,
    Ending,
    Node,
    Summary,
    Usage,
    Utilization,
    WorkerGroup,
)
from dask_vmprovider.model import (
    NAME_LABEL,
    OWNER_LABEL,
    PAUSED_LABEL,
    SCHEDULER,
    VM,
    Stage,
    VMState,
    claim_name,
    newest_scheduler,
)
from dask_vmprovider.options.declare import nearest
from dask_vmprovider.session.reaper import live_clusters
from dask_vmprovider.store import Record

_CORDONED = "closing_gracefully"


def summary(cloud: str, vms: Sequence[VM], record: Record | None) -> Summary:
    """Of one cluster's VMs, none of which is being deleted."""
    # A pause that has failed or is under way leaves labels on VMs that run, and are billed.
    is_labelled = any(PAUSED_LABEL in vm.labels for vm in vms)
    is_labelled &= bool(live_clusters(vms, time.time()))
    paused = is_labelled and not any(vm.alive for vm in vms)
    scheduler = newest_scheduler(vms)
    if paused:
        state = "paused"
    elif is_labelled:
        state = "running"
    elif scheduler and scheduler.alive:
        state = "running" if scheduler.state is VMState.RUNNING else "starting"
    else:
        state = "starting" if not scheduler and live_clusters(vms, time.time()) else "leftover"
    first = vms[0]
    return Summary(
        name=record.cluster.name if record else first.labels.get(NAME_LABEL, first.cluster_id),
        id=first.cluster_id,
        cloud=cloud,
        owner=first.labels.get(OWNER_LABEL, ""),
        state=state,
        workers=sum(vm.group != SCHEDULER and (vm.alive or paused) for vm in vms),
        zones=tuple(sorted({vm.zone for vm in vms})),
        created=min(vm.created for vm in vms),
        has_keys=bool(record and record.boot_keys),
    )


def summary_of_ended(cloud: str, record: Record, ending: Ending | None) -> Summary:
    cluster = record.cluster
    who = cluster.name, cluster.id, cloud, cluster.owner
    return Summary(*who, "ended", 0, (), record.created, False, ending)


def listed_nodes(vms: Sequence[VM]) -> list[Node]:
    in_order = sorted(vms, key=lambda vm: (vm.group != SCHEDULER, len(vm.name), vm.name))
    return [_node(vm, "paused" if is_paused(vm) else str(vm.state)) for vm in in_order]


def nodes(now: Snapshot, figures: Mapping[str, Any]) -> list[Node]:
    by_claim: dict[str, list[Mapping[str, Any]]] = {}
    for worker in figures["workers"]:
        by_claim.setdefault(worker["claim"], []).append(worker)
    found = []
    for claim in now.claims.values():
        workers, state = by_claim.get(claim.name, []), str(claim.stage)
        if claim.stage is not Stage.DRAINING and claim.group != SCHEDULER:
            # With no controller attached, the hub's stage may be behind.
            state = "joined" if workers else "absent" if state == "joined" else state
        if state == "joined" and any(each["status"] == _CORDONED for each in workers):
            state = "cordoned"
        used = usage(workers) if workers else None
        found.append(
            _node(claim.vm, state, used) if claim.vm else Node(claim.name, claim.group, state)
        )
    return sorted(found, key=lambda node: node.group != SCHEDULER)


def usage(workers: Sequence[Mapping[str, Any]]) -> Usage:
    def amount(total: str, used: str) -> Amount:
        return sum((_amount(each, total, used) for each in workers), Amount())

    return Usage(
        amount("threads", "running"),
        amount("memory_limit", "memory"),
        amount("gpus", "gpus_used"),
        round(sum(each["cpu"] for each in workers), 1),
        sum(each["running"] for each in workers),
    )


def utilization(figures: Mapping[str, Any]) -> Utilization:
    return Utilization(**vars(usage(figures["workers"])), queued_tasks=figures["queued"])


def groups(now: Snapshot, nodes: Sequence[Node]) -> list[WorkerGroup]:
    return [
        WorkerGroup(
            group.name,
            group.target,
            sum(n.group == group.name and n.usage is not None for n in nodes),
            group.policy.minimum if group.policy else None,
            group.policy.maximum if group.policy else None,
            group.spec.group.shape.spot_policy,
            group.obstacle.summary if group.obstacle else None,
        )
        for group in now.worker_groups
    ]


def pick(names: Sequence[str], wanted: str) -> str:
    """A node goes by its name, by ``GROUP-NUMBER``, by a worker's name, or is "scheduler"."""
    short = {name.split("-", 2)[-1]: name for name in names}
    for spelling in (claim_name(wanted), f"{wanted}-0" if wanted == SCHEDULER else ""):
        if spelling in names or spelling in short:
            return short.get(spelling, spelling)
    raise ConfigurationError(
        f"The cluster has no node {wanted!r}.",
        f"{nearest(wanted, short)}It has: {', '.join(list(short)[:10])}.",
    )


def _amount(worker: Mapping[str, Any], total: str, used: str) -> Amount:
    # Tasks that wait on a worker have their resources counted too.
    taken = min(worker[used], worker[total]) if worker[total] else worker[used]
    free = max(0, worker[total] - taken) if worker["status"] == "running" else 0
    return Amount(worker[total], taken, free)


def _node(vm: VM, state: str, used: Usage | None = None) -> Node:
    addresses = vm.private_address, vm.public_address
    return Node(vm.name, vm.group, state, *addresses, vm.machine_type, vm.zone, vm.spot, used)
