"""List prices from the Cloud Billing catalogue, which names its items only in prose."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Iterable, Mapping

from dask_vmprovider._support.disk_cache import cached
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.gcp import disks, families, gpus, names
from dask_vmprovider.gcp.api import Api, Json
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import Offering

logger = logging.getLogger(__name__)
COMPUTE_ENGINE = "services/6F81-5844-456A"
HOURS_A_MONTH = 730
RETRY_SECONDS = 600
_FIELDS = (
    "nextPageToken,skus(description,category/usageType,serviceRegions,"
    "pricingInfo/pricingExpression(usageUnit,tieredRates/unitPrice))"
)
_DISKS = {
    "Storage PD Capacity": "pd-standard",
    "Balanced PD Capacity": "pd-balanced",
    "SSD backed PD Capacity": "pd-ssd",
    "Hyperdisk Balanced Capacity": "hyperdisk-balanced",
    "Storage Image": "image",
}
# The oldest families go by other names.
_OLD_NAMES = {
    "Compute optimized ": "C2 ",
    "Memory-optimized ": "M1 ",
    "Custom ": "N1 Custom ",
}
_PART = re.compile(
    r"([A-Z]\d[A-Z]?|M4Ultramem224) (?:AMD |Arm |Predefined |Memory-optimized )?"
    r"(Custom )?(?:Instance )?(Core|Ram)"
)
_SHARED_CORES = {"e2-micro": 0.25, "e2-small": 0.5, "e2-medium": 1.0}
_LOCAL_SSD = "local ssd"
_THROUGHPUT, _IOPS = "Hyperdisk Balanced Throughput", "Hyperdisk Balanced IOPS"
_FLEX = "flex "
_LOCAL_GIB_PER_GPU = {"a2-ultragpu": 375, "a3-highgpu": 750, "a3-megagpu": 750}
_GPU_NAMES = {"Nvidia H100 80GB Mega GPU": "h100-mega-80gb", "RTX 6000 96GB": "rtx-pro-6000"}
# These are sold by reservation, or their local SSDs or extended memory have prices of their own.
_UNPRICED = re.compile(r"^(a3-ultra|a3-edge|a4|z3-)|^(?!c3d?-).*lssd$|-ext$|-metal$|custom-[a-z]")
_TPUS = {"v5litepod": "v5e", "v5p": "v5p", "v6e": "v6e", "ct5p": "v5p", "ct6e": "v6e"}
_Rates = Mapping[str, float | None]


class Prices:
    """In USD an hour. None is unknown."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._regions: Mapping[str, _Rates] = {}
        self._asked = -math.inf

    def machine(self, offering: Offering, is_flex: bool = False) -> float | None:
        """A part with no flex-start price of its own counts at its on-demand price."""
        rates, market = self._rates(offering.zone), "spot " * offering.spot
        return _sum(
            (rates.get(_FLEX * is_flex + market + item, rates.get(market + item)), amount)
            for item, amount in _parts(offering).items()
        )

    def disk(
        self, zone: str, disk_type: str | None, gigabytes: int, throughput: int | None = None
    ) -> float | None:
        parts = {disk_type or "": gigabytes}
        if throughput:
            parts[_THROUGHPUT] = throughput - disks.FREE_THROUGHPUT
            parts[_IOPS] = disks.iops_for(throughput) - disks.FREE_IOPS
        rates = self._rates(zone)
        return _sum((rates.get(item), n / HOURS_A_MONTH) for item, n in parts.items() if n)

    def images(self, region: str) -> float | None:
        """In USD a GiB-month."""
        return self._rates(region).get("image")

    def _rates(self, zone: str) -> _Rates:
        if not self._regions and time.monotonic() - self._asked > RETRY_SECONDS:
            try:
                key = ["gce prices", 4, self._api.endpoint("cloudbilling")]
                self._regions = cached(key, self._fetch)
            except VMProviderError as error:
                logger.info("Prices are unknown. %s", error)
            self._asked = time.monotonic()
        return self._regions.get(names.region_of(zone), {})

    def _fetch(self) -> dict[str, dict[str, float | None]]:
        regions: dict[str, dict[str, float | None]] = {}
        query = {"parent": COMPUTE_ENGINE, "currencyCode": "USD", "fields": _FIELDS}
        for page in self._api.pages("cloudbilling:services.skus.list", **query):
            for sku in page.get("skus", ()):
                if (item := _item(sku)) and (rate := _rate(sku, item)):
                    for region in sku.get("serviceRegions", ()):
                        rates = regions.setdefault(region, {})
                        # Two prices for one thing mean that the prose was misread.
                        rates[item] = rate if rates.get(item, rate) == rate else None
        return regions


def _sum(parts: Iterable[tuple[float | None, float]]) -> float | None:
    total = 0.0
    for rate, amount in parts:
        if rate is None:
            return None
        total += rate * amount
    return total or None


def _item(sku: Json) -> str | None:
    usage = sku.get("category", {}).get("usageType")
    market = {"OnDemand": "", "Preemptible": "spot "}.get(usage)
    if market is None:
        return None
    words = re.sub(
        r"^(Spot )?Preemptible |( attached to (Spot )?[Pp]reemptible VMs)?(( running)? in .*|$)",
        "",
        sku.get("description", ""),
    )
    if words in _DISKS or words in (_THROUGHPUT, _IOPS):
        return _DISKS.get(words, words)
    words, is_flex = re.subn(
        r"^DWS Defined Duration | attached to DWS Defined Duration VMs", "", words
    )
    market += _FLEX * bool(is_flex)
    if words == "SSD backed Local Storage":
        return market + _LOCAL_SSD
    if words in _GPU_NAMES:
        return f"{market}gpu {_GPU_NAMES[words]}"
    for old, new in _OLD_NAMES.items():
        words = re.sub(f"^{old}", new, words)
    if match := _PART.fullmatch(words):
        return f"{market}{match[1]} {match[2] or ''}{match[3]}".lower()
    if match := re.fullmatch(r"(Nvidia .*) GPU", words):
        return f"{market}gpu {gpus.model(match[1])}"
    if match := re.fullmatch(r"Tpu(V\w+)", words):
        return f"{market}tpu {match[1].lower()}"
    return None


def _rate(sku: Json, item: str) -> float | None:
    expression = (sku.get("pricingInfo") or [{}])[-1].get("pricingExpression", {})
    is_disk = item in _DISKS.values() or item.endswith(_LOCAL_SSD)
    unit = "GiBy.mo" if is_disk else "GiBy.h" if item.endswith("ram") else "h"
    units = ("mo", "MiBy.mo", "MiBy/s.mo") if item in (_THROUGHPUT, _IOPS) else (unit,)
    if expression.get("usageUnit") not in units or not expression.get("tieredRates"):
        return None
    # An earlier tier is a free allowance, which the project may have used up.
    money = expression["tieredRates"][-1].get("unitPrice", {})
    return int(money.get("units", 0)) + int(money.get("nanos", 0)) / 1e9


def _parts(offering: Offering) -> dict[str, float]:
    """How much of each item a claim is billed for. A TPU chip's price includes its host."""
    name, family = offering.machine_type, families.family(offering.machine_type)
    if tpu_catalog.is_slice(name):
        return {f"tpu {_TPUS.get(family)}": tpu_catalog.describe(name).chips}
    if families.has_tpus(name):
        chips = re.search(r"-(\d+)t$", name)
        return {f"tpu {_TPUS.get(family)}": int(chips[1])} if chips else {}
    if _UNPRICED.search(name):
        return {}
    kind = f"{family} custom" if "custom" in name else family
    if name == "m4-ultramem-224":
        kind = "m4ultramem224"
    parts = {
        f"{kind} core": _SHARED_CORES.get(name, offering.cpus),
        f"{kind} ram": offering.memory / 2**30,
    }
    if offering.gpus:
        cards = families.PART_OF_A_CARD.get(name, offering.gpus)
        parts[f"gpu {gpus.model(offering.gpu_type)}"] = cards
    # The record of an older cluster has no size for the disks that come with a machine.
    bundled = _LOCAL_GIB_PER_GPU.get(name.rpartition("-")[0], 0) * offering.gpus
    if gibibytes := offering.local_ssd or bundled:
        parts[_LOCAL_SSD] = gibibytes / HOURS_A_MONTH
    elif name.endswith("lssd"):
        return {}
    return parts
