"""What a cluster's record keeps of its life."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider._support import codec
from dask_vmprovider.controller import wire
from dask_vmprovider.controller.claims import Event
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Price, Shape
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost
from dask_vmprovider.provider import Provider
from dask_vmprovider.store import Record


@dataclass(frozen=True)
class History:
    events: Sequence[Event] = ()
    errors: Sequence[VMProviderError] = ()
    billing: Sequence[cost.BillingInterval] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    prices: Mapping[str, Mapping[str, Price]] = field(default_factory=dict)
    """By group, as far as they were looked up."""
    work: Mapping[str, Any] = field(default_factory=dict)
    """The scheduler's own report, if it gave one."""

    @classmethod
    def of(cls, snapshot: Snapshot, work: Mapping[str, Any]) -> History:
        specs = {name: group.spec for name, group in snapshot.groups.items()}
        shapes = {name: spec.group.shape for name, spec in specs.items()}
        prices = {name: spec.prices for name, spec in specs.items()}
        return cls(snapshot.history, snapshot.errors, snapshot.billing, shapes, prices, work)

    @classmethod
    def decode(cls, past: Mapping[str, Any]) -> History:
        """From ``Record.past``."""
        return cls(
            codec.decode(list[Event], past.get("history", [])),
            codec.decode(list[VMProviderError], past.get("errors", [])),
            [wire.INTERVAL.decode(each) for each in past.get("spells", [])],
            codec.decode(dict[str, Shape], past.get("shapes", {})),
            codec.decode(dict[str, dict[str, Price]], past.get("prices", {})),
            past.get("work", {}),
        )

    def encode(self) -> dict[str, Any]:
        return {
            "history": codec.encode(self.events),
            "errors": codec.encode(self.errors),
            "spells": [wire.INTERVAL.encode(each) for each in self.billing],
            "shapes": codec.encode(self.shapes),
            "prices": codec.encode(self.prices),
            "work": self.work,
        }

    @property
    def is_whole(self) -> bool:
        """Whether it goes to the cluster's end."""
        return bool(self.events) and all(each.end for each in self.billing)

    @property
    def is_paused(self) -> bool:
        return any(each.paused and not each.end for each in self.billing)

    @property
    def unpriced(self) -> list[cost.BillingInterval]:
        return [
            each
            for each in self.billing
            if cost.price_key(each.offering) not in self.prices.get(each.group, {})
        ]

    def priced(self, provider: Provider, options: Options) -> History:
        """With a price, known or not, for every machine that it has used. May ask the cloud."""
        prices, lacking = dict(self.prices), self.unpriced
        for group in {each.group for each in lacking}:
            offerings = list({each.offering for each in lacking if each.group == group})
            found = cost.look_up(provider, offerings, self.shapes[group], options.prices)
            prices[group] = {**prices.get(group, {}), **found}
        return dataclasses.replace(self, prices=prices)

    def price(self, interval: cost.BillingInterval) -> Price:
        return self.prices.get(interval.group, {}).get(cost.price_key(interval.offering), Price())

    def cost(self, now: float, only: Iterable[cost.BillingInterval] | None = None) -> cost.Cost:
        return cost.add_up(self.billing if only is None else only, self.price, now)


def last_seen(record: Record, past: History) -> float:
    """The latest time at which the cluster is known to have been there."""
    times = (record.last_seen or 0, past.work.get("time", 0), *(each.time for each in past.events))
    return float(max(record.created, *times))
