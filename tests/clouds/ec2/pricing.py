"""Prices. The figures are made up, but of the real ones' order."""

import json
import time

from tests.clouds.ec2.catalog import TYPES
from tests.clouds.ec2.listing import page
from tests.clouds.ec2.wire import Refusal

_GPU = {"T4": 0.334, "T4g": 0.26, "L4": 0.613, "A10G": 0.814, "L40S": 1.6, "A100": 3.1}
IOPS_PRICE, THROUGHPUT_PRICE = 0.005, 0.04
"""USD a month for each, and for each MiB/s."""
_ENDPOINTS = ("us-east-1", "eu-central-1", "ap-south-1")
_LINUX = {
    "productFamily": "Compute Instance",
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
_DEARER = (
    {"operatingSystem": "Windows"},
    {"tenancy": "Dedicated"},
    {"preInstalledSw": "SQL Web"},
    {"capacitystatus": "UnusedCapacityReservation"},
)


def _price(name, machine):
    price = machine["VCpuInfo"]["DefaultVCpus"] * 0.032
    price += machine["MemoryInfo"]["SizeInMiB"] / 1024 * 0.004
    price *= 0.85 if "arm64" in machine["ProcessorInfo"]["SupportedArchitectures"] else 1
    price *= 0.8 if machine["BurstablePerformanceSupported"] or "-flex" in name else 1
    cards = machine.get("GpuInfo", {}).get("Gpus", [])
    price += sum(_GPU.get(each["Name"], 6) * each["Count"] for each in cards)
    return round(price * (1.2 if machine["InstanceStorageSupported"] and not cards else 1), 5)


PRICES = {name: _price(name, machine) for name, machine in TYPES.items()}


class Pricing:
    def __init__(self, cloud):
        self.cloud = cloud

    def spot(self, zone, name):
        usual = round(self.cloud.prices.get(name, PRICES[name]) * 0.3, 6)
        return self.cloud.spot_prices.get((zone, name), usual)

    def DescribeSpotPriceHistory(self, arguments):
        systems = arguments.get("ProductDescriptions", ["Linux/UNIX", "Windows"])
        # Without a start, EC2 gives months of history.
        ages = [1] if "StartTime" in arguments else [1, 2]
        history = [
            {
                "InstanceType": name,
                "AvailabilityZone": zone,
                "ProductDescription": system,
                "SpotPrice": f"{self.spot(zone, name) * age * (1 + (system == 'Windows')):.6f}",
                "Timestamp": time.time() - 3600 * age,
            }
            for name in arguments.get("InstanceTypes", TYPES)
            if name in self.cloud.prices and "spot" in TYPES[name]["SupportedUsageClasses"]
            for zone in self.cloud.zones
            if self.cloud.catalog.sells(zone, name)
            for system in systems
            for age in ages
        ]
        reply = page(self.cloud, "SpotPriceHistory", history, arguments, default=1000)
        # This call ends with an empty token, not with none.
        return reply | {"NextToken": reply["NextToken"] or ""}

    def GetProducts(self, arguments, region):
        if region not in _ENDPOINTS or arguments["ServiceCode"] != "AmazonEC2":
            raise Refusal("NotFoundException", f"There is no such price list in {region}")
        wanted = {each["Field"]: each["Value"] for each in arguments.get("Filters", [])}
        found = [
            (attributes, unit, price)
            for attributes, unit, price in self._products(wanted.pop("regionCode", None))
            if wanted.items() <= attributes.items()
        ]
        reply = page(self.cloud, "PriceList", found, arguments, most=100, default=100)
        return reply | {"PriceList": [_product(*each) for each in reply["PriceList"]]}

    def _products(self, region):
        if region not in (None, *self.cloud.regions):
            return
        for kind, price in self.cloud.disk_prices.items():
            yield {"productFamily": "Storage", "volumeApiName": kind}, "GB-Mo", price
            yield (
                {"productFamily": "System Operation", "volumeApiName": kind},
                "IOPS-Mo",
                IOPS_PRICE,
            )
        for usage, price in (("SnapshotArchiveStorage", 0.0125), ("SnapshotUsage", 0.05)):
            yield (
                {"productFamily": "Storage Snapshot", "usagetype": f"USE2-EBS:{usage}"},
                "GB-Mo",
                price,
            )
        throughput = {"productFamily": "Provisioned Throughput", "volumeApiName": "gp3"}
        yield throughput, "GiBps-mo", THROUGHPUT_PRICE * 1024
        for name, price in self.cloud.prices.items():
            linux = _LINUX | {"instanceType": name}
            yield linux, "Hrs", price
            for change in _DEARER:
                yield linux | change, "Hrs", price * 2
            if "capacity-block" in TYPES[name]["SupportedUsageClasses"]:
                yield linux | {"marketoption": "CapacityBlock"}, "Hrs", 0


def _product(attributes, unit, price):
    def term(dollars):
        rate = {"unit": unit, "pricePerUnit": {"USD": f"{dollars:.10f}"}}
        return {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}

    terms = {"Reserved": term(price * 0.6), "OnDemand": term(price)}
    return json.dumps({"product": {"attributes": attributes}, "terms": terms})
