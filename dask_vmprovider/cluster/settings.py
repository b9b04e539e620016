"""The settings of Dask's that a cluster object reads: adaptive scaling and the dashboard's link."""

from __future__ import annotations

import os
from typing import Any

import dask.config

from dask_vmprovider.options.cluster import Options
from dask_vmprovider.session import notices

_LINK = "distributed.dashboard.link"


def chosen(key: str, options: Options) -> Any:
    """The user's value, from ``dask_config`` or else from Dask's configuration, or None.

    Dask's own default counts as none, since it is meant for workers that start in a second.
    """
    for name, value in reversed(list(options.dask_config.items())):
        entry: dict[str, Any] = {}
        dask.config.set({name: value}, config=entry)
        if (given := dask.config.get(key, None, config=entry)) is not None:
            return given
    default = dask.config.get(key, None, config=dask.config.merge(*dask.config.defaults))
    configured = dask.config.get(key, None)
    return None if configured == default else configured


def dashboard_link(port: int, options: Options) -> str:
    """The link to a tunnel on this computer's loopback, in the form that the user has set."""
    # Dask's own function would say https if this computer's schedulers have a certificate.
    fields = {**os.environ, "scheme": "http", "host": "127.0.0.1", "port": port}
    if template := chosen(_LINK, options):
        try:
            return str(template).format(**fields)
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            notices.warn(
                f"Dask's setting {_LINK} cannot be filled in ({error!r}), so the plain link is "
                "given. It may use {scheme}, {host}, {port} and environment variables that are set."
            )
    return f"http://127.0.0.1:{port}/status"
