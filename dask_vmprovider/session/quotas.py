"""Fitting a new cluster into what its account allows, before anything is launched.

What the user left at its default may give way. What the user named never does.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dask_vmprovider import clouds
from dask_vmprovider.abilities import Allowance, Quotas
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError, QuotaError
from dask_vmprovider.model import SCHEDULER, WORKER, Group, Offering, Shape
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import offerings


@dataclass(frozen=True)
class Fit:
    scheduler: GroupSpec
    workers: GroupSpec
    size: int
    """How many of the workers there is room for. -1 if not even for the scheduler."""
    note: str = ""
    """What was changed and why, if anything was."""


class Fitter:
    def __init__(
        self,
        provider: Quotas,
        allowance: Allowance,
        options: Options,
        spec_for: Callable[[Group], GroupSpec],
    ) -> None:
        self._provider = provider
        self._allowance = allowance
        self._options = options
        self._spec_for = spec_for
        self._free = {quota.id: quota.limit - quota.used for quota in allowance.quotas}

    def fit(self, scheduler: GroupSpec, workers: GroupSpec, size: int) -> Fit:
        """Raises ``QuotaError`` if not one of the workers fits."""
        wanted = max(size, 1)  # a cluster that starts empty will be scaled
        best = self._try(scheduler, workers, wanted)
        if best.size == wanted:
            return dataclasses.replace(best, size=size)
        best = self._best(scheduler, workers, wanted)
        why, how = self._obstacles(scheduler, workers, wanted)
        if best.size < min(size, 1):
            what = "no worker" if best.size == 0 else "no VM of this cluster"
            instead = self._call_that_works(scheduler, workers, wanted)
            raise QuotaError(f"This account has room for {what}. {why}", f"{instead}{how}".strip())
        changes = [*_changes(scheduler, best.scheduler), *_changes(workers, best.workers)]
        if best.size < size:
            changes.insert(0, f"{best.size} of the {size} workers")
        note = f"To fit this account, the cluster has {', '.join(changes)}. {why} {how}".strip()
        return dataclasses.replace(best, size=min(best.size, size), note=note if changes else "")

    def _best(self, scheduler: GroupSpec, workers: GroupSpec, wanted: int) -> Fit:
        """The most workers. Of equals, the first: workers give way later than the scheduler."""
        pairs = itertools.product(list(self._choices(workers)), list(self._choices(scheduler)))
        return max((self._try(s, w, wanted) for w, s in pairs), key=lambda fit: fit.size)

    def _choices(self, spec: GroupSpec) -> Iterator[GroupSpec]:
        shape, allowance = spec.group.shape, self._allowance
        is_default = self._options.has_default_machine(spec.group.name)
        smaller = allowance.smaller_types if is_default else ()
        for each in (spec, *filter(None, (self._with_type(spec, name) for name in smaller))):
            yield each
            # A GPU's image is larger.
            for size in () if shape.disk_size or shape.gpus else allowance.smaller_disks:
                group = _reshaped(each.group, dataclasses.replace(each.group.shape, disk_size=size))
                yield self._spec_for(group)

    def _with_type(self, spec: GroupSpec, name: str) -> GroupSpec | None:
        shape = dataclasses.replace(spec.group.shape, machine_types=(name,))
        try:
            return self._spec_for(_reshaped(spec.group, shape))
        except ConfigurationError:  # not sold here, or at odds with another option
            return None

    def _try(self, scheduler: GroupSpec, workers: GroupSpec, wanted: int) -> Fit:
        workers = self._with_room_first(self._permitted(workers))
        scheduler = self._permitted(scheduler).beside(workers)
        roam = self._options.roams
        size = -1
        for home in scheduler.offerings:
            free = dict(self._free)
            if self._take(free, home, scheduler.group.shape, 1):
                count, shape = 0, workers.group.shape
                for offering in offerings.rank(workers.offerings, shape, home.zone, roam):
                    count += self._take(free, offering, shape, wanted - count)
                if count > size:
                    size, first = count, home
            if size == wanted:
                break
        if size >= 0:
            ordered = sorted(scheduler.offerings, key=lambda each: each != first)
            scheduler = dataclasses.replace(scheduler, offerings=ordered)
        return Fit(scheduler, workers, size)

    def _permitted(self, spec: GroupSpec) -> GroupSpec:
        allowed = self._allowance.machine_types
        kept = [o for o in spec.offerings if allowed is None or o.machine_type in allowed]
        # A cluster that starts with no workers keeps their machines, for the cloud to refuse.
        return dataclasses.replace(spec, offerings=kept) if kept else spec

    def _with_room_first(self, spec: GroupSpec) -> GroupSpec:
        """A default that lists several types need not begin with one that has no quota."""
        shape = spec.group.shape

        def is_out(offering: Offering) -> bool:
            markets = offerings.rank([offering], shape, None, roam=True)
            return not any(self._take(dict(self._free), each, shape, 1) for each in markets)

        if len(shape.machine_types) < 2 or not self._options.has_default_machine(WORKER):
            return spec
        return dataclasses.replace(spec, offerings=sorted(spec.offerings, key=is_out))

    def _take(self, free: dict[str, float], offering: Offering, shape: Shape, most: int) -> int:
        allowed = self._allowance.machine_types
        if allowed is not None and offering.machine_type not in allowed:
            return 0
        use = {
            k: n for k, n in self._provider.quota_use(offering, shape).items() if k in free and n
        }
        count = max(0, min([most, *(math.floor(free[key] / n) for key, n in use.items())]))
        for key, amount in use.items():
            free[key] -= count * amount
        return count

    def _obstacles(self, scheduler: GroupSpec, workers: GroupSpec, wanted: int) -> tuple[str, str]:
        """What stands in the way of the cluster as it was asked for, and how to lift that."""
        home = scheduler.beside(workers).offerings[0]
        first = offerings.rank(workers.offerings, workers.group.shape, home.zone, roam=False)[0]
        need: dict[str, float] = collections.defaultdict(float)
        for offering, spec, count in ((home, scheduler, 1), (first, workers, wanted)):
            for key, amount in self._provider.quota_use(offering, spec.group.shape).items():
                need[key] += amount * count
        short = [q for q in self._allowance.quotas if need.get(q.id, 0) > max(0, q.limit - q.used)]
        why = [
            f"The quota {q.name} is {q.limit:g}, with {q.used:g} in use, and the cluster as asked "
            f"for needs {need[q.id]:g}."
            for q in short
        ]
        allowed = self._allowance.machine_types
        if allowed is not None and not {home.machine_type, first.machine_type} <= set(allowed):
            why.append(self._allowance.restriction)
        requests = [self._provider.quota_request(q, q.used + need[q.id]) for q in short]
        return " ".join(why), "\n".join(["To ask for more:", *requests]) if requests else ""

    def _call_that_works(self, scheduler: GroupSpec, workers: GroupSpec, wanted: int) -> str:
        """With plain machines for both roles, and only as advice."""
        general = self._options.machine_type_options(None)
        for name in self._allowance.smaller_types if general else ():
            try:
                plain = [
                    self._spec_for(Group(role, Shape((name,)))) for role in (SCHEDULER, WORKER)
                ]
            except ConfigurationError:
                continue
            if (size := self._try(plain[0], plain[1], wanted).size) > 0:
                cluster = clouds.cluster_name(self._options.section)
                return f"{cluster}(n_workers={size}, {general[0]}={name!r}) would fit. "
        return ""


def _reshaped(group: Group, shape: Shape) -> Group:
    return dataclasses.replace(group, shape=shape)


def _changes(asked: GroupSpec, given: GroupSpec) -> Iterator[str]:
    old, new = asked.group.shape, given.group.shape
    who = "its scheduler" if asked.group.name == SCHEDULER else "its workers"
    if new.machine_types != old.machine_types:
        yield f"{new.machine_types[0]} for {who} in place of {old.machine_types[0]}"
    if new.disk_size != old.disk_size:
        yield f"{new.disk_size} GB of disk for {who}"
