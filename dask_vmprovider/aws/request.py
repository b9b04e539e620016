"""The arguments of RunInstances. The same request always gives the same ones."""

from __future__ import annotations

import gzip
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dask_vmprovider.aws.api import Description, tag_specification
from dask_vmprovider.aws.compute import FIRST_TAG
from dask_vmprovider.aws.images import Image
from dask_vmprovider.aws.names import is_id
from dask_vmprovider.aws.options import FREE_IOPS, EC2Options
from dask_vmprovider.aws.overrides import merged
from dask_vmprovider.aws.template import Template
from dask_vmprovider.errors import ConfigurationError, ImageError
from dask_vmprovider.model import LaunchRequest, Shape

USER_DATA_BYTES = 16384
_IOPS_PER_THROUGHPUT, _MOST_IOPS_PER_GB = 4, 500
_LARGEST_GB = {"standard": 1024, "gp2": 16384, "gp3": 65536}


@dataclass(frozen=True)
class Parts:
    """What had to be looked up or made for a launch."""

    image: Image
    template: Template
    subnet: str
    groups: Sequence[str]
    profile: str | None
    key_name: str | None


def launch_arguments(request: LaunchRequest, options: EC2Options, parts: Parts) -> Description:
    shape = request.group.shape
    defaults = {
        # The second hop is for a container on a bridge network.
        "MetadataOptions": {
            "HttpEndpoint": "enabled",
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 2,
        },
        "TagSpecifications": [
            tag_specification(kind, {"Name": f"{request.cluster.name[:128]}-{request.group.name}"})
            for kind in ("instance", "volume")
        ],
    }
    arguments = merged(
        defaults,
        parts.template.fields,
        _chosen(request, options, parts),
        shape.extras.get("instance_overrides", {}),
    )
    arguments["BlockDeviceMappings"] = disks(shape, parts.image, parts.template)
    for interface in arguments["NetworkInterfaces"]:
        interface.update(SubnetId=parts.subnet, Groups=list(parts.groups), DeleteOnTermination=True)
    if len(arguments["NetworkInterfaces"]) == 1 or options.public_ip:
        arguments["NetworkInterfaces"][0]["AssociatePublicIpAddress"] = options.public_ip
    if not request.offering.spot:
        # A template may tag spot requests, which fails a launch that makes none.
        tags = arguments["TagSpecifications"]
        tags[:] = [each for each in tags if each["ResourceType"] != "spot-instances-request"]
    return arguments


def disks(shape: Shape, image: Image, template: Template) -> list[Description]:
    """The block device mappings, the boot disk first."""

    def root(**disk: object) -> Description:
        given = {name: value for name, value in disk.items() if value}
        return {"BlockDeviceMappings": [{"DeviceName": image.root_device, "Ebs": given}]}

    mappings: list[Description] = merged(
        root(VolumeSize=image.usual_size, VolumeType="gp3"),
        {"BlockDeviceMappings": [{"DeviceName": each, "Ebs": {}} for each in image.other_devices]},
        template.fields,
        root(VolumeSize=shape.disk_size, VolumeType=shape.extras.get("disk_type")),
        root(**_speed(shape.disk_throughput)),
        shape.extras.get("instance_overrides", {}),
    )["BlockDeviceMappings"]
    for mapping in mappings:
        if "NoDevice" in mapping and mapping is not mappings[0]:
            mapping.pop("Ebs", None)
        if "Ebs" in mapping:
            # An image may ask to keep its disks.
            mapping["Ebs"]["DeleteOnTermination"] = True
    size, kind = mappings[0]["Ebs"]["VolumeSize"], mappings[0]["Ebs"]["VolumeType"]
    if not isinstance(size, int) or size < image.least_size:
        raise ImageError(
            f"The boot disk is {size!r} GB, and the image {image.id} needs {image.least_size} GB.",
            "Raise filesystem_size, or leave it out.",
        )
    if size > _LARGEST_GB.get(kind, size):
        raise ConfigurationError(
            f"The boot disk is {size} GB, and a {kind} disk holds at most {_LARGEST_GB[kind]}.",
            "Lower filesystem_size, or change disk_type.",
        )
    least = math.ceil(mappings[0]["Ebs"].get("Iops", 0) / _MOST_IOPS_PER_GB)
    if shape.disk_throughput and size < least:
        raise ConfigurationError(
            f"disk_throughput={shape.disk_throughput} needs a boot disk of {least} GB, not {size}.",
            "Raise filesystem_size, or leave it out.",
        )
    return mappings


def _speed(throughput: int | None) -> Description:
    if not throughput:
        return {}
    iops = max(FREE_IOPS, _IOPS_PER_THROUGHPUT * throughput)
    return {"VolumeType": "gp3", "Throughput": throughput, "Iops": iops}


def _chosen(request: LaunchRequest, options: EC2Options, parts: Parts) -> Description:
    shape = request.group.shape
    tags = {
        "instance": {**options.instance_tags, **request.labels, FIRST_TAG: str(request.first)},
        "volume": {**options.volume_tags, **request.labels},
        "spot-instances-request": request.labels,
    }
    arguments: Description = {
        "ClientToken": request.token,
        "MinCount": 1,
        "MaxCount": request.count,
        "ImageId": parts.image.id,
        "InstanceType": request.offering.machine_type,
        "UserData": _user_data(request.user_data),
        "NetworkInterfaces": [{"DeviceIndex": 0}],
        "TagSpecifications": [tag_specification(kind, each) for kind, each in tags.items()],
        # This is what lets a VM end itself with no credentials.
        "InstanceInitiatedShutdownBehavior": "terminate",
    }
    if options.enable_detailed_monitoring:
        arguments["Monitoring"] = {"Enabled": True}
    if parts.key_name:
        arguments["KeyName"] = parts.key_name
    if profile := parts.profile:
        arguments["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
    if placement := shape.extras.get("placement_group"):
        arguments["Placement"] = {"GroupId" if is_id(placement, "pg") else "GroupName": placement}
    if reservation := shape.extras.get("reservation"):
        target = {"CapacityReservationId": reservation}
        arguments["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    if request.offering.spot:
        # A persistent request would bring back what we terminate.
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if shape.max_spot_price is not None:
            spot["MaxPrice"] = f"{shape.max_spot_price:.6f}"
        arguments["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
    return arguments


def _user_data(text: str) -> bytes:
    data = text.encode()
    if len(data) > USER_DATA_BYTES:
        data = gzip.compress(data, mtime=0)
    if len(data) > USER_DATA_BYTES:
        raise ConfigurationError(
            f"The user-data is {len(data)} bytes when compressed; EC2 takes {USER_DATA_BYTES}.",
            "No option should make it grow, so please report this.",
        )
    return data
