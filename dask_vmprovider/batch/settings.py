"""The options of a batch that are not its cluster's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dask_vmprovider.batch import inputs
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.declare import Declared, option

SOURCES = ("inputs", "values", "range")


def _pull(value: Any) -> str:
    pattern = PurePosixPath(parse.text(value))
    if pattern.is_absolute() or ".." in pattern.parts or str(pattern).startswith("~"):
        raise ValueError("must be relative to the command's working folder, and stay inside it")
    return str(pattern)


pull_patterns = parse.many(_pull, commas=False)


def secret_variables(names: Iterable[str]) -> dict[str, str]:
    """From this process's environment, so that no value is typed into a command or a script."""
    for name in names:
        if name not in os.environ:
            cause = "A secret" if "=" in name else f"The secret {name!r}"
            raise ConfigurationError(
                f"{cause} is no environment variable here.", "Export it, and give only its name."
            )
    return {name: os.environ[name] for name in names}


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Declared):
    results: str = option("results", parse.text, "The folder or URL for the results.")
    files: tuple[str, ...] = option((), parse.many(parse.text, commas=False), "Files to send.")
    pull: tuple[str, ...] = option((), pull_patterns, "Globs of each task's result files.")
    retries: int = option(0, parse.integer(0, 100), "How often a failed task is tried again.")
    timeout: float | None = option(None, parse.limit, "The longest that one task may run.")
    tasks_per_vm: int | None = option(None, values.threads, "How many tasks a VM runs at once.")
    max_workers: int | None = option(None, parse.integer(1, values.MOST_VMS), "The most VMs.")
    rerun: str | None = option(None, parse.choice("failed", "all"), "Which tasks run again.")
    secrets: tuple[str, ...] = option((), parse.names, "Variables to pass on.", secret=True)


def source_of(given: Mapping[str, Any]) -> inputs.Source:
    """``values`` and ``range`` are text, from a flag or a header."""
    named = [key for key in SOURCES if key in given]
    if len(named) != 1:
        cause = f"{' and '.join(named)} each give the inputs." if named else "There are no inputs."
        raise ConfigurationError(cause, "Give one of --inputs, --values and --range.")
    try:
        if "range" in given:
            return inputs.parse_range(parse.text(given["range"]))
        source: inputs.Source = (
            parse.names(given["values"]) if "values" in given else given["inputs"]
        )
    except ConfigurationError:
        raise
    except ValueError as error:
        raise ConfigurationError(f"--{named[0]} {error}.") from None
    return source
