"""Flex-start VMs, which wait in Google's queue for capacity. Only ``insert`` can ask for that."""

from __future__ import annotations

import math
import time
import uuid
from dataclasses import replace

from dask_vmprovider.errors import CapacityError, TransientError, VMProviderError
from dask_vmprovider.gcp import launch, names
from dask_vmprovider.gcp.api import Api, Json, locate
from dask_vmprovider.gcp.compute import Inventory
from dask_vmprovider.gcp.errors import AlreadyExistsError
from dask_vmprovider.model import LaunchRequest, VMState
from dask_vmprovider.provider import Launched

_VERDICT_SECONDS = 1.0
"""An operation lasts as long as the wait, but a refusal ends it at once."""


def launch_queued(api: Api, inventory: Inventory, request: LaunchRequest, bulk: Json) -> Launched:
    zone = request.offering.zone
    inventory.expect(request.cluster.id, zone, is_scheduler=False)
    instance = _instance(request, bulk["instanceProperties"], api.project)
    requests = [
        api.request(
            "instances.insert",
            zone=zone,
            requestId=str(uuid.uuid5(uuid.UUID(request.token), name)),
            body={**instance, "name": name},
        )
        for name in request.names
    ]
    replies = dict(zip(request.names, api.batch(requests), strict=True))
    failures = {name: r for name, r in replies.items() if isinstance(r, VMProviderError)}
    for failure in failures.values():
        # The launch is sent again under the same ids, which finds those that were accepted.
        if isinstance(failure, TransientError):
            raise failure
    operations = {name: locate(r)[1] for name, r in replies.items() if isinstance(r, dict)}
    time.sleep(_VERDICT_SECONDS if operations else 0)
    looks = [api.request("zoneOperations.get", **where) for where in operations.values()]
    for name, look in zip(operations, api.batch(looks), strict=True):
        if isinstance(look, dict) and (error := api.failure(look)):
            failures[name] = error
    failures = {
        n: error for n, error in failures.items() if not isinstance(error, AlreadyExistsError)
    }
    made = [name for name in request.names if name not in failures]
    shortfall = next(iter(failures.values()), None)
    if isinstance(shortfall, TransientError):  # the same ids would only bring it back
        shortfall = CapacityError(shortfall.cause, "Call scale() to try again.")
    if shortfall and not made:
        raise shortfall
    vms = launch.describe(inventory, request, made)
    # One that is not listed yet may be waiting too.
    return Launched(
        [replace(vm, queued=vm.state is VMState.PENDING) for vm in vms],
        shortfall,
    )


def _instance(request: LaunchRequest, properties: Json, project: str) -> Json:
    """Where a bulk insert takes bare names, this takes paths."""
    zone = request.offering.zone
    wait = request.group.shape.queue_timeout
    assert wait

    def path(collection: str, name: str) -> str:
        return f"zones/{zone}/{collection}/{names.last(name)}"

    def disk(given: Json) -> Json:
        if kind := given.get("initializeParams", {}).get("diskType"):
            params = {**given["initializeParams"], "diskType": path("diskTypes", kind)}
            return {**given, "initializeParams": params}
        return given

    instance = {
        **properties,
        "machineType": path("machineTypes", properties["machineType"]),
        "disks": [disk(each) for each in properties["disks"]],
        "guestAccelerators": [
            {**each, "acceleratorType": path("acceleratorTypes", each["acceleratorType"])}
            for each in properties.get("guestAccelerators", ())
        ],
        "resourcePolicies": [
            f"projects/{project}/regions/{names.region_of(zone)}/resourcePolicies/{name}"
            for name in properties.get("resourcePolicies", ())
        ],
        "params": {"requestValidForDuration": {"seconds": str(math.ceil(wait))}},
    }
    if tags := instance.pop("resourceManagerTags", None):
        instance["params"]["resourceManagerTags"] = tags
    return instance
