"""Turns the client's environment, or the one that the options describe, into a plan for the VMs.

``agent.install`` carries the plan out. The modules that make it are imported on first use.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dask_vmprovider.environment.model import Environment as Environment

if TYPE_CHECKING:
    from dask_vmprovider.model import Architecture
    from dask_vmprovider.options.environment import EnvironmentOptions


def resolve(
    options: EnvironmentOptions,
    architectures: Collection[Architecture] | None,
    folder: Path,
    script: Path | None = None,
    cwd: Path | None = None,
    earlier: Environment | None = None,
) -> Environment:
    """Plan for Linux VMs of these architectures, or with None for processes on this computer.

    Blocks, builds wheels in ``folder``, and raises PackageError for what cannot be installed.
    ``script`` is one that is to run on the VMs. With an ``earlier`` plan, no index is asked about
    requirements that are as they were.
    """
    from dask_vmprovider.environment.client import Client
    from dask_vmprovider.environment.plan import make_plan

    return make_plan(options, architectures, folder, Client.current(script, cwd), earlier)


def baking_config(
    options: EnvironmentOptions, architecture: Architecture, extra_bootstrap: Sequence[str] = ()
) -> str:
    """The cloud-config that installs the environment in an image, for ``bootstrap=False``."""
    from dask_vmprovider.environment.baking import render

    return render(options, architecture, extra_bootstrap)
