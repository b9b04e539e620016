"""The cluster's state and its commands as JSON, for the hub to store unread.

Every key is spelled out here, so renaming a field changes nothing on the wire. The classes of
``model`` are public, and go by their own field names.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dask_vmprovider._support import codec
from dask_vmprovider.agent.protocol import Order
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.claims import Claim, Event, Launch
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import ClusterState, GroupSpec, GroupState, Result
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import VM, Group, Offering, Price, Stage
from dask_vmprovider.placement.cost import BillingInterval

T = TypeVar("T")
_SHARED_ERRORS = 10


@dataclass(frozen=True)
class Key:
    field: str
    kind: Any = None
    """A ``Schema``, a type for ``codec``, or None for plain JSON."""


class Schema(Generic[T]):
    """A class as a JSON object. Keys that it does not know are passed over."""

    def __init__(self, make: Callable[..., T], **keys: Key) -> None:
        self.keys = keys
        self._make = make

    def encode(self, thing: T) -> dict[str, Any]:
        data = {}
        for name, key in self.keys.items():
            value = getattr(thing, key.field)
            if value is not None and key.kind:
                value = (key.kind if isinstance(key.kind, Schema) else codec).encode(value)
            data[name] = value
        return data

    def fields(self, data: Mapping[str, Any]) -> dict[str, Any]:
        fields = {}
        for name in self.keys.keys() & data.keys():
            key, value = self.keys[name], data[name]
            if value is not None and isinstance(key.kind, Schema):
                value = key.kind.decode(value)
            elif key.kind:
                value = codec.decode(key.kind, value)
            fields[key.field] = value
        return fields

    def decode(self, data: Mapping[str, Any]) -> T:
        return self._make(**self.fields(data))


_POLICY = Schema(
    Policy,
    minimum=Key("minimum"),
    maximum=Key("maximum"),
    interval=Key("interval"),
    cool_down=Key("cool_down"),
    target_duration=Key("target_duration"),
)
_SPEC = Schema(
    GroupSpec,
    group=Key("group", Group),
    offerings=Key("offerings", list[Offering]),
    prices=Key("prices", dict[str, Price]),
)
_GROUP = Schema(
    GroupState,
    target=Key("target"),
    policy=Key("policy", _POLICY),
    insists=Key("insists"),
    next_number=Key("next_number"),
    streak=Key("streak"),
    obstacle=Key("obstacle", VMProviderError),
    blocked=Key("blocked"),
)
_LAUNCH = Schema(
    Launch,
    token=Key("token"),
    group=Key("group"),
    first=Key("first"),
    count=Key("count"),
    offering=Key("offering", Offering),
    lifetime=Key("lifetime"),
)
_CLAIM = Schema(
    Claim,
    name=Key("name"),
    group=Key("group"),
    number=Key("number"),
    attempt=Key("attempt"),
    stage=Key("stage", Stage),
    launch=Key("launch", _LAUNCH),
    offering=Key("offering", Offering),
    vm=Key("vm", VM),
    launched=Key("launched"),
    joined=Key("joined"),
    listed=Key("listed"),
    unlisted=Key("unlisted"),
    absent_since=Key("absent_since"),
    leaving=Key("leaving"),
    forced=Key("forced"),
    released=Key("released"),
    preempted=Key("preempted"),
    draining_since=Key("draining_since"),
    kept_until=Key("kept_until"),
)
INTERVAL = Schema(
    BillingInterval,
    vm=Key("vm"),
    group=Key("group"),
    offering=Key("offering", Offering),
    start=Key("start"),
    end=Key("end"),
    paused=Key("paused"),
)
_RESULT = Schema(Result, time=Key("time"), error=Key("error", VMProviderError))
_COMMANDS: Mapping[str, tuple[type, Mapping[str, Key]]] = {
    "scale": (commands.Scale, {"group": Key("group"), "size": Key("size"), "force": Key("force")}),
    "adapt": (commands.Adapt, {"group": Key("group"), "policy": Key("policy", _POLICY)}),
    "release": (commands.Release, {"names": Key("names", list[str]), "replace": Key("replace")}),
    "add_group": (commands.AddGroup, {"pool": Key("spec", _SPEC)}),
    "set_market": (
        commands.SetMarket,
        {
            "group": Key("group"),
            "spot_policy": Key("spot_policy"),
            "prices": Key("prices", dict[str, Price]),
        },
    ),
    "try_again": (commands.TryAgain, {}),
    "wind_down": (commands.WindDown, {}),
    "pause": (commands.Pause, {}),
    "resume": (commands.Resume, {"since": Key("since")}),
}
_claim_mark = operator.attrgetter(*(key.field for key in _CLAIM.keys.values()))
_group_mark = operator.attrgetter("spec", *(key.field for key in _GROUP.keys.values()))


def encode_command(command_id: str, command: commands.Command) -> Order:
    verb = next(verb for verb, (kind, _) in _COMMANDS.items() if isinstance(command, kind))
    kind, keys = _COMMANDS[verb]
    return {"id": command_id, "verb": verb, "arguments": Schema(kind, **keys).encode(command)}


def decode_command(order: Order) -> commands.Command:
    """Unlike an entry, a command is refused if any of it is unknown."""
    verb, arguments = order["verb"], order["arguments"]
    kind, keys = _COMMANDS.get(verb, (None, {}))
    if kind is None or not arguments.keys() <= keys.keys():
        raise ConfigurationError(
            f"The cluster's controller does not know {verb}({', '.join(arguments)}).",
            "Use the same version of dask_vmprovider in every process.",
        )
    command: commands.Command = Schema(kind, **keys).decode(arguments)
    return command


def entries(state: ClusterState) -> Iterator[tuple[str, Any, Any]]:
    """Each entry's key and content, and a mark that is cheap to compare. History is apart."""
    for name, group in state.groups.items():
        yield f"pool/{name}", group, _group_mark(group)
    for claim in state.claims():
        yield f"claim/{claim.name}", claim, _claim_mark(claim)
    for name, interval in state.billing.items():
        yield f"spell/{name}", interval, interval
    for vm_id, vm in state.deletions.items():
        yield f"deletion/{vm_id}", vm, vm
    for command_id, result in state.results.items():
        yield f"result/{command_id}", result, result
    errors = list(state.errors)[-_SHARED_ERRORS:]
    yield "errors", errors, errors
    flags = [state.paused, dict(state.kept)]
    yield "state", flags, flags


def encode_entry(content: Any) -> Any:
    match content:
        case Claim():
            return _CLAIM.encode(content)
        case GroupState():
            return _SPEC.encode(content.spec) | _GROUP.encode(content)
        case BillingInterval():
            return INTERVAL.encode(content)
        case Result():
            return _RESULT.encode(content)
    return codec.encode(content)


def history_entries(state: ClusterState, first: int) -> dict[str, Any]:
    return {f"event/{n}": list(event) for n, event in enumerate(state.history[first:], first)}


def read(state: ClusterState, board: Mapping[str, Any], is_whole: bool) -> None:
    """Bring the state up to the hub's copy. None removes an entry."""
    kinds: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, data in board.items():
        kind, _, name = key.partition("/")
        kinds[kind][name] = data
    if is_whole:
        for part in (state.groups, state.billing, state.deletions, state.results, state.history):
            part.clear()
    for name, data in kinds["pool"].items():
        if data is not None:
            claims = state.groups[name].claims if name in state.groups else {}
            state.groups[name] = GroupState(
                _SPEC.decode(data), claims=claims, **_GROUP.fields(data)
            )
    for name, data in kinds["claim"].items():
        if data is not None:
            claim = _CLAIM.decode(data)
            state.groups[claim.group].claims[name] = claim
        for group in state.groups.values() if data is None else ():
            group.claims.pop(name, None)
    _update(state.billing, kinds["spell"], INTERVAL.decode)
    _update(state.deletions, kinds["deletion"], lambda data: codec.decode(VM, data))
    _update(state.results, kinds["result"], _RESULT.decode)
    for number, data in sorted((int(n), data) for n, data in kinds["event"].items()):
        if number == len(state.history):
            state.history.append(codec.decode(Event, data))
    known = {error.summary for error in state.errors} if kinds["errors"] else set()
    for error in codec.decode(list[VMProviderError], kinds["errors"].get("", [])):
        if error.summary not in known:
            state.note(error)
    if kinds["state"]:
        state.paused, state.kept = kinds["state"][""]


def _update(things: dict[str, T], changes: Mapping[str, Any], decode: Callable[[Any], T]) -> None:
    for name, data in changes.items():
        if data is None:
            things.pop(name, None)
        else:
            things[name] = decode(data)
