"""VMs and their boot disks."""

import re
import time
import uuid
import zlib

from tests.clouds.faults import LAUNCH
from tests.clouds.gce import errors, listing, properties
from tests.clouds.gce.catalog import SPOT_ONLY, region_of
from tests.clouds.gce.networks import NAME
from tests.clouds.gce.records import Disk, Instance


class Instances:
    def __init__(self, cloud):
        self.cloud = cloud
        self.by_path = {}
        self.disks = {}
        self._bulk_operations = []
        self.handlers = {
            "instances.insert": self._insert,
            "instances.bulkInsert": self._bulk_insert,
            "instances.get": lambda query: self.find(query).describe(),
            "instances.list": lambda query: self._list(query, "instance", self._known()),
            "instances.aggregatedList": lambda query: self._list(query, "instance", self._known()),
            "instances.delete": self._delete,
            "instances.getSerialPortOutput": self._serial_output,
            "disks.get": lambda query: self._find_disk(query).describe(),
            "disks.list": lambda query: self._list(query, "disk", self.existing_disks()),
            "disks.aggregatedList": lambda query: self._list(query, "disk", self.existing_disks()),
            "disks.delete": self._delete_disk,
        }

    def existing_disks(self):
        return [disk for disk in self.disks.values() if disk.exists]

    def add_disk(self, name, zone, labels):
        """A disk that no VM uses."""
        path = f"projects/{self.cloud.project}/zones/{zone}/disks/{name}"
        self.disks[path] = Disk(path, {"type": "pd-balanced", "sizeGb": "10", "labels": labels})

    def terminate(self, instance):
        """What the cloud does to a VM when it is preempted, or its time is up."""
        if instance.state == "running":
            deletes = instance.scheduling.get("instanceTerminationAction") == "DELETE"
            (self.cloud.destroy if deletes else self.cloud.stop)(instance)

    def limit_run(self, instances):
        """Start the clock of maxRunDuration, which a stop clears."""
        runs = [(each, len(each.stops)) for each in instances]
        if runs and (limit := instances[0].scheduling.get("maxRunDuration")):
            self.cloud.later(
                limit["seconds"] * self.cloud.run_duration_scale,
                lambda: [self.terminate(each) for each, stops in runs if len(each.stops) == stops],
            )

    def _is_known(self, instance):
        lagging = time.time() < instance.created + self.cloud.listing_lag
        return instance.state != "deleted" and not lagging

    def _known(self):
        return filter(self._is_known, self.by_path.values())

    def _is_taken(self, path):
        return path in self.by_path and self.by_path[path].state != "deleted"

    def find(self, query):
        path = _path(query, query["instance"])
        if path not in self.by_path or not self._is_known(self.by_path[path]):
            raise errors.not_found(path)
        return self.by_path[path]

    def _find_disk(self, query):
        path = _path(query, query["disk"], "disks")
        if path not in self.disks or not self.disks[path].exists:
            raise errors.not_found(path)
        return self.disks[path]

    def _list(self, query, kind, things):
        zone = f"zones/{query['zone']}/" if query.get("zone") else ""
        folder = f"projects/{query['project']}/{zone}"
        found = (each.describe() for each in things if each.path.startswith(folder))
        return (listing.listed if zone else listing.aggregated)(self.cloud, query, kind, found)

    def _insert(self, query):
        if query.get("sourceInstanceTemplate") or query.get("sourceMachineImage"):
            raise NotImplementedError("templates and machine images")
        if "name" not in query.body:
            raise errors.required("resource.name")
        wanted = self._read(query, query.body, bulk=False)
        name = query.body["name"]
        if self._is_taken(_path(query, name)):
            raise errors.already_exists(_path(query, name))
        if wait := query.body.get("params", {}).get("requestValidForDuration"):
            if not (wanted.is_flex and 90 <= wait.get("seconds", 0) <= 7200):
                why = "It is for flex-start VMs, and must be from 90 seconds to two hours."
                raise errors.invalid("resource.params.requestValidForDuration", wait, why)
            instance = self._record(query, wanted, name)
            instance.state = "queued"
            operation = self.cloud.operations.start(query, "insert", instance.path)
            self.cloud.scarcity.enqueue(instance, operation, wait["seconds"])
            return operation
        failures = self._failures(query, wanted, [name])
        if not failures:
            self._create(query, wanted, [name])
        return self.cloud.operations.start(
            query, "insert", _path(query, name), [*failures.values()]
        )

    def _bulk_insert(self, query):
        body, operations = query.body, self.cloud.operations
        if {"sourceInstanceTemplate", "locationPolicy", "instanceFlexibilityPolicy"} & {*body}:
            raise NotImplementedError("templates and policies")
        names = self._bulk_names(query)
        least = body.get("minCount", len(names))
        if not 1 <= least <= len(names):
            raise errors.invalid("resource.minCount", least, "Must be from 1 to count.")
        wanted = self._read(query, body.get("instanceProperties", {}), bulk=True)
        self._bulk_operations = [each for each in self._bulk_operations if not each.done]
        if len(self._bulk_operations) >= 10:
            raise errors.throttled("Concurrent bulk insert operations")
        for path in filter(self._is_taken, (_path(query, name) for name in names)):
            raise errors.already_exists(path)
        failures = self._failures(query, wanted, names)
        made = [name for name in names if name not in failures]
        causes = []
        if len(made) < least:
            message = f"Requested minimum count of {least} VMs could not be created."
            causes = [errors.failure(503, "VM_MIN_COUNT_NOT_REACHED", message)]
            if not self.cloud.hides_launch_causes:
                causes += {each[1]["code"]: each for each in failures.values()}.values()
        else:
            self._create(query, wanted, made)
        group = {"operationGroupId": str(uuid.uuid4())}
        for name in names:
            failed = [failures[name]] if name in failures else []
            operations.start(query, "insert", _path(query, name), failed, **group)
        target = f"projects/{query['project']}"
        operation = operations.start(query, "bulkInsert", target, causes, **group)
        counts = {
            "targetVmCount": len(names),
            "createdVmCount": len(made),
            "failedToCreateVmCount": len(failures),
            "deletedVmCount": len(made) if causes else 0,
        }
        status = {"status": "DONE", **{key: count for key, count in counts.items() if count}}
        operation.outcome["instancesBulkInsertOperationMetadata"] = {
            "perLocationStatus": {f"zones/{query['zone']}": status}
        }
        self._bulk_operations.append(operation)
        return operation

    def _bulk_names(self, query):
        names = list(query.body.get("perInstanceProperties", ()))
        count = query.body.get("count", len(names))
        if not 1 <= count <= 5000 or (names and count != len(names)):
            raise errors.invalid("resource.count", count)
        if not names:
            pattern = query.body.get("namePattern", "")
            if not (parts := re.fullmatch(r"([^#]+)(#{1,18})([^#]*)", pattern)):
                raise errors.invalid("resource.namePattern", pattern)
            head, digits, tail = parts.groups()
            taken = (re.fullmatch(rf"{head}(\d+){tail}", vm.name) for vm in self.cloud.vms)
            last = max((int(match[1]) for match in taken if match), default=0)
            names = [f"{head}{last + n + 1:0{len(digits)}}{tail}" for n in range(count)]
        for name in names:
            if not NAME.fullmatch(name):
                raise errors.invalid("resource.perInstanceProperties", name)
        return names

    def _read(self, query, body, bulk):
        wanted = properties.read(self.cloud, body, query["zone"], bulk)
        needs = {
            "disks.create": True,
            "disks.setLabels": "labels" in wanted.disk,
            "images.useReadOnly": True,
            "resourcePolicies.use": body.get("resourcePolicies"),
            "subnetworks.use": True,
            "subnetworks.useExternalIp": wanted.public,
            "instances.setMetadata": body.get("metadata"),
            "instances.setLabels": body.get("labels"),
            "instances.setTags": body.get("tags"),
            "instances.setServiceAccount": wanted.account,
        }
        for permission in filter(needs.get, needs):
            self.cloud.iam.require(
                query.caller, f"compute.{permission}", f"projects/{query['project']}"
            )
        return wanted

    def _failures(self, query, wanted, names):
        """Why each VM that will not be made is not."""
        cloud, zone, region = self.cloud, query["zone"], region_of(query["zone"])
        if wanted.account and not cloud.iam.may_attach(
            query.caller, email := wanted.account.get("email")
        ):
            message = (
                f"The user does not have access to service account '{email}'. Ask a project "
                "owner to grant you the iam.serviceAccountUser role on the service account"
            )
            denied = errors.failure(400, "SERVICE_ACCOUNT_ACCESS_DENIED", message)
            return dict.fromkeys(names, denied)
        if cloud.launch_failures:
            return dict.fromkeys(names, errors.failure(*cloud.launch_failures.pop(0)))
        fault = cloud.take_fault(LAUNCH, query.operation, "launch")
        allowed, over_quota = cloud.quota_checks.room_for(wanted, region)
        if fault == "quota":
            allowed, over_quota = 0, errors.over_quota(0, region)
        room = cloud.room_for(zone, wanted.machine_type["name"], wanted.spot)
        if wanted.machine_type["name"] in SPOT_ONLY and not (wanted.spot or wanted.is_flex):
            room = 0
        if (reserved := cloud.scarcity.reserved_room(zone, wanted)) is not None:
            allowed, room = len(names), reserved
        failures = {}
        # Which VMs of a batch are made is anyone's guess.
        for number, name in enumerate(sorted(names, key=lambda name: zlib.crc32(name.encode()))):
            count = number + 1 - len(failures)
            if count > allowed:
                failures[name] = over_quota
            elif fault == "stockout" or count > room:
                failures[name] = errors.stockout(query["project"], zone)
            elif fault == "dies-at-birth" and not number:
                message = "Instance failed to start due to preemption."
                lost = errors.failure(400, "UNSUPPORTED_OPERATION", message)
                failures[name] = lost if wanted.spot else errors.internal_failure()
        return failures

    def _create(self, query, wanted, names):
        made = [self._record(query, wanted, name) for name in names]
        for instance in made:
            self.cloud.create(instance, wanted.public)
        self.limit_run(made)

    def _record(self, query, wanted, name):
        instance = Instance(
            id=name,
            zone=query["zone"],
            machine_type=wanted.machine_type["name"],
            labels=dict(wanted.body.get("labels", {})),
            user_data=wanted.user_data,
            spot=wanted.spot,
            path=_path(query, name),
            number=self.cloud.operations.new_id(),
            properties=wanted,
            ready_at=time.time() + self.cloud.operation_seconds,
        )
        self.by_path[instance.path] = instance
        path = _path(query, name, "disks")
        if path not in self.disks or not self.disks[path].exists:  # else it is reused
            self.disks[path] = Disk(path, wanted.disk)
        self.disks[path].instance = instance
        self.disks[path].auto_delete = wanted.body["disks"][0].get("autoDelete", False)
        return instance

    def _delete(self, query):
        cloud, instance = self.cloud, self.find(query)
        if instance.state == "deleting" or instance.status == "PROVISIONING":
            raise errors.not_ready(instance.path)
        if instance.properties.body.get("deletionProtection"):
            why = "Resource cannot be deleted if it's protected against deletion."
            raise errors.invalid("resource.deletionProtection", "true", why)
        if cloud.failing_deletions:
            cloud.failing_deletions -= 1
            return cloud.operations.start(
                query, "delete", instance.path, [errors.internal_failure()]
            )
        if instance.state == "queued":
            instance.state = "deleted"
            return cloud.operations.start(query, "delete", instance.path)
        cloud.destroy(instance)
        seconds = instance.gone_at - time.time()
        return cloud.operations.start(query, "delete", instance.path, seconds=seconds)

    def _delete_disk(self, query):
        disk = self._find_disk(query)
        if disk.attached:
            message = f"The disk '{disk.path}' is already being used by '{disk.instance.path}'"
            raise errors.Refusal(400, "resourceInUseByAnotherResource", message)
        del self.disks[disk.path]
        return self.cloud.operations.start(query, "delete", disk.path)

    def _serial_output(self, query):
        instance = self.find(query)
        if instance.status != "RUNNING":
            raise errors.not_ready(instance.path)
        output = self.cloud.console(instance).encode() if query.get("port", 1) == 1 else b""
        contents = output[query.get("start", 0) :][-(1 << 20) :]
        return {
            "kind": "compute#serialPortOutput",
            "contents": contents.decode(errors="replace"),
            "start": str(len(output) - len(contents)),
            "next": str(len(output)),
        }


def _path(query, name, collection="instances"):
    return f"projects/{query['project']}/zones/{query['zone']}/{collection}/{name}"
