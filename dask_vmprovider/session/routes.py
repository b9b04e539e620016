"""Which way this computer takes to a cluster, and trying it before there is a VM."""

from __future__ import annotations

from dask_vmprovider.abilities import Tunnels, require
from dask_vmprovider.errors import NetworkError
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.transport import proxies
from dask_vmprovider.transport.dialers import TRIAL_HOST, CloudTunnel, Dialer, DialError
from dask_vmprovider.transport.proxy_command import CommandDialer


def dialer(options: Options, provider: Provider, host: str = TRIAL_HOST) -> Dialer:
    route = options.route
    if route.command:
        return CommandDialer(route.command)
    if route.uses_cloud_tunnel:
        return CloudTunnel(require(provider, Tunnels, "A tunnel"))  # type: ignore[type-abstract]
    return proxies.dialer_to(host, options.hub_port, route.proxy)


def check(options: Options, provider: Provider) -> str:
    """Raise what is sure to fail, and return a sentence on what may."""
    if options.route.proxy is None and not (options.is_behind_proxy or options.is_indirect):
        return ""
    try:
        return dialer(options, provider).check(options.hub_port)
    except DialError as error:
        raise NetworkError(error.cause, error.remedy) from error
