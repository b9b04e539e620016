"""A VM and a disk, as they are and as the API describes them."""

import time
import zlib
from dataclasses import dataclass, field

from tests.clouds.base import Machine
from tests.clouds.gce import listing
from tests.clouds.gce.discovery import LINK
from tests.clouds.gce.properties import Properties


@dataclass(eq=False, kw_only=True)
class Instance(Machine):
    """A machine whose ``id`` is its name."""

    path: str
    number: str
    properties: Properties = field(repr=False)
    ready_at: float
    """When its operation ends, and its addresses show."""
    was_stopped: bool = False
    stopping_until: float = 0

    @property
    def name(self):
        return self.id

    @property
    def tags(self):
        return set(self.properties.body.get("tags", {}).get("items", ()))

    @property
    def subnet(self):
        return self.properties.subnet

    @property
    def scheduling(self):
        return self.properties.scheduling

    @property
    def status(self):
        if self.state == "queued":
            return "PENDING"
        if self.state == "running":
            return "RUNNING" if time.time() >= self.ready_at else "PROVISIONING"
        # Nothing tells a VM that is being deleted from one that is only stopping, or stopped.
        return (
            "TERMINATED" if self.was_stopped and time.time() >= self.stopping_until else "STOPPING"
        )

    @property
    def label_fingerprint(self):
        return str(zlib.crc32(repr(sorted(self.labels.items())).encode()))

    def describe(self):
        body, status = {**self.properties.body, "labels": self.labels}, self.status
        interface = {"name": "nic0", "network": self.subnet["network"]}
        interface["subnetwork"] = self.subnet["selfLink"]
        if status not in ("PENDING", "PROVISIONING"):
            interface["networkIP"] = self.private_address
        if self.public_address:
            address = {"natIP": self.public_address} if status in ("RUNNING", "STOPPING") else {}
            interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT", **address}]
        disk = {"boot": True, "autoDelete": body["disks"][0].get("autoDelete", False)}
        echoed = ("labels", "tags", "metadata", "serviceAccounts", "deletionProtection")
        durations = {
            key: {"seconds": str(value.get("seconds", 0))}
            for key, value in self.scheduling.items()
            if key.endswith("Duration")
        }
        stopped = self.ended if status == "TERMINATED" else self.stops and self.stops[-1][0]
        return {
            **({"lastStopTimestamp": listing.timestamp(stopped)} if stopped else {}),
            **{key: body[key] for key in echoed if body.get(key)},
            "kind": "compute#instance",
            "id": self.number,
            "labelFingerprint": self.label_fingerprint,
            "name": self.name,
            "status": status,
            "creationTimestamp": listing.timestamp(self.created),
            "zone": LINK + self.path.partition("/instances/")[0],
            "machineType": self.properties.machine_type["selfLink"],
            "networkInterfaces": [interface],
            "disks": [{**disk, "source": LINK + self.path.replace("/instances/", "/disks/")}],
            "scheduling": {"provisioningModel": "STANDARD", **self.scheduling, **durations},
            "selfLink": LINK + self.path,
        }


@dataclass
class Disk:
    path: str
    fields: dict
    instance: Instance | None = None
    auto_delete: bool = False
    created: float = field(default_factory=time.time)

    @property
    def attached(self):
        return bool(self.instance) and self.instance.state != "deleted"

    @property
    def exists(self):
        return self.attached or not self.auto_delete

    def describe(self):
        zone, _, name = self.path.partition("/disks/")
        return {
            **self.fields,
            "kind": "compute#disk",
            "name": name,
            "status": "READY",
            "creationTimestamp": listing.timestamp(self.created),
            "zone": LINK + zone,
            "type": f"{LINK}{zone}/diskTypes/{self.fields['type']}",
            "selfLink": LINK + self.path,
            **({"users": [LINK + self.instance.path]} if self.attached else {}),
        }
