"""Importing Dask, which reads the user's YAML files as it loads."""

from __future__ import annotations

import importlib
import re
import traceback

from dask_vmprovider.errors import ConfigurationError


def import_dask() -> None:
    """Raises ``ConfigurationError`` if one of those files stops it."""
    try:
        importlib.import_module("dask")
    except ValueError as error:
        if "dask config file" not in str(error):
            raise
        raise unreadable(error) from None
    except TypeError as error:
        if traceback.extract_tb(error.__traceback__)[-1].name != "canonical_name":
            raise
        raise ConfigurationError(
            "Dask cannot read its configuration: a YAML file in ~/.config/dask or DASK_CONFIG has "
            "a key that is no text to YAML, such as 2024, ON or NO.",
            "Put that key in quotes.",
        ) from None


def unreadable(error: ValueError) -> ConfigurationError:
    """Dask's complaint about a file, without the lines that it quotes, which may hold a secret."""
    named = re.search(r"file at ['\"](.*)['\"] is malformed", str(error))
    cause = f"Dask cannot read its configuration file{f' {named[1]}' if named else ''}"
    if isinstance(error.__context__, UnicodeError):
        if getattr(error.__context__, "encoding", "") == "utf-8":
            return ConfigurationError(f"{cause}: it is not UTF-8 text.", "Save it as UTF-8.")
        return ConfigurationError(
            f"{cause} in this computer's default encoding.",
            "Save it as UTF-8, and set PYTHONUTF8=1.",
        )
    if mark := getattr(error.__context__, "problem_mark", None):
        problem = getattr(error.__context__, "problem", "")
        return ConfigurationError(f"{cause}: {problem} (line {mark.line + 1}).", "Mend that line.")
    return ConfigurationError(
        f"{cause}: it is no YAML mapping.", "Write 'key: value' lines, and save it as UTF-8."
    )
