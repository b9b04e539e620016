"""What the clusters on record have cost, by day and by name. It changes no cluster."""

from __future__ import annotations

import datetime
import functools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from dask_vmprovider import store
from dask_vmprovider.controller.endings import local_time
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import Spend, Subtotal
from dask_vmprovider.model import NAME_LABEL, VM, VMState, slug
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import endings, logs, recorded_options
from dask_vmprovider.session.history import History, last_seen
from dask_vmprovider.session.reaper import live_clusters

_ASKED_AT_ONCE = 8
_NAMED = 5
_HEARD_WITHIN = 5.0


@dataclass
class _Cluster:
    record: store.Record
    past: History
    until: float
    """Up to when the VMs count that were still on when it was last seen."""
    unseen_until: float | None = None
    """If it went on after ``until``: for how long it can have."""
    note: str = ""
    """For the time after it was last seen."""

    @property
    def label(self) -> str:
        return f"{self.record.cluster.name!r} ({self.record.cluster.id})"


class _Charge(NamedTuple):
    """Of one VM on one day."""

    cluster: str
    day: str
    hours: float
    rate: float | None
    is_gap: bool = False
    """It only marks a day on which the cluster went on unseen."""


def add_up(account: Account, since: logs.Moment, until: logs.Moment) -> Spend:
    now = time.time()
    first, last = logs.moment(since, "since"), logs.moment(until, "until")
    if first is not None and last is not None and first > last:
        raise ConfigurationError(f"since={since!r} is later than until={until!r}.", "Swap them.")
    first, last = first or 0, min(now, math.inf if last is None else last)
    cloud = _Cloud(account)
    records = sorted(account.records().values(), key=lambda record: record.created)
    wanted = [each for each in records if each.created <= last and cloud.covers(each)]
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        listings = [None if each.ended else cloud.listing(each) for each in wanted]
        found = list(pool.map(functools.partial(_look_at, account, now), wanted, listings))
    clusters = [each for each in found if (each.unseen_until or each.until) >= first]
    charges: list[_Charge] = []
    notes: list[str] = []
    for cluster in clusters:
        cluster.past = cloud.priced(cluster.record, cluster.past)
        charges += _charges(cluster, first, last)
        if cluster.note and last_seen(cluster.record, cluster.past) <= last:
            notes.append(f"{cluster.label} {cluster.note}")
    unpriced = {each.cluster for each in charges if each.rate is None and not each.is_gap}
    if labels := [each.label for each in clusters if each.record.cluster.id in unpriced]:
        notes.append(f"The hours with no known price are left out, of {_some(labels)}.")
    notes += cloud.left_out({each.cluster.id for each in records})
    names = _names(each.record for each in clusters)
    by_name = _grouped(charges, lambda each: names[each.cluster])
    return Spend(
        _subtotal(charges),
        dict(sorted(_grouped(charges, lambda each: each.day).items())),
        dict(sorted(by_name.items(), key=lambda pair: -(pair[1].cost or 0))),
        notes,
    )


class _Listing(NamedTuple):
    provider: Provider
    vms: Sequence[VM]


class _Cloud:
    """Asks each question once, however many records there are, and does without an answer."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._providers: dict[str, tuple[Provider, Options]] = {}
        self._listings: dict[str, _Listing | VMProviderError] = {}
        self._pricing = account.deadline()
        self._failures: dict[str, None] = {}
        stated = account.cloud.options_class.parsed(account.given)
        self._place = {key: stated[key] for key in account.cloud.listed_by if stated.get(key)}

    def covers(self, record: store.Record) -> bool:
        return all(record.location.get(key) == value for key, value in self._place.items())

    def listing(self, record: store.Record | None) -> _Listing | VMProviderError:
        """Of the record's region or project, with its credentials. Without one, the manager's."""
        try:
            provider, options = self._provider(record)
        except VMProviderError as error:
            return error
        known = type(options)
        names = (*self._account.cloud.listed_by, *known.having("credentials"))
        key = repr([getattr(options, name) for name in names])
        if key not in self._listings:
            try:
                vms = self._account.deadline().call(provider.list_vms, None)
                self._listings[key] = _Listing(provider, vms)
            except VMProviderError as error:
                self._listings[key] = error
        return self._listings[key]

    def priced(self, record: store.Record, past: History) -> History:
        if not past.unpriced:
            return past
        try:
            past = self._pricing.call(past.priced, *self._provider(record))
        except VMProviderError as error:
            self._failures[f"Prices could not be looked up. {error.summary}"] = None
        return past

    def left_out(self, recorded: set[str]) -> list[str]:
        notes = list(self._failures)
        if isinstance(here := self.listing(None), VMProviderError):
            notes.append(f"The cloud could not be asked for other clusters. {here.summary}")
        listed = [vm for e in self._listings.values() if isinstance(e, _Listing) for vm in e.vms]
        if others := {
            repr(vm.labels.get(NAME_LABEL, vm.cluster_id))
            for vm in listed
            if vm.cluster_id not in recorded and vm.state is not VMState.DELETING
        }:
            notes.append(f"Left out, with no record on this computer: {_some(sorted(others))}.")
        if unread := store.count() - sum(1 for _ in store.records()):
            notes.append(f"Left out, as damaged or of a newer release: {unread} of the records.")
        return notes

    def _provider(self, record: store.Record | None) -> tuple[Provider, Options]:
        """Clusters that differ only in name and size share one, and so the prices that it has."""
        cloud, options = self._account.cloud, self._account.options
        alike = record and {**record.options, **record.location, "name": "", "n_workers": 0}
        key = json.dumps(alike, sort_keys=True)
        if key not in self._providers:
            if record:
                given = self._account.given
                options = recorded_options.options_of(record, cloud.options_class, given)
            self._providers[key] = cloud.provider_class(options), options
        return self._providers[key]


def _look_at(
    account: Account, now: float, record: store.Record, listing: _Listing | VMProviderError | None
) -> _Cluster:
    """``listing`` is None if the record says that it has ended."""
    past = History.decode(record.past)
    ending = endings.on_record(record)
    if isinstance(listing, VMProviderError):
        return _unseen(record, past, now, f"could not be looked for. {listing.cause}")
    if listing:
        vms = [vm for vm in listing.vms if vm.cluster_id == record.cluster.id]
        if live_clusters(vms, now) and not endings.is_over(vms):
            return _ask(account, record, now)
        if record.is_held:
            return _unseen(record, past, now, "is starting or ending.")
        ending = endings.find_out(record, listing.provider, vms)
    assert ending
    if past.is_whole:
        return _Cluster(record, past, max((each.end or 0 for each in past.billing), default=0))
    if ending.time is None or not past.billing:
        return _unseen(record, past, ending.latest or now, f"ended unseen, {ending.when}.")
    note = f"ended unseen, {ending.when}. The VMs that it was last seen with count until then."
    is_long_after = ending.time - last_seen(record, past) > _HEARD_WITHIN
    return _Cluster(record, past, ending.time, note=note if is_long_after else "")


def _ask(account: Account, record: store.Record, now: float) -> _Cluster:
    try:
        with account.watch(record.cluster.id) as session:
            past, status = session.history(), session.control.status()
    except VMProviderError as error:
        return _unseen(record, History.decode(record.past), now, f"did not answer. {error.cause}")
    if not (status.has_state or past.is_paused):
        return _unseen(record, past, now, "has been paused from elsewhere.")
    return _Cluster(record, past, now)


def _unseen(record: store.Record, past: History, latest: float, what: str) -> _Cluster:
    seen = last_seen(record, past)
    counted = f"It counts only until {local_time(seen)}." if past.billing else "It is left out."
    return _Cluster(record, past, seen, max(seen, latest), f"{what} {counted}")


def _charges(cluster: _Cluster, first: float, last: float) -> Iterator[_Charge]:
    cluster_id = cluster.record.cluster.id
    for each in cluster.past.billing:
        price = cluster.past.price(each)
        for day, hours in _days(max(first, each.start), min(last, each.end or cluster.until)):
            yield _Charge(cluster_id, day, hours, price.disk if each.paused else price.total)
    if cluster.unseen_until:
        # Only the first such day: the latest bound is often just the day on which somebody looked.
        for day, _ in _days(max(first, cluster.until), min(last, cluster.unseen_until)):
            yield _Charge(cluster_id, day, 0, None, is_gap=True)
            break


def _days(start: float, end: float) -> Iterator[tuple[str, float]]:
    """The hours on each local day, which has 23 or 25 where the clocks change."""
    while start < end:
        day = datetime.date.fromtimestamp(start)
        midnight = datetime.datetime.combine(day + datetime.timedelta(1), datetime.time())
        stop = min(end, midnight.timestamp())
        yield day.isoformat(), (stop - start) / 3600
        start = stop


def _names(records: Iterable[store.Record]) -> dict[str, str]:
    """By id. Names that ``from_name`` takes for one go by their latest spelling."""
    given = {
        each.cluster.id: "" if each.cluster.name == f"dask-{each.cluster.id}" else each.cluster.name
        for each in records
    }
    spelling = {slug(name): name for name in given.values()}
    return {key: spelling[slug(name)] for key, name in given.items()}


def _grouped(charges: Iterable[_Charge], key: Callable[[_Charge], str]) -> dict[str, Subtotal]:
    groups: dict[str, list[_Charge]] = {}
    for charge in charges:
        groups.setdefault(key(charge), []).append(charge)
    return {name: _subtotal(some) for name, some in groups.items()}


def _subtotal(charges: Sequence[_Charge]) -> Subtotal:
    costs = [each.hours * each.rate for each in charges if each.rate is not None]
    return Subtotal(
        cost=math.fsum(costs) if costs or not charges else None,
        hours=math.fsum(each.hours for each in charges),
        unpriced_hours=math.fsum(each.hours for each in charges if each.rate is None),
        is_complete=len(costs) == len(charges),
        clusters=list(dict.fromkeys(each.cluster for each in charges)),
    )


def _some(words: Sequence[str]) -> str:
    more = f" and {len(words) - _NAMED} more" if words[_NAMED:] else ""
    return ", ".join(words[:_NAMED]) + more
