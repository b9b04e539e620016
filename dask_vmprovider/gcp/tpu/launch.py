"""Finding where a TPU type is sold, and creating slices of it."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Sequence

from dask_vmprovider.errors import (
    CapacityError,
    ImageError,
    MachineTypeError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.gcp import launch
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.errors import AlreadyExistsError, NotFoundError, from_status
from dask_vmprovider.gcp.network import Subnet
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM
from dask_vmprovider.gcp.request import startup_script
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.gcp.tpu.compute import NODES, REQUESTS, Slices, slice_id
from dask_vmprovider.gcp.tpu.release import SELF_KEY
from dask_vmprovider.model import VM, LaunchRequest, Offering, VMState
from dask_vmprovider.provider import Launched
from dask_vmprovider.retry import pauses

logger = logging.getLogger(__name__)
VERDICT_SECONDS = 60
"""Making a node takes minutes, but a refusal mostly comes sooner than this."""


def slice_offerings(api: Api, zones: Sequence[str], tpu_type: str) -> list[Offering]:
    each, found = tpu_catalog.describe(tpu_type), []
    refusals: list[VMProviderError] = []
    for zone in zones:
        name = f"projects/{api.project}/locations/{zone}/acceleratorTypes/{tpu_type}"
        try:
            api.call("tpu:projects.locations.acceleratorTypes.get", name=name)
        except (NotFoundError, PermissionDeniedError) as error:  # a zone with no TPUs is forbidden
            refusals.append(error)
        else:
            found.append(
                Offering(zone, tpu_type, "x86_64", each.cpus, each.memory, hosts=each.hosts)
            )
    if not found:
        if denied := [error for error in refusals if "tpu.acceleratortypes" in error.cause]:
            raise denied[0]
        raise MachineTypeError(
            f"There is no TPU type {tpu_type!r} in {', '.join(zones)}. {refusals[0].cause}",
            "Set zone to one of https://cloud.google.com/tpu/docs/regions-zones.",
        )
    return found


def find_runtime(api: Api, zone: str, tpu_type: str, named: str | None) -> str:
    candidates = (named,) if named else tpu_catalog.describe(tpu_type).runtimes
    for runtime in candidates:
        try:
            name = f"projects/{api.project}/locations/{zone}/runtimeVersions/{runtime}"
            api.call("tpu:projects.locations.runtimeVersions.get", name=name)
        except NotFoundError as error:
            missing = error
        else:
            return runtime
    raise ImageError(
        f"There is no TPU runtime {' or '.join(map(repr, candidates))}. {missing.cause}",
        f"Set tpu_runtime to one of `gcloud compute tpus tpu-vm versions list --zone {zone}`.",
    ) from missing


def node_body(
    request: LaunchRequest, options: GCPOptions, runtime: str, subnet: Subnet, tags: Sequence[str]
) -> Json:
    tpu_type = request.offering.machine_type
    script = startup_script(request.user_data, release=True)
    node: Json = {
        "acceleratorType": tpu_type,
        "runtimeVersion": runtime,
        "labels": {**options.instance_labels, **request.labels},
        "tags": list(tags),
        "metadata": {"startup-script": script, **options.ssh_metadata},
        "networkConfig": {
            "network": subnet.network,
            "subnetwork": subnet.path,
            "enableExternalIps": options.public_ip,
        },
    }
    if options.service_account:
        node["serviceAccount"] = {"scope": list(options.instance_scopes or [CLOUD_PLATFORM])}
        if options.service_account != "default":
            node["serviceAccount"]["email"] = options.service_account
    else:
        # Left out, it would be the project's default account with every scope.
        node["serviceAccount"] = {"scope": ["https://www.googleapis.com/auth/logging.write"]}
    return node


def launch_slices(api: Api, slices: Slices, request: LaunchRequest, node: Json) -> Launched:
    """There is no bulk call, and only its name keeps a node from being made twice."""
    offering = request.offering
    is_queued = "tpu_queue_timeout" in request.group.shape.extras
    slices.expect(request.cluster.id, offering.zone)
    operations: dict[str, Json] = {}
    error: VMProviderError | None = None
    for name in request.names:
        try:
            operations[name] = _create(api, request, name, node)
        except TransientError:
            raise
        except VMProviderError as refusal:
            error = refusal
            break
    for name, failure in _verdicts(api, operations).items():
        del operations[name]
        error = error or failure
    if error and not operations:
        raise error
    try:
        listed = {vm.name: vm for vm, _ in slices.in_zone(offering.zone)}
    except VMProviderError as blind:  # they exist, so the caller must hear of them
        logger.debug("New slices could not be listed: %s", blind)
        listed = {}
    made = [
        listed.get(name)
        or VM(
            id=slice_id(offering.zone, REQUESTS if is_queued else NODES, name),
            name=name,
            labels=request.labels,
            zone=offering.zone,
            machine_type=offering.machine_type,
            state=VMState.PENDING,
            created=time.time(),
            spot=offering.spot,
            queued=is_queued,
        )
        for name in operations
    ]
    return Launched(made, error)


def _create(api: Api, request: LaunchRequest, name: str, node: Json) -> Json:
    parent = f"projects/{api.project}/locations/{request.offering.zone}"
    wait = request.group.shape.extras.get("tpu_queue_timeout")
    own_path = f"{parent}/{REQUESTS}/{name}?force=true" if wait else f"{parent}/{NODES}/{name}"
    node = {**node, "metadata": {**node["metadata"], SELF_KEY: own_path}}
    if wait:
        # A request must not outlive its cluster, and start billing days later.
        seconds = math.ceil(min(wait, request.max_lifetime or wait))
        body = {
            "tpu": {"nodeSpec": [{"parent": parent, "nodeId": name, "node": node}]},
            "queueingPolicy": {"validUntilDuration": f"{seconds}s"},
            **({"spot": {}} if request.offering.spot else {}),
        }
        call = api.request(
            "tpu:projects.locations.queuedResources.create",
            parent=parent,
            queuedResourceId=name,
            requestId=str(uuid.uuid5(uuid.UUID(request.token), name)),
            body=body,
        )
    else:
        body = {**node, "schedulingConfig": {"spot": request.offering.spot}}
        method = "tpu:projects.locations.nodes.create"
        call = api.request(method, parent=parent, nodeId=name, body=body)
    try:
        return launch.create(api, call)
    except AlreadyExistsError:
        return {"done": True}


def _verdicts(api: Api, operations: dict[str, Json]) -> dict[str, VMProviderError]:
    """Why each slice that has failed by the deadline did."""
    deadline, pause = time.monotonic() + VERDICT_SECONDS, pauses(0.1, 5)
    latest = dict(operations)
    try:
        while time.monotonic() < deadline and not all(e.get("done") for e in latest.values()):
            time.sleep(next(pause))
            for name, each in latest.items():
                if not each.get("done"):
                    method = "tpu:projects.locations.operations.get"
                    latest[name] = api.call(method, name=each["name"], fields="name,done,error")
    except VMProviderError as error:  # the listings will show what became of them
        logger.debug("The making of slices could not be followed: %s", error)
    failures = {}
    for name, each in latest.items():
        if "error" in each:
            failure = from_status("tpu", each["error"], api.project)
            if isinstance(failure, TransientError):  # a stock-out can also end as INTERNAL
                failure = CapacityError(failure.cause, "List more zones, or try later.")
            failures[name] = failure
    return failures
