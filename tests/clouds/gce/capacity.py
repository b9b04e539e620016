"""Reservations, capacity advice, and the queue of flex-start VMs."""

import math
import time

from tests.clouds.gce import errors
from tests.clouds.gce.catalog import region_of

_KEY = "compute.googleapis.com/reservation-name"


class Capacity:
    def __init__(self, cloud):
        self.cloud = cloud
        self.reservations = {}
        """By zone and name."""
        self.scores = {}
        """By zone, machine type, or both in that order. By default 0.9."""
        self.queue = []
        """The flex-start VMs that wait, each with its operation and the end of its wait."""
        self.queue_scale = 1.0
        """Seconds that pass for each second of ``requestValidForDuration``."""
        self.handlers = {"reservations.get": self._get, "advice.capacity": self._advise}

    def reserve(self, name, zone, machine_type, count, must_be_named=True, **properties):
        machine = {"machineType": machine_type, **properties}
        self.reservations[zone, name] = {
            "name": name,
            "status": "READY",
            "specificReservationRequired": must_be_named,
            "specificReservation": {"count": str(count), "instanceProperties": machine},
        }

    def reserved_room(self, zone, wanted):
        """What the reservation that a VM names has left, or None if it names none."""
        affinity = wanted.body.get("reservationAffinity", {})
        if affinity.get("consumeReservationType") != "SPECIFIC_RESERVATION":
            return None
        found = self.reservations.get((zone, *affinity.get("values", ())))
        if affinity.get("key") != _KEY or not (found and found["specificReservationRequired"]):
            raise errors.invalid("resource.reservationAffinity", "", "No such reservation.")
        machine = found["specificReservation"]["instanceProperties"]
        reserved = machine["machineType"], len(machine.get("localSsds", ()))
        if wanted.spot or reserved != (wanted.machine_type["name"], wanted.attached_ssds):
            raise errors.invalid("resource.reservationAffinity", "", "The VM does not match it.")
        used = sum(
            vm.properties.body.get("reservationAffinity") == affinity for vm in self.cloud.vms
        )
        return int(found["specificReservation"]["count"]) - used

    def enqueue(self, instance, operation, seconds):
        operation.done_at = math.inf
        self.queue.append((instance, operation, time.time() + seconds * self.queue_scale))
        self.cloud.later(0.05, self._serve, self.queue[-1])

    def _serve(self, entry):
        cloud, (instance, operation, until) = self.cloud, entry
        with cloud.lock:
            if instance.state == "queued" and cloud.room_for(
                instance.zone, instance.machine_type, False
            ):
                instance.state, instance.ready_at = "running", time.time()
                cloud.create(instance, instance.properties.public)
                cloud.instances.limit_run([instance])
            elif instance.state == "queued" and time.time() < until:
                cloud.later(0.05, self._serve, entry)
                return
            else:
                instance.state = "deleted"
                status, why = errors.stockout(cloud.project, instance.zone)
                operation.outcome = {"error": {"errors": [why]}, "httpErrorStatusCode": status}
            operation.done_at = time.time()
            self.queue.remove(entry)

    def _get(self, query):
        zone, name = query["zone"], query["reservation"]
        if (zone, name) not in self.reservations:
            raise errors.not_found(f"projects/{query['project']}/zones/{zone}/reservations/{name}")
        return self.reservations[zone, name]

    def _advise(self, query):
        body = query.body
        for field in (
            "size",
            "instanceProperties",
            "instanceFlexibilityPolicy",
            "distributionPolicy",
        ):
            if not body.get(field):
                raise errors.required(f"resource.{field}")
        (selection,) = body["instanceFlexibilityPolicy"]["instanceSelections"].values()
        (name,) = selection["machineTypes"]
        (zone,) = (each["zone"].rpartition("/")[2] for each in body["distributionPolicy"]["zones"])
        if region_of(zone) != query["region"] or not self.cloud.catalog.machine_type(zone, name):
            raise errors.invalid("resource.distributionPolicy.zones", zone)
        known = (self.scores[key] for key in ((zone, name), zone, name) if key in self.scores)
        shard = {"zone": zone, "machineType": name, "instanceCount": body["size"]}
        return {
            "recommendations": [{"scores": {"obtainability": next(known, 0.9)}, "shards": [shard]}]
        }
