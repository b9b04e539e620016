"""Sizes, images and prices. The prices are made up."""

import re
from dataclasses import dataclass
from urllib.parse import urlencode

from tests.clouds.azure.wire import ArmError
from tests.clouds.web import Response

LOCATIONS = {"eastus": ("1", "2", "3"), "westeurope": ("1", "2", "3"), "westus": ()}


@dataclass(frozen=True)
class Size:
    name: str
    family: str
    cpus: int
    memory: float
    price: float
    gpus: int = 0
    architecture: str = "x64"
    nvme_gb: int = 0
    generations: str = "V1,V2"
    is_premium: bool = True
    has_spot: bool = True
    is_retired: bool = False


def _series(pattern, family, gb_a_core, price_a_core, cores=(2, 4, 8, 16, 32, 64), **traits):
    name = f"standard{family}Family"
    return [
        Size(f"Standard_{pattern.format(n)}", name, n, n * gb_a_core, n * price_a_core, **traits)
        for n in cores
    ]


SIZES = {
    size.name: size
    for size in (
        *_series("D{}s_v5", "DSv5", 4, 0.048),
        *_series("D{}as_v5", "DASv5", 4, 0.049),
        *_series("D{}s_v6", "Dsv6", 4, 0.05, generations="V2"),
        *_series("D{}as_v6", "Dav6", 4, 0.051, generations="V2"),
        *_series("D{}_v5", "Dv5", 4, 0.052, is_premium=False),
        *_series("E{}s_v5", "ESv5", 8, 0.063),
        *_series("D{}ps_v6", "Dpsv6", 4, 0.035, architecture="Arm64", generations="V2"),
        *_series("D{}ds_v6", "Ddsv6", 4, 0.062, cores=(4,), generations="V2", nvme_gb=220),
        *_series("B{}as_v2", "Basv2", 4, 0.0376, cores=(2, 4), has_spot=False),
        *_series("DC{}as_v5", "DCASv5", 4, 0.01, cores=(4,)),
        *_series("D{}s_v3", "DSv3", 4, 0.053, is_retired=True),
        Size("Standard_DS1_v2", "standardDSv2Family", 1, 3.5, 0.073, is_retired=True),
        Size("Standard_NC4as_T4_v3", "Standard NCASv3_T4 Family", 4, 28, 0.526, gpus=1),
        Size("Standard_NC64as_T4_v3", "Standard NCASv3_T4 Family", 64, 440, 4.352, gpus=4),
        Size("Standard_NC24ads_A100_v4", "StandardNCADSA100v4Family", 24, 220, 3.673, gpus=1),
        Size("Standard_NV6ads_A10_v5", "StandardNVADSA10v5Family", 6, 55, 0.454, gpus=1),
    )
}


@dataclass(frozen=True)
class Image:
    architecture: str = "x64"
    gb: int = 30
    plan: dict | None = None


PAID = {"name": "ngc-base", "publisher": "nvidia", "product": "ngc_azure"}
IMAGES = {
    "canonical:ubuntu-26_04-lts:server": Image(),
    "canonical:ubuntu-26_04-lts:server-arm64": Image("Arm64"),
    "canonical:ubuntu-24_04-lts:server": Image(),
    "microsoft-dsvm:ubuntu-hpc:2404": Image(gb=64),
    "nvidia:ngc_azure:ngc-base": Image(gb=128, plan=PAID),
}
VERSION = "26.04.202612010"
DISK_PRICES = {"P": 0.16, "E": 0.075, "S": 0.047}
"""A GB-month, by the tier's letter."""
_PRODUCTS = {"P": "Premium SSD", "E": "Standard SSD", "S": "Standard HDD"}
_TIERS = {4: 32, 6: 64, 10: 128, 15: 256, 20: 512, 30: 1024, 40: 2048, 50: 4096}


def skus(condition, is_new):
    found = re.fullmatch(r"location eq '(\w+)'", condition)
    if not found:
        raise ArmError(400, "InvalidParameter", "Only a location filter is supported.")
    if found[1] not in LOCATIONS:
        return []
    disk = {"resourceType": "disks", "name": "Premium_LRS", "locations": [found[1]]}
    return [disk, *(_sku(size, found[1], is_new) for size in SIZES.values())]


def zones_of(size, location):
    """A subscription is often barred from one zone."""
    return LOCATIONS[location][:2] if size.gpus else LOCATIONS[location]


def _sku(size, location, is_new):
    capabilities = {
        "vCPUs": size.cpus,
        "vCPUsAvailable": size.cpus,
        "MemoryGB": size.memory,
        "CpuArchitectureType": size.architecture,
        "HyperVGenerations": size.generations,
        "PremiumIO": size.is_premium,
        "LowPriorityCapable": size.has_spot,
        "AcceleratedNetworkingEnabled": size.cpus > 1,
        **({"GPUs": size.gpus} if size.gpus else {}),
        **({"NvmeDiskSizeInMiB": size.nvme_gb * 1024} if size.nvme_gb else {}),
    }
    restrictions = []
    if barred := sorted({*LOCATIONS[location]} - {*zones_of(size, location)}):
        restrictions.append({"type": "Zone", "restrictionInfo": {"zones": barred}})
    if size.is_retired and is_new:
        restrictions.append({"type": "Location", "restrictionInfo": {"locations": [location]}})
    return {
        "resourceType": "virtualMachines",
        "name": size.name,
        "family": size.family,
        "locationInfo": [{"location": location, "zones": list(LOCATIONS[location])[::-1]}],
        "capabilities": [{"name": k, "value": str(v)} for k, v in capabilities.items()],
        "restrictions": restrictions,
    }


def image(images, publisher, offer, sku, version="latest"):
    found = images.get(f"{publisher}:{offer}:{sku}".lower())
    if not found or version not in ("latest", VERSION):
        name = f"{publisher}:{offer}:{sku}:{version}"
        raise ArmError(404, "PlatformImageNotFound", f"The image '{name}' is not available.")
    return found


def prices(request, url):
    condition = request.query["$filter"]
    wanted = {}
    for field, value in re.findall(r"(\w+) eq '([^']*)'", condition):
        wanted.setdefault(field, set()).add(value)
    if sum(map(len, wanted.values())) > 15:
        return ArmError(400, "BadRequest", "Invalid OData parameters supplied").response()
    items = [each for each in _price_items() if all(each.get(k) in v for k, v in wanted.items())]
    first = int(request.query.get("$skip", 0))
    link = f"{url}{request.path}?{urlencode({'$filter': condition, '$skip': first + 40})}"
    more = link if items[first + 40 :] else None
    return Response.json({"Items": items[first : first + 40], "NextPageLink": more})


def _price_items():
    for location in LOCATIONS:
        common = {"armRegionName": location, "priceType": "Consumption"}
        for size in SIZES.values():
            short = size.name.removeprefix("Standard_").replace("_", " ")
            for market, share in (("", 1), (" Spot", 0.2), (" Low Priority", 0.25)):
                for product, more in (("", 1), (" Windows", 2), (" Cloud Services", 3)):
                    yield {
                        **common,
                        "serviceName": "Virtual Machines",
                        "armSkuName": size.name,
                        "skuName": short + market,
                        "productName": f"Virtual Machines {short} Series{product}",
                        "retailPrice": round(size.price * share * more, 6),
                    }
        for letter, price in DISK_PRICES.items():
            for number, gb in _TIERS.items():
                for meter, share in (("Disk Mount", 0.05), ("Disk", 1)):
                    yield {
                        **common,
                        "serviceName": "Storage",
                        "skuName": f"{letter}{number} LRS",
                        "meterName": f"{letter}{number} LRS {meter}",
                        "productName": f"{_PRODUCTS[letter]} Managed Disks",
                        "retailPrice": price * gb * share,
                    }
