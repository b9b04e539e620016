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
import tempfile
import threading
from pathlib import Path
from typing import Any, BinaryIO, Callable, ContextManager, Iterator

from . import protocol

CHUNK = 1 << 16
VM_CURVE = "prime256v1"
"""The key exchange that has measured cheapest for the hub. The stub asks for it too."""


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


class HubConnection:
    """Thread-safe, with idle connections kept for reuse. Every failure is an OSError."""

    def __init__(self, host: str, port: int, context: ssl.SSLContext, source: str = "") -> None:
        self.host = host
        self.port = port
        self.local_address = source
        self._context = context
        self._source = source
        self._idle: list[http.client.HTTPSConnection] = []
        self._lock = threading.Lock()

    def adopt(self, idle: http.client.HTTPSConnection) -> None:
        """Use a connection that is open already."""
        idle.blocksize, self.local_address = CHUNK, idle.sock.getsockname()[0]
        with self._lock:
            self._idle.append(idle)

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

    def open_pipe(self, service: str) -> ssl.SSLSocket:
        """A connection that carries the bytes of one of the scheduler VM's closed ports."""
        raw = socket.create_connection((self.host, self.port), 10)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.ExitStack() as stack:
            pipe = stack.enter_context(self._context.wrap_socket(stack.enter_context(raw)))
            pipe.sendall(f"CONNECT {protocol.PIPE}{service} HTTP/1.1\r\n\r\n".encode())
            head = b""
            # Byte by byte, since the service may speak first.
            while not head.endswith(b"\r\n\r\n"):
                byte = pipe.recv(1)
                if not byte:
                    raise ConnectionResetError("the hub closed the pipe")
                head += byte
            status = int(head.split()[1])
            if status != 200:
                raise Refused(status, f"no pipe to the {service}")
            stack.pop_all()
        return pipe

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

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
            if isinstance(error, http.client.HTTPException):
                raise ConnectionError(f"the hub's reply was cut short: {error!r}") from error
            raise
        with self._lock:
            self._idle.append(connection)

    def _connect(self, timeout: float) -> http.client.HTTPSConnection:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        if connection and (connection.sock is None or _has_closed(connection.sock)):
            connection.close()
            connection = None
        if connection is None:
            connection = http.client.HTTPSConnection(
                self.host,
                self.port,
                timeout=min(timeout, 10),
                source_address=(self._source, 0) if self._source else None,
                context=self._context,
                blocksize=CHUNK,
            )
            try:
                connection.connect()
            except OSError:
                connection.close()
                raise
            self.local_address = connection.sock.getsockname()[0]
        connection.sock.settimeout(timeout)
        return connection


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
