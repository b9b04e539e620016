"""One TCP connection as IAP carries it: in frames, acknowledged, and resumed after a drop."""

from __future__ import annotations

import contextlib
import logging
import selectors
import socket
import struct
import time
from collections.abc import Callable, Mapping

from dask_vmprovider.gcp.names import IAP_RESUME_SECONDS
from dask_vmprovider.gcp.websocket import Closed as Closed
from dask_vmprovider.gcp.websocket import WebSocket
from dask_vmprovider.retry import pauses

logger = logging.getLogger(__name__)

LOG_IN_AGAIN, _SESSION_IN_USE = 4004, 4002
_CONNECTED, _RECONNECTED, _DATA, _ACK = (tag.to_bytes(2, "big") for tag in (1, 2, 4, 7))
_LENGTH, _COUNT = struct.Struct(">I"), struct.Struct(">Q")
_LARGEST_FRAME = 16384
_ACK_BYTES, _ACK_SECONDS = 2 * _LARGEST_FRAME, 2
_WINDOW = 4 << 20
"""The most that is held for either side."""
_PING_SECONDS, _SILENCE_SECONDS = 10, 20


class _BrokenProtocol(Exception):
    pass


def session_id(channel: WebSocket, timeout: float) -> str:
    return _payload(_greeting(channel, _CONNECTED, timeout)).decode(errors="replace")


def _greeting(channel: WebSocket, tag: bytes, timeout: float) -> bytes:
    try:
        while (message := channel.next_message(timeout))[:2] != tag:
            continue
    except OSError:
        channel.socket.close()
        raise
    return message


def _payload(message: bytes) -> bytes:
    return message[6 : 6 + int.from_bytes(message[2:6], "big")]


class Stream:
    """``run`` carries what is written to and read from ``socket``, until either end closes."""

    def __init__(
        self,
        channel: WebSocket,
        session: str,
        reconnect: Callable[[Mapping[str, object], bool], WebSocket],
    ) -> None:
        self.socket, self._inner = socket.socketpair()
        self._inner.setblocking(False)
        self._channel, self._session, self._reconnect = channel, session, reconnect
        self._unconfirmed = bytearray()
        """From the offset ``_confirmed`` on. What lies before ``_sent`` is on its way."""
        self._confirmed = self._sent = 0
        self._undelivered = bytearray()
        self._received = self._acknowledged = 0
        self._acknowledged_at = time.monotonic()
        self._is_abandoned = False

    def run(self) -> None:
        try:
            while True:
                try:
                    return self._carry()
                except OSError as drop:
                    is_over = isinstance(drop, Closed) and drop.code != LOG_IN_AGAIN
                    if is_over or not self._resume(renew=isinstance(drop, Closed)):
                        return self._deliver_the_rest()
        except (_BrokenProtocol, struct.error) as error:
            logger.warning("An IAP tunnel was closed, since IAP sent %s.", error)
        finally:
            self._channel.close()
            self._inner.close()
        return None

    def close(self) -> None:
        """In place of ``run``."""
        for each in (self._channel, self._inner, self.socket):
            each.close()

    def _carry(self) -> None:
        channel, silence = self._channel, 0.0
        while channel.unsent or self._has_unsent or not self._is_abandoned:
            is_listening = len(self._undelivered) < _WINDOW
            has_heard = is_listening and channel.read()
            self._take_messages()
            moved = [has_heard, self._deliver(), self._read(), self._send(), channel.write()]
            if has_heard or not is_listening:
                silence = 0
            if not any(moved):
                before, silence = silence, silence + self._wait(is_listening)
                if silence > _SILENCE_SECONDS:
                    raise TimeoutError
                if before < _PING_SECONDS <= silence:
                    channel.ping()

    @property
    def _has_unsent(self) -> bool:
        return self._sent < self._confirmed + len(self._unconfirmed)

    def _take_messages(self) -> None:
        while self._channel.messages:
            message = self._channel.messages.popleft()
            if message[:2] == _DATA:
                data = _payload(message)
                if len(data) != _LENGTH.unpack_from(message, 2)[0]:
                    raise _BrokenProtocol("a frame that is cut short")
                self._undelivered += data
                self._received += len(data)
            elif message[:2] == _ACK:
                self._confirm(_COUNT.unpack_from(message, 2)[0])

    def _confirm(self, count: int) -> None:
        if not self._confirmed <= count <= self._sent:
            raise _BrokenProtocol(f"an ack of {count}, outside {self._confirmed}..{self._sent}")
        del self._unconfirmed[: count - self._confirmed]
        self._confirmed = count

    def _send(self) -> bool:
        channel, before = self._channel, self._sent
        owed, now = self._received - self._acknowledged, time.monotonic()
        if owed > _ACK_BYTES or (owed and now - self._acknowledged_at > _ACK_SECONDS):
            channel.send(_ACK + _COUNT.pack(self._received))
            self._acknowledged, self._acknowledged_at = self._received, now
        while self._has_unsent and len(channel.unsent) < 16 * _LARGEST_FRAME:
            start = self._sent - self._confirmed
            data = self._unconfirmed[start : start + _LARGEST_FRAME]
            channel.send(_DATA + _LENGTH.pack(len(data)) + data)
            self._sent += len(data)
        return self._sent > before

    def _read(self) -> bool:
        if self._is_abandoned or len(self._unconfirmed) >= _WINDOW:
            return False
        try:
            data = self._inner.recv(1 << 18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._unconfirmed += data
        self._is_abandoned = not data
        return True

    def _deliver(self) -> bool:
        if not self._undelivered:
            return False
        try:
            del self._undelivered[: self._inner.send(self._undelivered)]
        except BlockingIOError:
            return False
        except OSError:  # reading will show that it is closed
            self._undelivered.clear()
        return True

    def _deliver_the_rest(self) -> None:
        self._inner.settimeout(_SILENCE_SECONDS)
        with contextlib.suppress(OSError):
            self._inner.sendall(self._undelivered)

    def _wait(self, is_listening: bool) -> float:
        """The seconds that it took, leaving out any for which this process was stopped."""
        takes_more = len(self._unconfirmed) < _WINDOW and not self._is_abandoned
        wishes = {
            self._channel.socket: (is_listening, self._channel.unsent),
            self._inner: (takes_more, self._undelivered),
        }
        began = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for end, (reads, owed) in wishes.items():
                if events := selectors.EVENT_READ * reads | selectors.EVENT_WRITE * bool(owed):
                    selector.register(end, events)
            selector.select(1)
        return min(time.monotonic() - began, 1)

    def _resume(self, renew: bool) -> bool:
        self._take_messages()
        self._channel.socket.close()
        deadline, pause = time.monotonic() + IAP_RESUME_SECONDS, pauses(0.2, 5)
        while time.monotonic() < deadline:
            while self._read() or self._deliver():
                continue
            if self._is_abandoned:
                break
            try:
                channel = self._reconnect({"sid": self._session, "ack": self._received}, renew)
                greeting = _greeting(channel, _RECONNECTED, _SILENCE_SECONDS)
            except OSError as error:
                logger.debug("An IAP tunnel has yet to resume: %s", error)
                code = error.code if isinstance(error, Closed) else None
                if code not in (None, LOG_IN_AGAIN, _SESSION_IN_USE):
                    break
                renew = code == LOG_IN_AGAIN
                time.sleep(next(pause))
                continue
            self._channel, self._acknowledged = channel, self._received
            self._confirm(_COUNT.unpack_from(greeting, 2)[0])
            self._sent = self._confirmed
            return True
        return False
