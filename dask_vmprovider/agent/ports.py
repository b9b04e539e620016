"""Choosing a port that another process will listen on later."""

from __future__ import annotations

import errno
import random
import socket
from typing import Container

# Below the ephemeral range, in which any connection could be given the port meanwhile.
_PORTS = range(10000, 32768)


def free_port(but: Container[int] = ()) -> int:
    # A program's own random.seed() must not give two processes the same port.
    for port in random.SystemRandom().sample(_PORTS, 100):
        if port not in but and _is_free(port):
            return port
    raise OSError(errno.EADDRINUSE, f"No port from {_PORTS[0]} to {_PORTS[-1]} seems to be free")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
