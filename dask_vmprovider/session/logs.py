"""Reading the VMs' logs from the hub."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, claim_name
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import nearest
from dask_vmprovider.transport.hub_client import HubClient

Moment = datetime | timedelta | str | float | None


class Line(NamedTuple):
    time: float
    vm: str
    source: str
    error: bool
    text: str


def moment(value: Moment, name: str) -> float | None:
    """Seconds since the epoch, from a time, a timestamp or an age such as "10 minutes"."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, datetime):
        return value.timestamp()
    try:
        return time.time() - parse.duration(value)
    except ValueError:
        try:
            return datetime.fromisoformat(str(value)).timestamp()
        except ValueError:
            raise ConfigurationError(
                f"{name}={value!r} is no time.", 'Give a datetime, or an age such as "10 minutes".'
            ) from None


def group_of(vm: str) -> str:
    return vm.split("-", 2)[2].rpartition("-")[0]


def choose(
    names: Collection[str], scheduler: bool, workers: bool | str | Iterable[str]
) -> list[str]:
    """The VMs that are meant. A worker goes by its name, ``GROUP-NUMBER`` or its group."""
    chosen = [name for name in names if scheduler and group_of(name) == SCHEDULER]
    if isinstance(workers, bool):
        return chosen + [name for name in names if workers and group_of(name) != SCHEDULER]
    for wanted in map(claim_name, parse.names(workers)):
        found = [n for n in names if wanted in (n, n.split("-", 2)[2], group_of(n))]
        if not found:
            raise ConfigurationError(
                f"The cluster has had no VM or group {wanted!r}.",
                f"{nearest(wanted, names)}cluster.history lists them all.",
            )
        chosen += found
    return chosen


def read(
    hub: HubClient,
    names: list[str],
    source: str | None,
    since: Moment,
    until: Moment,
    errors_only: bool,
) -> list[Line]:
    """Oldest first."""
    if source not in (None, "system", "dask"):
        raise ConfigurationError(f"There is no log {source!r}.", 'Choose "system" or "dask".')
    filters: protocol.LogFilter = {
        "names": names,
        "source": source,
        "since": moment(since, "since"),
        "until": moment(until, "until"),
        "errors_only": errors_only,
    }
    lines = [
        Line(at, vm, origin, error, printable(text))
        for vm, entries in hub.call(protocol.LOGS, filters, timeout=60).items()
        for at, origin, error, text in entries
    ]
    return sorted(lines, key=lambda line: line.time)
