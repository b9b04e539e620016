"""Listing every zone at once, some of which may be down."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dask_vmprovider.errors import TransientError, VMProviderError
from dask_vmprovider.gcp import names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.outages import SOME_ZONES, is_partial

_ZONAL = {"instances.aggregatedList": "instances.list", "disks.aggregatedList": "disks.list"}


def list_everywhere(
    api: Api, method: str, fields: str, query: str, likely_zones: Callable[[], Iterable[str]]
) -> tuple[list[Json], set[str]]:
    """These fields of all that was listed, and the zones or regions that were left out."""
    try:
        return _at_once(api, method, fields, query)
    except TransientError as error:
        if getattr(error.__cause__, "status_code", 0) < 500:
            raise
        # Google does not say whether one zone that is down fails the whole call.
        zones = sorted(likely_zones())
        found, missing = _zone_by_zone(api, _ZONAL[method], fields, query, zones)
        if len(missing) == len(zones):
            raise
        return found, {*missing, "other zones"}


def _at_once(api: Api, method: str, fields: str, query: str) -> tuple[list[Json], set[str]]:
    collection = method.partition(".")[0]
    mask = "nextPageToken,unreachables,warning/code,items/*/warning/code"
    found: list[Json] = []
    missing: set[str] = set()
    is_whole = True
    for page in api.pages(method, fields=f"{mask},items/*/{collection}({fields})", filter=query):
        is_whole &= not is_partial(page)
        missing.update(map(names.last, page.get("unreachables", ())))
        for place, scope in page.get("items", {}).items():
            found += scope.get(collection, ())
            if is_partial(scope):
                missing.add(names.last(place))
    return found, missing if missing or is_whole else {SOME_ZONES}


def _zone_by_zone(
    api: Api, method: str, fields: str, query: str, zones: list[str]
) -> tuple[list[Json], set[str]]:
    mask = f"nextPageToken,warning/code,items({fields})"
    requests = [api.request(method, zone=zone, filter=query, fields=mask) for zone in zones]
    found: list[Json] = []
    missing = set()
    for index, page in api.send_batch(dict(enumerate(requests))).items():
        if isinstance(page, VMProviderError) or is_partial(page):
            missing.add(zones[index])
        elif page.get("nextPageToken"):
            found += api.items(method, fields, zone=zones[index], filter=query)
        else:
            found += page.get("items", ())
    return found, missing
