"""Where settings come from, besides arguments: Dask's YAML and its ``DASK_*`` variables."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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


def configured(section: str, sections: Collection[str]) -> Iterator[Source]:
    """A section's settings, weakest source first. ``sections`` are all that some class reads."""
    # Dask reads its variables once, at import; a notebook often sets them later.
    variables = dask.config.collect_env(os.environ)
    for config in (dask.config.config, variables):
        headings.check(config, sections)
    documents = _documents() if {NAMESPACE, LEGACY_NAMESPACE} & dask.config.config.keys() else {}
    for namespace in (LEGACY_NAMESPACE, NAMESPACE):
        heading = f"{namespace}.{section}"
        written = {path: _section(each, namespace, section) for path, each in documents.items()}
        from_variables = _as_exported(_section(variables, namespace, section), heading)
        passed_over = {*map(_plain, from_variables), *_others_defaults(namespace, section, written)}
        current = _section(dask.config.config, namespace, section)
        settings = {key: each for key, each in current.items() if _plain(key) not in passed_over}
        yield _from_files(settings, heading, written)
        yield Source(from_variables, heading, files=None)


def _plain(key: object) -> str:
    return str(key).replace("-", "_")


def _prefix(heading: str) -> str:
    return f"DASK_{heading.upper().replace('.', '__')}__"


def _section(config: Any, namespace: str, section: str) -> Mapping[str, Any]:
    sections = config.get(namespace) if isinstance(config, Mapping) else None
    found = sections.get(section) if isinstance(sections, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _documents() -> dict[Path, Any]:
    """Our parts of Dask's files as they are written, weakest first."""
    documents = {}
    for path in headings.files_with(NAMESPACE, LEGACY_NAMESPACE):
        try:
            documents[path] = yaml_files.load(read_bytes(path), (NAMESPACE, LEGACY_NAMESPACE))
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"{path} cannot be read: {error}.", "Mend it.") from None
    return documents


def _from_files(
    settings: dict[str, Any], heading: str, written: Mapping[Path, Mapping[str, Any]]
) -> Source:
    """Dask has read the files already, so give back the text that it has made into numbers."""
    files: dict[str, Path] = {}
    keys = {_plain(key): key for key in settings}
    for path, section in reversed(list(written.items())):
        for name, text in section.items():
            if (key := keys.get(_plain(name))) is not None:
                value = settings[key] = _as_written(settings[key], text)
                if value == text or isinstance(value, Mapping):
                    files.setdefault(_plain(name), path)
    return Source(settings, heading, files)


def _as_written(value: Any, written: Any, depth: int = parse.DEEPEST) -> Any:
    """``value`` may have been changed since the file was read, and then it stands."""
    if isinstance(written, parse.Unquoted):
        return written if value == written.typed else value
    if depth and isinstance(value, Mapping) and isinstance(written, Mapping):
        return {key: _as_written(each, written.get(key), depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list) and isinstance(written, list):
        pairs = zip(value, [*written, *[None] * len(value)], strict=False)
        return [_as_written(each, text, depth - 1) for each, text in pairs]
    return value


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


def _others_defaults(
    namespace: str, section: str, written: Mapping[Path, Mapping[str, Any]]
) -> list[str]:
    """Importing dask-cloudprovider fills Dask's configuration with values that nobody chose."""
    defaults = _section(dask.config.merge(*dask.config.defaults), namespace, section)
    chosen = {_plain(key) for each in written.values() for key in each}
    current = _section(dask.config.config, namespace, section)
    untouched = (_plain(key) for key, value in defaults.items() if current.get(key) == value)
    return [key for key in untouched if key not in chosen]
