"""Sending a bulk insert, and finding out what came of it."""

from __future__ import annotations

import logging
import time
import uuid
from typing import Any

from dask_vmprovider.errors import (
    APIDisabledError,
    CapacityError,
    CredentialsError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.gcp import families, names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.compute import Inventory, vm_id
from dask_vmprovider.gcp.errors import FELL_SHORT
from dask_vmprovider.model import SCHEDULER, VM, LaunchRequest, VMState
from dask_vmprovider.provider import Launched
from dask_vmprovider.retry import pauses, retrying

logger = logging.getLogger(__name__)
ATTEMPTS = 3
_PART_FIELDS = "operationType,targetLink,status,error,httpErrorStatusCode"


def launch(api: Api, inventory: Inventory, request: LaunchRequest, body: Json) -> Launched:
    zone, machine_type = request.offering.zone, request.offering.machine_type
    if families.is_spot_only(machine_type) and not request.offering.spot:
        raise CapacityError(
            f"{machine_type} VMs are not sold on demand, so there is nothing to fall back on.",
            "List more zones, or try later.",
        )
    inventory.expect(request.cluster.id, zone, is_scheduler=request.group.name == SCHEDULER)
    request_id, pause = request.token, pauses()
    for _ in range(ATTEMPTS):
        operation = _send(api, zone, request_id, body)
        try:
            operation = api.finish(operation)
            made, error = _outcome(api, request, operation)
        except TransientError:
            raise
        except VMProviderError as blind:  # the VMs may well exist
            raise _unknown(blind) from blind
        if made or error is None:
            return Launched(describe(inventory, request, made), error)
        if not isinstance(error, TransientError):
            raise error
        # The same id would only bring back the same failure. Deriving the next from it keeps a
        # repeat of the whole request on the same trail.
        request_id = str(uuid.uuid5(uuid.UUID(request_id), "again"))
        time.sleep(next(pause))
    raise CapacityError(
        f"{ATTEMPTS} attempts to create {request.offering} failed. {error and error.cause}",
        "Try another zone or machine type, or try later.",
    ) from error


def _send(api: Api, zone: str, request_id: str, body: Json) -> Json:
    request = api.request("instances.bulkInsert", zone=zone, requestId=request_id, body=body)
    return create(api, request)


def create(api: Api, request: Any) -> Json:
    """Send a call that makes machines, and that is safe to repeat."""
    tries = 0

    def send() -> Json:
        nonlocal tries
        tries += 1
        return api.send(request)

    try:
        return retrying(send)
    except (CredentialsError, PermissionDeniedError, APIDisabledError) as error:
        if tries > 1:  # turned away at the door, which says nothing of the earlier tries
            raise _unknown(error) from error
        raise


def _unknown(error: VMProviderError) -> TransientError:
    return TransientError(f"The outcome of a launch is unknown. {error.cause}", error.remedy)


def _outcome(
    api: Api, request: LaunchRequest, operation: Json
) -> tuple[list[str], VMProviderError | None]:
    """The names of the VMs that were made, and why the others were not."""
    error = api.failure(operation)
    places = operation.get("instancesBulkInsertOperationMetadata", {}).get("perLocationStatus", {})
    count = sum(s.get("createdVmCount", 0) - s.get("deletedVmCount", 0) for s in places.values())
    if count == request.count:
        return request.names, None
    if error and not count:
        return [], _hidden_cause(api, request, operation) or error
    # Only the operations of the single VMs say which they are.
    parts = api.items("zoneOperations.list", _PART_FIELDS, **_parts_of(request, operation))
    results = {
        names.last(part["targetLink"]): api.failure(part)
        for part in parts
        if part["operationType"] == "insert" and part["status"] == "DONE"
    }
    made = [name for name in request.names if name in results and not results[name]]
    if len(made) < count or not results:
        raise TransientError(f"Operation {operation['name']} does not yet say which VMs it made.")
    if len(made) == request.count:
        return made, None
    causes = [each for each in (*results.values(), error) if each]
    unexplained = CapacityError(
        f"Compute Engine made only {len(made)} of {request.count} {request.offering}.",
        "List more zones or machine types.",
    )
    lasting = (each for each in causes if not isinstance(each, TransientError))
    return made, next(lasting, causes[0] if causes else unexplained)


def _parts_of(request: LaunchRequest, operation: Json) -> dict[str, str]:
    query = f'operationGroupId = "{operation.get("operationGroupId")}"'
    return {"zone": request.offering.zone, "filter": query}


def _hidden_cause(api: Api, request: LaunchRequest, operation: Json) -> VMProviderError | None:
    """Why no VM was made, where the bulk insert says only that it fell short."""
    if any(each.get("code") != FELL_SHORT for each in operation["error"]["errors"]):
        return None
    where = _parts_of(request, operation)
    try:
        # One page and one try: this filter is costly against the rate quota.
        page = api.send(
            api.request("zoneOperations.list", fields=f"items({_PART_FIELDS})", **where)
        )
    except VMProviderError as error:
        logger.debug("The operations of a failed launch could not be read: %s", error)
        return None
    parts = (part for part in page.get("items", ()) if part["operationType"] == "insert")
    causes = filter(None, map(api.failure, parts))
    return min(causes, key=lambda cause: isinstance(cause, TransientError), default=None)


def describe(inventory: Inventory, request: LaunchRequest, made: list[str]) -> list[VM]:
    offering = request.offering
    try:
        listed = inventory.named(request.cluster.id, offering.zone, made)
    except VMProviderError as error:  # they exist, so the caller must hear of them
        logger.debug("New VMs could not be listed: %s", error)
        listed = {}
    return [
        listed.get(name)
        or VM(
            id=vm_id(offering.zone, name),
            name=name,
            labels=request.labels,
            zone=offering.zone,
            machine_type=offering.machine_type,
            state=VMState.PENDING,
            created=time.time(),
            spot=offering.spot,
        )
        for name in made
    ]
