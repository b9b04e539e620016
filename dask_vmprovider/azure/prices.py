"""Prices from Azure's retail list, which needs no login."""

from __future__ import annotations

import bisect
import logging
import os
from collections.abc import Callable, Sequence

from dask_vmprovider._support.disk_cache import cached
from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.names import Json
from dask_vmprovider.model import Offering
from dask_vmprovider.placement.cost import HOURS_A_MONTH

logger = logging.getLogger(__name__)

_URL = "https://prices.azure.com/api/retail/prices"
_SIZES_A_CALL = 12  # longer filters are refused
_TIERS = {32: 4, 64: 6, 128: 10, 256: 15, 512: 20, 1024: 30, 2048: 40, 4096: 50}
"""A disk is billed as the smallest tier that holds it."""
_DISKS = {
    "Premium_LRS": ("P", "Premium SSD Managed Disks"),
    "StandardSSD_LRS": ("E", "Standard SSD Managed Disks"),
    "Standard_LRS": ("S", "Standard HDD Managed Disks"),
}


def billed_gb(size: int) -> int:
    tiers = list(_TIERS)
    return tiers[bisect.bisect_left(tiers, size)]


class Prices:
    def __init__(self, api: Api, location: Callable[[], str]) -> None:
        self._api = api
        self._location = location

    def machines(self, offerings: Sequence[Offering]) -> dict[Offering, float | None]:
        sizes = sorted({each.machine_type for each in offerings})
        filters = [
            " or ".join(f"armSkuName eq '{name}'" for name in sizes[first : first + _SIZES_A_CALL])
            for first in range(0, len(sizes), _SIZES_A_CALL)
        ]
        found = in_parallel(lambda each: self._items("Virtual Machines", f"({each})"), filters)
        known = {
            (item["armSkuName"], item["skuName"].endswith(" Spot")): item["retailPrice"]
            for items in found
            for item in items
            if _is_linux_vm(item)
        }
        return {each: known.get((each.machine_type, each.spot)) for each in offerings}

    def disk(self, kind: str, size: int) -> float | None:
        """In USD an hour."""
        letter, product = _DISKS[kind]
        tier = f"{letter}{_TIERS[billed_gb(size)]} LRS"
        for item in self._items("Storage", f"skuName eq '{tier}'"):
            # The same tier has meters for mounts and for operations.
            if item["productName"] == product and item["meterName"].endswith(("Disk", "Disks")):
                return float(item["retailPrice"]) / HOURS_A_MONTH
        return None

    def _items(self, service: str, condition: str) -> list[Json]:
        url = os.environ.get("DASK_VM_AZURE_PRICES_URL") or _URL
        whole = (
            f"serviceName eq '{service}' and armRegionName eq '{self._location()}' and "
            f"priceType eq 'Consumption' and {condition}"
        )
        try:
            return list(cached(["azure-prices", url, whole], lambda: self._fetch(url, whole)))
        except (OSError, ValueError, KeyError) as error:  # requests' errors are of the first two
            logger.debug("The prices are unknown: %s", error)
            return []

    def _fetch(self, url: str | None, condition: str) -> list[Json]:
        items: list[Json] = []
        query = {"$filter": condition}
        while url:
            reply = self._api.session.get(url, params=query, timeout=20)
            reply.raise_for_status()
            page = reply.json()
            items += page["Items"]
            url, query = page.get("NextPageLink"), {}
        return items


def _is_linux_vm(item: Json) -> bool:
    product = item["productName"].replace(" ", "").lower()
    is_other = "windows" in product or "cloudservices" in product
    return not (is_other or "Low Priority" in item["skuName"])
