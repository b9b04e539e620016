"""Dialling through an HTTP or a SOCKS proxy."""

from __future__ import annotations

import base64
import contextlib
import http.client
import math
import socket
import time
from http import HTTPStatus
from typing import Literal

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent.relay import relay
from dask_vmprovider.agent.wire import keep_alive
from dask_vmprovider.options import proxies
from dask_vmprovider.options.proxies import Proxy
from dask_vmprovider.transport.dialers import (
    TRIAL_HOST,
    Dial,
    Dialer,
    DialError,
    DirectOr,
    inspected,
    web_context,
)

HTTPS = 443
_TRIAL_SECONDS = 3
_LOGIN_PAUSE = 60
"""A wrong password that is tried every second gets a company's account locked."""
_SOCKS_FORBIDDEN = 2


class _PolicyError(DialError):
    pass


def dialer_to(host: str, port: int, proxy: Proxy | Literal[False] | None) -> Dialer:
    """With None for the proxy, by the usual variables."""
    if proxy:
        return ProxyDialer(proxy)
    if (
        proxy is None
        and (found := proxies.from_variables())
        and not proxies.is_excepted(host, port)
    ):
        return DirectOr(ProxyDialer(found))
    return Dialer()


class ProxyDialer(Dialer):
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._refused_login: DialError | None = None
        self._refused_at = -math.inf

    def check(self, port: int) -> str:
        trial = Dial(TRIAL_HOST, port, None, _TRIAL_SECONDS)
        try:
            self._connect(trial).close()
        except _PolicyError as refusal:
            if port != HTTPS and not self._forbids(Dial(TRIAL_HOST, HTTPS, None, _TRIAL_SECONDS)):
                cause = f"The proxy {self._proxy} allows port {HTTPS}, and not port {port}."
                raise DialError(cause, refusal.remedy, is_final=True) from None
            return (
                f"The proxy {self._proxy} refused a trial connection to a bare address. It will "
                "refuse the cluster too, unless it allows the cloud's addresses."
            )
        except DialError as error:
            if error.remedy:
                raise
            return ""
        if issuer := self.foreign_issuer(trial):
            return f"{inspected(trial, issuer).cause} The cluster's addresses must be exempt."
        return ""

    def _forbids(self, dial: Dial) -> bool:
        try:
            self._connect(dial).close()
        except DialError as error:
            return isinstance(error, _PolicyError)
        return False

    def _connect(self, dial: Dial) -> socket.socket:
        if self._refused_login and time.monotonic() - self._refused_at < _LOGIN_PAUSE:
            raise self._refused_login.with_traceback(None)
        is_socks = self._proxy.scheme.startswith("socks")
        return dial.secure(self._by_socks(dial) if is_socks else self._by_connect(dial))

    def _by_connect(self, dial: Dial) -> socket.socket:
        proxy = self._proxy
        lines = [f"CONNECT {dial} HTTP/1.1", f"Host: {dial}", "User-Agent: dask-vmprovider"]
        if proxy.user:
            login = base64.b64encode(f"{proxy.user}:{proxy.password}".encode()).decode()
            lines.append(f"Proxy-Authorization: Basic {login}")
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(self._reach_proxy(dial.timeout))
            try:
                raw.sendall("\r\n".join([*lines, "", ""]).encode())
                # It may read ahead, which does no harm: in TLS the client speaks first.
                with http.client.HTTPResponse(raw, method="CONNECT") as reply:
                    reply.begin()
            except OSError as error:
                raise self._no_answer(dial, str(error)) from error
            except http.client.HTTPException as error:
                cause = f"What listens at {proxy} is no HTTP proxy."
                raise DialError(cause, "Check the URL's scheme and port.", True) from error
            if reply.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                offers = reply.headers.get_all("Proxy-Authenticate", ["Basic"])
                raise self._login_error([each.partition(" ")[0] for each in offers])
            if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise self._no_answer(dial, f"HTTP {reply.status}")
            if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise self._policy_error(dial, f"HTTP {reply.status}")
            stack.pop_all()
        return raw

    def _reach_proxy(self, timeout: float) -> socket.socket:
        proxy = self._proxy
        context = web_context() if proxy.scheme == "https" else None
        try:
            outer = Dialer().connect(Dial(proxy.host, proxy.port, context, timeout))
        except OSError as error:
            raise self._unreachable(error) from error
        if context is None:
            return outer
        ours, theirs = socket.socketpair()  # ssl cannot wrap a TLS socket

        def carry() -> None:
            with theirs, outer:
                relay(theirs, outer)

        in_thread(carry)
        ours.settimeout(timeout)
        return ours

    def _by_socks(self, dial: Dial) -> socket.socket:
        import python_socks
        from python_socks.sync import Proxy as Socks

        proxy = self._proxy
        kind = python_socks.ProxyType[proxy.scheme[:6].upper()]
        resolves = proxy.scheme != "socks4"
        socks = Socks(kind, proxy.host, proxy.port, proxy.user, proxy.password, resolves)
        try:
            raw = socks.connect(dial.host, dial.port, dial.timeout)
        except python_socks.ProxyConnectionError as error:
            raise self._unreachable(error.__cause__) from error
        except UnicodeError:  # which quotes the password
            cause = "A SOCKS proxy's login must be ASCII."
            raise DialError(cause, "Use another login, or an HTTP proxy.", True) from None
        except (python_socks.ProxyError, OSError) as error:
            if "authentication" in str(error):
                raise self._login_error(["Basic"]) from error
            if "SOCKS version" in str(error):
                cause = f"What listens at {proxy} is no SOCKS proxy."
                raise DialError(cause, "Check the URL's scheme and port.", True) from error
            if getattr(error, "error_code", None) == _SOCKS_FORBIDDEN:
                raise self._policy_error(dial, str(error)) from error
            raise self._no_answer(dial, str(error)) from error
        keep_alive(raw)
        return raw

    def _unreachable(self, error: BaseException | None) -> DialError:
        return DialError(
            f"The proxy {self._proxy} cannot be reached: {str(error).rstrip('.')}.",
            getattr(error, "remedy", "") or "Check its address, and this computer's connection.",
        )

    def _no_answer(self, dial: Dial, said: str) -> DialError:
        return DialError(f"The proxy {self._proxy} got no answer from {dial} ({said}).")

    def _login_error(self, schemes: list[str]) -> DialError:
        proxy = self._proxy
        remedy = f"Write it in the URL, as in {proxy.scheme}://USER:PASSWORD@{proxy}."
        cause = f"The proxy {proxy} {'refused the login' if proxy.user else 'wants a login'}."
        if "basic" not in map(str.lower, schemes):
            cause = f"The proxy {proxy} takes only a login by {' or '.join(schemes)}."
            remedy = (
                "Run a local relay that speaks it, such as px or cntlm, and name that as proxy."
            )
        self._refused_login, self._refused_at = DialError(cause, remedy, True), time.monotonic()
        return self._refused_login

    def _policy_error(self, dial: Dial, said: str) -> DialError:
        remedy = "Ask for the cloud's addresses to be allowed, or use proxy_command."
        if dial.port != HTTPS:
            remedy = f"Most allow only HTTPS: start with hub_port={HTTPS}, and open that port."
        cause = f"The policy of the proxy {self._proxy} forbids a connection to {dial} ({said})."
        return _PolicyError(cause, remedy, is_final=True)
