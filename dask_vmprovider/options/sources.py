"""Where settings come from, besides arguments: Dask's YAML and its ``DASK_*`` variables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import dask.config

from dask_vmprovider import clouds
from dask_vmprovider.errors import ConfigurationError

NAMESPACE = "vmprovider"
LEGACY_NAMESPACE = "cloudprovider"
"""dask-cloudprovider's."""


def configured(section: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A section's settings, weakest source first, each with words that say where it is."""
    # Dask reads its variables once, at import; a notebook often sets them later.
    variables = dask.config.collect_env(os.environ)
    for config in (dask.config.config, variables):
        _refuse_strays(config.get(NAMESPACE) or {})
    for namespace in (LEGACY_NAMESPACE, NAMESPACE):
        from_variables = _section(variables, namespace, section)
        passed_over = {*map(_plain, from_variables), *_others_defaults(namespace, section)}
        settings = _section(dask.config.config, namespace, section)
        yield (
            f" under {namespace}.{section} in Dask's configuration",
            {key: value for key, value in settings.items() if _plain(key) not in passed_over},
        )
        yield f" from a DASK_{namespace.upper()}__{section.upper()}__ variable", from_variables


def _plain(key: object) -> str:
    return str(key).replace("-", "_")


def _section(config: Mapping[str, Any], namespace: str, section: str) -> Mapping[str, Any]:
    sections = config.get(namespace)
    found = sections.get(section) if isinstance(sections, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _others_defaults(namespace: str, section: str) -> list[str]:
    """Importing dask-cloudprovider fills Dask's configuration with values that nobody chose."""
    defaults = _section(dask.config.merge(*dask.config.defaults), namespace, section)
    if not defaults:
        return []
    written = set(map(_plain, _section(dask.config.collect(), namespace, section)))
    current = _section(dask.config.config, namespace, section)
    untouched = (_plain(key) for key, value in defaults.items() if current.get(key) == value)
    return [key for key in untouched if key not in written]


def _refuse_strays(sections: Any) -> None:
    known = [cloud.section for cloud in clouds.CLOUDS]
    other_names = {name for cloud in clouds.CLOUDS for name in cloud.names} - {*known}
    for key, value in (sections if isinstance(sections, Mapping) else {sections: ""}).items():
        misspelt = key in other_names or key != str(key).lower()
        if misspelt or not isinstance(value, Mapping | None):
            raise ConfigurationError(
                f"Dask's configuration has {NAMESPACE}.{key}, which is no cloud's section.",
                f"Put options under {clouds.one_of(f'{NAMESPACE}.{each}' for each in known)}.",
            )
