"""Prices: the table itself, what a machine costs by it, and the Cloud Billing catalogue."""

from tests.clouds.gce import errors, listing
from tests.clouds.gce.catalog import PART_OF_A_CARD, REGIONS, family_name, region_of

SERVICE = "services/6F81-5844-456A"
MACHINES = {
    "e2": ("E2 Instance", 0.021811, 0.002923),
    "e2 custom": ("E2 Custom Instance", 0.02289, 0.003067),
    "n1": ("N1 Predefined Instance", 0.031611, 0.004237),
    "n1 custom": ("Custom Instance", 0.033174, 0.004446),
    "n2": ("N2 Instance", 0.031611, 0.004237),
    "n2 custom": ("N2 Custom Instance", 0.033191, 0.004449),
    "n2d": ("N2D AMD Instance", 0.027502, 0.003686),
    "c3": ("C3 Instance", 0.03465, 0.003938),
    "n4": ("N4 Instance", 0.03119, 0.00354),
    "c4": ("C4 Instance", 0.03465, 0.003938),
    "t2a": ("T2A Arm Instance", 0.0249, 0.0034),
    "c4a": ("C4A Arm Instance", 0.03086, 0.00351),
    "g2": ("G2 Instance", 0.024988, 0.002927),
    "a2": ("A2 Instance", 0.031611, 0.004237),
    "a3": ("A3 Instance", 0.0255, 0.0022),
    "g4": ("G4 Instance", 0.0489, 0.0059),
    "c4n": ("C4N Instance", 0.041, 0.0047),
    "m4": ("M4 Instance", 0.0183, 0.0046),
    "m4-ultramem-224": ("M4Ultramem224 Instance", 0.0225, 0.0056),
    "m4n": ("M4N Instance", 0.024, 0.006),
    "h4d": ("H4D Instance", 0.0335, 0.002),
}
"""The catalogue's words, then USD an hour for a core and for a GiB."""
CHIPS = {
    "nvidia-tesla-t4": ("Nvidia Tesla T4 GPU", 0.35),
    "nvidia-tesla-v100": ("Nvidia Tesla V100 GPU", 2.48),
    "nvidia-l4": ("Nvidia L4 GPU", 0.56004),
    "nvidia-tesla-a100": ("Nvidia Tesla A100 GPU", 2.933908),
    "nvidia-tesla-p4": ("Nvidia Tesla P4 GPU", 0.6),
    "nvidia-h100-80gb": ("Nvidia H100 80GB GPU", 9.8),
    "nvidia-rtx-pro-6000": ("RTX 6000 96GB", 1.1),
    "v5litepod": ("TpuV5e", 1.2),
    "v5p": ("TpuV5p", 4.2),
    "ct6e": ("TpuV6e", 2.7),
}
DISKS = {
    "pd-standard": ("Storage PD Capacity", 0.04),
    "pd-balanced": ("Balanced PD Capacity", 0.1),
    "pd-ssd": ("SSD backed PD Capacity", 0.17),
    "hyperdisk-balanced": ("Hyperdisk Balanced Capacity", 0.08),
}
"""USD a GB-month, of 730 hours."""
LOCAL_SSD = 0.08
SPOT_SHARE, FLEX_SHARE = 0.3, 0.5
_SPEED = {
    "provisionedThroughput": ("Hyperdisk Balanced Throughput", 140, 0.04),
    "provisionedIops": ("Hyperdisk Balanced IOPS", 3000, 0.005),
}
"""The catalogue's words, how much is included, and USD a month for each more."""
_PLACES = {
    "us-central1": ("Americas", 1),
    "us-east1": ("Americas", 1),
    "europe-west4": ("Netherlands", 1.1),
}
_SHARED_CORES = {"e2-micro": 0.25, "e2-small": 0.5, "e2-medium": 1}


class Billing:
    def __init__(self, cloud):
        self.cloud = cloud
        self.scale = 1.0
        """Multiplies every price, so that a test can spend a budget in seconds."""
        self.unlisted = set()
        """Words of the items that the catalogue leaves out."""
        self.handlers = {"cloudbilling:services.skus.list": self._list}

    def disk_price(self, machine):
        if not hasattr(machine.properties, "disk"):
            return 0.0
        disk = machine.properties.disk
        monthly = DISKS[disk["type"]][1] * int(disk["sizeGb"])
        for field, (_, included, price) in _SPEED.items():
            monthly += (int(disk.get(field, included)) - included) * price
        return monthly / 730 * self._factor(machine)

    def machine_price(self, machine):
        name, family = machine.machine_type, family_name(machine.machine_type)
        if family in CHIPS:
            price = CHIPS[family][1] * machine.properties.chips
        else:
            _, core, gib = MACHINES.get(name) or MACHINES[family + " custom" * ("custom" in name)]
            size, (kind, count) = machine.properties.machine_type, machine.properties.gpus
            price = (
                core * _SHARED_CORES.get(name, size["guestCpus"]) + gib * size["memoryMb"] / 1024
            )
            price += count and PART_OF_A_CARD.get(name, count) * CHIPS[kind][1]
            price *= FLEX_SHARE if machine.properties.is_flex else 1
            ssds = size.get("bundledLocalSsds", {}).get("partitionCount", 0)
            price += (ssds + machine.properties.attached_ssds) * 375 * LOCAL_SSD / 730
        return price * (SPOT_SHARE if machine.spot else 1) * self._factor(machine)

    def _factor(self, machine):
        return _PLACES[region_of(machine.zone)][1] * self.scale

    def _list(self, query):
        if query["parent"] != SERVICE:
            raise errors.Status("NOT_FOUND", "Requested entity was not found.")
        skus = [
            _sku(words, usage, unit, price * factor * self.scale, place)
            for place, factor in dict(_PLACES.values()).items()
            for words, usage, unit, price in _items(place)
            if not any(each in words for each in self.unlisted)
        ]
        # Unlike the other APIs, this one ends with an empty token.
        return {"nextPageToken": "", **listing.paged(self.cloud, query, "skus", skus)}


def _items(place):
    for words, *prices in MACHINES.values():
        for part, unit, price in zip(("Core", "Ram"), ("h", "GiBy.h"), prices, strict=True):
            text = f"{words} {part} running in {place}"
            yield text, "OnDemand", unit, price
            yield f"Spot Preemptible {text}", "Preemptible", unit, price * SPOT_SHARE
            yield text.replace("Instance", "Sole Tenancy Instance"), "OnDemand", unit, price * 1.1
            flex = f"DWS Defined Duration {text.replace(' Instance', '')}"
            yield flex, "OnDemand", unit, price * FLEX_SHARE
            yield f"Commitment v1: {words} {part} in {place}", "Commit1Yr", unit, price * 0.6
    for words, price in CHIPS.values():
        yield f"{words} running in {place}", "OnDemand", "h", price
        yield f"Reserved {words} running in {place}", "OnDemand", "h", price * 0.7
        flex = f"{words} attached to DWS Defined Duration VMs running in {place}"
        yield flex, "OnDemand", "h", price * FLEX_SHARE
        spot = f"{words} attached to Spot Preemptible VMs running in {place}"
        yield spot, "Preemptible", "h", price * SPOT_SHARE
    words, where = "SSD backed Local Storage", "" if place == "Americas" else f" in {place}"
    yield words + where, "OnDemand", "GiBy.mo", LOCAL_SSD
    spot = f"{words} attached to Spot Preemptible VMs{where}"
    yield spot, "Preemptible", "GiBy.mo", LOCAL_SSD * SPOT_SHARE
    for words, _, price in _SPEED.values():
        yield f"{words} in {place}", "OnDemand", "mo", price
    yield "Storage Image" + where, "OnDemand", "GiBy.mo", 0.05
    for words, price in DISKS.values():
        text = words if place == "Americas" else f"{words} in {place}"
        yield text, "OnDemand", "GiBy.mo", price
        yield f"Regional {text}", "OnDemand", "GiBy.mo", price * 2


def _sku(words, usage, unit, price, place):
    units, nanos = divmod(round(price * 1e9), 10**9)
    tiers = [{"unitPrice": {"currencyCode": "USD", "units": str(units), "nanos": nanos}}]
    if words == "Storage PD Capacity":  # the first 30 GB are free
        free = {"startUsageAmount": 0, "unitPrice": {"currencyCode": "USD", "units": "0"}}
        tiers = [free, {**tiers[0], "startUsageAmount": 30}]
    return {
        "description": words,
        "category": {"serviceDisplayName": "Compute Engine", "usageType": usage},
        "serviceRegions": [region for region in REGIONS if _PLACES[region][0] == place],
        "pricingInfo": [{"pricingExpression": {"usageUnit": unit, "tieredRates": tiers}}],
    }
