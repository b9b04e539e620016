"""HTTPS that moves on from an address that is silent, as IPv6 is on many networks.

httplib2 gives up at the first address that times out, and ignores a proxy unless PySocks is
installed. Import this late: httplib2 is slow to load.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import itertools
import socket
from typing import Any

import httplib2

from dask_vmprovider.options import proxies
from dask_vmprovider.transport.dialers import Dial, DirectOr
from dask_vmprovider.transport.proxies import ProxyDialer

ADDRESS_SECONDS = 2.0
_QUICK_TRIES = 4


@functools.cache
def _dialer(proxy: proxies.Proxy) -> DirectOr:
    """Kept, since it remembers which route works."""
    return DirectOr(ProxyDialer(proxy))


class _Connection(httplib2.HTTPSConnectionWithTimeout):  # type: ignore[misc,unused-ignore]
    working_family: int | None = None

    def connect(self) -> None:
        if self.proxy_info and self.proxy_info.isgood() and self.proxy_info.applies_to(self.host):
            super().connect()
        elif (proxy := proxies.from_variables()) and not proxies.is_excepted(self.host, self.port):
            quickly = 2 * ADDRESS_SECONDS
            dial = Dial(self.host, self.port, self._context, self.timeout, direct_timeout=quickly)
            self.sock = _dialer(proxy).connect(dial)
        else:
            self._create_connection = self._open
            http.client.HTTPSConnection.connect(self)

    def _open(self, address: tuple[str, int], timeout: float, _source: object) -> socket.socket:
        by_family: dict[int | None, list[Any]] = {_Connection.working_family: []}
        for family, *_, where in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
            by_family.setdefault(family, []).append(where[:2])
        in_turn = [each for row in itertools.zip_longest(*by_family.values()) for each in row]
        for each in [*filter(None, in_turn)][:_QUICK_TRIES]:
            with contextlib.suppress(OSError):
                opened = socket.create_connection(each, min(timeout, ADDRESS_SECONDS))
                opened.settimeout(timeout)
                _Connection.working_family = opened.family
                return opened
        # The line may only be slow.
        last = by_family.get(socket.AF_INET) or [*filter(None, in_turn)]
        return socket.create_connection(last[0], timeout)


class Http(httplib2.Http):  # type: ignore[misc,unused-ignore]
    def request(self, uri: str, *args: Any, **kwargs: Any) -> Any:
        # Only a redirect gives the type by position, as the fifth.
        if uri.startswith("https:") and len(args) < 5:
            kwargs["connection_type"] = _Connection
        return super().request(uri, *args, **kwargs)
