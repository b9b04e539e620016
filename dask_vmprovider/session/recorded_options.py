"""Which of a recorded cluster's options are its own, and which are this computer's."""

from __future__ import annotations

import base64
import binascii
import contextlib
import dataclasses
import pkgutil
import warnings
import zlib
from collections.abc import Collection, Mapping
from typing import Any

from dask_vmprovider import store
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options

_PREFIX = "dask-vm-secret:"
_LARGEST_RECORD = 1 << 24


def export(record: store.Record) -> str:
    try:
        options_class: type[Options] = pkgutil.resolve_name(record.options_class)
    except (ImportError, AttributeError, ValueError):  # such as a class made inside a function
        options_class = Options
    options = _without(record.options, options_class.having("of_this_computer"))
    shared = dataclasses.replace(record, options=options, holder=None, past={}, warm={})
    return _PREFIX + base64.urlsafe_b64encode(zlib.compress(shared.dumps().encode())).decode()


def adopt(exported: str) -> store.Record:
    """Save an exported record on this computer."""
    try:
        packed = base64.urlsafe_b64decode(exported.strip().removeprefix(_PREFIX))
        text = zlib.decompressobj().decompress(packed, _LARGEST_RECORD)
    except (binascii.Error, zlib.error, ValueError):
        text = b""
    record = store.loads(text, "The exported record")
    store.create(record)
    return record


def options_of(
    record: store.Record, options_class: type[Options], given: Mapping[str, Any]
) -> Options:
    """The cluster's own options, with this computer's credentials and the caller's wishes.

    ``given`` may also hold defaults for new clusters, so what cannot apply is passed over here.
    ``refuse_unusable`` is for callers who mean all of it.
    """
    configured, stated = options_class.load(given), options_class.parsed(given)
    options = _own_options(record, options_class)
    for name in stated.keys() & options_class.having("overridable"):
        with contextlib.suppress(ConfigurationError):
            options = options.overridden({name: stated[name]})
    here = options_class.having("of_this_computer") + options_class.having("credentials")
    chosen = {name: getattr(configured, name) for name in here}
    return dataclasses.replace(options, **{k: v for k, v in chosen.items() if v is not None})


def refuse_unusable(
    record: store.Record, options_class: type[Options], given: Mapping[str, Any]
) -> None:
    """Raise if ``given`` asks for something that attaching to this cluster would not do.

    The record holds no secret option, so one of those that may be the cluster's gets a warning.
    """
    own, declared = _own_options(record, options_class), options_class.declarations()
    always_used = {
        *options_class.having("locates"),
        *options_class.having("credentials"),
        *options_class.having("of_this_computer"),
    }
    unknown = []
    for name, value in options_class.parsed(given).items():
        if name in always_used:
            continue
        if name in options_class.having("overridable"):
            try:
                own.overridden({name: value})
            except ConfigurationError as error:
                raise ConfigurationError(
                    f"The cluster {record.cluster.name!r} was not started for {name}={value!r}. "
                    f"{error.cause}",
                    f"Leave {name} out, or start a new cluster with it.",
                ) from error
        elif _differs(record, own, name, value):
            raise _fixed_at_start(record, own, name, value)
        elif declared[name].secret and not isinstance(value, bool):
            unknown.append(name)
    if unknown:
        warnings.warn(
            f"The cluster {record.cluster.name!r} keeps the {', '.join(unknown)} that it was "
            "started with. Its record holds no secrets, so yours could not be compared. "
            "Leave them out when you attach.",
            VMProviderWarning,
            stacklevel=3,
        )


def where_to_look(options_class: type[Options], name: str, given: Mapping[str, Any]) -> Options:
    """Unless the caller says where, a record of that name knows the place and the credentials."""
    asked = options_class.load(given)
    record = store.latest(options_class.section, name, live_first=True)
    if record is None or record.swept:
        return asked
    if len(asked.by_region()) > 1 and {*asked.named_regions} & {*record.location.values()}:
        return options_of(record, options_class, given)
    declared, locating = options_class.declarations(), options_class.having("locates")
    for key, value in options_class.parsed(given).items():
        is_elsewhere = key in locating and parse.plain(value) != record.options.get(key)
        if value != declared[key].parsed_default() and (key in record.location or is_elsewhere):
            return asked
    return options_of(record, options_class, given)


def options_on_vm(record: store.Record) -> Options:
    """For the controller on the scheduler's VM, which has nothing of any user's."""
    options_class: type[Options] = pkgutil.resolve_name(record.options_class)
    arguments = _without(record.options, options_class.having("of_this_computer"))
    return options_class.from_arguments({**arguments, **record.location, "progress": "plain"})


def _without(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _own_options(record: store.Record, options_class: type[Options]) -> Options:
    """Recorded credentials stay, for a process that names none."""
    personal = {*options_class.having("of_this_computer")} - {*options_class.having("credentials")}
    return options_class.from_arguments({**_without(record.options, personal), **record.location})


def _differs(record: store.Record, own: Options, name: str, value: Any) -> bool:
    """Whether the record shows that the cluster was not started with this value."""
    if name == "n_workers":  # a range is kept in two fields
        return bool(parse.plain(value) != own.as_arguments().get(name, 0))
    try:
        asked = dataclasses.replace(own, **{name: value})
    except ConfigurationError:
        return True
    if own.declarations()[name].secret:
        return (
            asked.as_arguments() != own.as_arguments()
            or bool(asked.security) != bool(own.security)
            or not {*asked.secret_sources} <= {*record.withheld}
            or (name in record.withheld and not value)
        )
    # A value that the class replaces, such as 0 for a free port, leaves the choice to it.
    return bool(getattr(asked, name) == value != getattr(own, name))


def _fixed_at_start(
    record: store.Record, own: Options, name: str, value: Any
) -> ConfigurationError:
    if own.declarations()[name].secret:
        started = f"another value of {name}"
    else:
        its = own.as_arguments().get(name, parse.plain(getattr(own, name)))
        started = f"{name}={its!r}, not {parse.plain(value)!r}"
    return ConfigurationError(
        f"The cluster {record.cluster.name!r} was started with {started}, and attaching cannot "
        "change that.",
        "Leave it out, and call scale() or adapt()."
        if name == "n_workers"
        else f"Leave {name} out, or start a new cluster with it.",
    )
