"""Stopping a cluster's VMs while keeping their disks, and starting them again."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from dask_vmprovider.abilities import Pausing, require
from dask_vmprovider.errors import ConfigurationError, WaitTimeoutError
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, Stage, VMState
from dask_vmprovider.retry import pauses
from dask_vmprovider.session import attach as attaching
from dask_vmprovider.session import notices, waits
from dask_vmprovider.session.core import Deployment


def pause(deployment: Deployment) -> None:
    provider = require(deployment.provider, Pausing, "Pausing")  # type: ignore[type-abstract]
    roll, seconds = deployment.roll, deployment.options.boot_timeout
    if not roll.paused:
        _refuse_unpausable(deployment)
        deployment.wait_until(
            lambda: not any(c.launch or (c.vm and not c.is_working) for c in list(roll.claims())),
            seconds,
            "VMs that are on their way in or out",
        )
        notices.warn("Pausing loses the results in memory, and ends every client's connection.")
        deployment.order("pause")
        deployment.flush()
    vms = _await(deployment, lambda vms: len(vms) >= sum(bool(c.vm) for c in roll.claims()), "list")
    # The label first: a stopped VM without it is what reap() deletes.
    provider.relabel(vms, {PAUSED_LABEL: "true"})
    deployment.update_record(holder=None)
    provider.stop(vms)
    _await(deployment, lambda vms: not any(vm.alive for vm in vms), "stop")


def resume(deployment: Deployment) -> None:
    provider = require(deployment.provider, Pausing, "Resuming")  # type: ignore[type-abstract]
    roll, line, began = deployment.roll, deployment.line, time.time()
    if not roll.paused:
        return
    if deployment.record.expires and began > deployment.record.expires:
        raise ConfigurationError("The cluster is past its max_lifetime.", "Delete it.")
    vms = _await(deployment, lambda vms: True, "list")
    private = deployment.options.connects_privately

    def is_reachable(vm: VM) -> bool:
        return vm.group == SCHEDULER and vm.alive and (private or bool(vm.public_address))

    # The hub first: a worker that cannot reach it ends itself.
    provider.start([vm for vm in vms if vm.group == SCHEDULER and not vm.alive])
    attaching.connect(deployment, _await(deployment, lambda v: any(map(is_reachable, v)), "start"))
    asked = time.time()
    deployment.wait_until(
        lambda: line.last_contact > asked and line.has_read_board,
        deployment.options.boot_timeout,
        "the scheduler's VM to boot",
    )
    if workers := [vm for vm in vms if vm.group != SCHEDULER and not vm.alive]:
        provider.start(workers)
    vms = _await(deployment, lambda vms: all(vm.alive for vm in vms), "start")
    provider.relabel(vms, {PAUSED_LABEL: None})
    deployment.order("resume", since=began)
    deployment.flush()
    with deployment.progress.waiting(roll):
        deployment.wait_until(
            lambda: roll.scheduler and roll.scheduler.stage is Stage.JOINED,
            deployment.options.boot_timeout,
            "the scheduler",
        )
        wanted = min(len(vms) - 1, sum(pool.target for pool in roll.worker_pools))
        waits.wait(
            roll, waits.joined_vms, wanted, deployment.options.start_timeout, deployment.sleep
        )


def _refuse_unpausable(deployment: Deployment) -> None:
    with deployment.roll.lock:
        placed = [claim.offering for claim in deployment.roll.claims() if claim.offering]
    for offering in placed:
        if offering.spot or offering.hosts > 1:
            raise ConfigurationError(
                f"A {offering} cannot be stopped and started again.",
                "Scale its group to zero first, or close the cluster.",
            )


def _await(deployment: Deployment, is_done: Callable[[Sequence[VM]], bool], verb: str) -> list[VM]:
    deadline, pause = time.monotonic() + deployment.options.boot_timeout, pauses(longest=5)
    while True:
        listed = deployment.provider.list_vms(deployment.roll.cluster.id)
        vms = [vm for vm in listed if vm.state is not VMState.DELETING]
        if is_done(vms):
            return vms
        if time.monotonic() > deadline:
            states = ", ".join(f"{vm.name} is {vm.state}" for vm in vms[:5])
            raise WaitTimeoutError(f"The VMs did not {verb} in time: {states}.", "Try again.")
        deployment.sleep(next(pause))
