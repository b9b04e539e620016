"""The client's side of the hub."""

from __future__ import annotations

import collections
import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from http import HTTPStatus
from pathlib import Path

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.relay import relay, relay_framed
from dask_vmprovider.agent.wire import HubConnection, Refused, tls_context
from dask_vmprovider.errors import OutOfDiskError, TransientError, UnreachableError, VMProviderError
from dask_vmprovider.model import VM
from dask_vmprovider.transport.dialers import Dial, Dialer, DialError
from dask_vmprovider.transport.tls import Keys

logger = logging.getLogger(__name__)
_OPEN_SECONDS = 10
_UPLOADS = 8
"""At once, since each small file costs a round trip."""


@contextlib.contextmanager
def translated(hub: HubClient) -> Iterator[None]:
    """Raise what goes wrong with the hub as one of our errors. One that refuses was reached."""
    try:
        yield
    except VMProviderError:  # some are OSErrors too
        raise
    except Refused as refusal:
        cause = f"The scheduler's VM cannot do that: {refusal}."
        if refusal.status == HTTPStatus.INSUFFICIENT_STORAGE:
            raise OutOfDiskError(cause, "Start with a larger filesystem_size.") from refusal
        if refusal.status == HTTPStatus.SERVICE_UNAVAILABLE:
            raise TransientError(cause, "Try again in a moment, and see get_logs().") from refusal
        raise VMProviderError(cause, "get_logs() may say more.") from refusal
    except DialError as error:
        raise UnreachableError(
            f"The scheduler's VM cannot be reached. {error.cause}",
            error.remedy or "Check that the VM runs, and its firewall.",
        ) from error
    except OSError as error:
        raise UnreachableError(
            f"The scheduler's VM at {hub.host}:{hub.port} does not answer: {error}.",
            "Check this computer's connection.",
        ) from error


class HubClient(HubConnection):
    def __init__(
        self, host: str, port: int, keys: Keys, dialer: Dialer, vm: VM | None = None
    ) -> None:
        super().__init__(host, port, tls_context(keys.ca("client"), keys.identity("client")))
        self.dialer = dialer
        self.failure: DialError | None = None
        """Why the latest connection could not be made, if the route has said."""
        self._vm = vm
        self._tunnels: dict[str, socket.socket] = {}
        self._cut_pipes: collections.deque[str] = collections.deque(maxlen=20)

    def knock(self, seconds: float) -> None:
        """Connect for the next call. A VM that drops packets gets only so long to answer."""
        self._keep(self._over(self._open(_OPEN_SECONDS, seconds)))

    def send_blobs(self, blobs: Mapping[str, Path]) -> None:
        """Send the files that the hub does not have yet. The first error stops the rest."""
        missing = collections.deque(self.call(protocol.MISSING, list(blobs)))

        def send() -> None:
            while True:
                try:
                    digest = missing.popleft()
                except IndexError:
                    return
                with blobs[digest].open("rb") as file:
                    self.upload(protocol.BLOBS + digest, file, blobs[digest].stat().st_size)

        try:
            # No thread pool, which would hold up Ctrl-C and the exit until a large file is through.
            for sender in as_completed(
                [in_thread(send) for _ in range(min(_UPLOADS, len(missing)))]
            ):
                sender.result()
        finally:
            missing.clear()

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
        pipe_id = secrets.token_hex(8)
        path = f"{protocol.PIPE}{pipe_id}/{','.join(self._cut_pipes.copy())}/{service}"
        with local:
            try:
                with self._open(_OPEN_SECONDS) as pipe:
                    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if not _request_pipe(pipe, path):
                        relay(local, pipe)
                    elif not relay_framed(local, pipe, self.dialer.patience):
                        self._cut_pipes.append(pipe_id)
            except OSError as error:
                logger.debug("No pipe to the %s could be opened: %s", service, error)
                # Closed before it has begun TLS, Tornado raises what ends Dask's reconnecting.
                with contextlib.suppress(OSError):
                    local.settimeout(_OPEN_SECONDS)
                    local.recv(1)

    def _open(self, timeout: float, direct_timeout: float | None = None) -> socket.socket:
        dial = Dial(self.host, self.port, self._context, timeout, self._vm, direct_timeout)
        try:
            opened = self.dialer.connect(dial)
        except DialError as error:
            self.failure = error
            raise
        self.failure = None
        return opened


def _request_pipe(pipe: socket.socket, path: str) -> bool:
    """Whether the hub frames what it sends."""
    pipe.sendall(f"CONNECT {path} HTTP/1.1\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = pipe.recv(1)  # no more, since the service may speak first
        if not byte:
            raise ConnectionResetError("the hub closed the pipe")
        head += byte
    if (status := int(head.split()[1])) != HTTPStatus.OK:
        raise Refused(status, "there is no such pipe")
    return protocol.FRAMED in head
