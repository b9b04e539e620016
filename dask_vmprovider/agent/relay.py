"""Copying bytes both ways between two sockets."""

from __future__ import annotations

import contextlib
import math
import selectors
import socket
import ssl
import struct
import time

HEARTBEAT_SECONDS = 10
_BUFFER = 1 << 18
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LENGTH = struct.Struct(">I")
_LAST_FRAME = 0xFFFFFFFF


class _Flow:
    """One direction."""

    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self.source, self.sink = source, sink
        self.owed = memoryview(b"")
        self.has_ended = False
        self._buffer = memoryview(bytearray(_BUFFER))

    def move(self) -> bool:
        """Whether anything came or went."""
        moved = False
        if not (self.owed or self.has_ended):
            size = self._fill()
            if size is not None:
                self.owed, moved = self.convert(self._buffer[:size]), True
        with contextlib.suppress(*_NOT_YET):
            while self.owed:
                self.owed, moved = self.owed[self.sink.send(self.owed) :], True
        return moved

    def convert(self, data: memoryview) -> memoryview:
        """What the sink is owed for this. No data is the source's end."""
        self.has_ended = not data
        return data

    def _fill(self) -> int | None:
        size = 0
        try:
            # A TLS socket gives one record at a time.
            while size < _BUFFER and (count := self.source.recv_into(self._buffer[size:])):
                size += count
        except _NOT_YET:
            return size or None
        except ConnectionResetError:  # what came before it still counts
            pass
        return size


class _Framing(_Flow):
    """A frame is a length and that many bytes. An empty one is a heartbeat."""

    _last_sent = -math.inf

    def move(self) -> bool:
        if super().move():
            self._last_sent = time.monotonic()
            return True
        if not self.owed and time.monotonic() - self._last_sent > HEARTBEAT_SECONDS:
            self.owed = memoryview(_LENGTH.pack(0))
        return False

    def convert(self, data: memoryview) -> memoryview:
        self.has_ended = not data
        return memoryview(_LENGTH.pack(len(data) or _LAST_FRAME) + data)


class _Unframing(_Flow):
    _head = b""
    _left = 0

    def convert(self, data: memoryview) -> memoryview:
        if not data:
            raise ConnectionResetError("the pipe was cut")
        parts = []
        while data and not self.has_ended:
            part = data[: self._left or _LENGTH.size - len(self._head)]
            data = data[len(part) :]
            if self._left:
                parts.append(part)
                self._left -= len(part)
                continue
            self._head += part
            if len(self._head) == _LENGTH.size:
                (self._left,), self._head = _LENGTH.unpack(self._head), b""
                self.has_ended = self._left == _LAST_FRAME
        return memoryview(b"".join(parts))


def relay(one: socket.socket, other: socket.socket) -> None:
    """Return when either side closes. One thread does it all, as a TLS socket demands."""
    flows = _nonblocking(_Flow(one, other), _Flow(other, one))
    with contextlib.suppress(OSError, ValueError):
        while not any(flow.has_ended for flow in flows):
            if not sum(flow.move() for flow in flows):
                _wait(flows)


def relay_framed(plain: socket.socket, pipe: socket.socket, patience: float = math.inf) -> bool:
    """The same with heartbeats on the pipe, since TCP's own probes stop at a proxy.

    False if the pipe was cut, or silent for ``patience`` seconds.
    """
    out, back = flows = _nonblocking(_Framing(plain, pipe), _Unframing(pipe, plain))
    silence = 0.0
    with contextlib.suppress(OSError, ValueError):
        # After our last frame the other side closes. Closing first could lose what it has not read.
        while (back.owed or not back.has_ended) and silence < patience:
            has_sent, has_heard = out.move(), back.move()
            if has_heard or back.owed:
                silence = 0
            if not (has_sent or has_heard):
                silence += _wait(flows)
    return back.has_ended or (out.has_ended and not out.owed)


def _nonblocking(*flows: _Flow) -> tuple[_Flow, ...]:
    for flow in flows:
        flow.source.setblocking(False)
    return flows


def _wait(flows: tuple[_Flow, ...]) -> float:
    """The seconds that it took, leaving out any for which this process was stopped."""
    events: dict[socket.socket, int] = {}
    for flow in flows:
        if flow.owed:
            events[flow.sink] = events.get(flow.sink, 0) | selectors.EVENT_WRITE
        elif not flow.has_ended:
            events[flow.source] = events.get(flow.source, 0) | selectors.EVENT_READ
    began = time.monotonic()
    with selectors.DefaultSelector() as selector:
        for end, wanted in events.items():
            selector.register(end, wanted)
        selector.select(1)
    return min(time.monotonic() - began, 1)
