"""A batch's inputs, from wherever they come: texts, or the rows of a table."""

from __future__ import annotations

import contextlib
import csv
import glob
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TextIO

from dask_vmprovider.agent.protocol import column_variable
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse

MOST_INPUTS = 1_000_000
LONGEST_INPUT = 30_000
"""In characters. Linux takes 128 KiB in one argument."""
Input = str | dict[str, str]
Source = str | os.PathLike[str] | Iterable[Any]


def read(source: Source) -> Iterator[Input]:
    """Text is a path, ``-`` for standard input, or a glob in a bucket. Anything else is values."""
    if isinstance(source, str | os.PathLike):
        values: Iterable[Any] = _named(os.fspath(source))
    elif isinstance(source, io.TextIOBase):
        values = _lines(source, "The stream")  # type: ignore[arg-type]
    elif isinstance(source, Mapping | bytes) or hasattr(source, "columns"):
        raise ConfigurationError(
            f"The inputs cannot be a {type(source).__name__}.",
            'Give a list of values or of dictionaries, such as to_dict("records") makes.',
        )
    else:
        values = source
    if isinstance(values, range):  # whose len() may overflow
        values = values[: MOST_INPUTS + 1]
    if isinstance(values, Sized) and len(values) > MOST_INPUTS:
        raise _too_many()
    for number, value in enumerate(values, 1):
        if number > MOST_INPUTS:
            raise _too_many()
        yield _checked(value, number)


def parse_range(text: str) -> Iterable[int]:
    """``1-100``, ``0-99:3`` or ``2,4-9``, with both ends included."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(
            r"\s*(\d{1,18})(?:\s*(?:-|\.\.)\s*(\d{1,18})(?::0*([1-9]\d{0,17}))?)?\s*", part
        )
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError("must be such as 1-100, 0-99:3 or 2,4-9, with both ends included")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    if sum(map(len, ranges)) > MOST_INPUTS:
        raise _too_many()
    return itertools.chain(*ranges)


def _too_many() -> ConfigurationError:
    return ConfigurationError(
        f"There are over {MOST_INPUTS:,} inputs.", "Split them, or give each task several."
    )


def _checked(value: Any, number: int) -> Input:
    try:
        if isinstance(value, Mapping):
            row = {parse.text(k).lower(): parse.verbatim(each) for k, each in value.items()}
            if len({*map(column_variable, row)}) < len(value) or not all(row) or not row:
                raise ValueError("must have columns whose names differ, and are not empty")
        checked: Input = row if isinstance(value, Mapping) else parse.verbatim(value)
        text = checked if isinstance(checked, str) else "".join([*checked, *checked.values()])
        text.encode()
    except UnicodeError:
        raise ConfigurationError(f"Input {number:,} is not Unicode text.", "Rename it.") from None
    except ValueError as error:
        raise ConfigurationError(f"Input {number:,} {error}.") from None
    if len(text) > LONGEST_INPUT:
        raise ConfigurationError(
            f"Input {number:,} has over {LONGEST_INPUT:,} characters.",
            "Put large data in a file or a bucket, and give its name.",
        )
    return checked


def _named(name: str) -> Iterator[Input]:
    if "://" in name and glob.has_magic(name):
        yield from _objects(name)
        return
    what = "Standard input" if name == "-" else name
    try:
        with _open(name) as file:
            is_table = name.lower().endswith((".csv", ".tsv"))
            yield from _rows(file, what) if is_table else _lines(file, what)
    except UnicodeError:
        raise _not_text(what) from None
    except OSError as error:
        remedy = "Name a file with one input on each line, a CSV file, or a glob in a bucket."
        raise ConfigurationError(
            f"The inputs in {what!r} cannot be read: {error.strerror or error!r}.", remedy
        ) from None


@contextlib.contextmanager
def _open(name: str) -> Iterator[TextIO]:
    if name == "-":
        stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
        try:
            yield stream
        finally:
            stream.detach()
    elif "://" in name:
        with _bucket(name), io.TextIOWrapper(_filesystem(name).open(name), "utf-8-sig") as file:
            yield file
    else:
        with open(os.path.expanduser(name), encoding="utf-8-sig") as file:
            yield file


def _not_text(what: str) -> ConfigurationError:
    return ConfigurationError(f"{what} is not UTF-8 text.", "Save it as UTF-8.")


def _bounded(file: TextIO, what: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(4 * LONGEST_INPUT), ""), 1):
        if "\0" in line:
            raise _not_text(what)
        if len(line) == 4 * LONGEST_INPUT:
            raise ConfigurationError(
                f"Line {number:,} of {what} has over {LONGEST_INPUT:,} characters.",
                "Give one input on each line.",
            )
        yield line.lstrip("\ufeff")  # files that were joined have several


def _lines(file: TextIO, what: str) -> Iterator[str]:
    return filter(None, map(str.strip, _bounded(file, what)))


def _rows(file: TextIO, what: str) -> Iterator[dict[str, str]]:
    lines = _bounded(file, what)
    skipped, header = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    delimiter = max(",;\t|", key=re.sub('"[^"]*"', "", header).count)
    reader = csv.reader(
        itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    columns: list[str] = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if not columns:
                columns = cells
                named = [column_variable(each) for each in columns if each]
                if len(set(named)) < len(named):
                    raise csv.Error("two columns have the same name")
                continue
            if len(cells) != len(columns):
                raise csv.Error(f"it has {len(cells)} values, and the header has {len(columns)}")
            # A column with no name is the index of pandas, or a spreadsheet's padding.
            if any(cell and not name for name, cell in zip(columns[1:], cells[1:], strict=True)):
                raise csv.Error("it has a value in a column that the header does not name")
            yield {name: cell for name, cell in zip(columns, cells, strict=True) if name}
    except csv.Error as error:
        raise ConfigurationError(
            f"Line {reader.line_num + skipped:,} of {what} is no row of its table: {error}.",
            "The first line must name the columns, and a value with a separator needs quotes.",
        ) from None


def _objects(pattern: str) -> Iterator[str]:
    with _bucket(pattern):
        filesystem = _filesystem(pattern)
        filesystem.invalidate_cache()
        found = filesystem.glob(pattern, detail=True)
    scheme = pattern.partition("://")[0]
    for path in sorted(found):
        if found[path]["type"] != "directory" and not path.endswith("/"):
            yield path if "://" in path else f"{scheme}://{path}"


def _filesystem(url: str) -> Any:
    import fsspec

    return fsspec.url_to_fs(url)[0]


@contextlib.contextmanager
def _bucket(url: str) -> Iterator[None]:
    try:
        yield
    except (ConfigurationError, UnicodeError):
        raise
    except Exception as error:  # each file system has errors of its own
        raise ConfigurationError(
            f"The inputs at {url} cannot be read: {error!r}.",
            "Check the URL and your access to it, and that s3fs or gcsfs is installed.",
        ) from error
