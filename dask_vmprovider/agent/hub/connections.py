"""The hub's TLS connections, all served by one thread for as long as they need not wait.

With a thread for each of 1,000 VMs, a third of the time would go into switching between them. So a
conversation is a generator, which yields what it needs next: its socket, or a thread of its own.
"""

from __future__ import annotations

import collections
import contextlib
import selectors
import socket
import ssl
import threading
import time
import traceback
from typing import Any, Callable, Generator, Iterable

HANDSHAKE_SECONDS = 10
STALL_SECONDS = 60
MOST_STRANGERS = 1024
"""Connections that have not shown a certificate yet. The oldest makes room for the newest."""
READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
THREAD = 0
"""Yield this before anything that may block. The next ``READ`` gives the thread back."""
Steps = Generator[int, None, Any]
_RECORD = 1 << 14
_ACCEPTS_A_TURN = 64


class Peer:
    def __init__(self, connection: ssl.SSLSocket, address: str) -> None:
        self.socket = connection
        self.address = address
        self.role = ""
        """The name in its certificate."""
        self.buffer = bytearray()
        self.deadline = time.monotonic() + HANDSHAKE_SECONDS

    def shake_hands(self) -> Steps:
        yield from _when_ready(self.socket.do_handshake)
        certificate: Any = self.socket.getpeercert()
        self.role = certificate["subject"][0][0][1]

    def idle(self) -> Steps:
        if not (self.buffer or self.socket.pending()):
            yield READ

    def receive(self) -> Steps:
        """Add to the buffer, and return false at the end of the stream."""
        more = yield from _when_ready(self.socket.read, _RECORD)
        self.buffer += more
        return bool(more)

    def fill(self, size: int) -> Steps:
        """Return whether that many bytes have come."""
        while len(self.buffer) < size and (yield from self.receive()):
            continue
        return len(self.buffer) >= size

    def read(self, size: int) -> bytes:
        """Only in a thread, or after ``fill``."""
        while len(self.buffer) < size and (more := self.socket.read(_RECORD)):
            self.buffer += more
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def send(self, chunks: Iterable[bytes]) -> Steps:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                try:
                    rest = rest[self.socket.write(rest) :]
                except ssl.SSLWantWriteError:
                    yield WRITE
                except ssl.SSLWantReadError:
                    yield READ


def _when_ready(call: Callable[..., Any], *arguments: Any) -> Steps:
    while True:
        try:
            return call(*arguments)
        except ssl.SSLWantReadError:
            yield READ
        except ssl.SSLWantWriteError:
            yield WRITE


class Connections:
    def __init__(
        self, listener: socket.socket, context: ssl.SSLContext, converse: Callable[[Peer], Steps]
    ) -> None:
        self._listener = listener
        self._context = context
        self._converse = converse
        self._selector = selectors.DefaultSelector()
        self._waiting: dict[Peer, selectors.SelectorKey] = {}
        self._strangers: dict[Peer, None] = {}
        self._returned: collections.deque[tuple[Peer, Steps, int]] = collections.deque()
        self._woken, self._wake = socket.socketpair()
        for each in (listener, self._woken, self._wake):
            each.setblocking(False)
        self._selector.register(listener, READ)
        self._selector.register(self._woken, READ)

    def serve_forever(self) -> None:
        last_sweep = time.monotonic()
        while True:
            # Taken first, so that a slow turn counts against no peer.
            now = time.monotonic()
            for key, _ in self._selector.select(1):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj is self._woken:
                    self._take_back()
                elif key.data[0] in self._waiting:  # or else it has just made room
                    self._resume(*key.data)
            if now - last_sweep > 1:
                last_sweep = now
                for peer in [each for each in self._waiting if each.deadline < now]:
                    self._close(peer)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                raw, address = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # out of files, for now
                time.sleep(0.05)
                return
            with contextlib.suppress(OSError), raw:
                raw.setblocking(False)
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                wrap = self._context.wrap_socket
                peer = Peer(wrap(raw, server_side=True, do_handshake_on_connect=False), address[0])
                self._strangers[peer] = None
                self._resume(peer, self._greet(peer))
            if len(self._strangers) > MOST_STRANGERS:
                self._close(next(iter(self._strangers)))

    def _greet(self, peer: Peer) -> Steps:
        yield from peer.shake_hands()
        del self._strangers[peer]
        yield from self._converse(peer)

    def _resume(self, peer: Peer, steps: Steps) -> None:
        self._grant(peer, steps, _next_need(steps))

    def _grant(self, peer: Peer, steps: Steps, need: int | None) -> None:
        try:
            if need is None:
                self._close(peer)
            elif need == THREAD:
                self._forget(peer)
                threading.Thread(target=self._run_apart, args=(peer, steps), daemon=True).start()
            else:
                self._await(peer, steps, need)
        except (OSError, RuntimeError):  # out of memory or threads, for now
            self._close(peer)

    def _await(self, peer: Peer, steps: Steps, event: int) -> None:
        if peer.role:
            peer.deadline = time.monotonic() + STALL_SECONDS
        key = self._waiting.get(peer)
        if key is None or key.events != event:
            watch = self._selector.modify if key else self._selector.register
            self._waiting[peer] = watch(peer.socket, event, (peer, steps))

    def _run_apart(self, peer: Peer, steps: Steps) -> None:
        peer.socket.settimeout(STALL_SECONDS)
        while (need := _next_need(steps)) == THREAD:
            continue
        if need is None:
            peer.socket.close()
            return
        peer.socket.setblocking(False)
        self._returned.append((peer, steps, need))
        with contextlib.suppress(BlockingIOError):  # it has been woken enough
            self._wake.send(b".")

    def _take_back(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(_RECORD)
        while self._returned:
            self._grant(*self._returned.popleft())

    def _forget(self, peer: Peer) -> None:
        self._strangers.pop(peer, None)
        if self._waiting.pop(peer, None):
            with contextlib.suppress(KeyError):  # a failed modify() unregisters
                self._selector.unregister(peer.socket)

    def _close(self, peer: Peer) -> None:
        self._forget(peer)
        with contextlib.suppress(OSError):
            peer.socket.close()


def _next_need(steps: Steps) -> int | None:
    """None once the conversation is over. No fault in one may end the others."""
    try:
        return next(steps, None)
    except OSError:
        return None
    except Exception:
        traceback.print_exc()
        return None
