"""The body of a bulk insert, and the boot files as a script for guests with no cloud-init."""

from __future__ import annotations

import base64
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from dask_vmprovider.boot.cloudinit import HOME, UNITS
from dask_vmprovider.gcp import disks, families, names, overrides
from dask_vmprovider.gcp.api import Json
from dask_vmprovider.gcp.images import BootDisk
from dask_vmprovider.gcp.network import Subnet
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM
from dask_vmprovider.model import LaunchRequest

# The bounds of maxRunDuration, and the longest notice of preemption, in seconds.
SHORTEST_RUN = 30
LONGEST_RUN = 120 * 24 * 3600
NOTICE = 120
_SHORTEST_FLEX_RUN, _LONGEST_FLEX_RUN = 600, 7 * 24 * 3600
_LOCAL_SSD = {"type": "SCRATCH", "interface": "NVME", "initializeParams": {"diskType": "local-ssd"}}


def bulk_insert(
    request: LaunchRequest,
    options: GCPOptions,
    disk: BootDisk,
    subnet: Subnet,
    tags: Sequence[str],
    template: Json,
    affinity: Json | None = None,
) -> Json:
    """Unlike ``insert``, it takes types and policies as bare names."""
    offering, shape, extras = request.offering, request.group.shape, request.group.shape.extras
    labels = {**options.instance_labels, **request.labels}
    new_disk: Json = {"sourceImage": disk.image, "diskSizeGb": str(disk.gigabytes)}
    if disk_type := disks.boot_type(shape) or families.default_disk_type(offering.machine_type):
        new_disk["diskType"] = disk_type
    if shape.disk_throughput:
        new_disk["provisionedThroughput"] = str(shape.disk_throughput)
        new_disk["provisionedIops"] = str(disks.iops_for(shape.disk_throughput))
    interface: Json = {"network": subnet.network, "subnetwork": subnet.path}
    if options.public_ip:
        interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT", "name": "External NAT"}]
    if extras.get("startup_script", not disk.has_cloud_init):
        metadata = {"startup-script": startup_script(request.user_data)}
    else:
        metadata = {"user-data": request.user_data}
    metadata |= options.ssh_metadata
    properties: Json = {
        "machineType": offering.machine_type,
        "labels": labels,
        "tags": {"items": list(tags)},
        "disks": [{"boot": True, "initializeParams": new_disk}],
        "networkInterfaces": [interface],
        "metadata": {"items": [{"key": key, "value": text} for key, text in metadata.items()]},
        "scheduling": _scheduling(request, options),
    }
    if offering.gpus and families.family(offering.machine_type) == "n1":
        cards = {"acceleratorType": offering.gpu_type, "acceleratorCount": offering.gpus}
        properties["guestAccelerators"] = [cards]
    if policy := extras.get("placement_policy"):
        properties["resourcePolicies"] = [names.last(policy)]
    if options.service_account:
        scopes = list(options.instance_scopes or [CLOUD_PLATFORM])
        properties["serviceAccounts"] = [{"email": options.service_account, "scopes": scopes}]
    if "flex_start" in extras:
        affinity = {"consumeReservationType": "NO_RESERVATION"}
    if affinity:
        properties["reservationAffinity"] = affinity
    properties = overrides.merge(template, properties)
    properties = overrides.merge(properties, extras.get("instance_overrides", {}))
    have = sum(each.get("type") == "SCRATCH" for each in properties["disks"])
    properties["disks"] += [_LOCAL_SSD] * (disks.to_attach(offering) - have)
    # Every disk that is made with the VM goes with it, and can be found if it does not.
    marks = {"autoDelete": True, "initializeParams": {"labels": labels}}
    properties["disks"] = [
        overrides.merge(each, marks if each.get("type") != "SCRATCH" else {"autoDelete": True})
        if "source" not in each
        else each
        for each in properties["disks"]
    ]
    return {
        "count": str(request.count),
        # Left out, it would be all or nothing.
        "minCount": "1",
        "perInstanceProperties": {name: {} for name in request.names},
        "instanceProperties": properties,
    }


def _scheduling(request: LaunchRequest, options: GCPOptions) -> Json:
    offering, lifetime = request.offering, request.max_lifetime
    scheduling: Json = {}
    required = families.required_maintenance(offering.machine_type, offering.spot, offering.gpus)
    if maintenance := options.on_host_maintenance or required:
        scheduling["onHostMaintenance"] = maintenance
    if offering.spot:
        scheduling |= {
            "provisioningModel": "SPOT",
            "automaticRestart": False,
            "instanceTerminationAction": "DELETE",
            "preemptionNoticeDuration": {"seconds": str(NOTICE)},
        }
    if "flex_start" in request.group.shape.extras:
        scheduling |= {"provisioningModel": "FLEX_START", "automaticRestart": False}
        lifetime = max(_SHORTEST_FLEX_RUN, min(lifetime or math.inf, _LONGEST_FLEX_RUN))
    # Cutting a longer lifetime down would delete VMs early; their own timer keeps that one.
    if lifetime is not None and lifetime <= LONGEST_RUN:
        scheduling |= {
            "maxRunDuration": {"seconds": str(max(SHORTEST_RUN, math.ceil(lifetime)))},
            "instanceTerminationAction": "DELETE",
        }
    return scheduling


_HEAD = f"""\
#!/bin/bash
set -eu
# This runs at every boot. After the first, systemd starts the units by itself.
if [ -e {HOME}/written ]; then exit 0; fi
put() {{ install -D -m "$2" /dev/null "$1"; printf %s "$3" | base64 -d > "$1"; }}
"""
_RELEASE = f"[Service]\nExecStopPost=-/usr/bin/env python3 {HOME}/release.py\n"


def startup_script(user_data: str, *, release: bool = False) -> str:
    """With ``release``, a TPU node is deleted however its unit ends, with an agent or without."""
    config = yaml.safe_load(user_data) or {}
    files = [(f["path"], f["permissions"], f["content"]) for f in config.get("write_files", ())]
    if release:
        source = Path(__file__).with_name("tpu").joinpath("release.py").read_text(encoding="utf-8")
        files.append((f"{HOME}/release.py", "0600", source))
        files.append((f"{UNITS}/dask-vm.service.d/release.conf", "0644", _RELEASE))
    commands = [
        *(
            ["put", path, mode, base64.b64encode(text.encode()).decode()]
            for path, mode, text in files
        ),
        ["systemctl", "daemon-reload"],
        *config.get("runcmd", ()),
        ["touch", f"{HOME}/written"],
    ]
    lines = (each if isinstance(each, str) else shlex.join(each) for each in commands)
    return _HEAD + "\n".join(lines) + "\n"
