"""From a group that the user describes to one that the controller can launch."""

from __future__ import annotations

import dataclasses

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Quotas
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, Group, Offering
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import advice, cost, offerings, picking
from dask_vmprovider.provider import Provider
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
    fit = as_asked(provider, options, size)
    if allowance and isinstance(provider, Quotas):
        fitter = Fitter(
            provider, allowance.result(), options, lambda g: spec_for(g, provider, options)
        )
        fit = fitter.fit(fit.scheduler, fit.workers, size)
    if options.max_hourly_cost:
        home = fit.scheduler.offerings[0].zone
        hourly = cost.hourly(
            (spec.price(offerings.rank(spec.offerings, spec.group.shape, home, False)[0]), count)
            for spec, count in ((fit.scheduler, 1), (fit.workers, fit.size))
        )
        if hourly and hourly > options.max_hourly_cost + 1e-9:
            raise ConfigurationError(
                f"The scheduler and {fit.size} workers cost {cost.dollars(hourly)} an hour, "
                f"and max_hourly_cost is {options.max_hourly_cost:g}.",
                "Ask for fewer or smaller machines, or raise the cap.",
            )
    return fit


def as_asked(provider: Provider, options: Options, size: int) -> Fit:
    workers = with_advice(
        spec_for(options.worker_group(), provider, options), provider, options, size
    )
    scheduler = spec_for(Group(SCHEDULER, options.shape(SCHEDULER)), provider, options)
    return Fit(scheduler.beside(workers), workers, size)


def with_advice(spec: GroupSpec, provider: Provider, options: Options, size: int) -> GroupSpec:
    shape = spec.group.shape
    if not (scores := advice.ask(provider, spec.offerings, shape, size)):
        return spec
    ranked = advice.ranked(spec.offerings, scores, shape, keep_zones=bool(options.named_zones))
    return dataclasses.replace(spec, offerings=ranked, obtainability=scores)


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
