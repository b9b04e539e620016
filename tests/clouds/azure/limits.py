"""The documented throttles, and a subscription's quotas."""

import collections
import math
import time

from tests.clouds.azure import catalog
from tests.clouds.azure.wire import ADDRESSES, ArmError

BUCKETS = {
    "reads": (250, 25),
    "writes": (200, 10),
    "deletes": (200, 10),
    "vm-creates": (1500, 500 / 60),
    "vm-deletes": (1500, 500 / 60),
    "vm-lists": (900, 300 / 60),
    "network-writes": (1000, 1000 / 300),
}
"""The burst, and the refill a second."""
ROOMY = 100_000
NEW = {"cores": 4, "lowPriorityCores": 3, "PublicIPAddresses": 3, "standardDSv5Family": 0}


class Throttles:
    def __init__(self):
        self._levels = {}

    def refuse_if_empty(self, *buckets):
        if wait := max(self._wait(each) for each in buckets):
            raise throttled(math.ceil(wait))
        self.queue(*buckets)

    def queue(self, *buckets):
        """Seconds for which a deployment's own call has to wait."""
        wait = max(self._wait(each) for each in buckets)
        for each in set(buckets):
            self._levels[each] = self._level(each) - 1, time.monotonic()
        return wait

    def _level(self, bucket):
        burst, refill = BUCKETS[bucket]
        level, at = self._levels.get(bucket, (burst, time.monotonic()))
        return min(burst, level + (time.monotonic() - at) * refill)

    def _wait(self, bucket):
        return max(0, (1 - self._level(bucket)) / BUCKETS[bucket][1])


def throttled(seconds):
    message = "The number of requests has exceeded the limit. Please try again later."
    return ArmError(429, "SubscriptionRequestsThrottled", message, (), {"Retry-After": seconds})


class Quotas:
    def __init__(self, cloud):
        self._cloud = cloud
        self.limits = {}
        if cloud.account == "new":
            families = {s.family: 0 if s.gpus else 4 for s in catalog.SIZES.values()}
            self.limits = families | NEW

    def limit(self, name):
        is_cores = name in ("cores", "lowPriorityCores")
        return min(self.limits.get(name, ROOMY), self._cloud.cpu_quota if is_cores else ROOMY)

    def used(self, location):
        """A deallocated VM keeps its share."""
        used = collections.Counter()
        for vm in self._cloud.compute.living():
            if vm.body["location"] == location and not vm.failure:
                used.update(needs(vm.size, vm.is_spot))
        addresses = self._cloud.resources.of_kind(ADDRESSES)
        used["PublicIPAddresses"] = sum(each["location"] == location for each in addresses)
        return used

    def usages(self, namespace, location):
        titles = {"PublicIPAddresses": "Public IP Addresses"}
        if namespace == "Microsoft.Compute":
            titles = {
                "cores": "Total Regional vCPUs",
                "lowPriorityCores": "Total Regional Spot vCPUs",
            }
            titles |= {size.family: f"{size.family} vCPUs" for size in catalog.SIZES.values()}
        used = self.used(location)
        return [
            {
                "name": {"value": name, "localizedValue": title},
                "limit": self.limit(name),
                "currentValue": used[name],
            }
            for name, title in titles.items()
        ]

    def check(self, location, wanted):
        used = self.used(location)
        for name, amount in wanted.items():
            if used[name] + amount > self.limit(name):
                raise exceeded(name, location, self.limit(name), used[name], amount)


def needs(size, is_spot):
    return dict.fromkeys(["lowPriorityCores"] if is_spot else ["cores", size.family], size.cpus)


def exceeded(name, location, limit, used, amount):
    title = {"cores": "Total Regional Cores"}.get(name, f"{name} Cores")
    return ArmError(
        409,
        "QuotaExceeded",
        f"This would exceed the approved {title} quota. Location: {location}, Current Limit: "
        f"{limit}, Current Usage: {used}, Additional Required: {amount}.",
    )
