"""The keys of this process's open clusters, for a ``Client`` that is given only an address.

Dask's configuration gets the name of ``load_security``, and no key.
"""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import dask.config
from distributed import Security
from distributed.comm.addressing import normalize_address

from dask_vmprovider.agent.runner.addresses import Redirect, redirected
from dask_vmprovider.errors import ConfigurationError

_SETTING = "distributed.client.security-loader"
_LOADER = f"{__name__}.load_security"


@dataclass(frozen=True, eq=False)
class Route:
    """How this process reaches one scheduler."""

    cluster_id: str
    cluster_name: str
    address: str
    private_address: str
    """What the scheduler calls itself, as in ``client.scheduler_info()``."""
    security: Security = field(repr=False)


_routes: list[Route] = []
_users_loader: str | None = None
_lock = threading.Lock()


def register(route: Route) -> None:
    global _users_loader
    with _lock:
        _routes.append(route)
        if (current := dask.config.get(_SETTING, None)) != _LOADER:
            _users_loader = current
            dask.config.set({_SETTING: _LOADER})


def unregister(route: Route) -> None:
    with _lock:
        _routes.remove(route)
        if not _routes and dask.config.get(_SETTING, None) == _LOADER:
            dask.config.set({_SETTING: _users_loader})


def load_security(info: Mapping[str, str]) -> Security | None:
    """An address that is none of our clusters' goes to the loader that the user had set."""
    address, routes = normalize_address(info["address"]), list(_routes)
    found = [route for route in routes if route.address == address]
    found = found or [route for route in routes if route.private_address == address]
    if not found:
        return pkgutil.resolve_name(_users_loader)(info) if _users_loader else None
    names = {route.cluster_id: route.cluster_name for route in found}
    if len(names) > 1:
        raise ConfigurationError(
            f"The clusters {' and '.join(sorted(names.values()))} each have the address {address} "
            "in a network of their own.",
            "Give the Client the cluster itself, or its scheduler_address.",
        )
    return redirected(found[-1].security, Redirect(address, found[-1].address))
