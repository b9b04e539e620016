"""``adapt()``'s arguments, and the handle that it returns.

The policy runs inside the controller, where VMs that are booting or draining are known. Dask's own
``Adaptive`` counts processes, so a user's subclass of it runs only where a VM is one process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import distributed

from dask_vmprovider.cluster import settings
from dask_vmprovider.controller.commands import Adapt
from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM, Policy
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import WORKER, vm_name
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import Declared, checked, option
from dask_vmprovider.session.core import Session

_SETTINGS = ("minimum", "maximum", "interval", "wait-count", "target-duration")
"""Under ``distributed.adaptive``."""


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
        None, parse.count, "For how many looks a VM must be idle. By default two boots' worth."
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
    return rounding(max(cores / spec.threads_per_vm, memory / _memory_per_vm(spec)))


def _memory_per_vm(spec: GroupSpec) -> float:
    """The machine's, or less if the workers have a ``memory_limit``."""
    machine, limit = spec.offerings[0].memory, spec.group.worker_options.get("memory_limit")
    if limit in (None, "auto"):
        return machine
    try:
        size = float(limit)
    except ValueError:
        size = checked("memory_limit", parse.size, limit)
    each = size * machine if size <= 1 else size  # up to 1 it is a share, and 0 is no limit
    return min(machine, each * spec.group.processes) or machine


def within_limit(vms: int) -> int:
    if vms > values.MOST_VMS:
        raise ConfigurationError(
            f"That takes {vms:,} VMs, and a group can have {values.MOST_VMS:,} at most.",
            "Check the number and its unit, or use larger machines.",
        )
    return vms


def policy_from(arguments: Mapping[str, Any], spec: GroupSpec, options: Options) -> Policy:
    """From ``adapt()``'s keywords, and from Dask's settings for those that are left out."""
    arguments = dict(arguments)
    _check_worker_key(arguments.pop("worker_key", None))
    given = AdaptOptions.parsed(arguments)
    # maximum_cores and maximum_memory are other ways to give the maximum, and so for the minimum.
    configured = {
        name: value
        for name, value in _configured(options).items()
        if not any(keyword.startswith(name) for keyword in given)
    }
    asked = AdaptOptions.from_arguments(configured | given)
    minimum = max(
        asked.minimum, vms_for(spec, asked.minimum_cores, asked.minimum_memory, math.ceil)
    )
    maxima = [] if asked.maximum is None else [asked.maximum]
    if asked.maximum_cores is not None:
        maxima.append(vms_for(spec, asked.maximum_cores, 0, math.floor))
    if asked.maximum_memory is not None:
        maxima.append(vms_for(spec, 0, asked.maximum_memory, math.floor))
    maximum = within_limit(min(maxima, default=max(DEFAULT_MAXIMUM, minimum)))
    if "minimum" in configured and "maximum" not in configured:
        minimum = min(minimum, maximum)
    if minimum > maximum:
        origin = " (distributed.adaptive.maximum)" * ("maximum" in configured)
        raise ConfigurationError(
            f"The minimum of {minimum} VMs is above the maximum of {maximum}{origin}.",
            "Change one.",
        )
    cool_down = None if asked.wait_count is None else max(1, asked.wait_count) * asked.interval
    return Policy(minimum, maximum, asked.interval, cool_down, asked.target_duration)


def _configured(options: Options) -> dict[str, Any]:
    found, declared = {}, AdaptOptions.declarations()
    for word in _SETTINGS:
        key, name = f"distributed.adaptive.{word}", word.replace("-", "_")
        value = settings.chosen(key, options)
        try:
            if value is not None:
                found[name] = declared[name].parse(value)
        except ValueError as error:
            raise ConfigurationError(f"Dask's setting {key} {error}. It is {value!r}.") from None
    return found


def users_class(given: Any, session: Session) -> type[distributed.Adaptive] | None:
    """The ``Adaptive`` keyword, if it is a policy of the user's own."""
    if given in (None, distributed.Adaptive, Adaptive):
        return None
    if not (isinstance(given, type) and issubclass(given, distributed.Adaptive)):
        raise ConfigurationError(
            f"The argument 'Adaptive' must be a subclass of distributed.Adaptive. It is {given!r}."
        )
    session.check_running()
    groups, options = session.snapshot().worker_groups, session.options
    spec = groups[0].spec
    obstacles = {
        "it would stop with this process, and the cluster is detached": options.detached,
        "it knows nothing of worker groups": len(groups) > 1,
        "it would count the worker on the scheduler's VM": options.worker_on_scheduler,
        "it counts processes, and these VMs have several each": spec.group.processes > 1
        or spec.group.worker_class.endswith("CUDAWorker")
        or any(offering.hosts > 1 for offering in spec.offerings),
    }
    for why in (why for why, applies in obstacles.items() if applies):
        raise ConfigurationError(
            f"This cluster cannot use Adaptive={given.__name__}: {why}.",
            "Leave Adaptive out, or call scale() from a loop of your own.",
        )
    if not session.phase.is_up:
        raise ConfigurationError(
            f"Adaptive={given.__name__} needs a cluster that has started.", "Await it first."
        )
    return given


def keywords_for_class(
    arguments: Mapping[str, Any], spec: GroupSpec, options: Options
) -> dict[str, Any]:
    """The bounds in VMs, and all else as it is, since a subclass may take keywords of its own."""
    bounds = {k: v for k, v in arguments.items() if k.startswith(("minimum", "maximum"))}
    policy = policy_from(bounds, spec, options)
    others = {k: v for k, v in arguments.items() if k not in bounds}
    return _configured(options) | others | {"minimum": policy.minimum, "maximum": policy.maximum}


def _check_worker_key(key: Any) -> None:
    """Workers with one key are to go together, which holds unless they are on different VMs."""
    if key is None:
        return
    remedy = "Leave worker_key out: a VM's workers always go together."
    workers = [
        SimpleNamespace(
            name=vm_name("0", WORKER, number),
            host=host,
            address=f"tls://{host}:4000{number}",
            nanny=f"tls://{host}:4100{number}",
        )
        for number, host in enumerate(("10.0.0.2", "10.0.0.3"))
    ]
    try:
        joins_vms = len(set(map(key, workers))) == 1
    except Exception as error:
        cause = f"worker_key may only use a worker's name, host or address. It raised {error!r}."
        raise ConfigurationError(cause, remedy) from error
    if joins_vms:
        cause = "worker_key groups the workers of several VMs, but each VM goes by itself."
        raise ConfigurationError(cause, remedy)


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
        self._is_over = False
        """Whether this process has stopped it, or replaced it by ``scale`` or ``adapt``."""

    @property
    def state(self) -> str:
        """One of "starting", "running" and "stopped"."""
        control = self._session.control
        if self._is_over or control.ended:
            return "stopped"
        now = self._session.snapshot()
        if now.groups[self._group].policy == self._policy:
            return "running"
        return "starting" if now.status.open_commands else "stopped"

    @property
    def periodic_callback(self) -> bool:
        """Whether it is running, under the name that Dask's widgets look for."""
        return self.state != "stopped"

    def stop(self) -> None:
        """Keep the group at its present size."""
        if self.state != "stopped":
            self._session.submit(Adapt(self._group, None))
        self._is_over = True

    def __repr__(self) -> str:
        return f"<Adaptive {self._group}: {self.minimum} to {self.maximum} VMs>"
