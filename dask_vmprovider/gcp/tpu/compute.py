"""Listing and deleting TPU slices: nodes, and the queued requests that become nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from dask_vmprovider.errors import (
    APIDisabledError,
    ConfigurationError,
    PermissionDeniedError,
    TransientError,
    VMProviderError,
)
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.outages import overlapping, partial_listing
from dask_vmprovider.model import CLUSTER_LABEL, VM, VMState
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)
NODES, REQUESTS = "nodes", "queuedResources"
EVERYWHERE = "-"
CLOSED_SECONDS = 600
"""For how long an API that is off or forbidden is not asked again."""
# The metadata, which holds the boot files, is left out.
_NODE = "acceleratorType,labels,tags,schedulingConfig"
_NODE_FIELDS = f"name,state,createTime,healthDescription,networkEndpoints,queuedResource,{_NODE}"
_REQUEST_FIELDS = f"name,state,createTime,spot,tpu/nodeSpec/node({_NODE})"
_STATES = {
    "READY": VMState.RUNNING,
    "DELETING": VMState.DELETING,
    **dict.fromkeys(("STOPPING", "STOPPED", "PREEMPTED", "TERMINATED"), VMState.STOPPED),
    **dict.fromkeys(("HIDING", "HIDDEN", "FAILED", "SUSPENDING", "SUSPENDED"), VMState.STOPPED),
}
_WAITING = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES")
_Tagged = list[tuple[VM, list[str]]]


def slice_id(zone: str, collection: str, name: str) -> str:
    """The end of the path to delete. A node that came from the queue goes by its request."""
    return f"{zone}/{collection}/{name}"


def _node_to_vm(node: Json) -> VM:
    zone, name = names.part(node["name"], "locations") or "", names.last(node["name"])
    endpoints = node.get("networkEndpoints") or [{}]
    hosts = tuple(each.get("ipAddress", "") for each in endpoints)
    hosts = hosts if all(hosts) else ()
    state = _STATES.get(node.get("state", ""), VMState.PENDING)
    created = node.get("createTime")
    why = f"{node.get('state')} {node.get('healthDescription', '')}".strip()
    return VM(
        id=slice_id(zone, REQUESTS if node.get("queuedResource") else NODES, name),
        name=name,
        labels=node.get("labels", {}),
        zone=zone,
        machine_type=node.get("acceleratorType", ""),
        state=state,
        created=datetime.fromisoformat(created).timestamp() if created else time.time(),
        spot=node.get("schedulingConfig", {}).get("spot", False),
        private_address=hosts[0] if hosts else None,
        public_address=endpoints[0].get("accessConfig", {}).get("externalIp"),
        reason=why if state is VMState.STOPPED else "",
        hosts=hosts if len(hosts) > 1 else (),
    )


def _wanted_node(request: Json) -> Json:
    return dict((request.get("tpu", {}).get("nodeSpec") or [{}])[0].get("node", {}))


def _request_to_vm(request: Json, node: VM | None) -> VM:
    status = request.get("state", {})
    state = status.get("state", "CREATING")
    if node and state != "DELETING":
        return dataclasses.replace(node, spot="spot" in request)
    said = status.get("failedData", {}).get("error", {}).get("message", "")
    described = {"name": request["name"], "createTime": request.get("createTime"), "state": state}
    vm = _node_to_vm(
        {**_wanted_node(request), **described, "queuedResource": True, "healthDescription": said}
    )
    return dataclasses.replace(vm, spot="spot" in request, queued=state in _WAITING)


class Slices:
    """A cluster that is known to have no slices costs no call to the TPU API."""

    def __init__(
        self, api: Api, places: Sequence[str], own_zones: Callable[[], Sequence[str]]
    ) -> None:
        self._api = api
        self._places = places
        self._own_zones = own_zones
        self._lock = threading.Lock()
        self._zones: dict[str, set[str]] = {}
        self._surveyed: set[str | None] = set()
        self._closed_until = 0.0

    def expect(self, cluster_id: str, zone: str) -> None:
        with self._lock:
            self._zones.setdefault(cluster_id, set()).add(zone)

    def trust(self, cluster_id: str) -> None:
        """Take it that the cluster has slices only where they are expected."""
        self._surveyed.add(cluster_id)

    def survey_next(self, cluster_id: str) -> None:
        self._surveyed.discard(cluster_id)

    def with_tags(self, cluster_id: str | None) -> tuple[_Tagged, set[str]]:
        """Also the zones that were left out, and may hold more."""
        with self._lock:
            zones = sorted(self._zones.get(cluster_id or "", ()))
        # Zones that matter are asked by name, since a survey passes over those that are down.
        listed = [each for zone in zones for each in self.in_zone(zone)]
        surveyed, missing = ([], set()) if cluster_id in self._surveyed else self._survey()
        listed += [each for each in surveyed or () if each[0].zone not in zones]
        found = [each for each in listed if cluster_id in (None, each[0].cluster_id)]
        near = overlapping(missing - {*zones}, self._places)
        if unsure := near if cluster_id else missing - near:
            logger.warning("TPU slices could not be looked for in %s.", ", ".join(sorted(unsure)))
        if not cluster_id:
            return found, near
        if surveyed is not None and not near:
            self.trust(cluster_id)
        for vm, _ in found:
            self.expect(cluster_id, vm.zone)
        return found, set()

    def in_zone(self, zone: str) -> _Tagged:
        """Those of all our clusters: the API has no filter."""
        found, missing = self._look(zone)
        if missing:
            raise partial_listing([zone])
        return found

    def _look(self, zone: str) -> tuple[_Tagged, set[str]]:
        missing: set[str] = set()

        def listed(method: str, collection: str, fields: str) -> Iterator[Json]:
            parent = f"projects/{self._api.project}/locations/{zone}"
            mask = f"nextPageToken,unreachable,{collection}({fields})"
            for page in self._api.pages(method, parent=parent, fields=mask):
                missing.update(map(names.last, page.get("unreachable", ())))
                yield from page.get(collection, ())

        found: dict[str, tuple[VM, list[str]]] = {}
        for node in listed("tpu:projects.locations.nodes.list", NODES, _NODE_FIELDS):
            vm = _node_to_vm(node)
            found[vm.id] = vm, node.get("tags", [])
        method = "tpu:projects.locations.queuedResources.list"
        for request in listed(method, REQUESTS, _REQUEST_FIELDS):
            key = _request_to_vm(request, None).id
            vm = _request_to_vm(request, found[key][0] if key in found else None)
            found[key] = vm, _wanted_node(request).get("tags", [])
        return [each for each in found.values() if CLUSTER_LABEL in each[0].labels], missing

    def delete(self, vms: Sequence[VM]) -> None:
        failed: dict[str, VMProviderError] = {}
        for vm in vms:
            name = f"projects/{self._api.project}/locations/{vm.id}"
            if f"/{REQUESTS}/" in vm.id:
                method = "tpu:projects.locations.queuedResources.delete"
                request = self._api.request(method, name=name, force=True)
            else:
                request = self._api.request("tpu:projects.locations.nodes.delete", name=name)
            try:
                with contextlib.suppress(NotFoundError):
                    retrying(functools.partial(self._api.send, request), attempts=3)
            except VMProviderError as error:
                failed[vm.id] = error
        # The hosts delete their node too, and the API refuses whoever comes second.
        for zone in {vm.zone for vm in vms if vm.id in failed}:
            staying = {vm.id for vm, _ in self.in_zone(zone) if vm.state is not VMState.DELETING}
            for vm in vms:
                if vm.zone == zone and vm.id not in staying:
                    failed.pop(vm.id, None)
        if failed:
            raise min(failed.values(), key=lambda error: isinstance(error, TransientError))

    def _survey(self) -> tuple[_Tagged | None, set[str]]:
        """None if the API is down, which must not keep anyone from Compute Engine's VMs."""
        if time.monotonic() < self._closed_until:
            return [], set()
        try:
            return self._look(EVERYWHERE)
        except (APIDisabledError, PermissionDeniedError) as error:
            logger.debug("TPU slices are not looked for: %s", error)
        except TransientError as error:
            logger.warning("TPU slices could not be looked for. %s", error.cause)
            return None, set()
        except ConfigurationError:  # the API does not document its wildcard
            return self._zone_by_zone()
        self._closed_until = time.monotonic() + CLOSED_SECONDS
        return [], set()

    def _zone_by_zone(self) -> tuple[_Tagged, set[str]]:
        found, missing = [], set()
        for zone in self._own_zones():
            try:
                found += self.in_zone(zone)
            except TransientError:
                missing.add(zone)
            except ConfigurationError:
                logger.debug("%s has no TPUs.", zone)
        return found, missing
