"""Reading the VMs' logs from the hub, or after the end from the record."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.logs import Logs
from dask_vmprovider.agent.hub.tail import WORKER_START
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, claim_name
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked, nearest
from dask_vmprovider.session import last_logs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.history import History
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.store import Record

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


class Reader:
    """Reads the logs of one cluster: from its hub, or those that its record has kept."""

    def __init__(self, record: Record, session: Session | None = None) -> None:
        """Without a session, it reads the kept ones."""
        self._record = record
        self._session = session
        self._kept = Logs()
        self._kept_vms = {} if session else last_logs.read(record)
        for vm, entries in self._kept_vms.items():
            self._kept.add(vm, entries)

    @classmethod
    def of(cls, session: Session) -> Reader:
        """Raises why the cluster has ended, if it has and no logs were kept."""
        if not session.control.ended or session.is_forked or session.phase is Phase.DETACHED:
            return cls(session.record, session)
        if not session.record.swept:  # its teardown may not have saved them yet
            last_logs.fetch(session)
        if not last_logs.read(session.record):
            session.check()
        return cls(session.record)

    @property
    def vms(self) -> list[str]:
        """All that the cluster has had."""
        past = self._session.history() if self._session else History.decode(self._record.past)
        return list(dict.fromkeys([*(event.vm for event in past.events), *self._kept_vms]))

    def find(self, wanted: Iterable[str]) -> dict[str, str]:
        """The VM behind each of these that is a worker's address, such as "tls://10.0.0.5:4071"."""
        return {each: self._vm_at(each) for each in wanted if ":" in each}

    def read(
        self, names: list[str], source: str | None, since: Moment, until: Moment, errors_only: bool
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
        return self._ask(filters)

    def _ask(self, filters: protocol.LogFilter) -> list[Line]:
        if self._session:
            with self._session.hub() as hub:
                found = hub.call(protocol.LOGS, filters, timeout=60)
        else:
            found = self._kept.read(**filters)
        lines = [
            Line(at, vm, origin, error, printable(text))
            for vm, entries in found.items()
            for at, origin, error, text in entries
        ]
        return sorted(lines, key=lambda line: line.time)

    def _vm_at(self, address: str) -> str:
        """The logs come first: they know dead workers, whose address another VM may have now."""
        place = address.rpartition("://")[2]
        filters = protocol.LogFilter(source="dask")
        if not self._session or self._record.format > 1:
            filters["containing"] = place
        for line in reversed(self._ask(filters)):
            if WORKER_START in line.text and line.text.rstrip().endswith(f"://{place}"):
                return claim_name(line.vm)
        host = place.rpartition(":")[0]
        claims = self._session.snapshot().claims.values() if self._session else ()
        there = [c.name for c in claims if c.vm and host in (c.vm.private_address, *c.vm.hosts)]
        if len(there) != 1:
            raise ConfigurationError(
                f"The cluster's logs know no worker at {address!r}.",
                "Name its VM instead. cluster.history lists them all.",
            )
        return there[0]


def by_vm(
    session: Session,
    scheduler: bool,
    workers: bool | str | Iterable[str],
    source: str | None,
    since: Moment,
    until: Moment,
    errors_only: bool,
    name_of: Callable[[str], str],
) -> dict[str, list[str]]:
    """As Dask has them: under "Scheduler", and a worker's name or the address that was given.

    ``name_of`` gives the name of a worker whose address it knows, and any other text as it is.
    """
    reader = Reader.of(session)
    wanted = () if isinstance(workers, bool) else checked("workers", parse.names, workers)
    keys = {each: claim_name(name_of(each)) for each in wanted if name_of(each) != each}
    keys |= reader.find(each for each in wanted if each not in keys)
    named = workers if isinstance(workers, bool) else [each for each in wanted if each not in keys]
    for vm in choose(reader.vms, scheduler, named):
        keys["Scheduler" if group_of(vm) == SCHEDULER else vm] = vm
    texts: dict[str, list[str]] = {}
    for line in reader.read([*keys.values()], source, since, until, errors_only) if keys else ():
        texts.setdefault(line.vm, []).append(line.text)
    return {key: texts[vm] for key, vm in keys.items() if vm in texts}
