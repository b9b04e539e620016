"""What a start would create, and at what price."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import MachineTypeError, QuotaError
from dask_vmprovider.model import Offering, Price
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost, offerings
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import groups, notices, regions

_MOST_SHOWN = 12


@dataclass(frozen=True)
class RankedOffering:
    offering: Offering
    price: Price
    obtainability: float | None
    """From 0 to 1, if the cloud has said how likely the VMs are to be had."""

    def __str__(self) -> str:
        advice = "" if self.obtainability is None else f", obtainability {self.obtainability:.1f}"
        return f"{self.offering}, {cost.dollars(self.price.total)} an hour{advice}"


@dataclass(frozen=True)
class PlannedGroup:
    name: str
    count: int
    offering: Offering
    price: Price
    """Of one VM."""
    fallbacks: tuple[str, ...]
    choices: tuple[RankedOffering, ...] = ()
    """All that would be tried, in order. The first is ``offering``."""


@dataclass(frozen=True)
class Plan:
    """What a start would create. Print it to see each group's machines and price."""

    groups: tuple[PlannedGroup, ...]
    """The scheduler's, and then the workers'."""
    other_regions: tuple[Plan, ...] = ()
    """What it would create in each of the regions that it would try next."""

    @property
    def hourly(self) -> float | None:
        """In USD, with disks. None if a price is unknown."""
        return cost.hourly((group.price, group.count) for group in self.groups)

    def __str__(self) -> str:
        lines = [line for group in self.groups for line in _describe(group)]
        lines.append(f"In all: {cost.dollars(self.hourly)} an hour, with disks")
        lines += [f"\nIf that region cannot give them:\n{each}" for each in self.other_regions]
        return "\n".join(lines)


def _describe(group: PlannedGroup) -> list[str]:
    each, (first, *others) = group.offering, group.choices or [None]
    parts = [f"{each.cpus} cores", f"{each.memory / 2**30:.4g} GiB"]
    parts += [f"{each.gpus} {each.gpu_type} GPUs"] if each.gpus else []
    parts += [f"{each.local_ssd:,} GB of local SSD"] if each.local_ssd else []
    line = f"{group.name}: {group.count} x {each} ({', '.join(parts)}), "
    line += f"{cost.dollars(group.price.total)} an hour each"
    if first and first.obtainability is not None:
        line += f", obtainability {first.obtainability:.1f}"
    lines = [line, *(f"  then: {choice}" for choice in others[:_MOST_SHOWN])]
    return lines + [f"  and {len(others) - _MOST_SHOWN} more"] * (len(others) > _MOST_SHOWN)


def plan(options: Options, provider: Provider) -> Plan:
    plans, places = [], regions.choices(options, provider)
    for choice in places:
        if choice.warning:
            notices.warn(choice.warning)
        try:
            plans.append(_in_region(choice.options, choice.provider))
        except MachineTypeError as error:
            if choice is places[-1] and not plans:
                raise
            notices.warn(f"{choice.options.named_regions[0]} would be passed over. {error.cause}")
    return dataclasses.replace(plans[0], other_regions=tuple(plans[1:]))


def _in_region(options: Options, provider: Provider) -> Plan:
    try:
        fit = groups.first_groups(provider, options, options.n_workers)
    except QuotaError as error:  # the price is still worth knowing
        note = f"This cluster cannot start. {error}"
        fit = dataclasses.replace(groups.as_asked(provider, options, options.n_workers), note=note)
    if fit.note:
        notices.warn(fit.note)
    home = fit.scheduler.offerings[0].zone

    def planned(spec: GroupSpec, count: int, roam: bool) -> PlannedGroup:
        spec = spec if spec.prices else groups.with_prices(spec, provider, options)
        ranked = offerings.rank(spec.offerings, spec.group.shape, home, roam)
        is_spot = ranked[0].spot  # the advice is about the first market
        choices = tuple(
            RankedOffering(
                each,
                spec.price(each),
                spec.obtainability.get(dataclasses.replace(each, spot=False))
                if each.spot == is_spot
                else None,
            )
            for each in ranked
        )
        at_home = (each for each in ranked[1:] if each.zone == ranked[0].zone or not roam)
        fallbacks = tuple(str(each).rpartition(" in ")[0] for each in at_home)
        return PlannedGroup(spec.group.name, count, ranked[0], choices[0].price, fallbacks, choices)

    return Plan((planned(fit.scheduler, 1, False), planned(fit.workers, fit.size, options.roams)))
