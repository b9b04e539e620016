"""Images that are made from instances, and their snapshots."""

import re
import time
from datetime import UTC, datetime

from tests.clouds.ec2.listing import by_id, filtered, page, specified_tags, tag_list
from tests.clouds.ec2.wire import Refusal, require

SNAPSHOT_BYTES = 5 << 30


class Images:
    def __init__(self, cloud):
        self.cloud = cloud
        self.snapshots = {}
        self.tags = {}
        """By the id of an image or a snapshot."""
        self._ready_at = {}

    def refresh(self):
        for image_id, ready_at in list(self._ready_at.items()):
            if not (image := self.cloud.catalog.images.get(image_id)):
                continue
            image["Tags"] = tag_list(self.tags[image_id])
            if image["State"] == "pending" and time.time() >= ready_at:
                image["State"] = "failed" if self.cloud.image_failure else "available"
                if self.cloud.image_failure:
                    image["StateReason"] = {"Message": self.cloud.image_failure}

    def left(self):
        """What no finished bake accounts for."""
        images = [each for each in self._ready_at if each in self.cloud.catalog.images]
        finished = {each for each in images if "dask-vm-cluster" not in self.tags[each]}
        orphans = [k for k, each in self.snapshots.items() if each["image"] not in finished]
        return [*(each for each in images if each not in finished), *orphans]

    def CreateImage(self, arguments):
        cloud = self.cloud
        instance_id, name = require(arguments, "InstanceId", "Name")
        known = {m.id: m for m in cloud.vms}
        (machine,) = by_id(known, [instance_id], "InvalidInstanceID.NotFound", "instance ID")
        if not re.fullmatch(r"[\w()\[\] ./'@-]{3,128}", name):
            raise Refusal("InvalidAMIName.Malformed", "AMI names must be 3 to 128 characters long")
        own = (each for each in cloud.catalog.images.values() if each["OwnerId"] == cloud.account)
        if any(each["Name"] == name for each in own):
            raise Refusal("InvalidAMIName.Duplicate", f"AMI name {name} is already in use")
        assert arguments.get("NoReboot"), "the test cloud does not play the reboot"
        tags = specified_tags(arguments, "image", "snapshot")
        source, size = machine.image, machine.volumes[0].size
        image = cloud.catalog.add_image(
            name, source["Architecture"], None, source["RootDeviceName"], size
        )
        created = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        image.update(State="pending", CreationDate=created)
        image_id, snapshot = image["ImageId"], image["BlockDeviceMappings"][-1]["Ebs"]["SnapshotId"]
        self.snapshots[snapshot] = {"image": image_id, "StartTime": time.time(), "VolumeSize": size}
        self.tags |= {image_id: tags.get("image", {}), snapshot: tags.get("snapshot", {})}
        self._ready_at[image_id] = time.time() + cloud.image_seconds
        cloud.save_disk(machine, image_id)
        return {"ImageId": image_id}

    def DeregisterImage(self, arguments):
        self.refresh()
        (image,) = self.cloud.catalog.find_images(require(arguments, "ImageId"))
        del self.cloud.catalog.images[image["ImageId"]]
        # AWS does not say what becomes of the snapshots of an image that is pending.
        if arguments.get("DeleteAssociatedSnapshots") and image["State"] == "available":
            self.snapshots = {
                k: s for k, s in self.snapshots.items() if s["image"] != image["ImageId"]
            }
        return {"Return": True}

    def DescribeSnapshots(self, arguments):
        assert arguments.get("OwnerIds") == ["self"], "EC2 would list every public snapshot"
        found = [
            {"SnapshotId": key, "StartTime": each["StartTime"], "VolumeSize": each["VolumeSize"]}
            | {"Tags": tag_list(self.tags[key]), "FullSnapshotSizeInBytes": SNAPSHOT_BYTES}
            for key, each in self.snapshots.items()
        ]
        return page(self.cloud, "Snapshots", filtered(found, arguments, {}), arguments)

    def DeleteSnapshot(self, arguments):
        ids = require(arguments, "SnapshotId")
        (snapshot,) = by_id(self.snapshots, ids, "InvalidSnapshot.NotFound", "snapshot")
        if snapshot["image"] in self.cloud.catalog.images:
            raise Refusal("InvalidSnapshot.InUse", f"It is in use by {snapshot['image']}")
        del self.snapshots[ids[0]]
        return {}
