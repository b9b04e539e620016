"""The roll as entries on the hub, so that another process can watch it or take it over.

The leader writes what has changed. The others read it into rolls of their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dask_vmprovider._support import codec
from dask_vmprovider.controller.claims import Claim, Event
from dask_vmprovider.controller.state import Pool, Roll
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Stage
from dask_vmprovider.placement.cost import Spell


class Board:
    """Every method runs under the roll's lock."""

    def __init__(self, roll: Roll) -> None:
        self._roll = roll
        self._written: dict[str, Any] = {}
        self._events = 0
        self._offered: tuple[dict[str, Any], int] = {}, 0

    def changes(self) -> dict[str, Any]:
        """What the hub lacks. None removes an entry."""
        marks, changes = {}, {}
        for key, thing, mark in self._entries():
            marks[key] = mark
            if self._written.get(key) != mark:
                changes[key] = codec.encode(thing)
        changes |= dict.fromkeys(self._written.keys() - marks.keys())
        history = self._roll.history
        changes |= {f"event/{n}": list(history[n]) for n in range(self._events, len(history))}
        self._offered = marks, len(history)
        return changes

    def accepted(self) -> None:
        """The hub has taken the last ``changes``."""
        self._written, self._events = self._offered

    def read(self, entries: Mapping[str, Any], is_whole: bool) -> None:
        roll = self._roll
        by_kind: dict[str, dict[str, Any]] = {}
        for key, data in entries.items():
            kind, _, name = key.partition("/")
            by_kind.setdefault(kind, {})[name] = data
        claims = by_kind.get("claim", {})
        if is_whole:
            claims = {**dict.fromkeys(claim.name for claim in roll.claims()), **claims}
            roll.history.clear()
            roll.spells.clear()
        for name, data in by_kind.get("pool", {}).items():
            _update(roll.pools, name, codec.decode(Pool, data))
        for name, data in claims.items():
            self._read_claim(name, data)
        for name, data in by_kind.get("spell", {}).items():
            roll.spells[name] = codec.decode(Spell, data)
        for number, data in sorted((int(n), d) for n, d in by_kind.get("event", {}).items()):
            if number == len(roll.history):
                roll.history.append(codec.decode(Event, data))
        if "errors" in by_kind:
            known = {error.summary for error in roll.errors}
            for error in codec.decode(list[VMProviderError], by_kind["errors"][""]):
                if error.summary not in known:
                    roll.note(error)
        if "state" in by_kind:
            roll.paused, roll.kept = by_kind["state"][""]
        self._written = {key: mark for key, _, mark in self._entries()}
        self._events = len(roll.history)

    def _read_claim(self, name: str, data: Any) -> None:
        if data is not None:
            claim = codec.decode(Claim, data)
            _update(self._roll.pools[claim.group].claims, name, claim)
            return
        for pool in self._roll.pools.values():
            if name in pool.claims:
                pool.claims.pop(name).stage = Stage.DELETED

    def _entries(self) -> Iterator[tuple[str, Any, Any]]:
        """Each entry's key and content, and a mark that is cheap to compare."""
        roll = self._roll
        for name, pool in roll.pools.items():
            yield f"pool/{name}", pool, _mark(pool)
        for claim in roll.claims():
            yield f"claim/{claim.name}", claim, _mark(claim)
        for name, spell in roll.spells.items():
            yield f"spell/{name}", spell, spell
        errors = list(roll.errors)[-10:]
        yield "errors", errors, errors
        yield "state", [roll.paused, roll.kept], (roll.paused, dict(roll.kept))


def _mark(thing: Any) -> list[Any]:
    fields = vars(thing)
    return [fields[name] for name in codec.shared_fields(type(thing))]


def _update(things: dict[str, Any], name: str, new: Any) -> None:
    """In place, since waits and interfaces hold on to claims and pools."""
    old = things.setdefault(name, new)
    vars(old).update({field: getattr(new, field) for field in codec.shared_fields(type(new))})
