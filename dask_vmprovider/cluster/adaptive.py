"""``adapt()``'s arguments, and the handle that it returns.

The policy runs inside the controller, where VMs that are booting or draining are known. Dask's own
``Adaptive`` counts processes, and deletes a worker that refused to retire.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_vmprovider.controller.commands import Adapt
from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM, Policy
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.declare import Declared, option
from dask_vmprovider.session.core import Session


def _finite(parser: Callable[[Any], int]) -> Callable[[Any], int]:
    def parse_finite(value: Any) -> int:
        if value == math.inf:
            raise ValueError("must be finite, since every VM is billed")
        return parser(value)

    return parse_finite


@dataclass(frozen=True, kw_only=True)
class AdaptOptions(Declared):
    minimum: int = option(0, values.vm_count, "The fewest VMs.")
    maximum: int | None = option(
        None, _finite(values.vm_count), f"The most VMs. By default {DEFAULT_MAXIMUM}."
    )
    minimum_cores: int = option(0, parse.count, "The fewest cores.")
    maximum_cores: int | None = option(None, _finite(parse.count), "The most cores.")
    minimum_memory: int = option(0, parse.size, "The least memory.")
    maximum_memory: int | None = option(None, parse.size, "The most memory.")
    interval: float = option(1, parse.duration, "The time between two looks at the demand.")
    wait_count: int | None = option(
        None, parse.integer(1), "For how many looks a VM must be idle. By default two boots' worth."
    )
    target_duration: float | None = option(
        None, parse.duration, "How long the waiting work should take. By default one boot."
    )


def vms_for(spec: GroupSpec, cores: int, memory: int, rounding: Callable[[float], int]) -> int:
    """How many of a group's VMs make this many cores, and this much memory."""
    if not cores and not memory:
        return 0
    if not spec.offerings:
        raise ConfigurationError(
            "Cores and memory cannot be counted before the cluster has started.", "Await it first."
        )
    return rounding(max(cores / spec.threads_per_vm, memory / spec.offerings[0].memory))


def within_limit(vms: int) -> int:
    if vms > values.MOST_VMS:
        raise ConfigurationError(
            f"That takes {vms:,} VMs, and a group can have {values.MOST_VMS:,} at most.",
            "Check the number and its unit, or use larger machines.",
        )
    return vms


def policy_from(arguments: Mapping[str, Any], spec: GroupSpec) -> Policy:
    asked = AdaptOptions.from_arguments(arguments)
    minimum = max(
        asked.minimum, vms_for(spec, asked.minimum_cores, asked.minimum_memory, math.ceil)
    )
    maxima = [] if asked.maximum is None else [asked.maximum]
    if asked.maximum_cores is not None:
        maxima.append(vms_for(spec, asked.maximum_cores, 0, math.floor))
    if asked.maximum_memory is not None:
        maxima.append(vms_for(spec, 0, asked.maximum_memory, math.floor))
    maximum = within_limit(min(maxima, default=max(DEFAULT_MAXIMUM, minimum)))
    if minimum > maximum:
        raise ConfigurationError(
            f"The minimum of {minimum} VMs is above the maximum of {maximum}.", "Change one."
        )
    cool_down = asked.wait_count * asked.interval if asked.wait_count else None
    return Policy(minimum, maximum, asked.interval, cool_down, asked.target_duration)


class Adaptive:
    """A worker group's adaptive scaling, as ``adapt()`` has set it.

    Attributes
    ----------
    minimum
        The fewest VMs.
    maximum
        The most VMs.
    interval
        Seconds between two looks at the demand.
    """

    def __init__(self, session: Session, group: str, policy: Policy) -> None:
        self.minimum = policy.minimum
        self.maximum = policy.maximum
        self.interval = policy.interval
        self._session = session
        self._group = group
        self._policy = policy

    @property
    def periodic_callback(self) -> bool:
        """Whether it is running, under the name that Dask's widgets look for."""
        if self._session.control.ended:
            return False
        return self._session.snapshot().groups[self._group].policy == self._policy

    def stop(self) -> None:
        """Keep the group at its present size."""
        control = self._session.control
        if self.periodic_callback or (control.status().open_commands and not control.ended):
            self._session.submit(Adapt(self._group, None))

    def __repr__(self) -> str:
        return f"<Adaptive {self._group}: {self.minimum} to {self.maximum} VMs>"
