"""What the account may launch: vCPU quotas, the free plan and the hold for verification."""

import math
import re
import time

from tests.clouds.ec2.catalog import TYPES
from tests.clouds.ec2.wire import Refusal, conflict

QUOTAS = {
    "L-1216C47A": ("standard", "on-demand"),
    "L-34B43A08": ("standard", "spot"),
    "L-DB2E81BA": ("g", "on-demand"),
    "L-3819A6DF": ("g", "spot"),
    "L-417A185B": ("p", "on-demand"),
    "L-7212CCBC": ("p", "spot"),
    "L-7295265B": ("x", "on-demand"),
    "L-E3A00192": ("x", "spot"),
    "L-74FC7D96": ("f", "on-demand"),
    "L-88CF9481": ("f", "spot"),
    "L-1945791B": ("inf", "on-demand"),
    "L-B5D1601B": ("inf", "spot"),
    "L-2C3B7624": ("trn", "on-demand"),
    "L-6B0D517C": ("trn", "spot"),
    "L-6E869C2A": ("dl", "on-demand"),
    "L-85EED4F7": ("dl", "spot"),
}
NEW_ACCOUNT = {pool: 5 if pool[0] == "standard" else 0 for pool in QUOTAS.values()}


def pool_of(machine_type, spot):
    special = re.match("inf|trn|dl|hpc|mac|vt|[gpxfu]", machine_type)
    family = special[0].replace("vt", "g") if special else "standard"
    return family, "spot" if spot else "on-demand"


def cpus(machine_type):
    return TYPES[machine_type]["VCpuInfo"]["DefaultVCpus"]


class Limits:
    def __init__(self, cloud):
        self.cloud = cloud
        self._held_until = 0.0

    def limit(self, pool):
        return self.cloud.quotas.get(pool, self.cloud.cpu_quota)

    def used(self, pool):
        running = (m for m in self.cloud.machines if m.state == "running")
        return sum(cpus(m.machine_type) for m in running if pool_of(m.machine_type, m.spot) == pool)

    def check_plan(self, machine_type):
        if self.cloud.free_plan and not TYPES[machine_type]["FreeTierEligible"]:
            raise conflict(
                "The specified instance type is not eligible for Free Tier. For a list of Free "
                "Tier instance types, run 'describe-instance-types' with the filter "
                "'free-tier-eligible=true'."
            )

    def check_hold(self):
        if self.cloud.hold_seconds:
            self._held_until = time.time() + self.cloud.hold_seconds
            self.cloud.hold_seconds = 0
        if time.time() < self._held_until:
            raise Refusal(
                "PendingVerification",
                "Your request for accessing resources in this region is being validated, and you "
                "will not be able to launch additional resources in this region until the "
                "validation is complete.",
            )

    def end_hold(self):
        self.cloud.hold_seconds = self._held_until = 0

    def GetServiceQuota(self, arguments, region):
        if arguments["ServiceCode"] != "ec2" or arguments["QuotaCode"] not in QUOTAS:
            raise Refusal("NoSuchResourceException", "The quota does not exist")
        limit = self.limit(QUOTAS[arguments["QuotaCode"]])
        return {"Quota": {**arguments, "Value": float(100000 if limit == math.inf else limit)}}

    def GetAccountPlanState(self, arguments, region):
        if region != "us-east-1":
            raise Refusal("InvalidSignatureException", "Credential should be scoped to us-east-1")
        return {
            "accountId": self.cloud.account,
            "accountPlanType": "FREE" if self.cloud.free_plan else "PAID",
            "accountPlanStatus": "ACTIVE",
        }
