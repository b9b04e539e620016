"""What a user can ask of the fleet. An order is JSON, so any attached process can give it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from dask_vmprovider._support import codec
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import Pool, Roll
from dask_vmprovider.model import Price, Stage


def carry_out(roll: Roll, order: Mapping[str, Any]) -> None:
    """Under the roll's lock. Carrying out an order twice does no harm."""
    _ORDERS[order["verb"]](roll, **order["arguments"])


def _try_again(pool: Pool) -> None:
    if pool.blocked:
        pool.blocked, pool.obstacle, pool.streak = False, None, 0
        for claim in pool.claims.values():
            claim.attempt = 1


def scale(roll: Roll, group: str, size: int, force: bool) -> None:
    pool = roll.pools[group]
    pool.policy, pool.insists = None, size == 0
    _try_again(pool)
    for claim in pool.claims.values():
        claim.kept_until = 0
    # With no other worker to take results there is nothing to drain for.
    elsewhere = roll.loads.keys() - pool.claims.keys()
    roll.resize(pool, size, force or (size == 0 and not elsewhere))


def adapt(roll: Roll, group: str, policy: Any) -> None:
    pool = roll.pools[group]
    pool.policy, pool.insists = codec.decode(Policy, policy), False
    if policy:
        _try_again(pool)
        roll.resize(pool, max(pool.policy.minimum, min(pool.policy.maximum, pool.target)))


def release(roll: Roll, names: list[str], replace: bool = False) -> None:
    """Drain and delete these VMs. Unless they are to be replaced, their groups shrink."""
    for pool in roll.worker_pools:
        for claim in [claim for claim in pool.wanted if claim.name in names]:
            roll.give_up(claim)
            claim.released = True
            pool.target = max(0, pool.target - (not replace))


def add_group(roll: Roll, pool: Any) -> None:
    new = codec.decode(Pool, pool)
    roll.pools.setdefault(new.group.name, new)


def set_market(roll: Roll, group: str, spot_policy: Any, prices: Any) -> None:
    """For the VMs that are launched from now on."""
    pool = roll.pools[group]
    ceiling = None if spot_policy == "on-demand" else pool.group.shape.max_spot_price
    shape = dataclasses.replace(pool.group.shape, spot_policy=spot_policy, max_spot_price=ceiling)
    pool.group = dataclasses.replace(pool.group, shape=shape)
    pool.prices = pool.prices | codec.decode(dict[str, Price], prices)


def try_again(roll: Roll) -> None:
    for pool in roll.pools.values():
        _try_again(pool)


def wind_down(roll: Roll) -> None:
    for pool in roll.worker_pools:
        scale(roll, pool.group.name, 0, force=True)


def pause(roll: Roll) -> None:
    roll.paused = True
    for claim in list(roll.claims()):
        if claim.vm and claim.stage is not Stage.PAUSED:
            roll.advance(claim, Stage.PAUSED)
            roll.bill(claim, time.time(), paused=True)


def resume(roll: Roll, since: float) -> None:
    roll.paused = False
    for claim in list(roll.claims()):
        if claim.stage is Stage.PAUSED:
            claim.launched, claim.joined, claim.absent_since = time.time(), None, None
            roll.advance(claim, Stage.BOOTING, "resumed")
            roll.bill(claim, since)


_ORDERS: dict[str, Callable[..., None]] = {
    order.__name__: order
    for order in (scale, adapt, release, add_group, set_market, try_again, wind_down, pause, resume)
}
