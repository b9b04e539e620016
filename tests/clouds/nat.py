"""A VM's public address: admitted ports lead to its private one, and the rest swallow packets."""

import contextlib
import math
import socket
import threading
import time


class Nat:
    def __init__(self, public, private, admitted):
        self.rate = math.inf
        """The bytes a second that each connection carries, each way."""
        self._public, self._private = public, private
        self._ports = {}
        self._connections = set()
        self._lock = threading.Lock()
        self.admit(admitted)

    def admit(self, admitted):
        """As in a real firewall, connections that are open stay so."""
        with self._lock:
            for port, is_open in admitted.items():
                was_open, sockets = self._ports.get(port, (None, ()))
                if was_open != is_open:
                    close_all(sockets)
                    self._ports[port] = is_open, self._listen(port, is_open)

    def cut(self):
        close_all(list(self._connections))

    def close(self):
        with self._lock:
            for _, sockets in self._ports.values():
                close_all(sockets)

    def _listen(self, port, is_open):
        listener = socket.create_server((self._public, port), backlog=1024 if is_open else 0)
        if not is_open:
            # Linux drops every SYN once the backlog is full, just as a firewall does.
            return listener, socket.create_connection((self._public, port))
        spawn(self._accept, listener, (self._private, port))
        return (listener,)

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                spawn(self._forward, listener.accept()[0], target)

    def _forward(self, outside, target):
        with contextlib.suppress(OSError), outside, socket.create_connection(target) as inside:
            self._connections |= {outside, inside}
            join(outside, inside, lambda: self.rate)
            self._connections -= {outside, inside}


def join(one, other, rate=lambda: math.inf):
    """Copy both ways until both have ended."""
    for each in (one, other):
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    back = spawn(_copy, other, one, rate)
    _copy(one, other, rate)
    back.join()


def close_all(sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


def _copy(source, sink, rate):
    due = 0
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
            if rate() < math.inf:
                due = max(due, time.monotonic() - 0.02) + len(data) / rate()
                time.sleep(max(0, due - time.monotonic()))
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def spawn(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
