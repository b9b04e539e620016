"""Our headings in Dask's configuration, and the slips that would hide settings from us.

Dask takes any heading, so a budget under a misspelt one would be dropped without a word.
"""

from __future__ import annotations

import difflib
import functools
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import dask.config

from dask_vmprovider import clouds
from dask_vmprovider._support.dask_import import unreadable
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning

NAMESPACE = "vmprovider"
LEGACY_NAMESPACE = "cloudprovider"
"""dask-cloudprovider's."""


def files_with(*headings: str) -> dict[Path, Any]:
    """Dask's reading of its files that have one of these top-level headings, weakest first."""
    try:
        found = list(dask.config.collect_yaml(dask.config.paths, return_paths=True))
    except ValueError as error:  # it has been changed since Dask was imported
        raise unreadable(error) from None
    return {path: content for path, content in found if content.keys() & set(headings)}


def check(config: Mapping[str, Any], sections: Collection[str]) -> None:
    """``sections`` are those of the classes that are loaded, other packages' too."""
    built_in = [cloud.section for cloud in clouds.CLOUDS]
    names = {name for cloud in clouds.CLOUDS for name in cloud.names}
    remedy = f"Put options under {clouds.one_of(f'{NAMESPACE}.{each}' for each in built_in)}."
    for key, value in config.items():
        if value and _is_misspelt(str(key)):
            _refuse(key, key, "which nothing reads", remedy)
        if isinstance(value, Mapping) and value.get(NAMESPACE):
            _refuse(key, f"{key}.{NAMESPACE}", "which nothing reads", remedy)
        if key in names and isinstance(value, Mapping) and value:
            _warn(f"{_place(key)} has {key} at its top level, which is not read. {remedy}")
    ours, legacy = config.get(NAMESPACE) or {}, config.get(LEGACY_NAMESPACE)
    for key, value in (ours if isinstance(ours, Mapping) else {ours: ""}).items():
        is_known = key in built_in or key in sections
        is_near = difflib.get_close_matches(str(key), names) or key != str(key).lower()
        if (is_near and not is_known) or not isinstance(value, Mapping | None):
            _refuse(NAMESPACE, f"{NAMESPACE}.{key}", "which is no cloud's section", remedy)
        if value and not is_known:  # it may belong to a cloud from another package
            _warn(f"{_place(NAMESPACE)} has {NAMESPACE}.{key}, which is not read. {remedy}")
    for key, value in legacy.items() if isinstance(legacy, Mapping) else ():
        if value and str(key).lower() in names and key not in built_in:
            heading = f"{LEGACY_NAMESPACE}.{key}"
            _refuse(LEGACY_NAMESPACE, heading, "which is no cloud's section", remedy)


def _is_misspelt(key: str) -> bool:
    letters = re.sub("[^a-z]", "", key.lower()).removeprefix("dask")
    namespaces = (NAMESPACE, LEGACY_NAMESPACE)
    # A longer key is such as "vmprovider.ec2.max_cost", or a variable that lacks an underscore.
    is_near = letters.startswith(NAMESPACE) or difflib.get_close_matches(
        letters, namespaces, cutoff=0.9
    )
    return bool(is_near) and key not in namespaces


def _place(top: str) -> str:
    return " or ".join(map(str, files_with(top))) or "Dask's configuration"


def _refuse(top: str, heading: str, why: str, remedy: str) -> NoReturn:
    raise ConfigurationError(f"{_place(top)} has {heading}, {why}.", remedy)


@functools.cache  # one command reads the configuration several times
def _warn(message: str) -> None:
    warnings.warn(message, VMProviderWarning, stacklevel=2)
