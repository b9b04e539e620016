"""A WebSocket that never blocks, so that one thread can carry both directions over TLS."""

from __future__ import annotations

import collections
import contextlib
import logging
import selectors
import socket
import ssl
import time
from collections.abc import Mapping

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_READS = 16
_QUIET = logging.Logger(__name__, logging.CRITICAL)
"""At the debug level the library logs each header, the token too."""


class NotUpgraded(ConnectionError):
    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


class Closed(ConnectionError):
    """The server has sent a close frame."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"{code}: {reason[:200]}" if reason else str(code))
        self.code = code


class WebSocket:
    """Every failure is an ``OSError``."""

    def __init__(
        self, outer: socket.socket, url: str, kind: str, headers: Mapping[str, str], timeout: float
    ) -> None:
        self.socket = outer
        self.messages: collections.deque[bytes] = collections.deque()
        self.unsent = bytearray()
        self._parts: list[bytes] = []
        self._status: int | None = None
        self._has_ended = False
        protocol = ClientProtocol(parse_uri(url), subprotocols=[Subprotocol(kind)], logger=_QUIET)
        self._protocol = protocol
        request = protocol.connect()
        request.headers.update({**headers, "User-Agent": "dask-vmprovider"})
        protocol.send_request(request)
        outer.setblocking(False)
        deadline = time.monotonic() + timeout
        try:
            while not (self._status or protocol.handshake_exc):
                self._step(deadline)
            if protocol.handshake_exc:
                raise (
                    NotUpgraded(self._status) if self._status else ConnectionError("no reply came")
                )
        except OSError:
            outer.close()
            raise

    def next_message(self, timeout: float) -> bytes:
        """This one blocks."""
        deadline = time.monotonic() + timeout
        while not self.messages:
            self._step(deadline)
        return self.messages.popleft()

    def send(self, message: bytes) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_binary(message)
            self._collect()

    def ping(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_ping(b"")

    def write(self) -> bool:
        """Whether anything went."""
        self._collect()
        before = len(self.unsent)
        with contextlib.suppress(*_NOT_YET):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        return len(self.unsent) < before

    def read(self) -> bool:
        """Whether anything came. The end is raised once ``messages`` has been emptied."""
        protocol, has_read = self._protocol, False
        if (close := protocol.close_rcvd) or self._has_ended or protocol.parser_exc:
            if self.messages:
                return False
            raise Closed(close.code, close.reason) if close else ConnectionResetError("it dropped")
        try:
            for _ in range(_READS):
                data = self.socket.recv(1 << 16)
                has_read = True
                if not data:
                    self._has_ended = True
                    protocol.receive_eof()
                    break
                protocol.receive_data(data)
        except _NOT_YET:
            pass
        except OSError:  # a close frame may have come just before
            has_read = self._has_ended = True
        for event in protocol.events_received():
            if not isinstance(event, Frame):
                self._status = event.status_code  # type: ignore[union-attr]
            elif event.opcode in (Opcode.BINARY, Opcode.CONT):
                self._parts.append(bytes(event.data))
                if event.fin:
                    self.messages.append(b"".join(self._parts))
                    self._parts = []
        return has_read

    def close(self) -> None:
        """End the session. Closing only ``socket`` leaves it to be resumed."""
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(1000)
        with contextlib.suppress(OSError), self.socket:
            self.write()

    def _collect(self) -> None:
        for data in self._protocol.data_to_send():
            self.unsent += data

    def _step(self, deadline: float) -> None:
        if self.read() or self.write():
            return
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            selector.select(0.05 if self.unsent else min(deadline - time.monotonic(), 1))
