"""The value of an option that is written as ``KEY=VALUE`` or ``KEY.ENTRY=VALUE``."""

from __future__ import annotations

from typing import Any

import dask.config

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import yaml_files


def entry_value(name: str, text: str) -> Any:
    is_text = name.endswith(("_vars", "tags", "_labels", "environ"))
    return text if is_text else dask.config.interpret_value(text)


def whole_value(name: str, text: str) -> Any:
    """Text stays text, which the option's own parser reads as it reads a variable."""
    try:
        return yaml_files.load(text) if text.startswith(("[", "{")) else text
    except ValueError:
        # Not chained, and not quoted: the value may be a secret.
        raise ConfigurationError(
            f"The value of {name!r} starts like a list or a mapping, but is none.",
            'Write it as JSON, such as ["a", "b"].',
        ) from None
