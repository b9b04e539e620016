"""The images that ``bake`` makes."""

from __future__ import annotations

import contextlib
import uuid

from dask_vmprovider.abilities import Image
from dask_vmprovider.errors import ImageError, PermissionDeniedError, VMProviderError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api, Json, creation_time, locate
from dask_vmprovider.gcp.errors import NotFoundError
from dask_vmprovider.gcp.images import SCRIPT_LABEL
from dask_vmprovider.gcp.prices import Prices
from dask_vmprovider.model import (
    BAKE_LABEL,
    CLUSTER_LABEL,
    OWNER_LABEL,
    VM,
    ClusterIdentity,
    Resource,
)

IMAGE = "image"
_FIELDS = (
    "name,selfLink,status,labels,labelFingerprint,creationTimestamp,architecture,archiveSizeBytes,"
    "storageLocations"
)


class BakedImages:
    def __init__(self, api: Api, prices: Prices) -> None:
        self._api = api
        self._prices = prices
        self._begun: dict[str, Json] = {}
        """By cluster, the operations of the unfinished images that were asked for here."""

    def check_name(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._api.call("images.get", image=name)
            raise ImageError(
                f"Project {self._api.project} has an image named {name!r} already.",
                f"Choose another name, or run `dask-vm images --delete {name}`.",
            )

    def create(self, cluster: ClusterIdentity, vm: VM, name: str) -> None:
        instance = self._api.call("instances.get", zone=vm.zone, instance=vm.name)
        keys = {item["key"] for item in instance.get("metadata", {}).get("items", ())}
        body = {
            "name": name,
            "description": "Baked by dask-vmprovider",
            "sourceDisk": next(disk["source"] for disk in instance["disks"] if disk.get("boot")),
            "storageLocations": [names.region_of(vm.zone)],
            "labels": cluster.image_labels()
            | ({} if "user-data" in keys else {SCRIPT_LABEL: "true"}),
        }
        self._begun[cluster.id] = {}
        self._begun[cluster.id] = self._api.call(
            "images.insert", body=body, forceCreate=True, requestId=str(uuid.uuid4())
        )

    def finish(self, cluster_id: str) -> Image | None:
        collection, where = locate(self._begun[cluster_id])
        operation = self._api.call(f"{collection}.get", **where)
        if operation["status"] != "DONE":
            return None
        if error := self._api.failure(operation):
            raise error
        found = self._api.call("images.get", image=names.last(operation["targetLink"]))
        found["labels"].pop(CLUSTER_LABEL, None)
        image = self._described(found)
        body = {"labels": found["labels"], "labelFingerprint": found["labelFingerprint"]}
        try:
            self._api.complete(self._api.call("images.setLabels", resource=image.name, body=body))
        except VMProviderError:
            # It takes no token, so a second try finds the fingerprint changed by the first.
            if CLUSTER_LABEL in self._api.call("images.get", image=image.name)["labels"]:
                raise
        del self._begun[cluster_id]
        return image

    def all(self) -> list[Image]:
        return [self._described(each) for each in self._list(f"labels.{BAKE_LABEL}:*")]

    def delete(self, name: str) -> None:
        """One that is still being made cannot be deleted, which raises ``TransientError``."""
        with contextlib.suppress(NotFoundError):
            self._api.complete(
                self._api.call("images.delete", image=name, requestId=str(uuid.uuid4()))
            )

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        """Images that no bake has finished."""
        if cluster_id and cluster_id not in self._begun:
            return []
        try:
            found = self._list(
                f"labels.{CLUSTER_LABEL}" + (f"={cluster_id}" if cluster_id else ":*")
            )
        except PermissionDeniedError:
            if cluster_id:
                raise
            return []  # who may not list them has made none
        return [
            Resource(
                IMAGE, each["name"], each["labels"][CLUSTER_LABEL], created=creation_time(each)
            )
            for each in found
            if each["labels"].get(BAKE_LABEL) == each["labels"][CLUSTER_LABEL]
        ]

    def _list(self, wanted: str) -> list[Json]:
        return list(self._api.items("images.list", _FIELDS, filter=wanted))

    def _described(self, image: Json) -> Image:
        size, labels = int(image.get("archiveSizeBytes", 0)) or None, image["labels"]
        rate = self._prices.images(image["storageLocations"][0]) if size else None
        path = names.path_of(image["selfLink"])
        return Image(
            name=image["name"],
            id=path,
            state="unfinished" if CLUSTER_LABEL in labels else "ready",
            architecture="aarch64" if image.get("architecture") == "ARM64" else "x86_64",
            owner=labels.get(OWNER_LABEL, ""),
            created=creation_time(image),
            size=size,
            monthly_cost=size and rate and size / 2**30 * rate,
            option={"source_image": path},
            bake=labels[BAKE_LABEL],
        )
