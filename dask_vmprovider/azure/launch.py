"""Sending a batch of VMs exactly once, and waiting until Azure has found them hosts.

A deployment is named after its request's token, so a repeat finds it and creates nothing.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.azure import compute, errors, names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.lookups import Lookups
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.azure.request import COUNT_TAG, MOST_VMS, Batch
from dask_vmprovider.errors import (
    CapacityError,
    ConfigurationError,
    QuotaError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.model import SCHEDULER, VM, LaunchRequest, VMState
from dask_vmprovider.provider import Launched
from dask_vmprovider.retry import pauses, retrying

_WAIT_SECONDS = 120
"""After this the controller sends the request again, and so goes on waiting."""
_OVER = ("succeeded", "failed", "canceled")


class Launcher:
    def __init__(self, api: Api, options: AzureOptions, lookups: Lookups) -> None:
        self._api = api
        self._options = options
        self._lookups = lookups

    def launch(self, request: LaunchRequest) -> Launched:
        batch = self._batch(request)
        if request.group.name == SCHEDULER and self._options.resource_group:
            self._lookups.ensure_network(request.cluster, batch.placement.subnet)
        deployments: dict[str, Sequence[str]] = {}
        shortfall = None
        for first in range(0, request.count, MOST_VMS):
            name = f"dask-{request.token}-{first // MOST_VMS}"
            path = names.path(batch.placement.group, names.DEPLOYMENTS, name)
            wanted = request.names[first : first + MOST_VMS]
            try:
                count, shortfall = self._deploy(batch, path, wanted)
            except VMProviderError as error:
                if isinstance(error, TransientError) or not deployments:
                    raise
                count, shortfall = 0, error
            if count:
                deployments[path] = wanted[:count]
            if count < len(wanted):
                break
        try:
            vms, failure = self._await_hosts(batch, deployments)
        except VMProviderError as error:  # any other class would say that nothing was created
            raise TransientError(error.cause, error.remedy) from error
        if not vms:
            raise failure or shortfall or CapacityError(f"Azure created no {request.offering}.")
        return Launched(vms, failure or shortfall)

    def _batch(self, request: LaunchRequest) -> Batch:
        lookups, offering, shape = self._lookups, request.offering, request.group.shape
        size = lookups.catalog.known(offering.machine_type)
        return Batch(
            request,
            self._options,
            lookups.placements[request.cluster.id],
            lookups.images.suited_to(offering),
            lookups.images.disk_size(offering, shape),
            lookups.images.disk_type(offering, shape),
            has_fast_network=bool(size and size.has_fast_network),
        )

    def _deploy(
        self, batch: Batch, path: str, wanted: Sequence[str]
    ) -> tuple[int, VMProviderError | None]:
        """How many VMs it has, and why not more. Azure refuses all that a quota cannot all hold."""
        size = self._lookups.catalog.known(batch.request.offering.machine_type)
        cores = size.quota_cpus if size else batch.request.offering.cpus
        count, shortfall = len(wanted), None
        while True:
            try:
                return retrying(lambda: self._send(batch, path, wanted[:count])), shortfall  # noqa: B023
            except QuotaError as error:
                error.zone_prefix = batch.placement.location
                room = (errors.quota_room(error) or 0) // cores
                if not 0 < room < count:
                    raise
                count, shortfall = room, error

    def _send(self, batch: Batch, path: str, vm_names: Sequence[str]) -> int:
        if earlier := self._api.find(path):
            return int(names.tags_of(earlier)[COUNT_TAG])
        try:
            self._api.attempt("PUT", path, batch.deployment(vm_names))
        except ConfigurationError as error:
            if errors.refusal_of(error).code == "DeploymentActive":  # an earlier try came late
                raise TransientError(error.cause) from error
            raise
        return len(vm_names)

    def _await_hosts(
        self, batch: Batch, deployments: dict[str, Sequence[str]]
    ) -> tuple[list[VM], VMProviderError | None]:
        """The VMs that have a host. Those that failed are deleted first, to free their names."""
        group, cluster_id = batch.placement.group, batch.request.cluster.id
        wanted = [name for some in deployments.values() for name in some]
        deadline, pause = time.monotonic() + _WAIT_SECONDS, pauses(0.25, 4)
        outcomes: dict[str, VMProviderError | None] = {}
        while True:
            found = {vm.name: vm for vm in compute.list_vms(self._api, group, cluster_id, wanted)}
            placed = {name for name, vm in found.items() if vm.state is VMState.RUNNING}
            failures = {name: e for name, e in outcomes.items() if e and name not in placed}
            if failed := [found[name] for name in failures.keys() & found.keys()]:
                compute.delete(self._api, [vm for vm in failed if vm.state is not VMState.DELETING])
            elif placed | outcomes.keys() >= set(wanted):
                break
            if time.monotonic() > deadline:
                raise TransientError("Azure is still finding hosts for the VMs.", "Keep waiting.")
            if unknown := set(wanted) - placed - outcomes.keys():
                for some in in_parallel(lambda each: self._outcomes(*each), deployments.items()):
                    outcomes |= some
            if failed or not unknown <= outcomes.keys():
                time.sleep(next(pause))
        if failures:
            compute.sweep_parts(self._api, group, failures)
        vms = [found.get(name) or _unlisted(batch, name) for name in wanted if name not in failures]
        return vms, next(iter(failures.values()), None)

    def _outcomes(self, path: str, vm_names: Sequence[str]) -> dict[str, VMProviderError | None]:
        """For the VMs whose creation is over: why it failed, if it did."""
        deployment = self._api.find(path)
        found: dict[str, VMProviderError | None] = {}
        if deployment is None or names.state_of(deployment) in _OVER:
            is_fine = deployment and names.state_of(deployment) == "succeeded"
            why = (deployment or {}).get("properties", {}).get("error")
            found = dict.fromkeys(vm_names, None if is_fine else _final({"error": why}))
        for operation in self._api.existing(f"{path}/operations"):
            target, state = operation["properties"].get("targetResource"), names.state_of(operation)
            if target and target["resourceType"].lower() == names.VMS.lower() and state in _OVER:
                message = operation["properties"].get("statusMessage") or {}
                found[target["resourceName"]] = None if state == "succeeded" else _final(message)
        return found


def _final(message: names.Json) -> VMProviderError:
    """A passing fault in a finished deployment is no reason to send the same one again."""
    if not message.get("error"):
        return CapacityError("Azure gave up creating the VM.", "Try again later.")
    error = errors.translate(400, message)
    return CapacityError(error.cause, error.remedy) if isinstance(error, TransientError) else error


def _unlisted(batch: Batch, name: str) -> VM:
    offering = batch.request.offering
    return VM(
        names.path(batch.placement.group, names.VMS, name).lower(),
        name,
        names.tags_of({"tags": batch.tags(name)}),
        offering.zone,
        offering.machine_type,
        VMState.PENDING,
        time.time(),
        offering.spot,
    )
