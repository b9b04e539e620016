"""The files that the user names for the VMs' working folder."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from dask_vmprovider.environment.sources import walk
from dask_vmprovider.errors import ConfigurationError

MOST_FILES = 100_000


def gather(patterns: Iterable[str | os.PathLike[str]], root: Path) -> dict[str, Path]:
    """By their paths on a VM: those under ``root`` keep theirs, and others go by name alone."""
    files: dict[str, Path] = {}
    for pattern in patterns:
        for place, path in _matches(Path(pattern), root):
            if not os.access(path, os.R_OK):
                raise ConfigurationError(f"{str(path)!r} cannot be read.", "Check its permissions.")
            add(files, place.as_posix(), path)
            if len(files) > MOST_FILES:
                raise ConfigurationError(
                    f"With {os.fspath(pattern)!r} there are over {MOST_FILES:,} files to send.",
                    "Name fewer, pack them in an archive, or put them in a bucket.",
                )
    for name in files:
        for folder in Path(name).parents:
            if folder.as_posix() in files:
                raise _clash(folder.as_posix())
    return files


def add(files: dict[str, Path], name: str, path: Path) -> None:
    if not files.setdefault(name, path).samefile(path):
        raise _clash(name)


def _clash(name: str) -> ConfigurationError:
    return ConfigurationError(f"Two files would be named {name!r}.", "Rename one.")


def _matches(given: Path, root: Path) -> Iterator[tuple[Path, Path]]:
    whole = root / (given if (root / given).exists() else os.path.expanduser(given))
    is_inside = whole == root / given and not given.is_absolute() and ".." not in given.parts
    if whole.exists():  # even if its name looks like a glob
        base = Path(os.path.normpath(whole)).parent
        found: Iterable[Path] = [Path(os.path.normpath(whole))]
    else:
        parts = given.parts if is_inside else whole.parts
        fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        base, rest = root.joinpath(*fixed), os.path.join("", *parts[len(fixed) :])
        found = (base / name for name in glob.iglob(rest, root_dir=base, recursive=True))
    is_found = False
    for match in found:
        is_found = True
        if "__pycache__" not in match.parts:
            for path in walk(match, everything=True):
                yield path.relative_to(root if is_inside else base), path
    if not is_found:
        raise ConfigurationError(
            f"There is no file {str(given)!r}.", f"Check the path. A relative one starts at {root}."
        )
