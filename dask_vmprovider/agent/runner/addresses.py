"""Letting a ``Client`` that has only an address connect, in a task and in the user's process.

Dask asks a security loader for the keys. The scheduler has one address for the VMs and another for
the user, and neither may lead anywhere from the other side, so the keys can carry a redirect.
"""

from __future__ import annotations

import copy
from typing import Any, Mapping, NamedTuple

import dask.config
from distributed import Security, Worker, get_worker
from distributed.comm import registry
from distributed.comm.addressing import normalize_address, parse_address
from distributed.core import rpc

OUTSIDE = "dask-vm-addresses"
"""The key of the scheduler's metadata under which cluster objects list how they reach it."""
_REDIRECT = "dask_vm_redirect"


class Redirect(NamedTuple):
    source: str
    target: str
    must_ask: bool = False
    """Whether it holds only if the scheduler at ``target`` knows ``source`` for its own."""


def redirected(security: Security, redirect: Redirect) -> Security:
    """The same keys, with which a connection to the source goes to the target."""
    if redirect.source == redirect.target:
        return security
    scheme = parse_address(redirect.source)[0]
    backend: Any = registry.get_backend(scheme)
    if not isinstance(backend, _Backend):
        registry.backends[scheme] = _Backend(backend)  # type: ignore[assignment]
    result = copy.copy(security)
    result.extra_conn_args = {**security.extra_conn_args, _REDIRECT: redirect}
    return result


def load_security(info: Mapping[str, str]) -> Security | None:
    """The security loader of a worker's process."""
    try:
        worker = get_worker()
    except ValueError:  # in a thread that a task has started, a plugin or client.run
        if not Worker._instances:
            return None
        worker = next(iter(Worker._instances))
    address, own = normalize_address(info["address"]), worker.scheduler.address
    if parse_address(address)[0] != parse_address(own)[0]:
        return None
    if address != own and dask.config.get("distributed.comm.tls.ca-file"):
        return None  # the user has given the VMs the keys of another cluster
    return redirected(worker.security, Redirect(address, own, must_ask=True))


class _Backend:
    """Dask's own, but for connections whose keys carry a redirect."""

    def __init__(self, backend: registry.Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def get_connector(self) -> _Connector:
        return _Connector(self._backend.get_connector())


class _Connector:
    def __init__(self, connector: Any) -> None:
        self._connector = connector

    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        redirect = arguments.get("extra_conn_args", {}).get(_REDIRECT)
        applies = redirect and parse_address(redirect.source)[1] == address
        if applies and (not redirect.must_ask or await _is_known(redirect, arguments)):
            address = parse_address(redirect.target)[1]
        return await self._connector.connect(address, deserialize, **arguments)


async def _is_known(redirect: Redirect, arguments: Mapping[str, Any]) -> bool:
    async with rpc(redirect.target, connection_args=arguments) as scheduler:
        return bool(await scheduler.get_metadata(keys=[OUTSIDE, redirect.source], default=False))
