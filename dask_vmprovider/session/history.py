"""What a cluster's record keeps of its life."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider.controller.claims import Event
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Price, Shape
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.placement import cost
from dask_vmprovider.provider import Provider


@dataclass(frozen=True)
class Past:
    history: list[Event] = field(default_factory=list)
    errors: list[VMProviderError] = field(default_factory=list)
    spells: list[cost.Spell] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)
    prices: dict[str, dict[str, Price]] = field(default_factory=dict)
    """By group, as far as they were looked up."""
    work: dict[str, Any] = field(default_factory=dict)
    """The scheduler's own report, if it gave one."""

    @classmethod
    def of(cls, roll: Roll, work: dict[str, Any]) -> Past:
        with roll.lock:
            return cls(
                list(roll.history),
                list(roll.errors),
                list(roll.spells.values()),
                {name: pool.group.shape for name, pool in roll.pools.items()},
                {name: pool.prices for name, pool in roll.pools.items()},
                work,
            )

    def cost(self, provider: Provider, options: Options) -> cost.Cost:
        """Looks up the prices that nothing has needed so far."""
        prices = {}
        for group, shape in self.shapes.items():
            known = self.prices.get(group, {})
            used = {spell.offering for spell in self.spells if spell.group == group}
            lacking = [offering for offering in used if cost.price_key(offering) not in known]
            found = cost.look_up(provider, lacking, shape, options.prices) if lacking else {}
            prices[group] = known | found
        return cost.add_up(
            self.spells, lambda each: prices[each.group][cost.price_key(each.offering)], time.time()
        )
