"""``adapt()``'s arguments, and the handle that it returns.

The policy runs inside the fleet, where VMs that are booting or draining are known. Dask's own
``Adaptive`` counts processes, and deletes a worker that refused to retire.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM, Policy
from dask_vmprovider.controller.reconcile import threads_per_vm
from dask_vmprovider.controller.state import Pool
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import Declared, option
from dask_vmprovider.session.core import Deployment


def _bound(value: Any) -> int:
    if value == math.inf:
        raise ValueError("must be finite, since every VM is billed")
    return parse.count(value)


@dataclass(frozen=True, kw_only=True)
class AdaptOptions(Declared):
    minimum: int = option(0, parse.count, "The fewest VMs.")
    maximum: int | None = option(None, _bound, f"The most VMs. By default {DEFAULT_MAXIMUM}.")
    minimum_cores: int = option(0, parse.count, "The fewest cores.")
    maximum_cores: int | None = option(None, _bound, "The most cores.")
    minimum_memory: int = option(0, parse.size, "The least memory.")
    maximum_memory: int | None = option(None, parse.size, "The most memory.")
    interval: float = option(1, parse.duration, "The time between two looks at the demand.")
    wait_count: int | None = option(
        None, parse.integer(1), "For how many looks a VM must be idle. By default two boots' worth."
    )
    target_duration: float | None = option(
        None, parse.duration, "How long the waiting work should take. By default one boot."
    )


def vms_for(pool: Pool, cores: int, memory: int, rounding: Callable[[float], int]) -> int:
    """How many of a group's VMs make this many cores, and this much memory."""
    if not cores and not memory:
        return 0
    if not pool.offerings:
        raise ConfigurationError(
            "Cores and memory cannot be counted before the cluster has started.", "Await it first."
        )
    return rounding(max(cores / threads_per_vm(pool), memory / pool.offerings[0].memory))


def policy_from(arguments: Mapping[str, Any], pool: Pool) -> Policy:
    asked = AdaptOptions.from_arguments(arguments)
    minimum = max(
        asked.minimum, vms_for(pool, asked.minimum_cores, asked.minimum_memory, math.ceil)
    )
    maxima = [] if asked.maximum is None else [asked.maximum]
    if asked.maximum_cores is not None:
        maxima.append(vms_for(pool, asked.maximum_cores, 0, math.floor))
    if asked.maximum_memory is not None:
        maxima.append(vms_for(pool, 0, asked.maximum_memory, math.floor))
    maximum = min(maxima, default=max(DEFAULT_MAXIMUM, minimum))
    if minimum > maximum:
        raise ConfigurationError(
            f"The minimum of {minimum} VMs is above the maximum of {maximum}.", "Change one."
        )
    cool_down = asked.wait_count * asked.interval if asked.wait_count else None
    return Policy(minimum, maximum, asked.interval, cool_down, asked.target_duration)


class Adaptive:
    def __init__(self, deployment: Deployment, group: str, policy: Policy) -> None:
        self.minimum = policy.minimum
        self.maximum = policy.maximum
        self.interval = policy.interval
        self._deployment = deployment
        self._group = group
        self._policy = policy

    @property
    def periodic_callback(self) -> bool:
        """Whether it is running, under the name that Dask's widgets look for."""
        roll = self._deployment.roll
        return not roll.ended and roll.pools[self._group].policy == self._policy

    def stop(self) -> None:
        """Keep the group at its present size."""
        roll, line = self._deployment.roll, self._deployment.line
        if self.periodic_callback or (line.has_open_orders and not roll.ended):
            self._deployment.order("adapt", group=self._group, policy=None)

    def __repr__(self) -> str:
        return f"<Adaptive {self._group}: {self.minimum} to {self.maximum} VMs>"
