"""This computer's address as the internet sees it, for ``allow_ingress_from="me"``."""

from __future__ import annotations

import http.client
import ipaddress
import os
import urllib.request

from dask_vmprovider.errors import ConfigurationError

_VARIABLE = "DASK_VM_CHECKIP_URL"
_SERVICE = "https://checkip.amazonaws.com"
_SECONDS = 10


def public_range() -> str:
    url = os.environ.get(_VARIABLE) or _SERVICE
    # Dask connects directly, so a proxy's address would be the wrong one.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=_SECONDS) as reply:
            return f"{ipaddress.IPv4Address(reply.read(64).decode().strip())}/32"
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ConfigurationError(
            f'allow_ingress_from="me" needs this computer\'s public address, and {url} did not '
            f"give it: {error}.",
            f'Write your address in its place, as in "203.0.113.7", or set {_VARIABLE} to another '
            "page that answers with it.",
        ) from error
