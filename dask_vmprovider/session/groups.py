"""From a group that the user describes to one that the controller can launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Quotas
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError, QuotaError
from dask_vmprovider.model import SCHEDULER, Group, Offering, Price
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost, offerings, picking
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import notices
from dask_vmprovider.session.quotas import Fit, Fitter


def spec_for(group: Group, provider: Provider, options: Options) -> GroupSpec:
    """Find a group's offerings, and their prices if a cap needs them."""
    spec = GroupSpec(group, picking.offerings_for(provider, group.shape, options.prices))
    if options.is_capped:
        spec = with_prices(spec, provider, options)
        spec = dataclasses.replace(spec, offerings=_priced(spec))
    gpus = min(offering.gpus for offering in spec.offerings)
    return dataclasses.replace(spec, group=_with_gpus(group, gpus))


def first_groups(provider: Provider, options: Options, size: int) -> Fit:
    """The scheduler and the default workers, as far as the account has room for ``size``."""
    allowance = in_thread(provider.allowance) if isinstance(provider, Quotas) else None
    fit = _as_asked(provider, options, size)
    if allowance and isinstance(provider, Quotas):
        fitter = Fitter(
            provider, allowance.result(), options, lambda g: spec_for(g, provider, options)
        )
        fit = fitter.fit(fit.scheduler, fit.workers, size)
    if options.max_hourly_cost:
        hourly = _plan_of([(fit.scheduler, 1), (fit.workers, fit.size)]).hourly
        if hourly and hourly > options.max_hourly_cost + 1e-9:
            raise ConfigurationError(
                f"The scheduler and {fit.size} workers cost {cost.dollars(hourly)} an hour, "
                f"and max_hourly_cost is {options.max_hourly_cost:g}.",
                "Ask for fewer or smaller machines, or raise the cap.",
            )
    return fit


def plan(options: Options, provider: Provider) -> Plan:
    try:
        fit = first_groups(provider, options, options.n_workers)
    except QuotaError as error:  # the price is still worth knowing
        note = f"This cluster cannot start. {error}"
        fit = dataclasses.replace(_as_asked(provider, options, options.n_workers), note=note)
    if fit.note:
        notices.warn(fit.note)
    specs = fit.scheduler, fit.workers
    scheduler, workers = (s if s.prices else with_prices(s, provider, options) for s in specs)
    return _plan_of([(scheduler, 1), (workers, fit.size)])


def _as_asked(provider: Provider, options: Options, size: int) -> Fit:
    workers = spec_for(options.worker_group(), provider, options)
    scheduler = spec_for(Group(SCHEDULER, options.shape(SCHEDULER)), provider, options)
    return Fit(scheduler.beside(workers), workers, size)


def with_prices(spec: GroupSpec, provider: Provider, options: Options) -> GroupSpec:
    ranked = offerings.rank(spec.offerings, spec.group.shape, None, roam=True)
    prices = cost.look_up(provider, ranked, spec.group.shape, options.prices)
    return dataclasses.replace(spec, prices=prices)


def _priced(spec: GroupSpec) -> list[Offering]:
    def unpriced(offering: Offering) -> list[Offering]:
        markets = offerings.rank([offering], spec.group.shape, None, roam=True)
        return [each for each in markets if spec.price(each).total is None]

    known = [offering for offering in spec.offerings if not unpriced(offering)]
    dropped = {o.machine_type for o in spec.offerings} - {o.machine_type for o in known}
    if not known or (dropped and spec.group.shape.machine_types):
        first = unpriced(next(o for o in spec.offerings if o.machine_type in dropped))[0]
        key = f"{'spot:' if first.spot else ''}{first.machine_type}"
        raise ConfigurationError(
            f"A cap on the cost needs prices, and that of {first} or of its disk is unknown.",
            f"Let your account read the cloud's price list, or pass prices={{{key!r}: USD_AN_HOUR, "
            "'disk': USD_A_GB_MONTH}.",
        )
    return known


def _with_gpus(group: Group, gpus: int) -> Group:
    """One worker for each GPU, unless the user or the worker class divides the machine."""
    if not gpus or group.name == SCHEDULER:
        return dataclasses.replace(group, gpus=gpus)
    divides_itself = group.worker_class.endswith("CUDAWorker")
    processes = gpus if group.processes == 1 and not divides_itself else group.processes
    resources = {"GPU": 1 if divides_itself else max(1, gpus // processes), **group.resources}
    keywords = {**group.worker_options, "resources": resources}
    return dataclasses.replace(group, gpus=gpus, processes=processes, worker_options=keywords)


@dataclass(frozen=True)
class PlannedGroup:
    name: str
    count: int
    offering: Offering
    price: Price
    """Of one VM."""
    fallbacks: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """What a start would create. Print it to see each group's machines and price."""

    groups: tuple[PlannedGroup, ...]
    """The scheduler's, and then the workers'."""

    @property
    def hourly(self) -> float | None:
        """In USD, with disks. None if a price is unknown."""
        totals = [(group.price.total, group.count) for group in self.groups if group.count]
        known = [price * count for price, count in totals if price is not None]
        return sum(known) if len(known) == len(totals) else None

    def __str__(self) -> str:
        lines = []
        for group in self.groups:
            each = group.offering
            gpus = f", {each.gpus} {each.gpu_type} GPUs" if each.gpus else ""
            lines.append(
                f"{group.name}: {group.count} x {each} ({each.cpus} cores, "
                f"{each.memory / 2**30:.4g} GiB{gpus}), "
                f"{cost.dollars(group.price.total)} an hour each"
            )
            if group.fallbacks:
                lines.append(f"  then: {', '.join(group.fallbacks)}")
        return "\n".join([*lines, f"In all: {cost.dollars(self.hourly)} an hour, with disks"])


def _plan_of(sized: Sequence[tuple[GroupSpec, int]]) -> Plan:
    """The scheduler's group comes first."""
    groups, home = [], sized[0][0].offerings[0].zone
    for spec, size in sized:
        best, *others = offerings.rank(spec.offerings, spec.group.shape, home, roam=False)
        fallbacks = tuple(str(each).rpartition(" in ")[0] for each in others)
        groups.append(PlannedGroup(spec.group.name, size, best, spec.price(best), fallbacks))
    return Plan(tuple(groups))
