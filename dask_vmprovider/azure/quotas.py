"""What the subscription may launch in a region."""

from __future__ import annotations

import logging
from collections.abc import Callable
from math import ceil

from dask_vmprovider._support.threads import in_parallel
from dask_vmprovider.abilities import Allowance, Quota
from dask_vmprovider.azure import names
from dask_vmprovider.azure.api import Api
from dask_vmprovider.azure.catalog import Catalog
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Offering, Shape

logger = logging.getLogger(__name__)

SMALLER_SIZES = (
    *("Standard_D2s_v5", "Standard_D2as_v5", "Standard_D2s_v6", "Standard_D2as_v6"),
    *("Standard_D2s_v7", "Standard_D2as_v7", "Standard_B2s_v2", "Standard_B2as_v2"),
)
"""Each family has a quota of its own, and a new subscription has none of many."""
_COMPUTE, _NETWORK = "Microsoft.Compute", "Microsoft.Network"
_SPOT = "lowPriorityCores"


class Quotas:
    def __init__(self, api: Api, catalog: Catalog, location: Callable[[], str]) -> None:
        self._api = api
        self._catalog = catalog
        self._location = location

    def allowance(self) -> Allowance:
        quotas = [each for some in in_parallel(self._read, (_COMPUTE, _NETWORK)) for each in some]
        spent = {quota.id.lower() for quota in quotas if quota.limit <= quota.used}
        try:
            sold = filter(None, (self._catalog.sizes().get(name.lower()) for name in SMALLER_SIZES))
            smaller = [
                size.name
                for size in sold
                if not size.is_barred and self._id(_COMPUTE, size.family).lower() not in spent
            ]
        except VMProviderError:  # the look-up of the machines will say why
            smaller = []
        return Allowance(quotas, smaller_types=smaller)

    def use(self, offering: Offering, shape: Shape) -> dict[str, float]:
        size = self._catalog.known(offering.machine_type)
        counted = [_SPOT] if offering.spot else ["cores", *([size.family] if size else ())]
        cores = size.quota_cpus if size else offering.cpus
        use: dict[str, float] = {self._id(_COMPUTE, name): cores for name in counted}
        if shape.extras.get("public_ip"):
            use[self._id(_NETWORK, "PublicIPAddresses")] = 1
        return use

    def request(self, quota: Quota, wanted: float) -> str:
        namespace, location, name = quota.id.split("/", 2)
        kind = "lowPriority" if name == _SPOT else "dedicated" if namespace == _COMPUTE else name
        return (
            f"az quota update --resource-name '{name}' --resource-type {kind} --limit-object "
            f"value={ceil(wanted)} --scope {self._scope(namespace, location)}"
        )

    def _id(self, namespace: str, name: str) -> str:
        return f"{namespace}/{self._location()}/{name}"

    def _scope(self, namespace: str, location: str) -> str:
        return names.path(self._api.subscription, f"{namespace}/locations/{location}")

    def _read(self, namespace: str) -> list[Quota]:
        try:
            path = f"{self._scope(namespace, self._location())}/usages"
            # A service that has never been used shows none, and the first start needs them most.
            if not (usages := self._api.existing(path)):
                self._api.register(namespace)
                usages = self._api.existing(path)
        except VMProviderError as error:
            logger.debug("The quotas of %s are unknown: %s", namespace, error)
            return []
        return [
            Quota(
                self._id(namespace, each["name"]["value"]),
                f"{each['name']['localizedValue']} in {self._location()}",
                float(each["limit"]),
                float(each["currentValue"]),
            )
            for each in usages
        ]
