"""Reaching a VM through Identity-Aware Proxy, with no public address and no gcloud."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Mapping
from typing import Literal
from urllib.parse import urlencode, urlsplit

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import NetworkError, PermissionDeniedError, VMProviderError
from dask_vmprovider.gcp import iap_stream
from dask_vmprovider.gcp.api import Api
from dask_vmprovider.gcp.auth import LOG_IN
from dask_vmprovider.gcp.iam import USE_TUNNEL, granted
from dask_vmprovider.gcp.iap_stream import Closed, Stream
from dask_vmprovider.gcp.websocket import NotUpgraded, WebSocket
from dask_vmprovider.options.proxies import Proxy
from dask_vmprovider.transport import proxies
from dask_vmprovider.transport.dialers import Dial, DialError, web_context

_VARIABLE = "DASK_VM_IAP_URL"
_SERVICE = "wss://tunnel.cloudproxy.app/v4"
_SUBPROTOCOL = "relay.tunnel.cloudproxy.app"
_NO_ANSWER, _FORBIDDEN, _NO_VM = 4003, 4033, 4047
_TRIAL_SECONDS = 10


class _RightsError(DialError):
    pass


class IdentityAwareProxy:
    def __init__(self, api: Callable[[], Api], proxy: Proxy | Literal[False] | None) -> None:
        self._api = api
        self._url = (os.environ.get(_VARIABLE) or _SERVICE).rstrip("/")
        parts = urlsplit(self._url)
        self._host, self._port = parts.hostname or "", parts.port or proxies.HTTPS
        self._dialer = proxies.dialer_to(self._host, self._port, proxy)
        self._context = web_context()

    def open(self, zone: str, instance: str, port: int, timeout: float) -> socket.socket:
        def reconnect(query: Mapping[str, object], renew: bool) -> WebSocket:
            return self._upgrade("reconnect", {**query, "zone": zone}, renew, _TRIAL_SECONDS)

        stream = Stream(*self._connect(zone, instance, port, timeout), reconnect)
        try:
            in_thread(stream.run)
        except RuntimeError as error:
            stream.close()
            raise DialError("Python is exiting.") from error
        stream.socket.settimeout(timeout)
        return stream.socket

    def check(self, zone: str, port: int) -> str:
        """Asks for a VM that does not exist, which IAP may call either missing or forbidden."""
        try:
            self._connect(zone, "dask-vm-trial", port, _TRIAL_SECONDS)[0].close()
        except _RightsError as error:
            if self._lacks_permission():
                cause = f"The credentials lack {USE_TUNNEL} in project {self._api().project}."
                raise PermissionDeniedError(cause, error.remedy) from error
        except DialError as error:
            if error.remedy:
                raise NetworkError(error.cause, error.remedy) from error
        return ""

    def _lacks_permission(self) -> bool:
        api = self._api()
        with contextlib.suppress(VMProviderError):
            return not granted(api, api.project, {USE_TUNNEL})
        return False

    def _connect(
        self, zone: str, instance: str, port: int, timeout: float, renew: bool = False
    ) -> tuple[WebSocket, str]:
        query = {"project": self._api().project, "zone": zone, "instance": instance}
        query |= {"interface": "nic0", "port": str(port)}
        try:
            channel = self._upgrade("connect", query, renew, timeout)
            return channel, iap_stream.session_id(channel, timeout)
        except Closed as closed:
            if closed.code == iap_stream.LOG_IN_AGAIN and not renew:
                return self._connect(zone, instance, port, timeout, renew=True)
            raise self._refusal(closed, instance, port) from closed
        except DialError:
            raise
        except OSError as error:
            raise DialError(
                f"IAP got no answer from {instance} on port {port} ({error})."
            ) from error

    def _upgrade(
        self, verb: str, query: Mapping[str, object], renew: bool, timeout: float
    ) -> WebSocket:
        try:
            token = self._api().token(renew)
        except VMProviderError as error:
            raise DialError(error.cause, error.remedy or LOG_IN) from error
        headers = {"Origin": "bot:iap-tunneler", "Authorization": f"Bearer {token}"}
        url = f"{self._url}/{verb}?{urlencode({**query, 'newWebsocket': True})}"
        remedy = f"Let this computer reach {self._host} on port {self._port}, with WebSockets."
        try:
            outer = self._dialer.connect(Dial(self._host, self._port, self._context, timeout))
            return WebSocket(outer, url, _SUBPROTOCOL, headers, timeout)
        except NotUpgraded as error:
            if error.status == 401:
                raise Closed(iap_stream.LOG_IN_AGAIN, "HTTP 401") from error
            cause = f"IAP, or a proxy before it, answered the WebSocket with HTTP {error.status}."
            raise DialError(cause, f"{remedy} {self._grant()}") from error
        except DialError as error:
            cause = f"IAP cannot be reached. {error.cause}"
            raise DialError(cause, error.remedy or remedy, error.is_final) from error
        except OSError as error:
            raise DialError(f"IAP cannot be reached at {self._host}: {error}.", remedy) from error

    def _refusal(self, closed: Closed, instance: str, port: int) -> DialError:
        if closed.code == _FORBIDDEN:  # also for a while after a VM is made, so it is not final
            cause = f"IAP does not let these credentials through to {instance} ({closed})."
            return _RightsError(cause, self._grant())
        if closed.code == iap_stream.LOG_IN_AGAIN:
            return DialError(f"IAP does not accept the login ({closed}).", LOG_IN, is_final=True)
        if closed.code == _NO_VM:
            return DialError(f"IAP finds no running VM {instance} ({closed}).")
        if closed.code == _NO_ANSWER:
            return DialError(f"IAP got no answer from {instance} on port {port} ({closed}).")
        return DialError(f"IAP closed the tunnel to {instance} ({closed}).")

    def _grant(self) -> str:
        project = self._api().project
        return (
            f"Run `gcloud services enable iap.googleapis.com --project {project}`, and have "
            "roles/iap.tunnelResourceAccessor granted on the project, for every port."
        )
