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
_SMALLEST_DISK_GB = 10
# Their VMs would boot, be unable to run the agent, and sit there.
_UNFIT = {"windows-cloud": "systemd", "cos-cloud": "apt"}
_PLAIN = "projects/ubuntu-os-cloud/global/images/family/"
_ACCELERATED = "projects/ubuntu-os-accelerator-images/global/images/family/"
_DRIVERS = (580, 595)
"""The oldest first: later branches have dropped the P4, P100 and V100."""


@dataclass(frozen=True)
class BootDisk:
    image: str
    """One build and not a family, so that all of a cluster's VMs are alike."""
    gigabytes: int

    @property
    def has_cloud_init(self) -> bool:
        return names.part(self.image, "projects") != "debian-cloud"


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
        return BootDisk(path, shape.disk_size or max(least, DEFAULT_DISK_GB))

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
            f"There is no image {path!r} in project {project}. {missing.cause}",
            'Set source_image="projects/PROJECT/global/images/family/FAMILY" to one that '
            "`gcloud compute images list` shows.",
        ) from missing


def _defaults(offering: Offering) -> tuple[str, ...]:
    """Image families, best first."""
    if families.family(offering.machine_type) == "tpu7x":
        return (_ACCELERATED + "ubuntu-accel-2404-amd64-tpu-tpu7x",)
    if families.has_tpus(offering.machine_type):
        return (_ACCELERATED + "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",)
    suffix = "arm64" if offering.architecture == "aarch64" else "amd64"
    if offering.gpus:
        family = f"{_ACCELERATED}ubuntu-accelerator-2404-{suffix}-with-nvidia-"
        return tuple(f"{family}{driver}" for driver in _DRIVERS)
    # An LTS comes in April of each even year. Until its family exists, an earlier one is current.
    years = range(max(time.gmtime().tm_year % 100 // 2 * 2, 26), 23, -2)
    return tuple(f"{_PLAIN}ubuntu-{year}04-lts-{suffix}" for year in years)
