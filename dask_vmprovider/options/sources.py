"""Where settings come from, besides arguments: Dask's YAML and its ``DASK_*`` variables."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import dask.config

from dask_vmprovider._support.files import read_bytes
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import headings, parse, yaml_files
from dask_vmprovider.options.headings import LEGACY_NAMESPACE as LEGACY_NAMESPACE
from dask_vmprovider.options.headings import NAMESPACE as NAMESPACE


@dataclass(frozen=True)
class Source:
    settings: Mapping[str, Any]
    heading: str = ""
    """Its place in Dask's configuration. Arguments have none."""
    files: Mapping[str, Path] | None = field(default_factory=dict)
    """The file that each option was read from. None if they come from variables."""

    @property
    def is_yaml(self) -> bool:
        return bool(self.heading) and self.files is not None

    def origin(self, key: object) -> str:
        """Words that say where a setting stands, to follow its name."""
        if not self.heading:
            return ""
        if self.files is None:
            return f" from a {_prefix(self.heading)} variable"
        place = self.files.get(_plain(key), "Dask's configuration")
        return f" under {self.heading} in {place}"


class _Reading(NamedTuple):
    """A file as Dask read it, with 3.10 for a number and in the locale's encoding, and as it is."""

    path: Path
    dasks: Any
    written: Any


def configured(
    section: str, sections: Collection[str], subsections: Collection[str] = ()
) -> Iterator[Source]:
    """A section's settings, weakest source first. ``sections`` are all that some class reads."""
    # Dask reads its variables once, at import; a notebook often sets them later.
    variables = dask.config.collect_env(os.environ)
    for config in (dask.config.config, variables):
        headings.check(config, sections)
    documents = _documents() if {NAMESPACE, LEGACY_NAMESPACE} & dask.config.config.keys() else []
    for namespace in (LEGACY_NAMESPACE, NAMESPACE):
        paths = (*(f"{section}.{each}" for each in subsections), section)
        pairs = [_sources(namespace, path, documents, variables, subsections) for path in paths]
        yield from (from_files for from_files, _ in pairs)
        yield from (from_variables for _, from_variables in pairs)


def _sources(
    namespace: str,
    section: str,
    documents: list[_Reading],
    variables: Mapping[str, Any],
    subsections: Collection[str],
) -> tuple[Source, Source]:
    heading = f"{namespace}.{section}"
    readings = [
        _Reading(path, *(_section(each, namespace, section) for each in both))
        for path, *both in documents
    ]
    exported = _as_exported(_section(variables, namespace, section), heading)
    from_variables = {key: each for key, each in exported.items() if key not in subsections}
    unchosen = _others_defaults(namespace, section, readings)
    current = _section(dask.config.config, namespace, section)
    nested = (key for key in subsections if isinstance(current.get(key), Mapping))
    passed_over = {*map(_plain, from_variables), *unchosen, *nested}
    settings = {key: each for key, each in current.items() if _plain(key) not in passed_over}
    return _from_files(settings, heading, readings), Source(from_variables, heading, files=None)


def _plain(key: object) -> str:
    return str(key).replace("-", "_")


def _prefix(heading: str) -> str:
    return f"DASK_{heading.upper().replace('.', '__')}__"


def _section(config: Any, namespace: str, section: str) -> Mapping[str, Any]:
    for key in (namespace, *section.split(".")):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config if isinstance(config, Mapping) else {}


def _documents() -> list[_Reading]:
    """Our parts of Dask's files, strongest first."""
    readings = []
    for path, dasks in reversed(headings.files_with(NAMESPACE, LEGACY_NAMESPACE).items()):
        try:
            written = yaml_files.load(read_bytes(path), (NAMESPACE, LEGACY_NAMESPACE))
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"{path} cannot be read: {error}.", "Mend it.") from None
        readings.append(_Reading(path, dasks, written))
    return readings


def _from_files(settings: dict[str, Any], heading: str, readings: list[_Reading]) -> Source:
    files: dict[str, Path] = {}
    keys = {_plain(key): key for key in settings}
    for path, dasks, written in readings:
        for name, text in written.items():
            if (key := keys.get(_plain(name))) is not None:
                value = settings[key] = _as_written(settings[key], dasks.get(name), text)
                if value == text or isinstance(value, Mapping):
                    files.setdefault(_plain(name), path)
    return Source(settings, heading, files)


def _as_written(value: Any, dasks: Any, written: Any, depth: int = parse.DEEPEST) -> Any:
    """The file's own text, wherever the value is still what Dask made of that text."""
    if depth and all(isinstance(each, Mapping) for each in (value, dasks, written)):
        return {
            key: _as_written(each, dasks.get(key), written.get(key), depth - 1)
            for key, each in value.items()
        }
    return written if depth and value == dasks and written is not None else value


def _as_exported(settings: Mapping[str, Any], heading: str) -> dict[str, Any]:
    """Dask also makes numbers of its variables' values, and lower-cases their names."""
    exported, prefix = dict(settings), _prefix(heading)
    for variable, text in os.environ.items():
        if variable.upper().startswith(prefix):
            name, _, entry = variable[len(prefix) :].partition("__")
            name, value = name.lower(), parse.unquoted(text, dask.config.interpret_value(text))
            if not entry:
                exported[name] = value
            elif isinstance(entries := exported.get(name), dict) and "__" not in entry:
                entries.pop(entry.lower(), None)
                entries[entry if name in ("env_vars", "environ") else entry.lower()] = value
    return exported


def _others_defaults(namespace: str, section: str, readings: list[_Reading]) -> list[str]:
    """Importing dask-cloudprovider fills Dask's configuration with values that nobody chose."""
    defaults = _section(dask.config.merge(*dask.config.defaults), namespace, section)
    chosen = {_plain(key) for each in readings for key in each.written}
    current = _section(dask.config.config, namespace, section)
    untouched = (_plain(key) for key, value in defaults.items() if current.get(key) == value)
    return [key for key in untouched if key not in chosen]
