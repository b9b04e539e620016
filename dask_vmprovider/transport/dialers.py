"""The one way in which this computer opens a connection, whatever lies between it and the host."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import ssl
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Tunnels
from dask_vmprovider.agent.wire import keep_alive
from dask_vmprovider.model import VM

TRIAL_HOST = "192.0.2.1"
"""Reserved for examples, so a trial connection to it reaches nobody."""
_HEAD_START = 1.0
_TRUST_VARIABLES = ("SSL_CERT_FILE", "HTTPLIB2_CA_CERTS", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")


class DialError(ConnectionError):
    """Says which leg of a route failed. With no remedy it was the last: the host did not answer."""

    def __init__(self, cause: str, remedy: str = "", is_final: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.is_final = is_final
        """Whether waiting will not help."""


@dataclass(frozen=True)
class Dial:
    """A connection that is wanted."""

    host: str
    port: int
    context: ssl.SSLContext | None
    timeout: float
    vm: VM | None = None
    direct_timeout: float | None = None
    """A shorter one for a direct connection, which is either made at once or dropped."""

    def secure(self, raw: socket.socket) -> socket.socket:
        if self.context is None:
            return raw
        with raw:
            return self.context.wrap_socket(raw, server_hostname=self.host)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Dialer:
    """Connects directly. Subclasses go another way, and TLS stays end to end."""

    patience = 35.0
    """Seconds of silence after which a connection is taken for dead."""

    @property
    def is_direct(self) -> bool:
        return type(self) is Dialer

    def connect(self, dial: Dial) -> socket.socket:
        """Every failure is an ``OSError``."""
        try:
            return self._connect(dial)
        except ssl.SSLCertVerificationError as error:
            issuer = self.foreign_issuer(dial)
            if issuer is None:
                raise
            raise inspected(dial, issuer) from error

    def check(self, port: int) -> str:
        """Try the route with no VM. Raises what is sure to fail, and returns what may."""
        return ""

    def foreign_issuer(self, dial: Dial) -> str | None:
        """Who has signed the certificate that comes back, if the dial does not know them."""
        from cryptography import x509

        careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
        with (
            contextlib.suppress(OSError, ValueError),
            self._connect(dataclasses.replace(dial, context=careless)) as peer,
        ):
            assert isinstance(peer, ssl.SSLSocket)
            issuer = x509.load_der_x509_certificate(peer.getpeercert(True) or b"").issuer
            known = dial.context.get_ca_certs(binary_form=True) if dial.context else []
            if not any(issuer.public_bytes() in each for each in known):
                return issuer.rfc4514_string()[:200]
        return None

    def _connect(self, dial: Dial) -> socket.socket:
        raw = socket.create_connection((dial.host, dial.port), dial.direct_timeout or dial.timeout)
        keep_alive(raw)
        raw.settimeout(dial.timeout)
        return dial.secure(raw)


class CloudTunnel(Dialer):
    def __init__(self, provider: Tunnels) -> None:
        self._provider = provider
        self.patience += provider.tunnel_resume_seconds

    def check(self, port: int) -> str:
        return self._provider.check_tunnel(port)

    def _connect(self, dial: Dial) -> socket.socket:
        assert dial.vm
        return dial.secure(self._provider.open_tunnel(dial.vm, dial.port, dial.timeout))


class DirectOr(Dialer):
    """Takes whichever route works, the direct one if both do, and keeps to it until it fails.

    Only a finished TLS handshake counts, since a proxy that inspects TLS accepts any address.
    """

    def __init__(self, other: Dialer) -> None:
        self.routes = Dialer(), other
        self._working: Dialer | None = None
        self._is_direct = True

    @property
    def is_direct(self) -> bool:
        return self._is_direct

    def check(self, port: int) -> str:
        try:
            return self.routes[1].check(port)
        except DialError as error:
            return f"{error.cause} So only a direct connection can work. {error.remedy}"

    def connect(self, dial: Dial) -> socket.socket:
        if route := self._working:
            try:
                return route.connect(dial)
            except OSError:
                self._working = None
                raise
        try:
            return self._race(dial)
        except RuntimeError:  # Python is exiting, and starts no more threads
            return self.routes[1].connect(dial)

    def _race(self, dial: Dial) -> socket.socket:
        direct, other = self.routes
        tries = {in_thread(direct.connect, dial): direct}
        if not any(map(_has_worked, wait(tries, _HEAD_START).done)):
            tries[in_thread(other.connect, dial)] = other
        while not (winner := next(filter(_has_worked, tries), None)):
            if not (running := [each for each in tries if not each.done()]):
                if not any(map(_has_worked, tries)):
                    raise _neither(dial, *(each.exception() for each in tries))
                continue
            wait(running, return_when=FIRST_COMPLETED)
        for loser in tries.keys() - {winner}:
            loser.add_done_callback(_discard)
        self._working, self._is_direct = tries[winner], tries[winner] is direct
        return winner.result()


def _has_worked(attempt: Future[socket.socket]) -> bool:
    return attempt.done() and not attempt.exception()


def _discard(attempt: Future[socket.socket]) -> None:
    if _has_worked(attempt):
        attempt.result().close()


def _neither(dial: Dial, direct: BaseException | None, other: BaseException | None) -> DialError:
    cause = f"Connecting to {dial} directly gave: {str(direct).rstrip('.')}. {other}"
    # A VM that is booting fails directly too, so only for a web host does the proxy's word decide.
    is_final = getattr(other, "is_final", False) and dial.vm is None
    return DialError(cause, getattr(other, "remedy", ""), is_final)


def inspected(dial: Dial, issuer: str) -> DialError:
    cause = (
        f"Something between this computer and {dial} inspects TLS: its certificate was issued by "
        f"{issuer!r}."
    )
    if dial.context and dial.context.check_hostname:
        remedy = "If that is your company, name its CA bundle in SSL_CERT_FILE."
    else:
        remedy = (
            "Trusting it cannot help, since the cluster demands its own certificates both ways. "
            "Have the VMs' addresses exempted, or go through proxy_command or the cloud's tunnel."
        )
    return DialError(cause, remedy, is_final=True)


def web_context() -> ssl.SSLContext:
    """Trusts the system's authorities, and those that the user has named for any cloud's SDK."""
    import certifi

    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which many a company's authority fails
    for path in {certifi.where(), *filter(None, map(os.environ.get, _TRUST_VARIABLES))}:
        with contextlib.suppress(OSError):
            context.load_verify_locations(path)
    return context
