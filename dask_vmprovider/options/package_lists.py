"""Parsers for ``pip`` and ``conda``, which tell the names of files from those of packages.

Each gives a tuple of requirements, or the absolute path of one file. A file's name must never reach
an index as a package's, where anyone could have published under it.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from dask_vmprovider.options import parse

_REQUIREMENTS = r".*\.(txt|in|pip)|requirements.*\.lock"
_PROJECT = r"pyproject\.toml|setup\.(py|cfg)"
_ENVIRONMENT = r".*\.ya?ml"
_OTHER_TOOLS = r".*\.(toml|lock)|pipfile"
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[ =]*(?!.*://)(\S.*)")


def pip(value: Any) -> tuple[str, ...] | str:
    entries = _entries(value)
    for entry in entries:
        if _is(entry, _ENVIRONMENT):
            raise ValueError("names a conda environment file. Pass that as conda=")
        if _is(entry, _OTHER_TOOLS) and not _is(entry, f"{_REQUIREMENTS}|{_PROJECT}"):
            raise ValueError(
                "names a file that is no list of requirements. Export one from it, as "
                "`uv export -o requirements.txt` does, or leave pip out to sync this computer's"
            )
        if _is(entry, _PROJECT) and len(entries) > 1:
            raise ValueError("takes a project's file only by itself, with no other entry")
    is_file = len(entries) == 1 and _is(entries[0], f"{_REQUIREMENTS}|{_PROJECT}")
    if is_file or isinstance(value, os.PathLike):
        return _existing(entries[0])
    return tuple(map(_requirement, entries))


def conda(value: Any) -> tuple[str, ...] | str:
    entries = _entries(value)
    for entry in entries:
        if _is(entry, f"{_REQUIREMENTS}|{_PROJECT}|{_OTHER_TOOLS}"):
            raise ValueError(
                "names a file that is no environment.yml. Pass a requirements file as pip="
            )
        if _is(entry, _ENVIRONMENT) and len(entries) > 1:
            raise ValueError("takes an environment file only by itself. Add the rest to that file")
    if isinstance(value, os.PathLike) or (entries and _is(entries[0], _ENVIRONMENT)):
        return _existing(entries[0])
    return entries


def is_project(path: str) -> bool:
    return _is(path, _PROJECT)


def _entries(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and not os.path.isfile(os.path.expanduser(parse.text(value))):
        # A comma may also join two bounds, or two extras.
        value = re.split(r",(?!\s*[<>=!~])(?![^\[]*\])", value)
    entries = tuple(filter(None, parse.many(parse.text, commas=False)(value)))
    if any("\n" in entry for entry in entries):
        raise ValueError("must have one package in each entry")
    return entries


def _is(entry: str, kind: str) -> bool:
    """Whether it is the path of this kind of file."""
    name = re.split(r"[/\\]", entry)[-1].lower()
    is_other = entry.startswith(("-", "#")) or re.search(r"://|\s#", entry)
    return not is_other and bool(re.fullmatch(kind, name))


def _requirement(entry: str) -> str:
    """uv reads the entries from a file in another folder, so a file that they name is absolute."""
    if _is(entry, _REQUIREMENTS):
        entry = f"-r {entry}"
    if include := _INCLUDE.fullmatch(entry):
        return f"{include[1]} {Path(_existing(include[2])).as_uri()}"
    return entry


def _existing(written: str) -> str:
    path = os.path.abspath(os.path.expanduser(written))
    if not os.path.isfile(path):
        raise ValueError(f"names the file {path}, which does not exist")
    return path
