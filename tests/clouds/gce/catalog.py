"""What is on sale: zones, machine types, disk types and images."""

import re
from dataclasses import dataclass

from tests.clouds.gce import errors, listing
from tests.clouds.gce.discovery import LINK, relative

REGIONS = {"us-central1": "abcf", "us-east1": "bcd", "europe-west4": "abc"}
_PERSISTENT = ("pd-standard", "pd-balanced", "pd-ssd")
_THIRD = ("pd-balanced", "pd-ssd", "hyperdisk-balanced")
_HYPER = ("hyperdisk-balanced",)


@dataclass(frozen=True)
class Family:
    disks: tuple
    """The first is the default."""
    sizes: tuple = (2, 4, 8, 16, 32)
    gib_per_cpu: float = 4
    architecture: str = "X86_64"
    custom: bool = False
    gpu: str = ""
    zones: tuple = ()
    """If not everywhere."""


FAMILIES = {
    "e2": Family(_PERSISTENT, custom=True),
    "n1": Family(_PERSISTENT, (1, 2, 4, 8, 16, 32, 64, 96), 3.75, custom=True),
    "n2": Family(_PERSISTENT, (2, 4, 8, 16, 32, 48, 64, 96, 128), custom=True),
    "n2d": Family(_PERSISTENT, custom=True),
    "c3": Family(_THIRD, (4, 8, 22, 44, 88)),
    "n4": Family(_HYPER, custom=True),
    "c4": Family(_HYPER),
    "t2a": Family(_PERSISTENT, architecture="ARM64", zones=("us-central1-a", "us-central1-f")),
    "c4a": Family(_HYPER, architecture="ARM64"),
    "g2": Family(_THIRD[:2], (), gpu="nvidia-l4"),
    "a2": Family(_PERSISTENT, (), gpu="nvidia-tesla-a100", zones=("us-central1-a",)),
    "a3": Family(_THIRD[::-1], (), gpu="nvidia-h100-80gb", zones=("us-central1-a",)),
    "g4": Family(_HYPER, (), gpu="nvidia-rtx-pro-6000", zones=("us-central1-b",)),
    "c4n": Family(_HYPER, (2, 4), zones=("us-central1-a",)),
    "m4": Family(_HYPER, (), zones=("us-central1-a",)),
    "m4n": Family(_HYPER, (), zones=("us-central1-a",)),
    "h4d": Family(_HYPER, (192,), 3.75, zones=("us-central1-a",)),
    "ct6e": Family(_HYPER, (), gpu="ct6e", zones=("us-central1-b",)),
}
_SHARED_CORE = {"e2-micro": 1024, "e2-small": 2048, "e2-medium": 4096}
_ACCELERATED = {
    "g2-standard-4": (4, 16, 1),
    "g2-standard-8": (8, 32, 1),
    "g2-standard-16": (16, 64, 1),
    "g2-standard-24": (24, 96, 2),
    "g2-standard-48": (48, 192, 4),
    "a2-highgpu-1g": (12, 85, 1),
    "a2-highgpu-2g": (24, 170, 2),
    **{f"a3-highgpu-{n}g": (26 * n, 234 * n, n) for n in (1, 2, 4, 8)},
    "g4-standard-12": (12, 45, 1),
    "g4-standard-48": (48, 180, 1),
    "c3-standard-4-lssd": (4, 16, 0),
    "m4-ultramem-112": (112, 2976, 0),
    "m4-ultramem-224": (224, 5952, 0),
    "m4n-hypermem-16": (16, 248, 0),
    "ct6e-standard-1t": (44, 176, 1),
    "ct6e-standard-4t": (180, 720, 4),
}
"""vCPUs, GiB, and built-in cards or chips."""
SPOT_ONLY = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g")
PART_OF_A_CARD = {"g4-standard-12": 0.25}
ATTACHED = {
    "nvidia-tesla-p4": ({1: 24, 2: 48, 4: 96}, ("us-central1-a",)),
    "nvidia-tesla-t4": ({1: 48, 2: 48, 4: 96}, ("us-central1-a", "us-central1-b", "us-east1-c")),
    "nvidia-tesla-v100": ({1: 12, 2: 24, 4: 48, 8: 96}, ("us-central1-a",)),
}
"""The most vCPUs of an N1 for each number of cards, and the zones that have them."""
LOCAL_SSDS = {
    "n1": {96: 1},
    "n2": {10: 1, 20: 2, 40: 4, 80: 8, 128: 16},
    "n2d": {16: 1, 48: 2},
    "g2": {16: 1, 24: 2, 48: 4},
    "a2": {12: 1, 24: 2},
}
"""By the most vCPUs, the fewest local SSDs that may be attached."""
_BUNDLED = {"c3-standard-4-lssd": 1, **{f"a3-highgpu-{n}g": 2 * n for n in (1, 2, 4, 8)}}


def family_name(machine_type):
    return "n1" if machine_type.startswith("custom-") else machine_type.partition("-")[0]


def region_of(zone):
    return zone.rpartition("-")[0]


def _size(name, family):
    """vCPUs and MiB, or None."""
    if name in _SHARED_CORE:
        return 2, _SHARED_CORE[name]
    if name in _ACCELERATED:
        return _ACCELERATED[name][0], _ACCELERATED[name][1] * 1024
    if match := re.fullmatch(r"\w+-(standard|highmem|highcpu)-(\d+)", name):
        cpus = int(match[2])
        gib = family.gib_per_cpu * {"standard": 1, "highmem": 2, "highcpu": 0.25}[match[1]]
        return (cpus, int(cpus * gib * 1024)) if cpus in family.sizes else None
    if family.custom and (match := re.fullmatch(r"(?:\w+-)?custom-(\d+)-(\d+)(-ext)?", name)):
        cpus, mib = int(match[1]), int(match[2])
        even = cpus % 2 == 0 or cpus in family.sizes
        if cpus and even and mib % 256 == 0 and mib >= 512 * cpus:
            return (cpus, mib) if match[3] or mib <= 8192 * cpus else None
    return None


class Catalog:
    def __init__(self, cloud):
        self.cloud = cloud
        self.zones = [f"{region}-{each}" for region, all_ in REGIONS.items() for each in all_]
        self.images = {}
        """By path. The last of a family is its newest."""
        for release in ("2204-lts", "2404-lts-amd64", "2604-lts-amd64"):
            for prefix in ("ubuntu", "ubuntu-minimal"):
                x86 = f"{prefix}-{release}"
                arm = x86.removesuffix("-amd64") + "-arm64"
                self.add_image(f"{x86}-v20261201", "ubuntu-os-cloud", x86)
                self.add_image(f"{arm}-v20261201", "ubuntu-os-cloud", arm, "ARM64")
        self.add_image("ubuntu-minimal-1804-bionic-v20201014", "ubuntu-os-cloud")
        self.add_image("debian-12-bookworm-v20261201", "debian-cloud", "debian-12")
        for family, architecture in {
            "ubuntu-accelerator-2404-amd64-with-nvidia-580": "X86_64",
            "ubuntu-accelerator-2404-arm64-with-nvidia-580": "ARM64",
            "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e": "X86_64",
        }.items():
            self.add_image(f"{family}-v1", "ubuntu-os-accelerator-images", family, architecture)
        self.counts_parts_of_cards = True
        """Whether a type with part of a GPU is said to have one, or no accelerator."""
        self.templates, self.policies = {}, set()
        """By path."""
        self.handlers = {
            "machineTypes.list": self._list_machine_types,
            "acceleratorTypes.list": self._list_accelerators,
            "instanceTemplates.get": self._get_template,
            "regionInstanceTemplates.get": self._get_template,
            "resourcePolicies.get": self._get_policy,
            "regions.get": self._get_region,
            "zones.get": lambda query: self._zone(query["project"], query["zone"]),
            "zones.list": self._list_zones,
            "machineTypes.get": self._get_machine_type,
            "images.get": self._get_image,
            "images.getFromFamily": self._get_image,
        }

    def add_image(self, name, project=None, family=None, architecture="X86_64", size=10):
        path = f"projects/{project or self.cloud.project}/global/images/{name}"
        self.images[path] = {
            "kind": "compute#image",
            "name": name,
            "selfLink": LINK + path,
            "status": "READY",
            "diskSizeGb": str(size),
            **({"architecture": architecture} if architecture else {}),
            **({"family": family} if family else {}),
        }
        return path

    def image(self, link):
        self.cloud.images.refresh()
        path = re.sub("^global/", f"projects/{self.cloud.project}/global/", relative(link))
        folder, is_family, family = path.partition("/family/")
        if not is_family:
            return self.images.get(path)
        current = ((p, i) for p, i in reversed(self.images.items()) if "deprecated" not in i)
        newest_first = (i for p, i in current if p.startswith(folder + "/"))
        return next((image for image in newest_first if image.get("family") == family), None)

    def machine_type(self, zone, name):
        family = FAMILIES.get(family_name(name))
        size = family and zone in (family.zones or self.zones) and _size(name, family)
        if not size:
            return None
        cards = _ACCELERATED.get(name, (0, 0, 0))[2]
        is_counted = self.counts_parts_of_cards or name not in PART_OF_A_CARD
        gpus = [{"guestAcceleratorType": family.gpu, "guestAcceleratorCount": cards}]
        return {
            "kind": "compute#machineType",
            "name": name,
            "zone": zone,
            "guestCpus": size[0],
            "memoryMb": size[1],
            "isSharedCpu": name in _SHARED_CORE,
            "selfLink": f"{LINK}projects/{self.cloud.project}/zones/{zone}/machineTypes/{name}",
            # The service leaves it out for the older x86 families.
            **({} if family_name(name) in ("e2", "n1") else {"architecture": family.architecture}),
            **(
                {"bundledLocalSsds": {"partitionCount": _BUNDLED[name]}} if name in _BUNDLED else {}
            ),
            **({"accelerators": gpus} if family.gpu and is_counted else {}),
        }

    def check_place(self, query):
        if query.get("zone", self.zones[0]) not in self.zones:
            raise errors.invalid("zone", query["zone"], "Unknown zone.")
        if "region" in query.parameters and query["region"] not in REGIONS:
            if query.operation == "regions.get":
                raise errors.not_found(f"projects/{query['project']}/regions/{query['region']}")
            raise errors.invalid("region", query["region"], "Unknown region.")

    def _zone(self, project, zone):
        return {
            "kind": "compute#zone",
            "name": zone,
            "status": "UP",
            "region": f"{LINK}projects/{project}/regions/{region_of(zone)}",
            "selfLink": f"{LINK}projects/{project}/zones/{zone}",
        }

    def _list_zones(self, query):
        zones = (self._zone(query["project"], zone) for zone in self.zones)
        return listing.listed(self.cloud, query, "zone", zones)

    def _get_region(self, query):
        base, region = f"{LINK}projects/{query['project']}", query["region"]
        return {
            "kind": "compute#region",
            "quotas": self.cloud.quota_checks.report(region),
            "name": region,
            "status": "UP",
            "zones": [f"{base}/zones/{zone}" for zone in self.zones if region_of(zone) == region],
            "selfLink": f"{base}/regions/{region}",
        }

    def _list_machine_types(self, query):
        names = [*_SHARED_CORE, *_ACCELERATED] + [
            f"{name}-{kind}-{cpus}"
            for name, family in FAMILIES.items()
            for kind in ("standard", "highmem", "highcpu")
            for cpus in family.sizes
        ]
        found = filter(None, (self.machine_type(query["zone"], name) for name in names))
        return listing.listed(self.cloud, query, "machineType", found)

    def _list_accelerators(self, query):
        folder = f"{LINK}projects/{query['project']}/zones/{query['zone']}/acceleratorTypes/"
        most = {n: max(counts) for n, (counts, zones) in ATTACHED.items() if query["zone"] in zones}
        found = [
            {"name": name, "maximumCardsPerInstance": count, "selfLink": folder + name}
            for name, count in {**most, "nvidia-l4": 8}.items()
        ]
        return listing.listed(self.cloud, query, "acceleratorType", found)

    def _get_template(self, query):
        scope = f"regions/{query['region']}" if query.get("region") else "global"
        path = f"projects/{query['project']}/{scope}/instanceTemplates/{query['instanceTemplate']}"
        if path not in self.templates:
            raise errors.not_found(path)
        return {"selfLink": LINK + path, "properties": self.templates[path]}

    def _get_policy(self, query):
        path = f"projects/{query['project']}/regions/{query['region']}/resourcePolicies/"
        if (path := path + query["resourcePolicy"]) not in self.policies:
            raise errors.not_found(path)
        return {"selfLink": LINK + path, "groupPlacementPolicy": {"collocation": "COLLOCATED"}}

    def _get_machine_type(self, query):
        zone, name = query["zone"], query["machineType"]
        if found := self.machine_type(zone, name):
            return found
        raise errors.not_found(f"projects/{query['project']}/zones/{zone}/machineTypes/{name}")

    def _get_image(self, query):
        name = query.get("image") or f"family/{query['family']}"
        path = f"projects/{query['project']}/global/images/{name}"
        if found := self.image(path):
            return found
        raise errors.not_found(path)
