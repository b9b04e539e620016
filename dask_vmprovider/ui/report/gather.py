"""From a live cluster, or from what its record kept, to a report."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dask_vmprovider import clouds
from dask_vmprovider._support import codec
from dask_vmprovider.model import SCHEDULER, Price, Stage
from dask_vmprovider.placement import cost
from dask_vmprovider.session.history import Past
from dask_vmprovider.session.logs import group_of
from dask_vmprovider.ui.report.model import Change, Life, Report, Sample

if TYPE_CHECKING:
    from dask_vmprovider.options.cluster import Options
    from dask_vmprovider.provider import Provider
    from dask_vmprovider.session.core import Deployment
    from dask_vmprovider.store import Record

_CLUSTER_STATES = {Stage.JOINED: "running", Stage.PAUSED: "paused", Stage.DELETED: "ended"}


def of_deployment(deployment: Deployment) -> Report:
    """Blocks, since it asks the scheduler and may ask the cloud for prices."""
    roll, record = deployment.roll, deployment.record
    ended = roll.ended.cause if roll.ended and not deployment.is_detached else None
    if not deployment.line.has_read_board:  # attached to it while it is paused
        past = codec.decode(Past, record.past)
    elif roll.ended:
        past = Past.of(roll, record.past.get("work", {}))
    else:
        past = deployment.past()
    now = None if roll.ended else time.time()
    return _build(record, priced(past, deployment.provider, deployment.options), ended, now)


def of_record(record: Record, provider: Provider, options: Options, ended: str | None) -> Report:
    """For a cluster that cannot be asked any more."""
    return _build(record, priced(codec.decode(Past, record.past), provider, options), ended, None)


def unpriced(past: Past) -> list[cost.Spell]:
    known = past.prices
    return [s for s in past.spells if cost.price_key(s.offering) not in known.get(s.group, {})]


def priced(past: Past, provider: Provider, options: Options) -> Past:
    """With a price, known or not, for every machine that it has used."""
    prices, lacking = dict(past.prices), unpriced(past)
    for group in {spell.group for spell in lacking}:
        offerings = list({spell.offering for spell in lacking if spell.group == group})
        found = cost.look_up(provider, offerings, past.shapes[group], options.prices)
        prices[group] = prices.get(group, {}) | found
    return dataclasses.replace(past, prices=prices)


def bill(past: Past, spells: list[cost.Spell], now: float) -> cost.Cost:
    def price_of(spell: cost.Spell) -> Price:
        return past.prices.get(spell.group, {}).get(cost.price_key(spell.offering), Price())

    return cost.add_up(spells, price_of, now)


def history_of(record: Record, past: Past, ended: str | None) -> list[Change]:
    """The VMs' states and, drawn from the scheduler's, the cluster's own."""
    changes = [Change(record.created, None, "starting", "")]
    state = "starting"
    for at, vm, stage, reason in past.history:
        changes.append(Change(at, vm, str(stage), reason))
        new = _CLUSTER_STATES.get(stage, "starting")
        if group_of(vm) == SCHEDULER and new not in (state, "ended"):
            state = new
            changes.append(Change(at, None, state, reason))
    if ended:
        changes.append(Change(_last_seen(record, past), None, "ended", ended))
    return changes


def _last_seen(record: Record, past: Past) -> float:
    return float(max(record.created, past.work.get("time", 0), *(e.time for e in past.history)))


def _build(record: Record, past: Past, ended: str | None, now: float | None) -> Report:
    until = now or _last_seen(record, past)
    spent = bill(past, past.spells, until)
    saw_the_end = bool(past.history) and all(spell.end for spell in past.spells)
    return Report(
        name=record.cluster.name,
        id=record.cluster.id,
        cloud=clouds.name_of(record.cloud),
        location=dict(record.location),
        created=record.created,
        until=until,
        ended=ended,
        is_complete=now is not None or saw_the_end,
        cost=cost.Cost(0.0, spent.total) if ended else spent,
        vms=list(_lives(past, until)),
        history=history_of(record, past, ended),
        errors=[error.summary for error in past.errors],
        computations=past.work.get("computations", []),
        tasks=past.work.get("tasks", []),
        exceptions=past.work.get("exceptions", []),
        events=past.work.get("events", []),
        samples=[Sample(*row) for row in past.work.get("samples", [])],
    )


def _lives(past: Past, until: float) -> Iterator[Life]:
    by_vm: dict[str, list[cost.Spell]] = {event.vm: [] for event in past.history}
    for spell in past.spells:
        by_vm.setdefault(spell.vm, []).append(spell)
    for name, spells in by_vm.items():
        seconds = sum(max(0, (each.end or until) - each.start) for each in spells)
        machine = str(spells[-1].offering) if spells else ""
        yield Life(name, group_of(name), machine, seconds / 3600, bill(past, spells, until).total)
