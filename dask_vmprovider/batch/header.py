"""Options in a script's comments, such as ``# dask-vm: --retries 2``."""

from __future__ import annotations

import io
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask_vmprovider._support.files import LARGEST_TEXT
from dask_vmprovider.environment import scripts
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options.pairs import entry_value, whole_value

# With neither a colon nor a flag, it is a comment that shows how to call the script.
_LINE = re.compile(r"(?i)\s*(?:#+|//)\s*dask[-_]vm(?:\s*:|\s+(?=-))(.*)")
_REPEATED = {"file": "files", "files": "files", "pull": "pull", "secret": "secrets"}
_SIZES = {"cpu": "worker_cpu", "memory": "worker_memory", "gpu": "worker_gpu"}


def read(words: Sequence[str]) -> dict[str, Any]:
    """The keywords that the command's script sets. Their values are still text."""
    index = scripts.script_index(words)
    if index is None or not os.access(words[index], os.R_OK):
        return {}
    with open(words[index], "rb") as file:
        text = io.TextIOWrapper(io.BytesIO(file.read(LARGEST_TEXT)), "utf-8-sig", "replace").read()
    options: dict[str, Any] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if found := _LINE.fullmatch(line):
            try:
                for key, value in _pairs(found[1]):
                    _set(options, key, value)
            except ValueError as error:
                raise ConfigurationError(
                    f"Line {number} of {words[index]} cannot be read: {error}.",
                    "Write flags as on the command line, such as: # dask-vm: --retries 2",
                ) from None
    return options


def overridden(header: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What is given wins, but lists of files and variables add up."""
    merged = {**header, **given}
    for key in header.keys() & given.keys():
        if key in _REPEATED.values():
            theirs = [given[key]] if isinstance(given[key], str | os.PathLike) else given[key]
            merged[key] = [*header[key], *theirs]
        elif isinstance(header[key], Mapping) and isinstance(given[key], Mapping):
            merged[key] = {**header[key], **given[key]}
    return merged


def _pairs(text: str) -> Iterator[tuple[str, str | None]]:
    words = shlex.split(text, comments=True)
    while words:
        key, equals, value = words.pop(0).lstrip("-").partition("=")
        if not (equals or not words or re.match(r"--?[a-zA-Z]", words[0])):
            equals, value = "=", words.pop(0)
            if words and not words[0].startswith("-"):
                raise ValueError(f"the value of {key} needs quotes, since it has a space")
        yield key.lower().replace("-", "_"), value if equals else None


def _set(options: dict[str, Any], key: str, value: str | None) -> None:
    if key == "detach":
        raise ValueError("--detach belongs on the command line")
    if key in ("o", "option", "env"):
        name, equals, value = (value or "").partition("=")
        if not (name and equals):
            raise ValueError(f"--{key} takes KEY=VALUE")
        key, _, entry = (f"env_vars.{name}" if key == "env" else name).partition(".")
        key = key.replace("-", "_")
        if entry:
            options.setdefault(key, {})[entry] = entry_value(key, value)
            return
        value = whole_value(key, value)
    if key in _REPEATED:
        if value is None:
            raise ValueError(f"--{key} needs a value")
        options.setdefault(_REPEATED[key], []).append(value)
        return
    parsed: Any = value
    if value is None:
        parsed = 1 if key == "gpu" else not key.startswith("no_")
        key = key.removeprefix("no_")
    if options.setdefault(_SIZES.get(key, key), parsed) != parsed:
        raise ValueError(f"--{key} is given twice")
