"""The AMIs that ``bake`` makes, and their snapshots."""

from __future__ import annotations

import contextlib
from datetime import datetime

from dask_vmprovider.abilities import Image
from dask_vmprovider.aws.api import (
    CONSISTENCY_SECONDS,
    Api,
    Description,
    attempts,
    filters,
    tag_specification,
    tags_of,
)
from dask_vmprovider.aws.catalog import ARCHITECTURES
from dask_vmprovider.aws.errors import code_of
from dask_vmprovider.aws.prices import Prices
from dask_vmprovider.errors import ImageError, PermissionDeniedError, VMProviderError
from dask_vmprovider.model import (
    BAKE_LABEL,
    CLUSTER_LABEL,
    OWNER_LABEL,
    VM,
    ClusterIdentity,
    Resource,
)

IMAGE, SNAPSHOT = "image", "snapshot"
_GONE = ("InvalidAMIID.NotFound", "InvalidAMIID.Unavailable", "InvalidSnapshot.NotFound")


class BakedImages:
    def __init__(self, api: Api, prices: Prices) -> None:
        self._api = api
        self._prices = prices
        self._begun: dict[str, str | None] = {}
        """By cluster, the unfinished images that were asked for here. Listings lag."""

    def check_name(self, name: str) -> None:
        if self._images({"name": [name]}):
            raise ImageError(
                f"This account has an image named {name!r} in {self._api.region} already.",
                f"Choose another name, or run `dask-vm images --delete {name}`.",
            )
        trial = {"InstanceId": "i-" + "0" * 17, "Name": name, "DryRun": True}
        try:
            self._api.attempt("create_image", trial)
        except PermissionDeniedError:
            raise
        except VMProviderError:  # that it would have worked, or that there is no such VM
            pass

    def create(self, cluster: ClusterIdentity, vm: VM, name: str) -> None:
        labels = cluster.image_labels()
        lasting = {key: value for key, value in labels.items() if key != CLUSTER_LABEL}
        self._begun[cluster.id] = None
        try:
            self._begun[cluster.id] = self._api.call(
                "create_image",
                InstanceId=vm.id,
                Name=name,
                Description="Baked by dask-vmprovider",
                NoReboot=True,
                TagSpecifications=[
                    tag_specification(IMAGE, labels),
                    tag_specification(SNAPSHOT, lasting),
                ],
            )["ImageId"]
        except VMProviderError as error:
            # The call takes no token, so its own earlier try may be what has the name.
            if code_of(error) != "InvalidAMIName.Duplicate" or not self._await(cluster.id):
                raise

    def finish(self, cluster_id: str) -> Image | None:
        found = self._images({f"tag:{BAKE_LABEL}": [cluster_id]})
        if not found or found[0]["State"] in ("pending", "transient"):
            return None
        if found[0]["State"] != "available":
            why = found[0].get("StateReason", {}).get("Message", found[0]["State"])
            raise ImageError(f"EC2 could not make the image: {why}.", "Try again.")
        image = self._described(found[0], self._snapshots(cluster_id), is_finished=True)
        self._api.call("delete_tags", Resources=[image.id], Tags=[{"Key": CLUSTER_LABEL}])
        del self._begun[cluster_id]
        return image

    def all(self) -> list[Image]:
        found = self._images({"tag-key": [BAKE_LABEL]})
        snapshots = self._snapshots(None) if found else []
        return [self._described(i, snapshots, CLUSTER_LABEL not in tags_of(i)) for i in found]

    def delete(self, image_id: str, bake: str) -> None:
        self._remove("deregister_image", ImageId=image_id, DeleteAssociatedSnapshots=True)
        # That may pass over those of an image that is still being made.
        for snapshot in self._snapshots(bake):
            self.delete_snapshot(snapshot["SnapshotId"])
        self._begun.pop(bake, None)

    def delete_snapshot(self, snapshot_id: str) -> None:
        self._remove("delete_snapshot", SnapshotId=snapshot_id)

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        """Images that no bake has finished, and snapshots whose image has gone."""
        if cluster_id in self._begun:
            assert cluster_id
            found = [each["ImageId"] for each in self._await(cluster_id)] or [
                self._begun[cluster_id]
            ]
            return [Resource(IMAGE, each, cluster_id) for each in filter(None, found)]
        with contextlib.suppress(PermissionDeniedError):  # who may not list them has made none
            if cluster_id is None:
                return self._abandoned()
        return []

    def _abandoned(self) -> list[Resource]:
        snapshots, images = self._snapshots(None), self._images({"tag-key": [BAKE_LABEL]})
        bakes = set(map(_bake, images))
        return [
            *(
                Resource(IMAGE, each["ImageId"], _bake(each), created=_created(each))
                for each in images
                if CLUSTER_LABEL in tags_of(each)
            ),
            *(
                Resource(SNAPSHOT, s["SnapshotId"], _bake(s), created=s["StartTime"].timestamp())
                for s in snapshots
                if _bake(s) not in bakes
            ),
        ]

    def _await(self, bake: str) -> list[Description]:
        # With no id, the call was refused or its reply lost, and there may be nothing to find.
        for _ in attempts(CONSISTENCY_SECONDS if self._begun.get(bake) else 3):
            if found := self._images({f"tag:{BAKE_LABEL}": [bake]}):
                return found
        return []

    def _remove(self, method: str, **arguments: object) -> None:
        try:
            self._api.call(method, "ec2", **arguments)
        except VMProviderError as error:
            if code_of(error) not in _GONE:
                raise

    def _images(self, wanted: dict[str, list[str]]) -> list[Description]:
        found = self._api.pages(
            "describe_images", "Images", Owners=["self"], Filters=filters(wanted)
        )
        return [each for each in found if each["State"] != "deregistered"]

    def _snapshots(self, bake: str | None) -> list[Description]:
        wanted = filters({f"tag:{BAKE_LABEL}": [bake]} if bake else {"tag-key": [BAKE_LABEL]})
        return self._api.pages("describe_snapshots", "Snapshots", OwnerIds=["self"], Filters=wanted)

    def _described(
        self, image: Description, snapshots: list[Description], is_finished: bool
    ) -> Image:
        sizes = [s.get("FullSnapshotSizeInBytes", 0) for s in snapshots if _bake(s) == _bake(image)]
        size = sum(sizes) if sizes and all(sizes) else None
        rate = self._prices.snapshots() if size else None
        return Image(
            name=image["Name"],
            id=image["ImageId"],
            state="ready" if is_finished else "unfinished",
            architecture=ARCHITECTURES.get(image["Architecture"]) or image["Architecture"],
            owner=tags_of(image).get(OWNER_LABEL, ""),
            created=_created(image),
            size=size,
            monthly_cost=size and rate and size / 2**30 * rate,
            option={"ami": image["ImageId"]},
            bake=_bake(image),
        )


def _bake(description: Description) -> str:
    return tags_of(description)[BAKE_LABEL]


def _created(image: Description) -> float:
    return datetime.fromisoformat(image["CreationDate"]).timestamp()
