"""A small HTTP and SOCKS proxy that reaches only loopback."""

import base64
import contextlib
import http.client
import socket
import struct
from urllib.parse import quote, urlsplit

from tests.clouds import nat

USER, PASSWORD = "jo", "hunter2-p@ss:é/"
ASCII_PASSWORD = "hunter2-p@ss"


class Proxy:
    def __init__(self, scheme="http", password=PASSWORD, tls=None, address="127.0.0.1"):
        self.scheme, self.password = scheme, password
        self.offers = "Basic"
        self.allows = lambda host, port: True
        self.inspects = None
        """The TLS context with which it answers in the host's place."""
        self.targets = []
        self.refused_logins = 0
        self._tls = tls
        self._connections, self._orphans = set(), []
        self._listener = socket.create_server((address, 0))
        self.address = f"{address}:{self._listener.getsockname()[1]}"
        self.url = self.url_with(password)
        nat.spawn(self._accept)

    def url_with(self, password):
        return f"{self.scheme}://{USER}:{quote(password, safe='')}@{self.address}"

    def cut(self, only_clients=False):
        """With ``only_clients`` the far ends hear nothing, as when a laptop changes its network."""
        for client, far in list(self._connections):
            if only_clients:
                self._orphans.append(far.dup())
                far.shutdown = lambda how: None
            nat.close_all([client] if only_clients else [client, far])

    def close(self):
        self.cut()
        nat.close_all([self._listener, *self._orphans])

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                nat.spawn(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with contextlib.suppress(OSError, ValueError, IndexError), contextlib.ExitStack() as stack:
            stack.enter_context(client)
            if self._tls:
                client = stack.enter_context(self._tls.wrap_socket(client, server_side=True))
            reader = stack.enter_context(client.makefile("rb", buffering=0))
            far = (self._socks if self.scheme == "socks5" else self._http)(client, reader)
            if far:
                self._connections.add(pair := (client, stack.enter_context(far)))
                stack.callback(self._connections.discard, pair)
                nat.join(client, far)

    def _reach(self, host, port):
        if not host.startswith("127."):
            return None
        self.targets.append((host, port))
        far = _Socket()
        far.settimeout(2)
        if far.connect_ex((host, port)):
            return far.close()
        far.settimeout(None)
        return far

    def _http(self, client, reader):
        verb, target, _ = reader.readline().decode().split()
        headers = http.client.parse_headers(reader)
        parts = urlsplit(f"//{target}" if verb == "CONNECT" else target)
        login = base64.b64encode(f"{USER}:{self.password}".encode()).decode()
        if headers["Proxy-Authorization"] != f"{self.offers} {login}":
            self.refused_logins += 1
            return client.sendall(
                f"HTTP/1.1 407 No\r\nProxy-Authenticate: {self.offers}\r\n\r\n".encode()
            )
        if not self.allows(parts.hostname, parts.port):
            return client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        far = None if self.inspects else self._reach(parts.hostname, parts.port)
        if not (far or self.inspects):
            return client.sendall(b"HTTP/1.1 503 Unavailable\r\n\r\n")
        if verb != "CONNECT":
            del headers["Proxy-Authorization"], headers["Connection"]
            lines = [f"{verb} {parts.path} HTTP/1.1", *map(": ".join, headers.items())]
            far.sendall("\r\n".join([*lines, "Connection: close", "", ""]).encode())
            return far
        # In two parts, as some real ones send it.
        client.sendall(b"HTTP/1.0 200 Connection established\r\n")
        client.sendall(b"Proxy-Agent: test\r\n\r\n")
        if self.inspects:
            with self.inspects.wrap_socket(client.dup(), server_side=True) as opened:
                opened.recv(1)
        return far

    def _socks(self, client, reader):
        if 2 not in reader.read(reader.read(2)[1]):
            return client.sendall(b"\5\xff")
        client.sendall(b"\5\2")
        user = reader.read(reader.read(2)[1])
        if (user.decode(), reader.read(reader.read(1)[0]).decode()) != (USER, self.password):
            self.refused_logins += 1
            return client.sendall(b"\1\1")
        client.sendall(b"\1\0")
        address, port = struct.unpack(">4x4sH", reader.read(10))
        host = socket.inet_ntoa(address)
        far = self._reach(host, port) if self.allows(host, port) else None
        client.sendall(
            bytes([5, 0 if far else 5 if self.allows(host, port) else 2, 0, 1, *bytes(6)])
        )
        return far


class _Socket(socket.socket):
    """Its methods can be replaced."""
