"""Which of a recorded cluster's options are its own, and which are this computer's."""

from __future__ import annotations

import base64
import binascii
import dataclasses
import pkgutil
import zlib
from collections.abc import Mapping
from typing import Any

from dask_vmprovider import store
from dask_vmprovider.options.cluster import Options

_PREFIX = "dask-vm-secret:"
_OF_THIS_COMPUTER = ("profile", "progress", "silence_logs", "debug", "shutdown_on_close")


def export(record: store.Record) -> str:
    options = {k: v for k, v in record.options.items() if k not in _OF_THIS_COMPUTER}
    shared = dataclasses.replace(record, options=options, holder=None, past={})
    return _PREFIX + base64.urlsafe_b64encode(zlib.compress(shared.dumps().encode())).decode()


def adopt(exported: str) -> store.Record:
    """Save an exported record on this computer."""
    try:
        text = zlib.decompress(base64.urlsafe_b64decode(exported.strip().removeprefix(_PREFIX)))
    except (binascii.Error, zlib.error, ValueError):
        text = b""
    record = store.loads(text, "The exported record")
    store.create(record)
    return record


def options_of(
    record: store.Record, options_class: type[Options], given: Mapping[str, Any]
) -> Options:
    """The cluster's own options, with this computer's credentials and the caller's wishes."""
    configured = options_class.load(given)
    own = {k: v for k, v in record.options.items() if k not in _OF_THIS_COMPUTER[1:]}
    options = options_class.from_arguments({**own, **record.location})
    here = [
        name
        for name in options.declarations()
        if name in _OF_THIS_COMPUTER or "credentials" in name
    ]
    chosen = {name: getattr(configured, name) for name in here if name != "forward_credentials"}
    return dataclasses.replace(options, **{k: v for k, v in chosen.items() if v is not None})


def where_to_look(options_class: type[Options], name: str, given: Mapping[str, Any]) -> Options:
    """Unless the caller says where, a record of that name knows the region and the profile."""
    asked = options_class.load(given)
    record = store.latest(options_class.section, name, live_first=True)
    if record and not record.swept:
        stated = options_class.from_arguments(given).as_arguments()
        if not stated.keys() & record.location.keys():
            return options_of(record, options_class, given)
    return asked


def options_on_vm(record: store.Record) -> Options:
    """For the controller on the scheduler's VM, which has nothing of any user's."""
    arguments = {k: v for k, v in record.options.items() if k not in _OF_THIS_COMPUTER}
    options_class: type[Options] = pkgutil.resolve_name(record.options_class)
    return options_class.from_arguments({**arguments, **record.location, "progress": "plain"})
