"""Talking to the hub: JSON and files over mutual TLS. The client uses this too."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import json
import os
import selectors
import socket
import ssl
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO, Callable, ContextManager, Iterator

from . import protocol

CHUNK = 1 << 16
VM_CURVE = "prime256v1"
"""The key exchange that has measured cheapest for the hub. The stub asks for it too."""
_LONGEST_IDLE = 30
"""A proxy may drop a connection after a minute, and tell neither end."""
_TCP_SETTINGS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 9,
}


class Refused(OSError):
    """The hub answered, and said no."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"the hub answered {status}: {reason}")
        self.status = status


def tls_context(
    ca: str, identity: str, server: bool = False, on_vm: bool = False
) -> ssl.SSLContext:
    """From PEM text. Certificates name no address; only the scheduler's is valid for a server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if server:
        context.num_tickets = 0  # nobody resumes a session
    if on_vm:
        context.set_ecdh_curve(VM_CURVE)
    context.load_verify_locations(cadata=ca)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "identity.pem")
        # Given no chain, OpenSSL builds and verifies one at every handshake.
        path.write_text(identity + ca if server else identity)
        context.load_cert_chain(path)
    return context


def keep_alive(connection: socket.socket, **more: int) -> None:
    """Have TCP probe an idle connection, so that a NAT remembers it."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {**_TCP_SETTINGS, **more}.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class HubConnection:
    """Thread-safe, with idle connections kept for reuse. Every failure is an OSError."""

    def __init__(self, host: str, port: int, context: ssl.SSLContext, source: str = "") -> None:
        self.host = host
        self.port = port
        self.local_address = source
        self._context = context
        self._source = source
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []
        self._lock = threading.Lock()

    def adopt(self, idle: http.client.HTTPSConnection) -> None:
        """Use a connection that is open already."""
        idle.blocksize, self.local_address = CHUNK, idle.sock.getsockname()[0]
        self._keep(idle)

    def call(self, path: str, message: Any = None, timeout: float = 10) -> Any:
        with self._exchange("POST", path, json.dumps(message).encode(), {}, timeout) as reply:
            return json.loads(reply.read())

    def upload(self, path: str, body: bytes | BinaryIO, size: int, timeout: float = 60) -> None:
        with self._exchange("PUT", path, body, {"Content-Length": str(size)}, timeout) as reply:
            reply.read()

    def download(self, digest: str, folder: Path) -> None:
        with self.get(protocol.BLOBS + digest) as reply:
            save_blob(reply.read, reply.length or 0, digest, folder)

    def get(self, path: str) -> ContextManager[http.client.HTTPResponse]:
        return self._exchange("GET", path, None, {}, 300)

    def close(self) -> None:
        self._drop_idle()

    def _drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection, _ in idle:
            connection.close()

    def _keep(self, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append((connection, time.time()))

    @contextlib.contextmanager
    def _exchange(
        self, method: str, path: str, body: Any, headers: dict[str, str], timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        connection = self._connect(timeout)
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            if reply.status >= 300:
                raise Refused(reply.status, reply.read(1000).decode(errors="replace"))
            yield reply
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError) and not isinstance(error, Refused):
                self._drop_idle()  # after a change of network, each would cost a timeout
            if isinstance(error, http.client.HTTPException):
                raise ConnectionError(f"the hub's reply was cut short: {error!r}") from error
            raise
        self._keep(connection)

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        with self._lock:
            connection, used = self._idle.pop() if self._idle else (None, 0.0)
        if connection and (
            connection.sock is None
            or time.time() - used > _LONGEST_IDLE
            or _has_closed(connection.sock)
        ):
            connection.close()
            connection = None
        connection = connection or self._over(self._open(min(timeout, 10)))
        connection.sock.settimeout(timeout)
        return connection

    def _over(self, opened: socket.socket) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.host, self.port, blocksize=CHUNK)
        connection.sock, connection.auto_open = opened, False
        return connection

    def _open(self, timeout: float) -> socket.socket:
        source = (self._source, 0) if self._source else None
        with socket.create_connection((self.host, self.port), timeout, source) as raw:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.local_address = raw.getsockname()[0]
            return self._context.wrap_socket(raw)


def _has_closed(idle: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


def save_blob(read: Callable[[int], bytes], size: int, digest: str, folder: Path) -> None:
    """Stream ``size`` bytes to ``folder/digest``, which appears only if the hash is right."""
    folder.mkdir(parents=True, exist_ok=True)
    handle, part = tempfile.mkstemp(dir=folder)
    try:
        seen = hashlib.sha256()
        with os.fdopen(handle, "wb") as file:
            while size:
                chunk = read(min(size, CHUNK))
                if not chunk:
                    raise ConnectionError("the file was cut short")
                seen.update(chunk)
                file.write(chunk)
                size -= len(chunk)
        if seen.hexdigest() != digest:
            raise ConnectionError("the file does not match its hash")
        os.replace(part, folder / digest)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part)


def write_atomically(path: Path, text: str) -> None:
    """Readable by its owner alone, and never seen half written, even after a loss of power."""
    handle, part = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(handle)
        os.replace(part, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part)
