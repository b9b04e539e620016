"""What can be launched: machine types, as moto has recorded them from EC2, and images."""

import gzip
import importlib.util
import json
from pathlib import Path

from tests.clouds.ec2.listing import by_id, filtered, page
from tests.clouds.ec2.wire import Refusal, invalid, new_id

CANONICAL = "099720109477"
# Importing moto takes seconds, and most tests need only this file of it.
_MOTO = Path(importlib.util.find_spec("moto").origin).parent
TYPES = json.loads(gzip.decompress((_MOTO / "ec2/resources/instance_types.json.gz").read_bytes()))

_RELEASES = (
    ("hvm-ssd/ubuntu-focal-20.04", "2025-06-24"),
    ("hvm-ssd/ubuntu-jammy-22.04", "2026-12-10"),
    ("hvm-ssd-gp3/ubuntu-noble-24.04", "2026-12-12"),
    ("hvm-ssd-gp3/ubuntu-plucky-25.04", "2026-01-10"),
    ("hvm-ssd-gp3/ubuntu-resolute-26.04", "2026-12-01"),
    ("hvm-ssd-gp3/ubuntu-resolute-26.04", "2026-06-01"),
    ("hvm-ssd-gp3/ubuntu-stonking-26.10", "2026-12-15"),
)
AMAZON = "898082745236"
_DRIVER_RELEASES = (
    ("22.04", AMAZON, "2026-12-18"),
    ("24.04", AMAZON, "2026-12-11"),
    ("24.04", "666666666666", "2026-12-20"),
)


class Catalog:
    def __init__(self, cloud):
        self.cloud = cloud
        self.images = {}
        for word, architecture in (("amd64", "x86_64"), ("arm64", "arm64")):
            for release, day in _RELEASES:
                name = f"ubuntu/images/{release}-{word}-server-{day.replace('-', '')}"
                self.add_image(name, architecture, CANONICAL, day=day)
            # Anyone may publish under Canonical's names, and with a later date.
            name = f"ubuntu/images/hvm-ssd-gp3/ubuntu-resolute-26.04-{word}-server-20261220"
            self.add_image(name, architecture, "666666666666", day="2026-12-20")
            family = "Deep Learning " + "ARM64 " * (word == "arm64") + "Base OSS Nvidia Driver GPU"
            for release, owner, day in _DRIVER_RELEASES:
                name = f"{family} AMI (Ubuntu {release}) {day.replace('-', '')}"
                self.add_image(name, architecture, owner, size=75, day=day)

    def add_image(
        self, name, architecture="x86_64", owner=None, root="/dev/sda1", size=8, day="2026-01-01"
    ):
        """Publish an image. The description that is returned may be changed."""
        disk = {
            "SnapshotId": new_id("snap"),
            "VolumeSize": size,
            "VolumeType": "gp2",
            "DeleteOnTermination": True,
            "Encrypted": False,
        }
        image = {
            "ImageId": new_id("ami"),
            "Name": name,
            "OwnerId": owner or self.cloud.account,
            "Architecture": architecture,
            "CreationDate": f"{day}T00:00:00.000Z",
            "State": "available",
            "RootDeviceType": "ebs",
            "RootDeviceName": root,
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"},
                {"DeviceName": root, "Ebs": disk},
            ],
        }
        self.images[image["ImageId"]] = image
        return image

    def find_images(self, ids):
        return by_id(self.images, ids, "InvalidAMIID.NotFound", "image id")

    def machine_type(self, name):
        if name not in TYPES:
            raise invalid(f"Invalid value '{name}' for InstanceType.")
        return TYPES[name]

    def sells(self, zone, name):
        return not {(zone,), (name,), (zone, name)} & self.cloud.not_sold

    def DescribeImages(self, arguments):
        self.cloud.images.refresh()
        images = self.images.values()
        if "ImageIds" in arguments:
            images = self.find_images(arguments["ImageIds"])
        if "Owners" in arguments:
            aliases = {"self": self.cloud.account, "amazon": AMAZON}
            owners = [aliases.get(each, each) for each in arguments["Owners"]]
            images = [image for image in images if image["OwnerId"] in owners]
        paths = {
            "name": "Name",
            "owner-id": "OwnerId",
            "image-id": "ImageId",
            "architecture": "Architecture",
            "state": "State",
        }
        return page(self.cloud, "Images", filtered(images, arguments, paths), arguments, "ImageIds")

    def DescribeInstanceTypes(self, arguments):
        names = arguments.get("InstanceTypes", TYPES)
        if unknown := [name for name in names if name not in TYPES]:
            words = f"The following supplied instance types do not exist: [{', '.join(unknown)}]"
            raise Refusal("InvalidInstanceType", words)
        if len(arguments.get("InstanceTypes", [])) > 100:
            raise invalid("At most 100 instance types may be named")
        paths = {
            "instance-type": "InstanceType",
            "free-tier-eligible": "FreeTierEligible",
            "current-generation": "CurrentGeneration",
            "processor-info.supported-architecture": "ProcessorInfo.SupportedArchitectures",
            "vcpu-info.default-vcpus": "VCpuInfo.DefaultVCpus",
        }
        found = filtered([TYPES[name] for name in names], arguments, paths)
        return page(self.cloud, "InstanceTypes", found, arguments, most=100, default=100)

    def DescribeInstanceTypeOfferings(self, arguments):
        kind = arguments.get("LocationType", "region")
        places = self.cloud.zones if kind == "availability-zone" else [self.cloud.region]
        offerings = [
            {"InstanceType": name, "LocationType": kind, "Location": place}
            for name in TYPES
            for place in reversed(places)
            if self.sells(place, name)
        ]
        paths = {"instance-type": "InstanceType", "location": "Location"}
        found = filtered(offerings, arguments, paths)
        return page(self.cloud, "InstanceTypeOfferings", found, arguments, default=1000)

    def DescribeAvailabilityZones(self, arguments):
        zones = [
            {"ZoneName": zone, "State": "available", "RegionName": self.cloud.region}
            for zone in self.cloud.zones
        ]
        paths = {"zone-name": "ZoneName", "state": "State"}
        return {"AvailabilityZones": filtered(zones, arguments, paths)}
