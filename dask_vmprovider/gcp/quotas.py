"""A project's quotas, and how much of them a VM takes."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Sequence

from dask_vmprovider.abilities import Quota
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.gcp import disks, families, gpus, names
from dask_vmprovider.gcp.api import Api
from dask_vmprovider.model import Offering

logger = logging.getLogger(__name__)
GLOBAL = "global"
READ_SECONDS = 4
"""A start waits for this, and can do without."""
_DISKS = {
    "pd-standard": "DISKS_TOTAL_GB",
    "pd-balanced": "SSD_TOTAL_GB",
    "pd-ssd": "SSD_TOTAL_GB",
    "hyperdisk-balanced": "HDB_TOTAL_GB",
}
_IN_THE_COMMON_POOL = {"e2", "n1", "f1", "g1"}


class ProjectQuotas:
    """A quota's id is ``REGION/METRIC`` or ``global/METRIC``."""

    def __init__(self, api: Api, places: Sequence[str]) -> None:
        self._api = api
        self._regions = list(dict.fromkeys(map(names.region_of, places)))
        self._known: dict[str, Quota] = {}

    def read(self) -> list[Quota]:
        """In one call, tried once. Leaves out the scopes that do not answer."""
        api = self._api
        requests = {GLOBAL: api.request("projects.get", fields="quotas")}
        for region in self._regions:
            requests[region] = api.request("regions.get", region=region, fields="quotas")
        replies = api.send_batch(dict(enumerate(requests.values())), READ_SECONDS)
        found = []
        for index, scope in enumerate(requests):
            if isinstance(reply := replies[index], VMProviderError):
                logger.debug("The %s quotas could not be read: %s", scope, reply)
                continue
            for each in reply.get("quotas", ()):
                if "metric" in each and each.get("limit", -1) >= 0:  # -1 is no limit
                    key = f"{scope}/{each['metric']}"
                    found.append(Quota(key, name_of(key), each["limit"], each.get("usage", 0)))
        self._known |= {quota.id: quota for quota in found}
        return found

    def use(
        self, offering: Offering, disk_type: str | None, gigabytes: int, public_ip: bool
    ) -> dict[str, float]:
        """The newer families' quotas are among them, though ``read`` does not report those."""
        region, family = names.region_of(offering.zone), families.family(offering.machine_type)

        def on_market(metric: str, spot_metric: str) -> str:
            # Spot VMs use the ordinary quota unless the project has been given one for them.
            own = self._known.get(f"{region}/{spot_metric}")
            return spot_metric if offering.spot and own and own.limit else metric

        regional = {"INSTANCES": 1, "IN_USE_ADDRESSES": int(public_ip)}
        if disk_type in _DISKS:
            regional[_DISKS[disk_type]] = gigabytes
        if disks.to_attach(offering):
            metric = on_market("LOCAL_SSD_TOTAL_GB", "PREEMPTIBLE_LOCAL_SSD_GB")
            regional[metric] = offering.local_ssd
        if families.has_tpus(offering.machine_type):
            return {f"{region}/{metric}": n for metric, n in regional.items() if n}
        if offering.gpus:
            cards = f"NVIDIA_{gpus.model(offering.gpu_type).upper().replace('-', '_')}_GPUS"
            cards = cards.replace("H100_80GB", "H100")
            regional[on_market(cards, f"PREEMPTIBLE_{cards}")] = offering.gpus
        if not offering.gpus or family == "n1":  # built-in GPUs need no quota for their cores
            cpus = "CPUS" if family in _IN_THE_COMMON_POOL else f"{family.upper()}_CPUS"
            # Every region reports E2_CPUS, but only some projects are metered by it.
            if family == "e2" and (e2 := self._known.get(f"{region}/E2_CPUS")) and e2.used:
                cpus = "E2_CPUS"
            regional[on_market(cpus, "PREEMPTIBLE_CPUS")] = offering.cpus
        amounts = {f"{region}/{metric}": amount for metric, amount in regional.items()}
        amounts[f"{GLOBAL}/CPUS_ALL_REGIONS"] = offering.cpus
        amounts[f"{GLOBAL}/GPUS_ALL_REGIONS"] = offering.gpus
        return {key: amount for key, amount in amounts.items() if amount}


def name_of(quota_id: str) -> str:
    scope, _, metric = quota_id.partition("/")
    return metric if scope == GLOBAL else f"{metric} in {scope}"


def request_command(project: str, quota: Quota, wanted: float) -> str:
    scope, _, metric = quota.id.partition("/")
    limit = f"{metric.replace('_', '-')}-per-project"
    where = [limit] if scope == GLOBAL else [f"{limit}-region", "--dimensions", f"region={scope}"]
    command = ["gcloud", "beta", "quotas", "preferences", "create", "--project", project]
    command += ["--service", "compute.googleapis.com", "--quota-id", *where]
    command += ["--preferred-value", f"{wanted:.0f}"]
    return f'{shlex.join(command)} --email "$(gcloud config get account)"'
