"""What machines cost. A price that is not known is None, and is never guessed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dask_vmprovider.abilities import PriceList
from dask_vmprovider.model import Offering, Price, Shape

HOURS_A_MONTH = 730


@dataclass(frozen=True)
class BillingInterval:
    """A stretch of time for which one claim is billed at one rate."""

    vm: str
    group: str
    offering: Offering
    start: float
    end: float | None = None
    paused: bool = False
    """Only its disk is billed."""


@dataclass(frozen=True)
class Cost:
    """In USD, for VMs and their disks. Traffic and public addresses are not counted."""

    hourly: float | None
    total: float | None

    def __str__(self) -> str:
        return f"{dollars(self.total)} so far, {dollars(self.hourly)} an hour"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.3f}"


def price_key(offering: Offering) -> str:
    return f"{offering} with {offering.gpus} GPUs" if offering.gpus else str(offering)


def look_up(
    provider: object, offerings: Sequence[Offering], shape: Shape, table: Mapping[str, float]
) -> dict[str, Price]:
    """By ``price_key``: the user's own prices, and the cloud's where those are silent."""
    has_list = isinstance(provider, PriceList)

    def own(offering: Offering) -> Price:
        machine = table.get(f"{'spot:' if offering.spot else ''}{offering.machine_type}")
        if not isinstance(provider, PriceList):
            return Price(machine, 0.0)
        if "disk" not in table:
            return Price(machine)
        size = table["disk"] * provider.disk_size(offering, shape) / HOURS_A_MONTH
        speed = _throughput_price(provider, offering, shape, table)
        return Price(machine, None if speed is None else size + speed)

    prices = {offering: own(offering) for offering in offerings}
    unknown = [offering for offering, price in prices.items() if price.total is None]
    if unknown and has_list:
        assert isinstance(provider, PriceList)
        for offering, listed in provider.prices(unknown, shape).items():
            ours = prices[offering]
            prices[offering] = Price(
                listed.machine if ours.machine is None else ours.machine,
                listed.disk if ours.disk is None else ours.disk,
            )
    return {price_key(offering): price for offering, price in prices.items()}


def _throughput_price(
    provider: PriceList, offering: Offering, shape: Shape, table: Mapping[str, float]
) -> float | None:
    """What ``disk_throughput`` adds to a disk whose GB have the user's own price."""
    if not shape.disk_throughput:
        return 0.0
    if "throughput" in table:
        return table["throughput"] * shape.disk_throughput / HOURS_A_MONTH
    fast, plain = (
        provider.prices([offering], each)[offering].disk
        for each in (shape, replace(shape, disk_throughput=None))
    )
    return None if fast is None or plain is None else max(0.0, fast - plain)


def hourly(prices: Iterable[tuple[Price, int]]) -> float | None:
    """Of so many VMs at each price. None if one of those is unknown."""
    totals = [(price.total, count) for price, count in prices if count]
    known = [total * count for total, count in totals if total is not None]
    return sum(known) if len(known) == len(totals) else None


def add_up(
    intervals: Iterable[BillingInterval], price_of: Callable[[BillingInterval], Price], now: float
) -> Cost:
    hourly: float | None = 0.0
    total: float | None = 0.0
    for interval in intervals:
        price = price_of(interval)
        rate = price.disk if interval.paused else price.total
        hours = max(0, (interval.end or now) - interval.start) / 3600
        total = None if rate is None or total is None else total + rate * hours
        if interval.end is None:
            hourly = None if rate is None or hourly is None else hourly + rate
    return Cost(hourly, total)
