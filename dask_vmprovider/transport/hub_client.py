"""The client's side of the hub."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Mapping
from pathlib import Path

from dask_vmprovider.agent.relay import relay
from dask_vmprovider.agent.wire import HubConnection, tls_context
from dask_vmprovider.transport.tls import Keys


class HubClient(HubConnection):
    def __init__(self, host: str, port: int, keys: Keys) -> None:
        super().__init__(host, port, tls_context(keys.ca("client"), keys.identity("client")))
        self._tunnels: dict[str, socket.socket] = {}

    def send_blobs(self, blobs: Mapping[str, Path]) -> None:
        """Send the files that the hub does not have yet."""
        for digest in self.call("/missing", list(blobs)):
            with blobs[digest].open("rb") as file:
                self.upload(f"/blobs/{digest}", file, blobs[digest].stat().st_size)

    def tunnel(self, service: str, port: int = 0) -> int:
        """A port on this computer's loopback that leads to a closed port of the scheduler's VM."""
        with self._lock:
            if service not in self._tunnels:
                listener = self._tunnels[service] = socket.create_server(("127.0.0.1", port))
                threading.Thread(target=self._accept, args=(listener, service), daemon=True).start()
            return int(self._tunnels[service].getsockname()[1])

    def close(self) -> None:
        super().close()
        for listener in self._tunnels.values():
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # closing alone does not wake accept()
            listener.close()
        self._tunnels.clear()

    def _accept(self, listener: socket.socket, service: str) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while True:
                local = listener.accept()[0]
                threading.Thread(target=self._carry, args=(local, service), daemon=True).start()

    def _carry(self, local: socket.socket, service: str) -> None:
        with contextlib.suppress(OSError), local, self.open_pipe(service) as pipe:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            relay(local, pipe)
