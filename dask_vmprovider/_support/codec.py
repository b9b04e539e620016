"""Dataclasses and our errors as JSON, for the cluster's record and for the hub."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dask_vmprovider import errors

T = TypeVar("T")


def encode(value: Any) -> Any:
    if isinstance(value, errors.VMProviderError):
        return {"type": type(value).__name__, **vars(value), "log": list(value.log)}
    if dataclasses.is_dataclass(value):
        return {name: encode(getattr(value, name)) for name in _field_names(type(value))}
    if isinstance(value, Mapping):
        return {key: encode(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [encode(each) for each in value]
    return value


def decode(kind: type[T], data: Any) -> T:
    """Fields that the data lacks keep their defaults, and unknown ones are passed over."""
    return typing.cast(T, _decode(kind, data))


_field_names: Callable[[Any], list[str]] = functools.cache(
    lambda kind: [field.name for field in dataclasses.fields(kind)]
)
_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _decode(parts[0], data)
    if origin in (list, tuple):
        return origin(_decode(parts[0], each) for each in data)
    if origin in (dict, Mapping):
        return {key: _decode(parts[1], each) for key, each in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = _hints(kind)
        return kind(**{k: _decode(hints[k], v) for k, v in data.items() if k in hints})
    if kind is errors.VMProviderError:
        error_class = getattr(errors, data["type"], errors.VMProviderError)
        return error_class(**{k: data[k] for k in ("cause", "remedy", "vm", "stage", "log")})
    if hasattr(kind, "_fields"):
        return kind(*map(_decode, _hints(kind).values(), data))
    return kind(data) if isinstance(kind, enum.EnumType) else data
