"""A conda environment file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask_vmprovider._support.files import read_bytes
from dask_vmprovider.errors import PackageError
from dask_vmprovider.options import parse, suggestions, yaml_files

_KEYS = ("name", "channels", "dependencies", "variables", "prefix")


@dataclass(frozen=True, repr=False)
class EnvironmentFile:
    specs: list[str]
    channels: list[str]
    pip: list[str]
    variables: dict[str, str]

    @classmethod
    def read(cls, path: str) -> EnvironmentFile:
        try:
            return cls._of(yaml_files.load(read_bytes(path)))
        except OSError as error:
            raise PackageError(
                f"The environment file cannot be read: {error}.", "Check what conda= names."
            ) from error
        except ValueError as error:
            raise PackageError(
                f"{path} cannot be read as a conda environment file: {error}.",
                "Mend it, and save it as UTF-8.",
            ) from None

    @classmethod
    def _of(cls, content: Any) -> EnvironmentFile:
        if not isinstance(content, Mapping):
            raise ValueError("it needs a list of dependencies")
        for key in map(str, content.keys() - _KEYS):
            if meant := suggestions.meant(key, _KEYS):
                raise ValueError(f"it has {key!r} for {meant!r}")
        if "pip" in content:
            raise ValueError("its pip list must be one of the dependencies, written '- pip:'")
        entries = content.get("dependencies", "") or []
        if "dependencies" not in content or not isinstance(entries, list):
            raise ValueError("it needs a list of dependencies")
        nested = [each for each in entries if isinstance(each, Mapping)]
        for key in {key for each in nested for key in each} - {"pip"}:
            raise ValueError(f"its dependencies have the heading {key!r}, where only 'pip' may be")
        try:
            variables = parse.variables(content.get("variables") or {})
        except ValueError as error:
            raise ValueError(f"'variables' {error}") from None
        return cls(
            specs=_texts("dependencies", [each for each in entries if each not in nested]),
            channels=_texts("channels", content.get("channels")),
            pip=[line for each in nested for line in _texts("pip", each.get("pip"))],
            variables=variables,
        )


def _texts(key: str, entries: Any) -> list[str]:
    """An entry that is commented out leaves nothing, or a lone dash."""
    try:
        entries = entries if isinstance(entries, list) else [entries]
        return [parse.text(each) for each in entries if each is not None]
    except ValueError:
        raise ValueError(f"{key!r} must be a list of names") from None
