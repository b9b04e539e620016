"""The calls on instances, volumes and spot requests."""

import base64
import itertools
import time

from tests.clouds.ec2.catalog import TYPES
from tests.clouds.ec2.launch import check_restart, run_instances
from tests.clouds.ec2.listing import by_id, checked_tags, filtered, page, tag_list
from tests.clouds.ec2.wire import Refusal, invalid, require

_INSTANCE_FILTERS = {
    "instance-id": "InstanceId",
    "instance-state-name": "State.Name",
    "instance-type": "InstanceType",
    "instance-lifecycle": "InstanceLifecycle",
    "instance.group-id": "SecurityGroups.GroupId",
    "availability-zone": "Placement.AvailabilityZone",
    "client-token": "ClientToken",
    "private-ip-address": "PrivateIpAddress",
    "subnet-id": "SubnetId",
    "vpc-id": "VpcId",
}


class Compute:
    def __init__(self, cloud):
        self.cloud = cloud
        self._batches = {}
        self._refused = {}

    def _known(self):
        return {m.id: m for m in self.cloud.machines if self.cloud.knows(m.created)}

    def _find(self, ids):
        return by_id(self._known(), ids, "InvalidInstanceID.NotFound", "instance ID")

    def _reservation(self, reservation, instances):
        return {"ReservationId": reservation, "OwnerId": self.cloud.account, "Instances": instances}

    def RunInstances(self, arguments, may_encrypt):
        token = arguments.get("ClientToken")
        if token and not (token.isascii() and len(token) <= 64):
            raise invalid("Client token must be at most 64 ASCII characters")
        batch = None if arguments.get("DryRun") else self._batches.get(token)
        new = batch is None
        earlier = self._refused.get(token, arguments) if new else batch[0].arguments
        if earlier != arguments:
            words = "Arguments on this idempotent request are inconsistent with earlier ones."
            raise Refusal("IdempotentParameterMismatch", words)
        if new:
            batch = self._run(token, arguments, may_encrypt)
        elif any(m.state == "deleted" for m in batch):
            words = "The client token is that of an instance which has been terminated."
            raise Refusal("IdempotentInstanceTerminated", words)
        # Nothing promises that a reply is in the order of the launch index.
        return self._reservation(batch[0].reservation, [m.describe(new) for m in reversed(batch)])

    def _run(self, token, arguments, may_encrypt):
        try:
            batch = run_instances(self.cloud, arguments, may_encrypt)
        except Refusal as refusal:
            stockout = refusal.code == "InsufficientInstanceCapacity"
            looked_at = token and not arguments.get("DryRun") and refusal.status != 503
            if looked_at and (stockout or self.cloud.refusals_bind_tokens):
                self._refused[token] = arguments
            raise
        if token:
            self._batches[token] = batch
        return batch

    def DescribeInstances(self, arguments):
        ids = arguments.get("InstanceIds")
        machines = self._find(ids) if ids else self._known().values()
        described = [m.describe() | {"Reservation": m.reservation} for m in machines]
        found = filtered(described, arguments, _INSTANCE_FILTERS)
        reply = page(self.cloud, "Instances", found, arguments, "InstanceIds")
        batches = itertools.groupby(reply.pop("Instances"), lambda each: each["Reservation"])
        return reply | {"Reservations": [self._reservation(k, list(each)) for k, each in batches]}

    def DescribeInstanceAttribute(self, arguments):
        instance_id, attribute = require(arguments, "InstanceId", "Attribute")
        (machine,) = self._find([instance_id])
        name = attribute[0].upper() + attribute[1:]
        return {"InstanceId": machine.id, name: {"Value": machine.arguments.get(name)}}

    def TerminateInstances(self, arguments):
        (ids,) = require(arguments, "InstanceIds")
        if len(ids) > 1000:
            raise invalid("At most 1000 instance IDs may be given")
        machines = self._find(ids)
        if protected := [m for m in machines if m.protected or m.stop_protected]:
            # The call fails, yet takes effect in the zones that have no protected instance.
            for machine in machines:
                if machine.zone not in {each.zone for each in protected}:
                    self._end(machine, self.cloud.destroy)
            attribute = "disableApiTermination" if protected[0].protected else "disableApiStop"
            raise Refusal(
                "OperationNotPermitted",
                f"The instance '{protected[0].id}' may not be terminated. Modify its "
                f"'{attribute}' instance attribute and try again.",
            )
        self.cloud.spend("TerminateInstances/instances", len(ids))
        return {"TerminatingInstances": [self._end(m, self.cloud.destroy) for m in machines]}

    def StopInstances(self, arguments):
        machines = self._find(*require(arguments, "InstanceIds"))
        if any(machine.spot for machine in machines):
            raise Refusal("UnsupportedOperation", "A one-time Spot Instance cannot be stopped")
        self._require_states(machines, "running", "stopping", "stopped")
        for machine in machines:
            if machine.stop_protected:
                words = f"The instance '{machine.id}' may not be stopped."
                raise Refusal("OperationNotPermitted", words)
        for machine in machines:
            if machine.state == "running":
                machine.stopping_until = time.time() + self.cloud.stopping_seconds
        return {"StoppingInstances": [self._end(m, self.cloud.stop) for m in machines]}

    def StartInstances(self, arguments):
        machines = self._find(*require(arguments, "InstanceIds"))
        self._require_states(machines, "pending", "running", "stopped")
        check_restart(self.cloud, [m for m in machines if m.state == "stopped"])
        changes = [self._end(machine, self.cloud.start) for machine in machines]
        for machine in machines:
            machine.reason = ""
        return {"StartingInstances": changes}

    def _require_states(self, machines, *states):
        for machine in machines:
            if machine.api_state()["Name"] not in states:
                words = f"The instance '{machine.id}' is not in a state from which it can do that."
                raise Refusal("IncorrectInstanceState", words)

    def _end(self, machine, how):
        before = machine.api_state()
        machine.reason = machine.reason or "Client.UserInitiatedShutdown: User initiated shutdown"
        how(machine)
        after = machine.api_state()
        return {"InstanceId": machine.id, "PreviousState": before, "CurrentState": after}

    def GetConsoleOutput(self, arguments):
        (machine,) = self._find(require(arguments, "InstanceId"))
        latest = arguments.get("Latest")
        if latest and TYPES[machine.machine_type].get("Hypervisor") == "xen":
            raise Refusal("UnsupportedOperation", "The instance type has no latest console output")
        # Without Latest, the output is posted only around a change of state.
        text = self.cloud.console(machine) if latest or machine.state != "running" else ""
        output = base64.b64encode(text.encode()[-65536:]).decode()
        return {"InstanceId": machine.id, "Timestamp": time.time(), "Output": output or None}

    def _tags(self, ids):
        if len(ids) > 1000:
            raise invalid("At most 1000 resources may be given")
        if ids[0].startswith("ami-"):
            return [
                self.cloud.images.tags[each["ImageId"]]
                for each in self.cloud.catalog.find_images(ids)
            ]
        finders = {"i": self._find, "sg": self.cloud.network.find_groups}
        found = [finders.get(each.split("-")[0], self._find_volumes)([each])[0] for each in ids]
        return [each.labels if each.id.startswith("i-") else each.tags for each in found]

    def CreateTags(self, arguments):
        ids, pairs = require(arguments, "Resources", "Tags")
        for tags in self._tags(ids):
            tags.update(checked_tags(tag_list(tags | checked_tags(pairs))))
        return {}

    def DeleteTags(self, arguments):
        for tags in self._tags(*require(arguments, "Resources")):
            # With no tags named, all of them go.
            for pair in arguments.get("Tags", tag_list(tags)):
                if pair.get("Value") in (None, tags.get(pair["Key"])):
                    tags.pop(pair["Key"], None)
        return {}

    def _volumes(self):
        return {k: each for k, each in self.cloud.volumes.items() if each.state != "deleted"}

    def _find_volumes(self, ids):
        return by_id(self._volumes(), ids, "InvalidVolume.NotFound", "volume")

    def DescribeVolumes(self, arguments):
        volumes = self._find_volumes(arguments.get("VolumeIds", self._volumes()))
        paths = {
            "status": "State",
            "volume-id": "VolumeId",
            "attachment.instance-id": "Attachments.InstanceId",
        }
        found = filtered([volume.describe() for volume in volumes], arguments, paths)
        return page(self.cloud, "Volumes", found, arguments, "VolumeIds")

    def DeleteVolume(self, arguments):
        (volume,) = self._find_volumes(require(arguments, "VolumeId"))
        if volume.state == "in-use":
            words = f"Volume {volume.id} is currently attached to {volume.instance.id}"
            raise Refusal("VolumeInUse", words)
        del self.cloud.volumes[volume.id]
        return {}

    def _find_requests(self, ids):
        code = "InvalidSpotInstanceRequestID.NotFound"
        return by_id(self.cloud.spot_requests, ids, code, "spot instance request ID")

    def DescribeSpotInstanceRequests(self, arguments):
        key = "SpotInstanceRequestIds"
        requests = self._find_requests(arguments.get(key, self.cloud.spot_requests))
        paths = {"state": "State", "type": "Type", "instance-id": "InstanceId"}
        found = filtered([request.describe() for request in requests], arguments, paths)
        return page(self.cloud, "SpotInstanceRequests", found, arguments, key)

    def CancelSpotInstanceRequests(self, arguments):
        requests = self._find_requests(*require(arguments, "SpotInstanceRequestIds"))
        for request in requests:
            request.cancelled = True
        return {"CancelledSpotInstanceRequests": [request.describe() for request in requests]}
