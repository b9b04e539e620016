"""RunInstances: all that it checks, and how many it gives."""

import base64
import gzip
import math
import re

from tests.clouds import faults
from tests.clouds.ec2.catalog import TYPES
from tests.clouds.ec2.limits import cpus, pool_of
from tests.clouds.ec2.listing import specified_tags
from tests.clouds.ec2.records import Instance, SpotRequest, Volume
from tests.clouds.ec2.wire import Refusal, conflict, dry_run, invalid, new_id, require


def run_instances(cloud, arguments, may_encrypt):
    """The new instances. Nothing is made until every check has passed."""
    image_id, least, most = require(arguments, "ImageId", "MinCount", "MaxCount")
    if not 1 <= least <= most:
        raise invalid("MinCount must be at least 1, and no more than MaxCount")
    (image,) = cloud.catalog.find_images([image_id])
    machine_type = arguments.get("InstanceType", "m1.small")
    supported = cloud.catalog.machine_type(machine_type)["ProcessorInfo"]["SupportedArchitectures"]
    if image["Architecture"] not in supported:
        raise invalid(
            f"The architecture '{','.join(supported)}' of the specified instance type does not "
            f"match the architecture '{image['Architecture']}' of the specified AMI."
        )
    spot = _spot_options(arguments)
    taggable = ["instance", "volume", "network-interface"]
    tags = specified_tags(arguments, *taggable, *["spot-instances-request"] * (spot is not None))
    _check_settings(cloud, arguments)
    subnet, groups, public = _network(cloud.network, arguments)
    disks = _disks(image, arguments)
    profile = _profile(cloud, arguments)
    common = {
        "zone": subnet["AvailabilityZone"],
        "machine_type": machine_type,
        "user_data": _user_data(arguments),
        "spot": spot is not None,
        "arguments": arguments,
        "reservation": new_id("r"),
        "image": image,
        "subnet": subnet,
        "groups": groups,
        "profile": profile and profile.name,
        "profile_arn": profile and profile.arn,
        "placement_group": cloud.saved.placement(
            arguments, TYPES[machine_type], subnet["AvailabilityZone"]
        ),
        "protected": arguments.get("DisableApiTermination", False),
        "stop_protected": arguments.get("DisableApiStop", False),
        "pending_seconds": cloud.pending_seconds,
    }
    if arguments.get("DryRun"):
        raise dry_run()
    cloud.limits.check_plan(machine_type)
    cloud.limits.check_hold()
    cloud.spend("RunInstances/instances", most)
    fault = cloud.take_fault(faults.LAUNCH, "RunInstances", "launch")
    reserved = cloud.scarcity.room_for(arguments, subnet["AvailabilityZone"], machine_type)
    count = min(most, reserved or _room(cloud, subnet, machine_type, spot, least, most, fault))
    step = int(spot is None or cloud.distinct_spot_indexes)
    batch = [
        Instance(
            id=new_id("i"), index=index * step, labels=dict(tags.get("instance", {})), **common
        )
        for index in range(count)
    ]
    for instance in batch:
        _attach(cloud, instance, disks, spot, tags)
        cloud.create(instance, public)
    if fault == "dies-at-birth":
        batch[-1].reason = "Server.InternalError: Internal error on launch"
        cloud.destroy(batch[-1])
    no_key = not may_encrypt and "Client.InvalidKMSKey.InvalidState: The KMS key is unusable"
    if reason := cloud.launch_failure or no_key:
        for instance in batch:
            instance.reason = reason
            cloud.destroy(instance)
    return batch


def _attach(cloud, instance, disks, spot, tags):
    for device, disk in disks.items():
        volume = Volume(
            instance.zone,
            dict(tags.get("volume", {})),
            disk["VolumeSize"],
            disk.get("VolumeType", "gp2"),
            device,
            instance,
            disk.get("DeleteOnTermination", True),
            disk.get("Throughput", 125),
            disk.get("Iops", 3000) if disk.get("VolumeType") == "gp3" else 3000,
        )
        instance.volumes.append(volume)
        cloud.volumes[volume.id] = volume
    if spot is not None:
        persistent = spot.get("SpotInstanceType") == "persistent"
        request = SpotRequest(dict(tags.get("spot-instances-request", {})), instance, persistent)
        cloud.spot_requests[request.id] = request
        instance.spot_request = request.id


def _user_data(arguments):
    try:
        data = base64.b64decode(arguments.get("UserData", ""), validate=True)
    except ValueError:
        raise invalid("Invalid BASE64 encoding of user data.") from None
    if len(data) > 16384:
        raise invalid("User data is limited to 16384 bytes")
    return (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode(errors="replace")


def _check_settings(cloud, arguments):
    if arguments.get("InstanceInitiatedShutdownBehavior", "stop") not in ("stop", "terminate"):
        raise invalid("Invalid value for InstanceInitiatedShutdownBehavior")
    metadata = arguments.get("MetadataOptions", {})
    if not 1 <= metadata.get("HttpPutResponseHopLimit", 1) <= 64:
        raise invalid("HttpPutResponseHopLimit must be from 1 to 64")
    if metadata.get("HttpTokens", "optional") not in ("optional", "required"):
        raise invalid("Invalid value for HttpTokens")
    if "KeyName" in arguments and arguments["KeyName"] not in cloud.key_pairs:
        words = f"The key pair '{arguments['KeyName']}' does not exist"
        raise Refusal("InvalidKeyPair.NotFound", words)


def _spot_options(arguments):
    if "InstanceMarketOptions" not in arguments:
        return None
    if arguments["InstanceMarketOptions"].get("MarketType") != "spot":
        raise invalid("Invalid value for MarketType")
    spot = arguments["InstanceMarketOptions"].get("SpotOptions", {})
    persistent = spot.get("SpotInstanceType") == "persistent"
    if persistent == (spot.get("InstanceInterruptionBehavior", "terminate") == "terminate"):
        raise conflict("The request type does not support this instanceInterruptionBehavior")
    if not persistent and arguments.get("InstanceInitiatedShutdownBehavior") == "stop":
        raise conflict("A one-time Spot Instance cannot stop on shutdown")
    if arguments.get("DisableApiStop") or arguments.get("DisableApiTermination"):
        raise conflict("Stop and termination protection are not supported for Spot Instances")
    price = spot.get("MaxPrice", "1")
    if not re.fullmatch(r"\d+(\.\d+)?", price) or float(price) < 0.001:
        raise invalid(f"Value ({price}) for parameter maxPrice is invalid")
    return spot


def _profile(cloud, arguments):
    given = arguments.get("IamInstanceProfile")
    if not given:
        return None
    if len(given) > 1:
        raise conflict("iamInstanceProfile.name may not be used with iamInstanceProfile.arn")
    ((key, value),) = given.items()
    name = value.rpartition("/")[2] if key == "Arn" and value.startswith("arn:") else value
    well_formed = (key == "Arn") == (name != value)
    profile = cloud.iam.profiles.get(name)
    if not (well_formed and profile and cloud.knows(profile.created)):
        raise invalid(
            f"Value ({value}) for parameter iamInstanceProfile.{key.lower()} is invalid. "
            f"Invalid IAM Instance Profile {'ARN' if key == 'Arn' else 'name'}"
        )
    if not cloud.knows(profile.filled):
        raise invalid(f"IAM Instance Profile '{value}' has no associated IAM Roles")
    return profile


def _network(network, arguments):
    interface = {"SubnetId": arguments.get("SubnetId"), "Groups": arguments.get("SecurityGroupIds")}
    if "NetworkInterfaces" in arguments:
        if arguments.keys() & {"SubnetId", "SecurityGroupIds", "SecurityGroups"}:
            raise conflict(
                "Network interfaces and an instance-level subnet ID or security groups may not "
                "be specified on the same request"
            )
        interface, *others = arguments["NetworkInterfaces"]
        if others and "AssociatePublicIpAddress" in interface:
            raise conflict("associatePublicIPAddress cannot be used with multiple interfaces")
        if interface.get("DeviceIndex") != 0:
            raise invalid("Each network interface requires a device index, starting from 0.")
    zone = arguments.get("Placement", {}).get("AvailabilityZone")
    if zone and zone not in network.cloud.zones:
        raise invalid(f"Invalid availability zone: [{zone}]")
    if interface.get("SubnetId"):
        if "SecurityGroups" in arguments:
            raise conflict("The parameter groupName cannot be used with the parameter subnet")
        (subnet,) = network.find_subnets([interface["SubnetId"]])
        if zone not in (None, subnet["AvailabilityZone"]):
            raise invalid(f"Value ({zone}) for parameter availabilityZone is not the subnet's")
    else:
        network.require_default_vpc()
        defaults = (each for each in network.subnets.values() if each["DefaultForAz"])
        subnet = next((s for s in defaults if zone in (None, s["AvailabilityZone"])), None)
        if subnet is None:
            raise Refusal("InvalidInput", f"No default subnet for availability zone: '{zone}'.")
    if interface.get("Groups"):
        groups = network.find_groups(interface["Groups"])
    else:
        groups = network.named_groups(arguments.get("SecurityGroups", ["default"]), subnet["VpcId"])
    for group in groups:
        if group.vpc != subnet["VpcId"]:
            words = f"Security group {group.id} and subnet {subnet['SubnetId']} belong to "
            raise Refusal("InvalidParameter", words + "different networks.")
    return subnet, groups, interface.get("AssociatePublicIpAddress", subnet["MapPublicIpOnLaunch"])


def _disks(image, arguments):
    """By device. A name that the image does not use adds a disk, and says nothing."""
    disks = {m["DeviceName"]: m["Ebs"] for m in image["BlockDeviceMappings"] if "Ebs" in m}
    for mapping in arguments.get("BlockDeviceMappings", []):
        if "Ebs" not in mapping:
            continue
        (device,) = require(mapping, "DeviceName")
        snapshot = disks.get(device, {})
        disk = disks[device] = snapshot | mapping["Ebs"]
        (size,) = require(disk, "VolumeSize")
        if size < snapshot.get("VolumeSize", 1):
            raise Refusal(
                "InvalidBlockDeviceMapping",
                f"Volume of size {size}GB is smaller than snapshot "
                f"'{snapshot.get('SnapshotId')}', expect size >= {snapshot.get('VolumeSize')}GB",
            )
        kind = disk.get("VolumeType", "gp2")
        largest = {"standard": 1024, "gp2": 16384, "gp3": 65536, "io1": 16384, "io2": 65536}
        if size > largest.get(kind, 0):
            raise invalid(f"Volume type '{kind}' is invalid, or too small for {size} GiB")
        if kind.startswith("io") and "Iops" not in disk:
            raise conflict(f"The parameter iops must be specified for {kind} volumes.")
        iops, throughput = disk.get("Iops", 3000), disk.get("Throughput", 125)
        if "Throughput" in disk and kind != "gp3":
            raise conflict(f"The parameter throughput is not supported for {kind} volumes.")
        if kind == "gp3" and not 125 <= throughput <= min(2000, iops / 4):
            raise invalid("Throughput (MiBps) to iops ratio is too high; maximum is 0.25")
        if kind == "gp3" and iops > max(3000, 500 * size):
            raise invalid("Iops to volume size ratio is too high; maximum is 500")
    return disks


def _room(cloud, subnet, machine_type, spot, least, most, fault):
    """How many such instances may start, if that is at least ``least``."""
    zone = subnet["AvailabilityZone"]
    if not cloud.catalog.sells(zone, machine_type):
        raise Refusal(
            "Unsupported",
            f"Your requested instance type ({machine_type}) is not supported in your requested "
            f"Availability Zone ({zone}).",
        )
    price = cloud.pricing.spot(zone, machine_type)
    if spot and float(spot.get("MaxPrice", math.inf)) < price:
        raise Refusal(
            "SpotMaxPriceTooLow",
            f"Your Spot request price of {spot['MaxPrice']} is lower than the minimum required "
            f"Spot request fulfillment price of {price}.",
        )
    pool = pool_of(machine_type, spot is not None)
    used = cloud.limits.used(pool)
    limit = used if fault == "quota" else cloud.limits.limit(pool)
    allowed = (limit - used) / cpus(machine_type)
    needed = least if cloud.part_fills_at_quota else most
    if allowed < needed and spot is not None:
        raise Refusal("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
    if allowed < needed:
        raise Refusal(
            "VcpuLimitExceeded",
            f"You have requested more vCPU capacity than your current vCPU limit of {limit} "
            "allows for the instance bucket that the specified instance type belongs to.",
        )
    addresses = cloud.network.free_addresses(subnet)
    if addresses < least:
        words = f"There are not enough free addresses in subnet '{subnet['SubnetId']}'"
        raise Refusal("InsufficientFreeAddressesInSubnet", words)
    stock = 0 if fault == "stockout" else cloud.room_for(zone, machine_type, spot is not None)
    if stock < least:
        raise Refusal(
            "InsufficientInstanceCapacity",
            f"We currently do not have sufficient {machine_type} capacity in the Availability "
            f"Zone you requested ({zone}).",
            500,
        )
    return int(min(allowed, addresses, stock))


def check_restart(cloud, machines):
    """A stopped instance holds neither quota nor a host."""
    fault = cloud.take_fault(("stockout", "quota"), "StartInstances")
    pools = [pool_of(m.machine_type, m.spot) for m in machines]
    for pool in pools:
        more = sum(cpus(m.machine_type) for m, p in zip(machines, pools, strict=True) if p == pool)
        limit = cloud.limits.limit(pool)
        if fault == "quota" or cloud.limits.used(pool) + more > limit:
            words = f"You have requested more than your current vCPU limit of {limit}"
            raise Refusal("VcpuLimitExceeded", words)
    if fault:
        raise Refusal("InsufficientInstanceCapacity", "Insufficient capacity.", 500)
