"""This computer's address as the internet sees it, for ``allow_ingress_from="me"``."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import os
from urllib.parse import urlsplit

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.transport.dialers import Dial, Dialer, DirectOr, web_context

_VARIABLE = "DASK_VM_CHECKIP_URL"
_SERVICE = "https://checkip.amazonaws.com"
_SECONDS = 10
_DIRECT_SECONDS = 3


def public_ranges(dialer: Dialer) -> tuple[str, ...]:
    """One for each route that the dialer may take, since a proxy has an address of its own."""
    url = os.environ.get(_VARIABLE) or _SERVICE
    routes = dialer.routes if isinstance(dialer, DirectOr) else (dialer,)
    asked = [in_thread(_ask, route, url) for route in routes]
    if found := {each.result() for each in asked if not each.exception()}:
        return tuple(sorted(found))
    raise ConfigurationError(
        f'allow_ingress_from="me" needs this computer\'s public address, and {url} did not '
        f"give it: {str(asked[-1].exception()).rstrip('.')}.",
        f'Write your address in its place, as in "203.0.113.7", or set {_VARIABLE} to another '
        "page that answers with it.",
    )


def _ask(route: Dialer, url: str) -> str:
    parts = urlsplit(url)
    context = web_context() if parts.scheme == "https" else None
    port = parts.port or (443 if context else 80)
    dial = Dial(parts.hostname or "", port, context, _SECONDS, direct_timeout=_DIRECT_SECONDS)
    with contextlib.closing(http.client.HTTPConnection(dial.host, port)) as page:
        page.sock = route.connect(dial)
        page.request("GET", parts._replace(scheme="", netloc="").geturl() or "/")
        return f"{ipaddress.IPv4Address(page.getresponse().read(64).decode().strip())}/32"
