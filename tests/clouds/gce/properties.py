"""The rules for a new VM that no schema states."""

import base64
import gzip
import re
from dataclasses import dataclass

from tests.clouds.gce import errors, script
from tests.clouds.gce.catalog import (
    ATTACHED,
    FAMILIES,
    LOCAL_SSDS,
    PART_OF_A_CARD,
    family_name,
    region_of,
)
from tests.clouds.gce.discovery import relative
from tests.clouds.gce.networks import NAME


@dataclass
class Properties:
    """A VM's checked description, which the VMs of a batch share."""

    body: dict
    machine_type: dict
    subnet: dict
    disk: dict
    """The boot disk's ``type``, ``sizeGb``, ``sourceImage`` and ``labels``."""
    user_data: str

    @property
    def scheduling(self):
        return self.body.get("scheduling", {})

    @property
    def spot(self):
        return _is_spot(self.scheduling)

    @property
    def is_flex(self):
        return self.scheduling.get("provisioningModel") == "FLEX_START"

    @property
    def attached_ssds(self):
        return sum(disk.get("type") == "SCRATCH" for disk in self.body["disks"])

    @property
    def gpus(self):
        """Their type and number, attached or built in."""
        for cards in self.body.get("guestAccelerators", ()):
            return cards["acceleratorType"].rpartition("/")[2], cards["acceleratorCount"]
        for cards in self.machine_type.get("accelerators", ()):
            return cards["guestAcceleratorType"], cards["guestAcceleratorCount"]
        return "", 0

    @property
    def driver_fits(self):
        """Google's images have the open kernel modules, for whole cards since Turing."""
        is_old = self.gpus[0] in ("nvidia-tesla-v100", "nvidia-tesla-p4")
        if is_old or self.machine_type["name"] in PART_OF_A_CARD:
            return "/ubuntu-os-" not in self.disk["sourceImage"]
        return "/ubuntu-os-cloud/" not in self.disk["sourceImage"]

    @property
    def chips(self):
        return self.gpus[1]

    @property
    def public(self):
        return bool(self.body["networkInterfaces"][0].get("accessConfigs"))

    @property
    def account(self):
        return next(iter(self.body.get("serviceAccounts", ())), None)


def read(cloud, body, zone, bulk):
    where = "resource.instanceProperties" if bulk else "resource"
    for field in ("machineType", "disks", "networkInterfaces"):
        if not body.get(field):
            raise errors.required(f"{where}.{field}")
    for disk in body["disks"][1:]:
        if "source" in disk or disk.get("boot") or not disk.get("autoDelete"):
            raise NotImplementedError("data disks that outlive their VM")
        if disk.get("type") == "SCRATCH" and "labels" in disk.get("initializeParams", {}):
            raise errors.invalid(f"{where}.disks", "", "Local SSDs take no labels.")
    if bulk and "/" in body["machineType"]:
        raise errors.backend_error(500)
    name = _zonal(body["machineType"], zone, "machineTypes", bulk, f"{where}.machineType")
    if not (machine_type := cloud.catalog.machine_type(zone, name)):
        why = f"Machine type with name '{name}' does not exist in zone '{zone}'."
        raise errors.invalid(f"{where}.machineType", body["machineType"], why)
    check_labels(body.get("labels", {}), f"{where}.labels")
    tags = body.get("tags", {}).get("items", [])
    if len(tags) > 64 or len({*tags}) < len(tags) or not all(map(NAME.fullmatch, tags)):
        raise errors.invalid(f"{where}.tags.items", tags)
    _check_scheduling(body, name, f"{where}.scheduling")
    _check_attachments(cloud, body, machine_type, bulk, where)
    _check_local_ssds(body, machine_type, bulk, where)
    interface = body["networkInterfaces"][0]
    if bulk and "networkIP" in interface:
        raise errors.invalid(f"{where}.networkInterfaces[0].networkIP", interface["networkIP"])
    for account in body.get("serviceAccounts", ()):
        for scope in account.get("scopes", ()):
            if not scope.startswith("https://www.googleapis.com/auth/"):
                raise errors.invalid(f"{where}.serviceAccounts[0].scopes", scope)
    return Properties(
        body,
        machine_type,
        cloud.networks.subnet_for(interface, region_of(zone), f"{where}.networkInterfaces[0]"),
        disk := _boot_disk(cloud, body["disks"][0], machine_type, bulk, f"{where}.disks[0]"),
        _user_data(body.get("metadata", {}).get("items", []), disk, f"{where}.metadata"),
    )


def _zonal(value, zone, collection, bulk, where):
    """A bare name in a bulk request, a path in any other."""
    pattern = r"([^/]+)" if bulk else rf"(?:projects/[^/]+/)?zones/{zone}/{collection}/([^/]+)"
    if match := re.fullmatch(pattern, relative(value)):
        return match[1]
    raise errors.invalid(where, value, "The URL is malformed.")


def check_labels(labels, where):
    if len(labels) > 64:
        raise errors.invalid(where, "", "At most 64 labels are allowed.")
    for key, value in labels.items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
            raise errors.invalid(where, "", f"Label '{key}: {value}' violates format constraints.")


def _is_spot(scheduling):
    return scheduling.get("provisioningModel") == "SPOT" or scheduling.get("preemptible", False)


def _check_attachments(cloud, body, machine_type, bulk, where):
    zone, family = machine_type["zone"], family_name(machine_type["name"])
    for cards in body.get("guestAccelerators", ()):
        field = f"{where}.guestAccelerators[0]"
        kind = _zonal(cards.get("acceleratorType", ""), zone, "acceleratorTypes", bulk, field)
        counts, zones = ATTACHED.get(kind, ({}, ()))
        if zone not in zones:
            raise errors.invalid(field, kind, "The accelerator type was not found.")
        if family != "n1" or machine_type["guestCpus"] > counts.get(cards["acceleratorCount"], 0):
            raise errors.bad_request(
                f"[{machine_type['name']}, {kind}] features are not compatible."
            )
    for policy in body.get("resourcePolicies", ()):
        folder = f"projects/{cloud.project}/regions/{region_of(zone)}/resourcePolicies/"
        if (folder + policy if bulk else relative(policy)) not in cloud.catalog.policies:
            raise errors.invalid(f"{where}.resourcePolicies[0]", policy, "It was not found.")
        if family in ("e2", "n1", "t2a"):
            raise errors.bad_request(f"{family} machine types do not support placement policies.")


def _check_local_ssds(body, machine_type, bulk, where):
    name, cpus = machine_type["name"], machine_type["guestCpus"]
    ssds = [disk for disk in body["disks"] if disk.get("type") == "SCRATCH"]
    for disk in ssds:
        kind = disk.get("initializeParams", {}).get("diskType", "")
        if _zonal(kind, machine_type["zone"], "diskTypes", bulk, f"{where}.disks") != "local-ssd":
            raise errors.invalid(f"{where}.disks", kind, "A scratch disk must be a local-ssd.")
    least = next(
        (n for most, n in LOCAL_SSDS.get(family_name(name), {}).items() if cpus <= most), 0
    )
    counts = [*range(1, 9), 16, 24] if family_name(name) == "n1" else [1, 2, 4, 8, 16, 24]
    if ssds and (not least or len(ssds) < least or len(ssds) not in counts):
        raise errors.bad_request(f"Number of local SSDs for machine type {name} is not valid.")


def _check_scheduling(body, machine_type, where):
    scheduling = body.get("scheduling", {})
    family, spot = family_name(machine_type), _is_spot(scheduling)
    maintenance = scheduling.get("onHostMaintenance", "TERMINATE" if spot else "MIGRATE")
    action = scheduling.get("instanceTerminationAction")
    limit = scheduling.get("maxRunDuration")
    notice = scheduling.get("preemptionNoticeDuration")
    is_flex = scheduling.get("provisioningModel") == "FLEX_START"
    has_gpus = FAMILIES[family].gpu or body.get("guestAccelerators")
    reserves = body.get("reservationAffinity", {}).get("consumeReservationType") != "NO_RESERVATION"
    broken = {
        "Flex-start is not supported for this machine, or with a reservation.": (
            is_flex and (reserves or not (has_gpus or family == "h4d"))
        ),
        "Flex-start needs a maxRunDuration of 10 minutes to 7 days.": (
            is_flex and not 600 <= (limit or {}).get("seconds", 0) <= 7 * 86400
        ),
        "Spot VMs must have onHostMaintenance TERMINATE and automaticRestart false.": (
            spot and (maintenance != "TERMINATE" or scheduling.get("automaticRestart"))
        ),
        "e2 instances do not support onHostMaintenance=TERMINATE unless they are preemptible.": (
            family == "e2" and not spot and maintenance == "TERMINATE"
        ),
        "Instances with guest accelerators do not support live migration.": (
            has_gpus and maintenance != "TERMINATE"
        ),
        "H4D instances do not support live migration.": family == "h4d"
        and maintenance != "TERMINATE",
        "maxRunDuration must be between 30 seconds and 120 days.": (
            limit is not None and not 30 <= limit.get("seconds", 0) <= 120 * 86400
        ),
        "maxRunDuration needs an instanceTerminationAction.": limit and not (spot or action),
        "maxRunDuration is not supported for preemptible VMs.": (
            limit and spot and scheduling.get("provisioningModel") != "SPOT"
        ),
        "instanceTerminationAction needs a Spot VM or a time limit.": (
            action and not (spot or limit)
        ),
        "preemptionNoticeDuration is 0 or 120 seconds, for Spot VMs only.": (
            notice and not (spot and notice.get("seconds") in (0, 120))
        ),
    }
    for why, is_broken in broken.items():
        if is_broken:
            raise errors.invalid(where, "", why)


def _boot_disk(cloud, disk, machine_type, bulk, where):
    if not disk.get("boot"):
        raise errors.invalid(where, "", "The first disk must be a boot disk.")
    wanted, where = disk.get("initializeParams", {}), f"{where}.initializeParams"
    source = wanted.get("sourceImage", "")
    if not (image := cloud.catalog.image(source)):
        why = "The referenced image resource cannot be found."
        raise errors.invalid(f"{where}.sourceImage", source, why)
    family = FAMILIES[family_name(machine_type["name"])]
    if image.get("architecture", family.architecture) != family.architecture:
        raise errors.bad_request(
            f"Requested boot disk architecture ({image['architecture']}) is not compatible "
            f"with machine type architecture ({family.architecture})."
        )
    size = wanted.get("diskSizeGb", int(image["diskSizeGb"]))
    if not max(10, int(image["diskSizeGb"])) <= size <= 65536:
        why = (
            f"Requested disk size cannot be smaller than the image size ({image['diskSizeGb']} GB)"
        )
        raise errors.invalid(f"{where}.diskSizeGb", size, why)
    kind = family.disks[0]
    if "diskType" in wanted:
        zone = machine_type["zone"]
        kind = _zonal(wanted["diskType"], zone, "diskTypes", bulk, f"{where}.diskType")
    if kind not in family.disks:
        name = machine_type["name"]
        raise errors.bad_request(f"{kind} disk type cannot be used by {name} machine type.")
    if bulk and "diskName" in wanted:
        raise errors.invalid(f"{where}.diskName", wanted["diskName"])
    check_labels(wanted.get("labels", {}), f"{where}.labels")
    labels = {"labels": wanted["labels"]} if wanted.get("labels") else {}
    speed = {k: wanted[k] for k in ("provisionedThroughput", "provisionedIops") if k in wanted}
    iops = speed.get("provisionedIops", 3000 + 6 * size)
    if speed and not (
        kind == "hyperdisk-balanced"
        and 3000 <= iops <= 500 * size
        and 140 <= speed.get("provisionedThroughput", 140) <= min(2400, iops / 4)
    ):
        raise errors.invalid(where, speed, f"A {kind} disk of this size cannot have that speed.")
    fields = {"type": kind, "sizeGb": str(size), "sourceImage": image["selfLink"], **labels}
    return fields | {key: str(value) for key, value in speed.items()}


def _user_data(items, disk, where):
    """What the guest boots from."""
    values = {item.get("key", ""): item.get("value", "") for item in items}
    sizes = [len(value.encode()) for value in values.values()]
    if len(values) < len(items) or "" in values:
        raise errors.invalid(where, "", "Metadata keys must be present and distinct.")
    if max(sizes, default=0) > 256 * 1024 or sum(sizes) > 512 * 1024:
        raise errors.Refusal(413, "fieldSizeTooLarge", f"Value for field '{where}' is too large.")
    if "/debian-cloud/" in disk["sourceImage"] or "user-data" not in values:  # no cloud-init
        return script.as_cloud_config(values.get("startup-script", ""))
    if values.get("user-data-encoding") != "base64":
        return values.get("user-data", "")
    data = base64.b64decode(values.get("user-data", ""))
    return (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()
