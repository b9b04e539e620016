"""The image that a VM boots, and the disk that it needs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.catalog import Catalog
from dask_vmprovider.azure.names import Json
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import ImageError, PermissionDeniedError
from dask_vmprovider.model import Offering, Shape

DEFAULT_DISK_GB = 64
"""Disks are billed by tier, so any size from 33 GB costs as much."""
_UBUNTU_GB = 30
_UBUNTUS = ("ubuntu-26_04-lts", "ubuntu-24_04-lts")
_FOR_GPUS = {"publisher": "microsoft-dsvm", "offer": "ubuntu-hpc", "sku": "2404"}
_HINT = "`az vm image list --all --publisher Canonical` lists some. Or leave vm_image out."


@dataclass(frozen=True)
class Image:
    reference: Mapping[str, str]
    plan: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return ":".join(self.reference.values())


class Images:
    def __init__(
        self, api: Api, options: AzureOptions, catalog: Catalog, location: Callable[[], str]
    ) -> None:
        self._api = api
        self._options = options
        self._catalog = catalog
        self._location = location
        self._found: dict[tuple[str, bool], Image] = {}

    @property
    def is_default(self) -> bool:
        return not (self._options.vm_image or self._options.marketplace_plan)

    def suited_to(self, offering: Offering) -> Image:
        size = self._catalog.known(offering.machine_type)
        if self.is_default and size and not size.boots_default_image:
            raise ImageError(
                f"No default image suits {size.name}.",
                "Pass a vm_image of its generation, with any GPU driver, or choose another size.",
            )
        key = offering.architecture, bool(offering.gpus)
        if key not in self._found:
            self._found[key] = self._look_up(offering)
        return self._found[key]

    def disk_size(self, offering: Offering, shape: Shape) -> int | None:
        """None leaves it to the image. Calls nothing."""
        least = DEFAULT_DISK_GB if offering.gpus else _UBUNTU_GB
        if self.is_default and shape.disk_size and shape.disk_size < least:
            raise ImageError(
                f"filesystem_size is {shape.disk_size} GB, and the image needs {least}.",
                "Raise it.",
            )
        return shape.disk_size or (DEFAULT_DISK_GB if self.is_default else None)

    def disk_type(self, offering: Offering, shape: Shape) -> str:
        size = self._catalog.known(offering.machine_type)
        best = "Premium_LRS" if size and size.has_premium_disks else "StandardSSD_LRS"
        return str(shape.extras.get("disk_type", best))

    def _look_up(self, offering: Offering) -> Image:
        named, plan = self._options.vm_image, self._options.marketplace_plan
        if isinstance(named, str):
            return self._by_id(named)
        choices = _defaults(offering)
        if plan:
            named = {"publisher": plan["publisher"], "offer": plan["product"], "sku": plan["name"]}
        if named:
            choices = [{**choices[0], **named}]
        for reference in choices:
            _refuse_old_ubuntu(reference)
            try:
                version = self._version(reference)
            except PermissionDeniedError:  # rights in one group may not reach the marketplace
                return Image(reference, plan)
            if version:
                _check_architecture(Image(reference), version, offering)
                return Image(reference, plan or version.get("properties", {}).get("plan"))
        raise ImageError(f"There is no image {Image(choices[0])} in {self._location()}.", _HINT)

    def _by_id(self, image_id: str) -> Image:
        if not image_id.lower().startswith("/subscriptions/"):
            kind = "community" if image_id.lower().startswith("/community") else "shared"
            return Image({f"{kind}GalleryImageId": image_id}, self._options.marketplace_plan)
        # Galleries have API versions of their own, so the launch is left to check those.
        if "/galleries/" not in image_id.lower() and not self._api.find(image_id):
            raise ImageError(f"There is no image {image_id}.", "`az image list` lists yours.")
        return Image({"id": image_id}, self._options.marketplace_plan)

    def _version(self, reference: Mapping[str, str]) -> Json | None:
        publisher, offer, sku, version = reference.values()
        versions = names.path(
            self._api.subscription,
            f"Microsoft.Compute/locations/{self._location()}/publishers/{publisher}"
            f"/artifacttypes/vmimage/offers/{offer}/skus/{sku}/versions",
        )
        if version.lower() == "latest":
            newest = self._api.existing(versions, top="1", orderby="name desc")
            version = newest[0]["name"] if newest else ""
        return self._api.find(f"{versions}/{version}") if version else None


def _defaults(offering: Offering) -> list[dict[str, str]]:
    if offering.gpus:
        return [{**_FOR_GPUS, "version": "latest"}]
    sku = "server-arm64" if offering.architecture == "aarch64" else "server"
    return [
        {"publisher": "Canonical", "offer": offer, "sku": sku, "version": "latest"}
        for offer in _UBUNTUS
    ]


def _refuse_old_ubuntu(reference: Mapping[str, str]) -> None:
    """dask-cloudprovider's default, which people have copied into their settings."""
    if reference["publisher"].lower() == "canonical" and re.match(r"1\d[._]04", reference["sku"]):
        raise ImageError(
            f"Ubuntu {reference['sku']} has no Python 3.8, which the boot needs.",
            "Leave vm_image out, to get the current Ubuntu LTS.",
        )


def _check_architecture(image: Image, version: Json, offering: Offering) -> None:
    built_for = version.get("properties", {}).get("architecture", "x64")
    if (built_for.lower() == "arm64") != (offering.architecture == "aarch64"):
        raise ImageError(
            f"The image {image} is for {built_for}, and {offering.machine_type} is "
            f"{offering.architecture}.",
            "Change vm_image or the size.",
        )
