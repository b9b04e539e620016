"""Where a Cloud Storage bucket is, and what it costs to read."""

from __future__ import annotations

from dask_vmprovider.abilities import Bucket
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api
from dask_vmprovider.gcp.errors import NotFoundError

_DUAL_REGIONS = {
    "nam4": ("us-central1", "us-east1"),
    "eur4": ("europe-west4", "europe-north1"),
    "eur5": ("europe-west1", "europe-west2"),
    "eur7": ("europe-west2", "europe-west3"),
    "eur8": ("europe-west3", "europe-west6"),
    "asia1": ("asia-northeast1", "asia-northeast2"),
}
_MULTI_REGIONS = {"us": "us-central1", "eu": "europe-west4", "asia": "asia-east1"}
"""A large region inside each."""
_MULTI_REGION = "the multi-region "
_CONTINENTS = {"us": "northamerica"}
_WITHIN = {"northamerica": 0.02, "europe": 0.02, "southamerica": 0.14}
_ACROSS = {"northamerica": 0.05, "europe": 0.05, "asia": 0.08, "australia": 0.10}
"""Both in USD a GB, roughly. Between two continents, the dearer one's counts."""


def locate(api: Api, url: str, usual_region: str) -> Bucket:
    """Unlike ``buckets.get``, this needs only the right to list objects, which readers have."""
    scheme, _, path = url.partition("://")
    if scheme != "gs":
        raise ConfigurationError(
            f"near={url!r} is no Cloud Storage bucket, so no region of Google's is beside it.",
            "Use the cluster class of the bucket's cloud, or drop near.",
        )
    name, _, prefix = path.partition("/")
    try:
        layout = api.call("storage:buckets.getStorageLayout", bucket=name, prefix=prefix or None)
    except NotFoundError as error:
        raise ConfigurationError(f"There is no bucket {name!r}.", "Check near.") from error
    except ConfigurationError as error:
        if not isinstance(error, PermissionDeniedError) and "requester pays" not in error.cause:
            raise
        raise PermissionDeniedError(
            f"Cloud Storage does not say where the bucket {name!r} is. {error.cause}",
            "Ask for storage.objects.list on it, or pass its region as zone= and drop near.",
        ) from error
    place = layout["location"].lower()
    listed = layout.get("customPlacementConfig", {}).get("dataLocations", ())
    regions = tuple(names.region_of(each.lower()) for each in listed) or _DUAL_REGIONS.get(place)
    if regions or names.is_region(place):
        regions = tuple(dict.fromkeys(regions or [place]))
        return Bucket(regions, " and ".join(regions))
    if place not in _MULTI_REGIONS:
        raise PermissionDeniedError(
            f"The bucket {name!r} is in {place.upper()}, whose regions are not known here.",
            "Pass one of them as zone=, and drop near.",
        )
    region = usual_region if place == "us" and usual_region[:3] == "us-" else _MULTI_REGIONS[place]
    return Bucket((region,), _MULTI_REGION + place.upper())


def read_price(bucket: Bucket, region: str) -> float:
    if region in bucket.regions and not bucket.place.startswith(_MULTI_REGION):
        return 0
    here, there = (_continent(each) for each in (region, bucket.regions[0]))
    if here == there:
        return _WITHIN.get(here, 0.08)
    return max(_ACROSS.get(each, 0.14) for each in (here, there))


def _continent(region: str) -> str:
    return _CONTINENTS.get(start := region.partition("-")[0], start)
