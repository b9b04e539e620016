"""Results go to standard output and all else to standard error, with no escapes from outside."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len

from dask_vmprovider._support import codec
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.manage.views import Ending, Summary

_COLOURS = {
    **dict.fromkeys(("running", "joined", "ok"), "green"),
    **dict.fromkeys(("starting", "booting", "installing", "paused", "cordoned"), "yellow"),
    **dict.fromkeys(("leftover", "absent", "FAILED"), "red"),
}


def show(text: object = "") -> None:
    click.echo(printable(str(text)))


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def error(problem: VMProviderError) -> None:
    where = f"VM {problem.vm} (stage: {problem.stage}): " if problem.vm else ""
    click.secho("Error: ", fg="red", bold=True, nl=False, err=True)
    say(where + problem.cause)
    if problem.log:
        say("\n".join(["Its last lines:", *(f"    {line}" for line in problem.log)]))
    if problem.remedy:
        say(problem.remedy)


def as_json(value: Any) -> None:
    click.echo(json.dumps(codec.encode(value), indent=2))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that never wrap or get cut, so that grep and awk can read them."""
    cells = [[_cell(value) for value in row] for row in ([heads, *rows] if heads else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        is_head = bool(heads) and not number
        styled = [
            click.style(cell, fg=_COLOURS.get(cell), bold=is_head) + " " * (width - cell_len(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        click.echo("  ".join(styled).rstrip())


def clusters(found: Sequence[Summary]) -> None:
    heads = ["NAME", "STATE", "WORKERS", "AGE", "OWNER", "ZONES", "ID"]
    rows = [
        [c.name, c.state, c.workers, span(time.time() - c.created), c.owner, c.zones, c.id]
        for c in found
    ]
    if any(c.ending for c in found):
        heads.append("ENDED")
        for row, c in zip(rows, found, strict=True):
            row.append(c.ending and f"{c.ending.when}: {c.ending.reason}")
    table(heads, rows)


def say_ending(ending: Ending | None) -> None:
    if ending:
        say(f"The cluster has ended: {ending.reason}. That was {ending.when}.")


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def _cell(value: object) -> str:
    text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
    return " ".join(printable(text).split()) or "-"
