"""The machine image: the user's, an Ubuntu LTS, or Ubuntu with NVIDIA's driver."""

from __future__ import annotations

import re
import threading
import time
from dataclasses import dataclass

from dask_vmprovider.aws.api import Api, Description, filters
from dask_vmprovider.aws.catalog import ARCHITECTURES
from dask_vmprovider.aws.names import is_id
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.template import Templates
from dask_vmprovider.errors import ImageError
from dask_vmprovider.model import Architecture, Offering
from dask_vmprovider.placement.gpus import gpu_matches

DEFAULT_DISK_GB = 50
_CANONICAL = {"us-gov-": "513442679011", "cn-": "837727238323", "": "099720109477"}
"""Canonical's account, by the start of the region's name. Anyone can publish under its names."""
_TESTED = 26
"""The year of the newest Ubuntu LTS that the agent has been checked against."""
_OLD_GPUS = ("K520", "K80", "M60", "V100")
"""NVIDIA's open driver starts with the generation after these."""


@dataclass(frozen=True)
class Image:
    id: str
    architecture: str
    root_device: str
    least_size: int
    """Of the boot disk, in GiB."""
    usual_size: int
    other_devices: tuple[str, ...]


class Images:
    def __init__(self, api: Api, options: EC2Options, templates: Templates) -> None:
        self._api = api
        self._options = options
        self._templates = templates
        self._lock = threading.Lock()
        self._found: dict[object, Image] = {}

    def suits(self, offering: Offering) -> bool:
        if self._users():
            return self._image(offering).architecture == offering.architecture
        return not any(gpu_matches(old, offering.gpu_type) for old in _OLD_GPUS)

    def suited_to(self, offering: Offering) -> Image:
        image = self._image(offering)
        if self.suits(offering):
            return image
        if not self._users():
            raise ImageError(
                f"The default GPU image has no driver for the {offering.gpu_type} of "
                f"{offering.machine_type}.",
                "Choose a newer GPU, or name an image that has one with ami=.",
            )
        raise ImageError(
            f"The image {image.id} is for {image.architecture}, and {offering.machine_type} "
            f"is {offering.architecture}.",
            "Choose an ami and machine types that match, or leave ami out.",
        )

    def _users(self) -> str | None:
        return self._options.ami or self._templates.get().image

    def _image(self, offering: Offering) -> Image:
        ami = self._users()
        key = ami or (offering.architecture, bool(offering.gpus))
        with self._lock:
            if key in self._found:
                return self._found[key]
            if ami:
                image = _read(self._named(ami))
            elif offering.gpus:
                # Its own toolkits nearly fill the disk that it comes with.
                image = _read(self._with_driver(offering.architecture), room=DEFAULT_DISK_GB)
            else:
                image = _read(self._ubuntu(offering.architecture))
            return self._found.setdefault(key, image)

    def _named(self, ami: str) -> Description:
        if not is_id(ami, "ami"):
            # Only the account's own: a stranger could publish the same name.
            return self._newest("self", [ami], f"image of its own named {ami!r}")
        found = self._api.pages("describe_images", "Images", ImageIds=[ami])
        state = found[0]["State"] if found else "deregistered or private"
        if state != "available":
            raise ImageError(
                f"The image {ami} in {self._api.region} is {state}.",
                "Choose an ami that is available, or leave it out for Ubuntu.",
            )
        return found[0]

    def _ubuntu(self, architecture: Architecture) -> Description:
        word = "amd64" if architecture == "x86_64" else "arm64"
        names = [f"ubuntu/images/hvm-ssd*/ubuntu-*-{each}-{word}-server-*" for each in _releases(2)]
        region = self._api.region
        owner = next(account for start, account in _CANONICAL.items() if region.startswith(start))
        return self._newest(owner, names, f"Ubuntu LTS image for {architecture}")

    def _with_driver(self, architecture: Architecture) -> Description:
        word = "" if architecture == "x86_64" else "ARM64 "
        names = [
            f"Deep Learning {word}Base OSS Nvidia Driver GPU AMI (Ubuntu {each})*"
            for each in _releases(3)
        ]
        return self._newest("amazon", names, f"Deep Learning base image for {architecture}")

    def _newest(self, owner: str, names: list[str], what: str) -> Description:
        wanted = filters({"name": names, "state": ["available"]})
        found = self._api.pages("describe_images", "Images", Owners=[owner], Filters=wanted)
        if not found:
            raise ImageError(
                f"This account sees no {what} in {self._api.region}.", "Give an image's id as ami=."
            )
        return max(found, key=_preference)


def _releases(count: int) -> list[str]:
    """The newest tested one, those before it, and any that the calendar has brought since."""
    year = max(time.gmtime().tm_year % 100 // 2 * 2, _TESTED)  # an LTS comes in each even year
    return [f"{each}.04" for each in range(year, _TESTED - 2 * count, -2)]


def _preference(image: Description) -> tuple[bool, int, str]:
    """A later release is used only once no tested one is offered."""
    year = int(next(iter(re.findall(r"\b(\d\d)\.04\b", image["Name"])), 0))
    return year <= _TESTED, -abs(year - _TESTED), image["CreationDate"]


def _read(image: Description, room: int = 0) -> Image:
    ami, root = image["ImageId"], image.get("RootDeviceName", "")
    disks = {m["DeviceName"]: m["Ebs"] for m in image.get("BlockDeviceMappings", []) if "Ebs" in m}
    if root not in disks or image.get("Platform", "").lower() == "windows":
        raise ImageError(
            f"The image {ami} is not Linux on an EBS disk.", "Choose another, or leave ami out."
        )
    least = disks.pop(root).get("VolumeSize", 1)
    architecture = ARCHITECTURES.get(image["Architecture"]) or str(image["Architecture"])
    return Image(ami, architecture, root, least, max(DEFAULT_DISK_GB, least + room), tuple(disks))
