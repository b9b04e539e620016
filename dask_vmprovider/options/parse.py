"""Parsers for values as people write them, in arguments, variables and YAML.

Each returns the clean value, or raises ``ValueError`` with the end of the sentence
"The option ...". Each accepts its own output.
"""

from __future__ import annotations

import ipaddress
import itertools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from typing import Any, TypeVar

from dask.utils import parse_bytes, parse_timedelta

T = TypeVar("T")
Parser = Callable[[Any], T]

_TRUE = {"true", "yes", "on", "y", "1"}
_FALSE = {"false", "no", "off", "n", "0"}
_NO_LIMIT = {"none", "null", "never", "inf"}
_MOST_ENTRIES = 100_000
DEEPEST = 32
_CENTURY = 100 * 365 * 86400.0


class Unquoted(str):
    """Text as it was written, which YAML or Dask would take for another value, such as ``3.10``."""

    __slots__ = ("typed",)
    typed: Any


def unquoted(text: str, value: Any) -> Any:
    """``value``, which was read from ``text``, unless that has lost some of what was written."""
    if not isinstance(value, numbers.Number | date) or str(value) == text:
        return value
    both = Unquoted(text)
    both.typed = value
    return both


def typed(value: Any) -> Any:
    return value.typed if isinstance(value, Unquoted) else value


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE | _FALSE:
        raise ValueError("must be true or false")
    return word in _TRUE


def number(value: Any) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not 0 <= result < math.inf:
        raise ValueError("must be a number, zero or more")
    return result


def integer(minimum: int = 0, maximum: int | None = None) -> Parser[int]:
    bounds = f"{minimum} or more" if maximum is None else f"from {minimum} to {maximum}"

    def parse(value: Any) -> int:
        try:
            result = number(value)
        except ValueError:
            result = math.nan
        if not (result.is_integer() and minimum <= result <= (maximum or math.inf)):
            raise ValueError(f"must be a whole number, {bounds}")
        return int(result)

    return parse


count = integer()
port = integer(1, 65535)


def text(value: Any) -> str:
    """A name or a path. White space around it is a slip."""
    return verbatim(value).strip()


def verbatim(value: Any) -> str:
    """Text that must arrive as written. YAML turns some of it into numbers and booleans."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | numbers.Real | date):
        raise ValueError("must be text")
    if "\0" in str(value):
        raise ValueError("must not hold a NUL character")
    return str(value)


def choice(*choices: str) -> Parser[str]:
    def fold(word: str) -> str:
        return word.lower().replace("_", "-")

    def parse(value: Any) -> str:
        for candidate in choices:
            if fold(candidate) == fold(str(value).strip()):
                return candidate
        raise ValueError(f"must be one of {', '.join(map(repr, choices))}")

    return parse


def duration(value: Any) -> float:
    """Seconds, from a number of them, a ``timedelta`` or text such as "10 minutes"."""
    if isinstance(value, str) and ":" in value:
        raise ValueError('needs a unit, as in "90 minutes": a colon could follow hours or minutes')
    try:
        if isinstance(value, str):
            value = re.sub(r"(?i)(?<![a-z])(min|sec|h)(?:s|rs?)?$", _unit, value.strip())
            if not re.match(r"[\d.]", value):
                raise ValueError(value)
        seconds = number(parse_timedelta(value) if isinstance(value, str | timedelta) else value)
    except (ValueError, KeyError, IndexError, OverflowError):
        seconds = 0
    if not seconds:
        raise ValueError('must be a time above zero, such as 90 (seconds) or "10 minutes"')
    # Longer is the same in effect, and overflows timers.
    return min(seconds, _CENTURY)


def _unit(match: re.Match[str]) -> str:
    return match[1][0].lower()


def limit(value: Any) -> float | None:
    """A duration, or None for no limit."""
    if typed(value) is False or str(typed(value)).strip().lower() in _NO_LIMIT:
        return None
    return duration(value)


def size(value: Any) -> int:
    """Bytes, from a number of them or text such as "64 GiB"."""
    try:
        if isinstance(value, str) and not re.match(r"\s*[\d.]", value):
            raise ValueError(value)
        return int(number(parse_bytes(value) if isinstance(value, str) else value))
    except (ValueError, OverflowError):
        raise ValueError('must be a size such as "16 GiB"') from None


def gigabytes(value: Any) -> int:
    """A disk's size. The clouds say GB and mean GiB, so the two are taken as the same."""
    written = str(value).strip().replace("_", "")
    match = re.fullmatch(r"(?i)(\d{1,18}(?:\.\d+)?)\s*(?:([gt])(?:i?b)?)?", written)
    if not match or not float(match[1]):
        raise ValueError('must be a size in GB, such as 100 or "100GB"')
    return math.ceil(float(match[1]) * (1024 if (match[2] or "").lower() == "t" else 1))


def address_range(value: Any) -> str:
    try:
        return str(ipaddress.IPv4Network(text(value), strict=False))
    except ValueError:
        raise ValueError('must hold IPv4 addresses or ranges such as "203.0.113.0/24"') from None


def many(item: Parser[T], *, commas: bool = True) -> Parser[tuple[T, ...]]:
    """A list. One value stands for a list of one, and text may hold several between commas."""

    def parse(value: Any) -> tuple[T, ...]:
        if isinstance(value, Mapping):
            raise ValueError("must be a list, not a mapping")
        if isinstance(value, str) and commas:
            value = [part for part in value.split(",") if part.strip()]
        elif isinstance(value, str | bytes) or not isinstance(value, Iterable):
            value = [value]
        return tuple(item(each) for each in _entries(value))

    return parse


def _entries(value: Iterable[Any]) -> list[Any]:
    entries = list(itertools.islice(value, _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise ValueError(f"must have at most {_MOST_ENTRIES} entries")
    return entries


names = many(text)


def mapping(item: Parser[T]) -> Parser[dict[str, T]]:
    def parse(value: Any) -> dict[str, T]:
        if not isinstance(value, Mapping):
            raise ValueError("must be a mapping of names to values")
        parsed = {}
        for key, each in value.items():
            try:
                parsed[verbatim(key)] = item(each)
            except ValueError as error:
                raise ValueError(f"has the entry {key!r}, which {error}") from None
        return parsed

    return parse


def plain(value: Any) -> Any:
    """Data that can travel to a VM as JSON."""
    return _plain(value, DEEPEST)


def _plain(value: Any, depth: int) -> Any:
    if not depth:
        raise ValueError(f"must not be nested more than {DEEPEST} deep")
    if isinstance(value, Unquoted):
        if isinstance(value.typed, numbers.Real) and re.match(r"[-+]?0\d|.*:", value):
            raise ValueError(f"YAML reads as {value.typed}. Put it in quotes, or write that number")
        return _plain(value.typed, depth)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return mapping(lambda each: _plain(each, depth - 1))(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_plain(each, depth - 1) for each in _entries(value)]
    raise ValueError(f"must be text, a number, a list or a mapping, not a {type(value).__name__}")


keywords = mapping(plain)


def variables(value: Any) -> dict[str, str]:
    """None leaves a variable unset, so that ``{"TOKEN": os.getenv("TOKEN")}`` passes one on."""
    parsed = mapping(lambda each: None if each is None else verbatim(each))(value)
    for name in parsed:
        if not name or "=" in name:
            raise ValueError(f"has the entry {name!r}, which cannot name an environment variable")
    return {name: each for name, each in parsed.items() if each is not None}


def dotted_name(value: Any) -> str:
    """An importable class, or its name."""
    if isinstance(value, type):
        value = f"{value.__module__}.{value.__qualname__}"
    name = text(value)
    if not re.fullmatch(r"\w+(\.\w+)+", name) or name.startswith("__main__."):
        raise ValueError('must name a class in an importable module, such as "distributed.Nanny"')
    return name
