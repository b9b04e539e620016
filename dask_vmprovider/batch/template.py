"""Where in a command the input goes. It always stays text within one word."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from dask_vmprovider.agent.protocol import column_variable
from dask_vmprovider.errors import ConfigurationError

_FIELD = re.compile(r"\{(\{\w[\w .-]*\}|\{\})\}|(?<!\$)\{(\w[\w .-]*)?\}")
_RUNS_CODE = {
    r"(ba|da|k|z|fi)?sh|su": r"-[a-z]*c[a-z]*",
    r"(python|pypy)[\d.]*": r"-[A-Za-z]*c",
    r"R|Rscript|julia|node|perl|ruby": r"-[a-z]*[eE]|--eval",
}
"""Programs, and their flag whose value is code."""


def parts_of(words: Sequence[str], columns: Collection[str] | None) -> list[list[Any]]:
    """As in ``BatchSettings.command``. ``columns`` is None if the inputs are plain texts."""
    command = [_split(word, columns) for word in words]
    fields = [[part[0] for part in parts if isinstance(part, list)] for parts in command]
    for index in _code_words(words):
        for field in fields[index]:
            variable = column_variable(field) if field else "DASK_VM_INPUT"
            raise ConfigurationError(
                f"{{{field}}} stands in the code after {words[index - 1]}, where an input could "
                "run as code.",
                f'Read the variable {variable} there, as in "${variable}", or put {{{field}}} '
                "after the code, as an argument. For plain braces, write {{}}.",
            )
    if columns is not None and not any(fields):
        for name in (m[2] for word in words for m in _FIELD.finditer(word) if m[2]):
            raise _no_column(name, columns)
    return command


def _split(word: str, columns: Collection[str] | None) -> list[Any]:
    parts: list[Any] = []
    start = 0
    for found in _FIELD.finditer(word):
        name = (found[2] or "").strip().lower()
        if found[1]:
            if columns is None and found[1] != "{}":
                continue
            part: Any = found[1]
        elif name in ([""] if columns is None else columns):
            part = [name]
        elif columns is not None and (not name or difflib.get_close_matches(name, list(columns))):
            raise _no_column(found[2] or "", columns)
        else:
            continue
        parts += [word[start : found.start()], part]
        start = found.end()
    return [*parts, word[start:]]


def _no_column(name: str, columns: Collection[str]) -> ConfigurationError:
    known = ", ".join(f"{{{each}}}" for each in list(columns)[:20])
    return ConfigurationError(
        f"The inputs are rows, and {{{name}}} is none of their columns: {known}.",
        f"Name a column, or write {{{{{name}}}}} for plain braces. The first line of a CSV file "
        "must name its columns. To take its lines whole, give it as standard input.",
    )


def _code_words(words: Sequence[str]) -> set[int]:
    found = set()
    for start, word in enumerate(words):
        for program, flag in _RUNS_CODE.items():
            if re.fullmatch(program, os.path.basename(word)):
                for index in range(start + 1, len(words) - 1):
                    if re.fullmatch(flag, words[index]):
                        found.add(index + 1)
                    elif words[index].startswith("-"):
                        continue
                    # Past the script or the code, the words are its arguments.
                    if not re.fullmatch(r"-[a-z]*[oOWX]", words[index - 1]):
                        break
    return found
