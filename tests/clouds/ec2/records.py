"""Instances, and the volumes and spot requests that come with them."""

import time
from dataclasses import dataclass, field

from tests.clouds.base import Machine
from tests.clouds.ec2.catalog import TYPES
from tests.clouds.ec2.listing import tag_list
from tests.clouds.ec2.wire import new_id

_STATES = {
    "pending": (0, "pending"),
    "running": (16, "running"),
    "deleting": (32, "shutting-down"),
    "deleted": (48, "terminated"),
    "stopping": (64, "stopping"),
    "stopped": (80, "stopped"),
}


@dataclass(eq=False, kw_only=True)
class Instance(Machine):
    arguments: dict = field(repr=False)
    """Those of the RunInstances call that made it."""
    reservation: str
    index: int
    image: dict = field(repr=False)
    subnet: dict = field(repr=False)
    groups: list = field(repr=False)
    profile: str | None
    profile_arn: str | None
    placement_group: str | None
    pending_seconds: float
    stopping_until: float = 0.0
    volumes: list = field(default_factory=list, repr=False)
    spot_request: str | None = None
    protected: bool = False
    """Whether termination protection is on."""
    stop_protected: bool = False
    reason: str = ""

    @property
    def started(self):
        return self.stops[-1][1] if self.stops else self.created

    def api_state(self, new=False):
        state, now = self.state, time.time()
        if new or (state == "running" and now < self.started + self.pending_seconds):
            state = "pending"
        elif state == "stopped" and now < self.stopping_until:
            state = "stopping"
        code, name = _STATES[state]
        return {"Code": code, "Name": name}

    def describe(self, new=False):
        state = self.api_state(new)
        cpu = TYPES[self.machine_type]["VCpuInfo"]
        threads = cpu.get("DefaultThreadsPerCore", 1)
        description = {
            "InstanceId": self.id,
            "AmiLaunchIndex": self.index,
            "ImageId": self.image["ImageId"],
            "Architecture": self.image["Architecture"],
            "RootDeviceName": self.image["RootDeviceName"],
            "InstanceType": self.machine_type,
            "CpuOptions": {"CoreCount": cpu["DefaultVCpus"] // threads, "ThreadsPerCore": threads},
            "ClientToken": self.arguments.get("ClientToken"),
            "KeyName": self.arguments.get("KeyName"),
            "LaunchTime": self.started,
            "Placement": {"AvailabilityZone": self.zone, "Tenancy": "default"},
            "State": state,
            "Tags": tag_list(self.labels),
            "InstanceLifecycle": "spot" if self.spot else None,
            "SpotInstanceRequestId": self.spot_request,
        }
        if new:
            description["StateReason"] = {"Code": "pending", "Message": "pending"}
        elif self.reason and self.state != "running":
            description["StateReason"] = {"Code": self.reason.split(":")[0], "Message": self.reason}
        if state["Name"] != "terminated":
            description |= {
                "PrivateIpAddress": self.private_address,
                "PublicIpAddress": self.public_address if state["Name"] == "running" else None,
                "IamInstanceProfile": self.profile_arn and {"Arn": self.profile_arn},
                "NetworkInterfaces": [{"Attachment": {"AttachTime": self.created}}],
                "SubnetId": self.subnet["SubnetId"],
                "VpcId": self.subnet["VpcId"],
                "SecurityGroups": [{"GroupId": g.id, "GroupName": g.name} for g in self.groups],
            }
        return description


@dataclass(eq=False)
class Volume:
    zone: str
    tags: dict
    size: int = 8
    type: str = "gp2"
    device: str = ""
    instance: Instance | None = None
    goes_with_instance: bool = False
    throughput: int = 125
    iops: int = 3000
    """Both are a gp3 volume's."""
    id: str = field(default_factory=lambda: new_id("vol"))
    created: float = field(default_factory=time.time)

    @property
    def state(self):
        if self.instance and self.instance.state != "deleted":
            return "in-use"
        return "deleted" if self.goes_with_instance else "available"

    def describe(self):
        attached = [{"InstanceId": self.instance.id}] if self.state == "in-use" else []
        return {
            "VolumeId": self.id,
            "CreateTime": self.created,
            "AvailabilityZone": self.zone,
            "Size": self.size,
            "VolumeType": self.type,
            "State": self.state,
            "Attachments": attached,
            "Tags": tag_list(self.tags),
        }


@dataclass(eq=False)
class SpotRequest:
    tags: dict
    instance: Instance | None = None
    persistent: bool = False
    cancelled: bool = False
    id: str = field(default_factory=lambda: new_id("sir"))
    created: float = field(default_factory=time.time)

    @property
    def state(self):
        if self.cancelled:
            return "cancelled"
        if self.instance and self.instance.state != "deleted":
            return "active"
        return "open" if self.persistent or not self.instance else "closed"

    def describe(self):
        return {
            "SpotInstanceRequestId": self.id,
            "CreateTime": self.created,
            "State": self.state,
            "Type": "persistent" if self.persistent else "one-time",
            "InstanceId": self.instance and self.instance.id,
            "Tags": tag_list(self.tags),
        }
