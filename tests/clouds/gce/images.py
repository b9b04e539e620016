"""Images that are made from disks."""

import time
import zlib

from tests.clouds.gce import errors, listing, properties
from tests.clouds.gce.discovery import relative
from tests.clouds.gce.networks import NAME

ARCHIVE_BYTES = 5 << 30


class Images:
    def __init__(self, cloud):
        self.cloud = cloud
        self._made = {}
        self.handlers = {
            "images.insert": self._insert,
            "images.list": self._list,
            "images.setLabels": self._set_labels,
            "images.delete": self._delete,
        }

    def refresh(self):
        for path, operation in self._made.items():
            if (image := self.cloud.catalog.images.get(path)) and operation.done:
                image["status"] = "FAILED" if operation.outcome else "READY"
                image["archiveSizeBytes"] = str(ARCHIVE_BYTES)

    def left(self):
        images = self.cloud.catalog.images
        return [p for p in self._made if "dask-vm-cluster" in images.get(p, {}).get("labels", {})]

    def _insert(self, query):
        cloud, body = self.cloud, query.body
        path = _folder(query) + body.get("name", "")
        if not NAME.fullmatch(body.get("name", "")):
            raise errors.invalid("resource.name", body.get("name"))
        if path in cloud.catalog.images:
            raise errors.already_exists(path)
        disk = cloud.instances.disks.get(relative(body["sourceDisk"]))
        if not (disk and disk.exists):
            raise errors.not_found(body["sourceDisk"])
        if disk.instance.state == "running" and not query.get("forceCreate"):
            raise errors.Refusal(400, "resourceInUseByAnotherResource", "The disk is being used")
        cloud.iam.require(query.caller, "compute.disks.useReadOnly", disk.path)
        properties.check_labels(body.get("labels", {}), "resource.labels")
        source = cloud.catalog.image(disk.fields["sourceImage"])
        cloud.catalog.add_image(
            body["name"], None, None, source["architecture"], disk.fields["sizeGb"]
        )
        cloud.catalog.images[path] |= {
            "status": "PENDING",
            "creationTimestamp": listing.timestamp(time.time()),
            "storageLocations": body.get("storageLocations", ["us"]),
            **_labelled(body.get("labels", {})),
        }
        cloud.save_disk(disk.instance, cloud.catalog.images[path]["selfLink"])
        failures = (
            [errors.failure(400, "INTERNAL", cloud.image_failure)] if cloud.image_failure else []
        )
        self._made[path] = cloud.operations.start(
            query, "insert", path, failures, cloud.image_seconds
        )
        return self._made[path]

    def _list(self, query):
        self.refresh()
        own = [
            each for p, each in self.cloud.catalog.images.items() if p.startswith(_folder(query))
        ]
        return listing.listed(self.cloud, query, "image", own)

    def _set_labels(self, query):
        path, image = self._settled(query, query["resource"])
        if query.body.get("labelFingerprint") != image["labelFingerprint"]:
            raise errors.Refusal(
                412, "conditionNotMet", "Labels fingerprint either invalid or changed"
            )
        image |= _labelled(query.body.get("labels", {}))
        return self.cloud.operations.start(query, "setLabels", path).describe()

    def _delete(self, query):
        path, _ = self._settled(query, query["image"])
        del self.cloud.catalog.images[path]
        return self.cloud.operations.start(query, "delete", path)

    def _settled(self, query, name):
        self.refresh()
        path = _folder(query) + name
        if not (image := self.cloud.catalog.images.get(path)):
            raise errors.not_found(path)
        if image["status"] == "PENDING":
            raise errors.not_ready(path)
        return path, image


def _folder(query):
    return f"projects/{query['project']}/global/images/"


def _labelled(labels):
    return {"labels": labels, "labelFingerprint": str(zlib.crc32(repr(labels).encode()))}
