"""Finding the boot image, and the disk that it needs."""

from __future__ import annotations

import time
from dataclasses import dataclass

from dask_vmprovider.errors import ImageError
from dask_vmprovider.gcp import families, names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.model import Offering, Shape

DEFAULT_DISK_GB = 50
SCRIPT_LABEL = "dask-vm-startup-script"
"""On an image that was baked from one with no cloud-init."""
_SMALLEST_DISK_GB = 10
# Their VMs would boot, be unable to run the agent, and sit there.
_UNFIT = {"windows-cloud": "systemd", "cos-cloud": "apt"}
_PLAIN = "projects/ubuntu-os-cloud/global/images/family/"
_ACCELERATED = "projects/ubuntu-os-accelerator-images/global/images/family/"
_DRIVERS = (580, 595)
_NEWEST_KNOWN = 26
"""The year of the newest Ubuntu LTS that this release was written for."""


@dataclass(frozen=True)
class BootDisk:
    image: str
    """One build and not a family, so that all of a cluster's VMs are alike."""
    gigabytes: int
    has_cloud_init: bool


class Images:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._found: dict[tuple[str, ...], Json] = {}

    def boot_disk(self, offering: Offering, shape: Shape) -> BootDisk:
        source = shape.extras.get("source_image")
        candidates = (source,) if source else _defaults(offering)
        if candidates not in self._found:
            self._found[candidates] = self._find(candidates)
        image = self._found[candidates]
        path = names.path_of(image["selfLink"])
        if lacking := _UNFIT.get(names.part(path, "projects") or ""):
            raise ImageError(
                f"The image {path} has no {lacking}, so its VMs could not start Dask.",
                "Drop source_image, or name an image that is based on Ubuntu or Debian.",
            )
        if image.get("status", "READY") != "READY":
            raise ImageError(f"The image {path} is {image['status']}.", "Use one that is READY.")
        built_for = {"ARM64": "aarch64", "X86_64": "x86_64"}.get(image.get("architecture", ""))
        if built_for not in (None, offering.architecture):
            raise ImageError(
                f"The image {path} is for {built_for}, "
                f"but {offering.machine_type} is {offering.architecture}.",
                "Drop source_image, or choose machine types that suit it.",
            )
        least = max(int(image.get("diskSizeGb", 0)), _SMALLEST_DISK_GB)
        if shape.disk_size and shape.disk_size < least:
            raise ImageError(
                f"The image {path} needs a disk of {least} GB, "
                f"but filesystem_size is {shape.disk_size}.",
                "Raise it, or drop it.",
            )
        is_debian = names.part(path, "projects") == "debian-cloud"
        has_cloud_init = not is_debian and SCRIPT_LABEL not in image.get("labels", {})
        return BootDisk(path, shape.disk_size or max(least, DEFAULT_DISK_GB), has_cloud_init)

    def _find(self, candidates: tuple[str, ...]) -> Json:
        for path in candidates:
            project, name = names.part(path, "projects") or self._api.project, names.last(path)
            try:
                if path.split("/")[-2:-1] == ["family"]:
                    return self._api.call("images.getFromFamily", project=project, family=name)
                return self._api.call("images.get", project=project, image=name)
            except NotFoundError as error:
                missing = error
        raise ImageError(
            f"There is no image {candidates[0]!r} in project {project}. {missing.cause}",
            'Set source_image="projects/PROJECT/global/images/family/FAMILY" to one that '
            "`gcloud compute images list` shows.",
        ) from missing


def _defaults(offering: Offering) -> tuple[str, ...]:
    """Image families, best first."""
    # An LTS comes in April of each even year. Those that are newer than this code come last, for
    # when Google has deprecated the others.
    later = range(_NEWEST_KNOWN + 2, time.gmtime().tm_year % 100 + 1, 2)
    if families.has_tpus(offering.machine_type):
        is_seventh = families.family(offering.machine_type) == "tpu7x"
        chips, first = ("tpu7x", 24) if is_seventh else ("v5e-v5p-v6e", 22)
        years = (*range(first, _NEWEST_KNOWN + 1, 2), *later)
        return tuple(f"{_ACCELERATED}ubuntu-accel-{year}04-amd64-tpu-{chips}" for year in years)
    suffix = "arm64" if offering.architecture == "aarch64" else "amd64"
    if offering.gpus:
        return tuple(
            f"{_ACCELERATED}ubuntu-accelerator-{year}04-{suffix}-with-nvidia-{driver}"
            for year in (24, _NEWEST_KNOWN, *later)
            for driver in _DRIVERS
        )
    years = (*range(_NEWEST_KNOWN, 23, -2), *later)
    return tuple(f"{_PLAIN}ubuntu-{year}04-lts-{suffix}" for year in years)
