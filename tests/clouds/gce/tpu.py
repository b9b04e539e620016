"""The TPU API. Each host of a node is a machine, which Compute Engine does not list."""

import re
import time
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace

from dask_vmprovider.gcp.tpu.release import release
from tests.clouds.base import Machine
from tests.clouds.gce import errors, listing, properties, script
from tests.clouds.gce.auth import DEFAULT_ACCOUNT
from tests.clouds.gce.catalog import region_of
from tests.clouds.gce.errors import Status
from tests.clouds.gce.networks import NAME
from tests.clouds.web import Server

TYPES = {
    "v2-8": (1, 4),
    "v5litepod-1": (1, 1),
    "v5litepod-4": (1, 4),
    "v5litepod-8": (1, 8),
    "v5litepod-16": (4, 4),
    "v5p-8": (1, 4),
    "v5p-16": (2, 4),
}
"""Hosts, and chips on each."""
ZONES = ("us-central1-a", "us-central1-b", "europe-west4-b")
RUNTIMES = ("tpu-ubuntu2204-base", "v2-alpha-tpuv5-lite", "v2-alpha-tpuv5", "v2-alpha-tpuv6e")


@dataclass(eq=False, kw_only=True)
class Host(Machine):
    node: "Node" = field(repr=False)
    name: str
    number: str
    tags: set
    subnet: dict
    properties: SimpleNamespace = field(repr=False)
    was_stopped: bool = False


@dataclass(eq=False)
class Node:
    path: str
    body: dict = field(repr=False)
    subnet: dict
    spot: bool
    request: str = ""
    """The path of the queued resource that it belongs to."""
    created: float = field(default_factory=time.time)
    expires: float | None = None
    hosts: list = field(default_factory=list)
    """Empty while it waits in the queue."""
    ready_at: float = 0
    gone_at: float | None = None
    preempted: bool = False

    @property
    def zone(self):
        return self.path.split("/")[3]

    @property
    def exists(self):
        return self.gone_at is None or time.time() < self.gone_at

    @property
    def state(self):
        """A host that has powered off changes nothing."""
        if self.gone_at:
            return "DELETING"
        if self.preempted:
            return "PREEMPTED"
        return "READY" if time.time() >= self.ready_at else "CREATING"

    @property
    def request_state(self):
        if self.hosts or self.gone_at:
            names = {"READY": "ACTIVE", "CREATING": "PROVISIONING", "PREEMPTED": "SUSPENDED"}
            return names.get(self.state, self.state)
        return "FAILED" if self.expires and time.time() > self.expires else "WAITING_FOR_RESOURCES"

    def describe(self):
        endpoints = [
            {"ipAddress": host.private_address}
            | ({"accessConfig": {"externalIp": host.public_address}} if host.public_address else {})
            for host in self.hosts
        ]
        return {
            **self.body,
            "name": self.path,
            "state": self.state,
            "createTime": listing.timestamp(self.hosts[0].created),
            **({} if self.state == "CREATING" else {"networkEndpoints": endpoints}),
            **({"queuedResource": self.request} if self.request else {}),
        }

    def describe_request(self):
        state = {"state": self.request_state}
        if state["state"] == "FAILED":
            state["failedData"] = {"error": {"code": 4, "message": "The request has expired."}}
        return {
            "name": self.request,
            "createTime": listing.timestamp(self.created),
            "state": state,
            "tpu": {"nodeSpec": [{"node": self.body}]},
            **({"spot": {}} if self.spot else {}),
        }


class Tpus:
    def __init__(self, cloud):
        self.cloud = cloud
        self.has_wildcard = True
        """Whether the location "-" lists every zone, which Google does not promise."""
        self.runtimes = set(RUNTIMES)
        self.refusals = {}
        """By zone, the gRPC code and the message with which a creation's operation fails."""
        self._nodes = []
        self._operations = {}
        handlers = {
            "acceleratorTypes.get": lambda query: _look_up(query, TYPES),
            "runtimeVersions.get": lambda query: _look_up(query, self.runtimes),
            "nodes.create": self._create,
            "nodes.list": lambda query: self._list(query, "nodes"),
            "nodes.delete": self._delete,
            "queuedResources.create": self._enqueue,
            "queuedResources.list": lambda query: self._list(query, "queuedResources"),
            "queuedResources.delete": self._delete,
            "operations.get": self._get_operation,
        }
        self.handlers = {f"tpu:projects.locations.{name}": f for name, f in handlers.items()}

    @property
    def nodes(self):
        """Those that are billed or waiting, or must still be deleted."""
        return [node for node in self._nodes if not node.gone_at]

    def preempt(self, node):
        node.preempted = True
        for host in node.hosts:
            self.cloud.stop(host)

    def unit_ended(self, host):
        """Stands in for systemd, which runs the unit's ExecStopPost before it powers off."""
        if "release.conf" in host.user_data:
            metadata = Server(lambda request: self.cloud.metadata(host, request))
            release(self.cloud.guest_environ(metadata.address))
            metadata.close()

    def _read(self, query, name, body, spot):
        _check_zone(query["parent"])
        path = f"{query['parent']}/nodes/{name}"
        if not NAME.fullmatch(name) or not all(map(NAME.fullmatch, body.get("tags", ()))):
            raise Status("INVALID_ARGUMENT", "A name or a tag is not valid.")
        if (
            body.get("acceleratorType") not in TYPES
            or body.get("runtimeVersion") not in self.runtimes
        ):
            raise Status("INVALID_ARGUMENT", "Unknown accelerator type or runtime version.")
        if any(node.path == path and node.exists for node in self._nodes):
            raise Status("ALREADY_EXISTS", f"Resource '{path}' already exists")
        email = body.get("serviceAccount", {}).get("email", DEFAULT_ACCOUNT)
        if email == "default" or not self.cloud.iam.may_attach(query.caller, email):
            raise Status("PERMISSION_DENIED", f"iam.serviceAccounts.actAs is denied on {email}")
        try:
            properties.check_labels(body.get("labels", {}), "labels")
            region = region_of(path.split("/")[3])
            subnet = self.cloud.networks.subnet_for(body.get("networkConfig", {}), region, "node")
        except errors.Refusal as refusal:
            raise Status("INVALID_ARGUMENT", str(refusal)) from None
        return Node(path, body, subnet, spot)

    def _create(self, query):
        spot = query.body.get("schedulingConfig", {}).get("spot", False)
        node = self._read(query, query.get("nodeId", ""), query.body, spot)
        fault = self.cloud.take_fault(("stockout", "quota"), query.operation, "launch")
        if fault == "quota":
            raise Status("RESOURCE_EXHAUSTED", "Quota limit 'TPUPerProjectPerZone' was exceeded.")
        if node.zone in self.refusals:
            code, message = self.refusals[node.zone]
            return self._operation(node, {"error": {"code": code, "message": message}})
        if fault or not self._provision(node):
            message = f'There is no more capacity in the zone "{node.zone}".'
            return self._operation(node, {"error": {"code": 8, "message": message}})
        self._nodes.append(node)
        return self._operation(node)

    def _enqueue(self, query):
        (spec,) = query.body["tpu"]["nodeSpec"]
        if spec.get("parent") != query["parent"] or "schedulingConfig" in spec["node"]:
            raise Status("INVALID_ARGUMENT", "A node's parent and tier are its request's.")
        node = self._read(query, spec.get("nodeId", ""), spec["node"], "spot" in query.body)
        node.request = f"{query['parent']}/queuedResources/{query['queuedResourceId']}"
        if wait := query.body.get("queueingPolicy", {}).get("validUntilDuration"):
            if not re.fullmatch(r"\d+(\.\d+)?s", wait):
                raise Status("INVALID_ARGUMENT", f"Illegal duration format: {wait}")
            node.expires = time.time() + float(wait[:-1]) * self.cloud.run_duration_scale
        self._nodes.append(node)
        return self._operation(node)

    def _provision(self, node):
        cloud, body = self.cloud, node.body
        count, chips = TYPES[body["acceleratorType"]]
        if cloud.room_for(node.zone, body["acceleratorType"], node.spot) < count:
            return False
        node.ready_at = time.time() + cloud.operation_seconds
        account = body.get("serviceAccount", {})
        scopes = account.get("scope") or ["https://www.googleapis.com/auth/cloud-platform"]
        metadata = body.get("metadata", {})
        for number in range(count):
            values = {**metadata, "agent-worker-number": str(number)}
            host = Host(
                id=f"{node.path.rpartition('/')[2]}-w-{number}",
                zone=node.zone,
                machine_type=body["acceleratorType"],
                labels=dict(body.get("labels", {})),
                user_data=script.as_cloud_config(metadata.get("startup-script", "")),
                spot=node.spot,
                node=node,
                name=f"t1v-n-{uuid.uuid5(uuid.NAMESPACE_URL, node.path).hex[:8]}-w-{number}",
                number=cloud.operations.new_id(),
                tags=set(body.get("tags", ())),
                subnet=node.subnet,
                properties=SimpleNamespace(
                    body={
                        "metadata": {"items": [{"key": k, "value": v} for k, v in values.items()]}
                    },
                    account={"email": account.get("email", "default"), "scopes": scopes},
                    chips=chips,
                ),
            )
            node.hosts.append(host)
            cloud.create(host, body.get("networkConfig", {}).get("enableExternalIps"))
        return True

    def _list(self, query, kind):
        if not query["parent"].endswith("/-"):
            _check_zone(query["parent"])
        elif not self.has_wildcard:
            raise Status("INVALID_ARGUMENT", "The location is not valid.")
        for node in self._nodes:
            if node.request_state == "WAITING_FOR_RESOURCES":
                self._provision(node)
        zone = query["parent"].rpartition("/")[2]
        here = [node for node in self._nodes if node.exists and zone in ("-", node.zone)]
        if kind == "nodes":
            found = [n.describe() for n in here if n.hosts and not (n.request and n.preempted)]
        else:
            found = [node.describe_request() for node in here if node.request]
        dead = sorted(each for each in self.cloud.dead_zones & {*ZONES} if zone in ("-", each))
        found = [each for each in found if each["name"].split("/")[3] not in dead]
        return listing.paged(self.cloud, query, kind, found) | (
            {"unreachable": dead} if dead else {}
        )

    def _delete(self, query):
        name = query["name"]
        node = next((n for n in self._nodes if n.exists and name in (n.path, n.request)), None)
        if not node:
            raise Status("NOT_FOUND", f"Resource '{name}' was not found")
        if node.gone_at:
            raise Status("ABORTED", "Unable to queue the operation: another is in progress.")
        if node.request and name == node.path:
            raise NotImplementedError("deleting a node from under its queued resource")
        state = node.request_state
        is_at_rest = state in ("FAILED", "SUSPENDED", "WAITING_FOR_RESOURCES")
        if node.request and (state == "PROVISIONING" or not (is_at_rest or query.get("force"))):
            raise Status("FAILED_PRECONDITION", f"Deletion is not supported when state is {state}")
        node.gone_at = time.time() + self.cloud.deletion_seconds
        for host in node.hosts:
            self.cloud.destroy(host)
        return self._operation(node)

    def _operation(self, node, outcome=None):
        name = f"{node.path.partition('/nodes/')[0]}/operations/operation-{uuid.uuid4()}"
        self._operations[name] = time.time() + self.cloud.operation_seconds, outcome or {}
        return {"name": name}

    def _get_operation(self, query):
        if query["name"] not in self._operations:
            raise Status("NOT_FOUND", f"Resource '{query['name']}' was not found")
        done_at, outcome = self._operations[query["name"]]
        return {
            "name": query["name"],
            **({"done": True, **outcome} if time.time() > done_at else {}),
        }


def _check_zone(path):
    if (zone := path.split("/")[3]) not in ZONES:
        raise Status(
            "PERMISSION_DENIED", f"Location {zone} is not found or access is unauthorized."
        )


def _look_up(query, known):
    _check_zone(query["name"])
    if query["name"].rpartition("/")[2] not in known:
        raise Status("NOT_FOUND", f"Resource '{query['name']}' was not found")
    return {"name": query["name"]}
