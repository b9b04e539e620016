"""Prices, from the Price List API and the history of spot prices."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from dask_vmprovider._support.disk_cache import DAY, cached
from dask_vmprovider.aws.api import Api, Description
from dask_vmprovider.aws.options import FREE_IOPS, FREE_THROUGHPUT
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Offering

logger = logging.getLogger(__name__)

HOURS_A_MONTH = 730
SPOT_SECONDS = 600.0
_FEW = 4
"""Up to this many types are asked for by name. For more, the region's whole list is cheaper."""
_REST_SECONDS = 300.0
"""For how long a service that has failed is left alone, since each try may take a while."""
_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
}
Table = dict[str, float]


class Prices:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._resting: dict[str, float] = {}

    def machines(self, offerings: Sequence[Offering]) -> dict[Offering, float | None]:
        """In USD an hour."""
        usual = self._on_demand(sorted({o.machine_type for o in offerings if not o.spot}))
        spot = self._spot(sorted({o.machine_type for o in offerings if o.spot}))
        return {
            o: spot.get(f"{o.zone} {o.machine_type}") if o.spot else usual.get(o.machine_type)
            for o in offerings
        }

    def disk(self, volume: Description) -> float | None:
        """In USD an hour, with the speed that a gp3 volume has beyond what is included."""
        kind = volume["VolumeType"]
        parts = [("Storage", "GB-Mo", volume["VolumeSize"])]
        if kind == "gp3":
            throughput = (volume.get("Throughput", 0) - FREE_THROUGHPUT) / 1024
            parts.append(("Provisioned Throughput", "GiBps-mo", throughput))
            parts.append(("System Operation", "IOPS-Mo", volume.get("Iops", 0) - FREE_IOPS))
        monthly = 0.0
        for family, unit, amount in (each for each in parts if each[2] > 0):
            table = self._products({"productFamily": family}, "volumeApiName", unit)
            if kind not in table:
                return None
            monthly += table[kind] * amount
        return monthly / HOURS_A_MONTH

    def snapshots(self) -> float | None:
        """In USD a GB-month."""
        table = self._products({"productFamily": "Storage Snapshot"}, "usagetype", "GB-Mo")
        return next((v for k, v in table.items() if k.endswith("EBS:SnapshotUsage")), None)

    def _on_demand(self, names: list[str]) -> Table:
        table: Table = {}
        for narrow in [{}] if len(names) > _FEW else [{"instanceType": name} for name in names]:
            table |= self._products(_LINUX | narrow, "instanceType", "Hrs")
        return table

    def _products(self, wanted: Mapping[str, str], by: str, unit: str) -> Table:
        def fetch() -> Table:
            terms = {**wanted, "regionCode": self._api.region}
            matches = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in terms.items()]
            texts = self._api.pages(
                "get_products",
                "PriceList",
                service="pricing",
                ServiceCode="AmazonEC2",
                Filters=matches,
                MaxResults=100,
            )
            table: Table = {}
            for product in (json.loads(str(text)) for text in texts):
                attributes, rate = product["product"]["attributes"], _rate(product, unit)
                # Capacity blocks are listed beside the on-demand price.
                if rate and attributes.get("marketoption", "OnDemand") == "OnDemand":
                    table[attributes.get(by, "")] = rate
            return table

        return self._table("pricing", lambda: wanted, fetch, DAY)

    def _spot(self, names: list[str]) -> Table:
        if not names:
            return {}
        which: Description = {"InstanceTypes": names} if len(names) <= _FEW else {}

        def fetch() -> Table:
            history = self._api.pages(
                "describe_spot_price_history",
                "SpotPriceHistory",
                StartTime=datetime.now(UTC),
                ProductDescriptions=["Linux/UNIX"],
                **which,
            )
            return {
                f"{each['AvailabilityZone']} {each['InstanceType']}": float(each["SpotPrice"])
                for each in sorted(history, key=lambda each: each["Timestamp"])
            }

        return self._table("ec2", lambda: [which, self._api.account()], fetch, SPOT_SECONDS)

    def _table(
        self, service: str, key: Callable[[], object], fetch: Callable[[], Table], max_age: float
    ) -> Table:
        def unless_resting() -> Table:
            if time.monotonic() < self._resting.get(service, 0):
                raise VMProviderError("It failed a moment ago.")
            try:
                return fetch()
            except VMProviderError:
                self._resting[service] = time.monotonic() + _REST_SECONDS
                raise

        try:
            place = ["ec2 prices", 1, service, *self._api.place(service), key()]
            return dict(cached(place, unless_resting, max_age))
        except (VMProviderError, KeyError, ValueError) as error:
            logger.debug("Prices from %s are unknown: %s", service, error)
            return {}


def _rate(product: Description, unit: str) -> float:
    """Zero if there is none in dollars."""
    return max(
        (
            float(dimension["pricePerUnit"].get("USD", 0))
            for term in product.get("terms", {}).get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            if dimension.get("unit", "").lower() == unit.lower()
        ),
        default=0.0,
    )
