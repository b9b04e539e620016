"""What the account may launch: its vCPU quotas, and the machine types of its plan."""

from __future__ import annotations

import logging
import re
import shlex
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from math import ceil
from typing import TypeVar

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Allowance, Quota
from dask_vmprovider.aws.api import Api, Description, filters
from dask_vmprovider.aws.names import partition
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Offering, Shape
from dask_vmprovider.retry import retrying

logger = logging.getLogger(__name__)
T = TypeVar("T")

READ_SECONDS = 3.0
"""The longest that a start waits for these figures."""
SMALLER_TYPES = ("m6i.large", "m7i-flex.large", "c7i-flex.large", "t3.small")
"""Two of any fit a new account's 5 vCPUs. The free plan allows all but the first."""
UPGRADE = "`aws freetier upgrade-account-plan --account-plan-type PAID`"
_USAGE_PAGES = 3

# AWS's name for a class, the letters that its families start with, and the codes of its
# on-demand and spot quotas.
_CLASSES = (
    ("Standard", "a c d h i im is m r t z", "L-1216C47A", "L-34B43A08"),
    ("G and VT", "g gr vt", "L-DB2E81BA", "L-3819A6DF"),
    ("P", "p", "L-417A185B", "L-7212CCBC"),
    ("X", "x", "L-7295265B", "L-E3A00192"),
    ("F", "f", "L-74FC7D96", "L-88CF9481"),
    ("Inf", "inf", "L-1945791B", "L-B5D1601B"),
    ("Trn", "trn", "L-2C3B7624", "L-6B0D517C"),
    ("DL", "dl", "L-6E869C2A", "L-85EED4F7"),
)
_CODES = {letters: codes for _, families, *codes in _CLASSES for letters in families.split()}
_NAMES = {
    code: f"{market} {name} vCPUs ({code})"
    for name, _, *codes in _CLASSES
    for market, code in zip(("On-Demand", "Spot"), codes, strict=True)
}


def quota_code(machine_type: str, spot: bool) -> str | None:
    codes = _CODES.get(re.split(r"[^a-z]", machine_type)[0])
    return codes[spot] if codes else None


class AccountQuotas:
    def __init__(self, api: Api) -> None:
        self._api = api

    def allowance(self, shapes: Sequence[Shape]) -> Allowance:
        """Only the quotas that these shapes can draw on are read, since each takes a call."""
        try:
            self._api.place()
        except VMProviderError as error:
            logger.debug("The quotas are unknown: %s", error)
            return Allowance()
        deadline = time.monotonic() + READ_SECONDS
        codes = sorted({code for shape in shapes for code in _codes_for(shape)})
        limits = {code: in_thread(self.limit, code) for code in codes}
        usage, plan = in_thread(self.usage), in_thread(self._plan)
        used = _result(usage, deadline) or Counter()
        quotas = [
            Quota(self._id(code), f"{_NAMES[code]} in {self._api.region}", limit, used[code])
            for code, future in limits.items()
            if (limit := _result(future, deadline)) is not None
        ]
        kind, eligible = _result(plan, deadline) or ("", None)
        if eligible:
            why = (
                "This account is on AWS's free plan, which launches only "
                f"{', '.join(eligible)}. {UPGRADE} moves it to the paid plan."
            )
            return Allowance(quotas, eligible, why, [t for t in SMALLER_TYPES if t in eligible])
        if kind == "PAID":
            return Allowance(quotas, smaller_types=SMALLER_TYPES)
        # The plan may be the free one, so a type that both allow goes first.
        paid, both, *rest = SMALLER_TYPES
        return Allowance(quotas, smaller_types=(both, paid, *rest))

    def use(self, offering: Offering, shape: Shape) -> dict[str, float]:
        code = quota_code(offering.machine_type, offering.spot)
        # A reservation has taken its share of the quota already.
        is_apart = "reservation" in shape.extras
        if (
            code is None
            or is_apart
            or _on_dedicated_host(shape.extras.get("instance_overrides", {}))
        ):
            return {}
        return {self._id(code): offering.cpus}

    def request(self, quota: Quota, wanted: float) -> str:
        region, _, code = quota.id.partition("/")
        profile = f" --profile {shlex.quote(self._api.profile)}" if self._api.profile else ""
        return (
            f"aws service-quotas request-service-quota-increase --region {region}{profile} "
            f"--service-code ec2 --quota-code {code} --desired-value {ceil(wanted)}"
        )

    def limit(self, code: str | None) -> int | None:
        """In vCPUs, or None if it cannot be read."""
        if code is None:
            return None
        reply = self._ask("get_service_quota", "service-quotas", ServiceCode="ec2", QuotaCode=code)
        value = reply.get("Quota", {}).get("Value")
        return None if value is None else int(value)

    def free_plan_types(self) -> list[str] | None:
        which = filters({"free-tier-eligible": ["true"]})
        try:
            found = self._api.pages("describe_instance_types", "InstanceTypes", Filters=which)
        except VMProviderError as error:
            logger.debug("The free plan's machine types are unknown: %s", error)
            return None
        return sorted(each["InstanceType"] for each in found)

    def _id(self, code: str) -> str:
        return f"{self._api.region}/{code}"

    def _plan(self) -> tuple[str, Collection[str] | None]:
        if partition(self._api.region) != "aws":
            return "PAID", None
        kind = self._ask("get_account_plan_state", "freetier").get("accountPlanType", "")
        return kind, self.free_plan_types() if kind == "FREE" else None

    def usage(self) -> Counter[str]:
        """At least this many vCPUs are in use. Too low a figure only leaves the refusal to EC2."""
        used: Counter[str] = Counter()
        running = filters({"instance-state-name": ["pending", "running"]})
        page: Description = {"Filters": running, "MaxResults": 1000}
        for _ in range(_USAGE_PAGES):
            reply = self._ask("describe_instances", "ec2", **page)
            for batch in reply.get("Reservations", []):
                for instance in batch["Instances"]:
                    used.update(vcpus_of(instance))
            if not reply.get("NextToken"):
                break
            page["NextToken"] = reply["NextToken"]
        return used

    def _ask(self, method: str, service: str, **arguments: object) -> Description:
        try:
            return retrying(lambda: self._api.attempt(method, arguments, service), attempts=2)
        except VMProviderError as error:
            logger.debug("Going on without %s: %s", method, error)
            return {}


def vcpus_of(instance: Description) -> dict[str, int]:
    """What a running instance takes, by the quota's code."""
    market = instance.get("InstanceLifecycle")
    code = quota_code(instance.get("InstanceType", ""), market == "spot")
    # Capacity blocks and dedicated hosts have quotas of their own.
    if code is None or market not in (None, "spot") or _on_dedicated_host(instance):
        return {}
    cpu = instance.get("CpuOptions", {})
    return {code: cpu.get("CoreCount", 0) * cpu.get("ThreadsPerCore", 1)}


def _on_dedicated_host(fields: Description) -> bool:
    placement = fields.get("Placement")
    return isinstance(placement, dict) and placement.get("Tenancy") == "host"


def _codes_for(shape: Shape) -> Iterator[str]:
    markets = {"on-demand": [False], "spot": [True]}.get(shape.spot_policy, [True, False])
    for family in shape.machine_types or (("g", "p") if shape.gpus else ("m",)):
        yield from filter(None, (quota_code(family, spot) for spot in markets))


def _result(future: Future[T], deadline: float) -> T | None:
    try:
        return future.result(max(0.0, deadline - time.monotonic()))
    except TimeoutError:
        logger.debug("Going on without a quota figure that took over %s s", READ_SECONDS)
        return None
