"""Resource quotas: what the project and its regions report, and what they refuse."""

import collections

from tests.clouds.gce import errors
from tests.clouds.gce.catalog import FAMILIES, family_name, region_of

_CARDS = {"nvidia-tesla-t4": "T4", "nvidia-tesla-v100": "V100", "nvidia-tesla-a100": "A100"}
_CARDS |= {"nvidia-tesla-p4": "P4", "nvidia-l4": "L4", "nvidia-h100-80gb": "H100"}
_GPUS = ["GPUS_ALL_REGIONS", *(f"NVIDIA_{name}_GPUS" for name in _CARDS.values())]
_DISKS = {"pd-standard": "DISKS_TOTAL_GB", "hyperdisk-balanced": "HDB_TOTAL_GB"}
_ROOMY = [
    *("CPUS_ALL_REGIONS", "N2_CPUS", "N2D_CPUS", "C3_CPUS", "T2A_CPUS", "INSTANCES"),
    *("IN_USE_ADDRESSES", "SSD_TOTAL_GB", "DISKS_TOTAL_GB", *_GPUS),
]
_NEW = {
    **{"CPUS_ALL_REGIONS": 12, "IN_USE_ADDRESSES": 4, "SSD_TOTAL_GB": 250, "INSTANCES": 24},
    **{"DISKS_TOTAL_GB": 2048, "N2_CPUS": 8, "N2D_CPUS": 8, "C3_CPUS": 8, "N4_CPUS": 8},
    **dict.fromkeys(_GPUS, 0),
}


def limits(account):
    unused = {"PREEMPTIBLE_CPUS": 0, "E2_CPUS": 0, "A2_CPUS": 0}
    return dict.fromkeys(_ROOMY, 1e7) | unused | (_NEW if account == "new" else {})


def _is_global(metric):
    return metric.endswith("_ALL_REGIONS")


class Quotas:
    def __init__(self, cloud):
        self.cloud = cloud
        self.pooled = {"e2", "n1"}
        """The families that count as CPUS. Some projects meter E2 apart."""
        self.handlers = {"projects.get": self._get_project}

    @property
    def _limits(self):
        return {"CPUS": min(self.cloud.cpu_quota, 1e7), **self.cloud.quotas}

    def report(self, region=None):
        """Only the metrics that the API has a name for. The others are enforced all the same."""
        known = self.cloud.document.schemas["Quota"]["properties"]["metric"]["enum"]
        used = self._usage(region)
        return [
            {"metric": metric, "limit": float(limit), "usage": float(used[metric])}
            for metric, limit in self._limits.items()
            if metric in known and _is_global(metric) == (region is None)
        ]

    def room_for(self, wanted, region):
        """How many more such VMs fit, and the failure of the next."""
        limits, used = self._limits, self._usage(region)
        needs = self._needs(wanted) + _disk_needs(wanted.disk)
        fitting = {m: (limits[m] - used[m]) // n for m, n in needs.items() if m in limits}
        metric = min(fitting, key=fitting.get)
        where = None if _is_global(metric) else region
        return fitting[metric], errors.over_quota(limits[metric], where, metric)

    def _get_project(self, query):
        # The global quota of this name is for load balancers, and not for VMs.
        addresses = {"metric": "IN_USE_ADDRESSES", "limit": 4.0, "usage": 0.0}
        quotas = [*self.report(), addresses]
        return {"kind": "compute#project", "name": query["project"], "quotas": quotas}

    def _usage(self, region):
        used, instances = collections.Counter(), self.cloud.instances
        running = collections.Counter()
        for vm in instances.by_path.values():
            if vm.state == "running":  # the VMs of a batch share their properties
                running[id(vm.properties), region_of(vm.zone) == region] += 1
        kinds = {id(vm.properties): vm.properties for vm in instances.by_path.values()}
        for (kind, is_here), count in running.items():
            for metric, amount in self._needs(kinds[kind]).items():
                used[metric] += amount * count * (is_here or _is_global(metric))
        for disk in instances.existing_disks():
            if f"/zones/{region}-" in disk.path:
                used.update(_disk_needs(disk.fields))
        return used

    def _needs(self, wanted):
        family, cpus = family_name(wanted.machine_type["name"]), wanted.machine_type["guestCpus"]
        needs = collections.Counter(INSTANCES=1, IN_USE_ADDRESSES=int(wanted.public))
        if family == "ct6e":
            return +needs

        def charge(metric, spot_metric, amount):
            is_apart = wanted.spot and self.cloud.quotas.get(spot_metric)
            needs[spot_metric if is_apart else metric] = amount

        kind, cards = wanted.gpus
        charge("LOCAL_SSD_TOTAL_GB", "PREEMPTIBLE_LOCAL_SSD_GB", 375 * wanted.attached_ssds)
        needs.update(CPUS_ALL_REGIONS=cpus, GPUS_ALL_REGIONS=cards)
        if kind in _CARDS:
            metric = f"NVIDIA_{_CARDS[kind]}_GPUS"
            charge(metric, f"PREEMPTIBLE_{metric}", cards)
        if not FAMILIES[family].gpu:
            metric = "CPUS" if family in self.pooled else f"{family.upper()}_CPUS"
            charge(metric, "PREEMPTIBLE_CPUS", cpus)
        return +needs


def _disk_needs(disk):
    return collections.Counter({_DISKS.get(disk["type"], "SSD_TOTAL_GB"): int(disk["sizeGb"])})
