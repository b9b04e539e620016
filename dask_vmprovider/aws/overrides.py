"""Raw fields of RunInstances: which a user may set, and how they join ours."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dask_vmprovider.options import parse

_OURS = {
    "ClientToken": "It keeps a repeated launch from doubling",
    "MinCount": "Use n_workers",
    "MaxCount": "Use n_workers",
    "DryRun": "Use plan()",
    "UserData": "Use extra_bootstrap",
    "TagSpecifications": "Use instance_tags and volume_tags",
    "ImageId": "Use ami",
    "InstanceType": "Use instance_type",
    "InstanceRequirements": "Use worker_cpu and worker_memory",
    "InstanceMarketOptions": "Use spot_policy and max_spot_price",
    "LaunchTemplate": "Use launch_template",
    "IamInstanceProfile": "Use iam_instance_profile",
    "SubnetId": "Use subnet_id",
    "SecurityGroups": "Use security_groups",
    "SecurityGroupIds": "Use security_groups",
    "PrivateIpAddress": "VMs cannot share an address",
    "Placement.AvailabilityZone": "Use availability_zone",
    "Placement.AvailabilityZoneId": "Use availability_zone",
    "NetworkInterfaces.SubnetId": "Use subnet_id",
    "NetworkInterfaces.Groups": "Use security_groups",
    "NetworkInterfaces.AssociatePublicIpAddress": "Use public_ip",
    "NetworkInterfaces.NetworkInterfaceId": "VMs cannot share an interface",
    "NetworkInterfaces.PrivateIpAddress": "VMs cannot share an address",
}
_FIXED = {
    "InstanceInitiatedShutdownBehavior": ("terminate", "A VM ends itself by powering off"),
    "DisableApiTermination": (False, "Teardown must be able to terminate the VMs"),
    "DisableApiStop": (False, "It would also keep teardown from terminating the VMs"),
    "MetadataOptions.HttpEndpoint": ("enabled", "A VM reads its user-data there"),
    "BlockDeviceMappings.Ebs.DeleteOnTermination": (True, "Disks go with their VMs"),
    "NetworkInterfaces.DeleteOnTermination": (True, "Interfaces go with their VMs"),
}
_IDENTIFIED_BY = {
    "BlockDeviceMappings": ("DeviceName",),
    "NetworkInterfaces": ("DeviceIndex", "NetworkCardIndex"),
    "TagSpecifications": ("ResourceType",),
    "Tags": ("Key",),
}


def fields(value: Any) -> dict[str, Any]:
    """The parser of ``instance_overrides``."""
    parsed = parse.keywords(value)
    for path, each in _walk(parsed, ""):
        if path in _OURS:
            raise ValueError(f"cannot set {path}. {_OURS[path]}")
        if path in _FIXED and each != _FIXED[path][0]:
            raise ValueError(f"cannot set {path} to {each!r}. {_FIXED[path][1]}")
    for name in parsed.keys() & _IDENTIFIED_BY.keys():
        key, items = _IDENTIFIED_BY[name][0], parsed[name]
        if not (isinstance(items, list) and all(isinstance(i, dict) and key in i for i in items)):
            raise ValueError(f"must give {name} as a list of mappings, each with its {key}")
    return parsed


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, field by field. Disks, interfaces and tags are matched up by name."""
    result: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            below = result.get(name)
            if isinstance(value, Mapping):
                result[name] = merged(below if isinstance(below, Mapping) else {}, value)
            elif name in _IDENTIFIED_BY:
                items: dict[object, dict[str, Any]] = {}
                for item in (*(below or ()), *value):
                    key = tuple(item.get(part, 0) for part in _IDENTIFIED_BY[name])
                    items[key] = merged(items.get(key, {}), item)
                result[name] = list(items.values())
            else:
                result[name] = value
    return result


def _walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item, path)
    elif isinstance(node, dict):
        for name, value in node.items():
            yield path + name, value
            yield from _walk(value, f"{path}{name}.")
