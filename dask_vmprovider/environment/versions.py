"""Whether the VMs' Dask will work with this computer's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from dask_vmprovider.environment.model import Environment
from dask_vmprovider.environment.selection import DASK
from dask_vmprovider.errors import ConfigurationError


def refuse_other_dask(environment: Environment) -> None:
    """The start would find it out too, but only once a VM has been paid for."""
    for target in environment.spec.get("targets", {}).values():
        for name, theirs in _dask_in(target):
            ours = metadata.version(name)
            if _release(theirs) != _release(ours):
                raise ConfigurationError(
                    f"pip= or conda= asks for {name} {theirs}, and this computer has {ours}. A "
                    "client works only with a scheduler of its own version.",
                    f"Install {name}=={theirs} here, or take that pin out.",
                )


def _dask_in(target: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for package in target.get("packages", ()):
        if package["name"] in DASK:
            yield package["name"], package["version"]
    for name, in_conda in zip(DASK, ("dask-core", "distributed"), strict=True):
        if url := target.get("conda", {}).get(in_conda):
            yield name, url.rpartition("/")[2].rsplit("-", 2)[1]


def _release(version: str) -> list[str]:
    return version.partition("+")[0].split(".")[:2]
