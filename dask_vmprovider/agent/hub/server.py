"""The hub's door: mutual TLS, and which certificate may ask for what."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import re
import shutil
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, Callable

from .. import protocol
from ..relay import relay, relay_framed
from ..wire import CHUNK, Refused, keep_alive, save_blob
from .state import Hub

HANDSHAKE_SECONDS = 10
STALL_SECONDS = 60
MOST_STRANGERS = 1024
"""Connections that have not shown a certificate yet. The oldest makes room for the newest."""
LARGEST_MESSAGE = {"client": 64 << 20, "vm": 4 << 20}
_MOST_HEADERS = 100
_NONSENSE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_STAGES = ("booting", "installing", "starting", "joined")
_BLOB = re.compile(protocol.BLOBS + "([0-9a-f]{64})")
_HELD = re.compile(protocol.HELD + "([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]{64})")


def serve(hub: Hub, address: str, port: int, context: ssl.SSLContext) -> None:
    """Start serving from background threads."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    door = _Door(hub, context)
    listener = socket.create_server((address, port), backlog=4096)
    threading.Thread(target=door.accept, args=(listener,), daemon=True).start()


class _Door:
    def __init__(self, hub: Hub, context: ssl.SSLContext) -> None:
        self.hub = hub
        self.transfers = threading.Semaphore(32)
        self.pipes: dict[str, socket.socket] = {}
        """The inner ends, by the ids that the clients gave."""
        self._context = context
        self._strangers: dict[ssl.SSLSocket, None] = {}
        self._lock = threading.Lock()

    def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                raw, address = listener.accept()
                threading.Thread(target=self._serve, args=(raw, address), daemon=True).start()
            except (OSError, RuntimeError):  # out of files or threads, for now
                time.sleep(0.05)

    def _serve(self, raw: socket.socket, address: tuple[str, int]) -> None:
        with contextlib.suppress(OSError), raw:
            raw.settimeout(HANDSHAKE_SECONDS)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._context.wrap_socket(
                raw, server_side=True, do_handshake_on_connect=False
            ) as peer:
                self._shake_hands(peer)
                _Handler(peer, address, self)  # type: ignore[arg-type]

    def _shake_hands(self, peer: ssl.SSLSocket) -> None:
        with self._lock:
            self._strangers[peer] = None
            if len(self._strangers) > MOST_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(oldest, socket.SHUT_RDWR)
        try:
            peer.do_handshake()
        finally:
            with self._lock:
                self._strangers.pop(peer, None)


class _Handler(BaseHTTPRequestHandler):
    raw_requestline: bytes
    protocol_version = "HTTP/1.1"
    timeout = STALL_SECONDS
    server: _Door  # type: ignore[assignment]

    def setup(self) -> None:
        super().setup()
        self._role = self.connection.getpeercert()["subject"][0][0][1]

    def parse_request(self) -> bool:
        """The standard one reads the headers as an email, which takes longer than most answers."""
        words = self.raw_requestline.decode("latin-1").split()
        self._stated_length = b""
        for line in itertools.islice(iter(lambda: self.rfile.readline(1000), b""), _MOST_HEADERS):
            name, _, value = line.partition(b":")
            if name.lower() == b"content-length":
                self._stated_length = value
            elif not line.strip() and len(words) == 3 and hasattr(self, f"do_{words[0]}"):
                self.command, self.path, self.request_version = words
                self.close_connection = False
                return True
            elif not line.strip():
                break
        self._refuse(400, "the request makes no sense")
        return False

    def _answer(self) -> None:
        try:
            if self._role == "client":
                self._answer_client(self.server.hub)
            else:
                self._answer_vm(self.server.hub, self._address_of_vm(self._role))
        except Refused as refusal:
            self._refuse(refusal.status, str(refusal).partition(": ")[2])
        except _NONSENSE:
            self._refuse(400, "the request makes no sense")
        except OSError as error:
            self._refuse(507 if error.errno == errno.ENOSPC else 503, str(error))

    do_GET = do_POST = do_PUT = do_CONNECT = _answer

    def _address_of_vm(self, role: str) -> str | None:
        # Boot certificates lie in user-data, so they count only from the cluster's own VMs.
        address: str = self.client_address[0]
        if role == "scheduler" and address == self.connection.getsockname()[0]:
            return None
        if role == "worker" and self.server.hub.knows(address):
            return address
        raise Refused(403, "this address is no VM of the cluster")

    def _answer_vm(self, hub: Hub, address: str | None) -> None:
        request = self.command, self.path
        blob = _BLOB.fullmatch(self.path)
        if request == ("POST", protocol.REPORT):
            self._reply(hub.report(address, _checked(self._message("vm"))))
        elif request == ("POST", protocol.MANIFEST):
            self._message("vm")
            self._reply(hub.manifest(address))
        elif request == ("POST", protocol.SCHEDULER_UP):
            self._message("vm")
            self._reply(hub.scheduler_up.wait(STALL_SECONDS / 2))
        elif request == ("GET", protocol.AGENT):
            self.wfile.write(_head(200, len(hub.agent)) + hub.agent)
        elif self.command == "GET" and blob:
            self._send_file(hub.blobs / blob.group(1))
        elif request == ("POST", protocol.ROOM):
            self._reply(hub.jobs.has_room(self._message("vm")))
        elif self.command == "PUT" and (held := _HELD.fullmatch(self.path)):
            save_blob(self.rfile.read, self._length(None), held[3], hub.jobs.held(held[1], held[2]))
            self._reply(None)
        else:
            raise Refused(403, "only the client may ask for that")

    def _answer_client(self, hub: Hub) -> None:
        calls: dict[str, Callable[[Any], Any]] = {
            protocol.POLL: hub.poll,
            protocol.MISSING: hub.missing_blobs,
            protocol.MANIFEST: hub.update_manifest,
            protocol.CREDENTIALS: hub.set_credentials,
            protocol.SCHEDULER: hub.ask_scheduler,
            protocol.END: hub.end,
            protocol.START_JOB: hub.jobs.start,
            protocol.READ_JOB: hub.jobs.read,
            protocol.STOP_JOB: hub.jobs.stop,
            protocol.LOGS: lambda filters: hub.logs.read(**filters),
        }
        blob = _BLOB.fullmatch(self.path)
        if self.command == "POST" and self.path in calls:
            self._reply(calls[self.path](self._message("client")))
        elif self.command == "PUT" and blob:
            save_blob(self._read_upload, self._length(None), blob.group(1), hub.blobs)
            self._reply(None)
        elif (self.command, self.path) == ("PUT", protocol.AGENT):
            # The stub's reply was lost, and the client is trying again.
            self.rfile.read(self._length(LARGEST_MESSAGE["client"]))
            self._reply(None)
        elif self.command == "GET" and (held := _HELD.fullmatch(self.path)):
            self._send_file(hub.jobs.held(held[1], held[2]) / held[3])
        elif self.command == "CONNECT":
            *ids, service = self.path[len(protocol.PIPE) :].split("/")
            self._pipe(hub.port_of(service), *ids)
        else:
            raise Refused(404, "there is no such call")

    def _read_upload(self, size: int) -> bytes:
        self.server.hub.last_upload = time.monotonic()
        return self.rfile.read(size)

    def _length(self, limit: int | None) -> int:
        length = int(self._stated_length)
        if length < 0 or (limit is not None and length > limit):
            raise Refused(413, "the request is too large")
        return length

    def _message(self, sender: str) -> Any:
        return json.loads(self.rfile.read(self._length(LARGEST_MESSAGE[sender])))

    def _reply(self, message: Any) -> None:
        body = json.dumps(message).encode()
        self.wfile.write(_head(200, len(body)) + body)

    def _refuse(self, status: int, reason: str) -> None:
        self.close_connection = True
        self.wfile.write(_head(status, len(reason.encode())) + reason.encode())

    def _send_file(self, path: Path) -> None:
        if not path.exists():
            raise Refused(404, "there is no such file")
        with self.server.transfers, path.open("rb", buffering=0) as file:
            self.wfile.write(_head(200, path.stat().st_size))
            shutil.copyfileobj(file, self.wfile, CHUNK)

    def _pipe(self, target: tuple[str, int], pipe_id: str = "", cut: str = "") -> None:
        self.close_connection = True
        pipes = self.server.pipes
        # Or Dask would drop a client that has come back, once its old connection timed out.
        for each in cut.split(","):
            with contextlib.suppress(KeyError, OSError):
                pipes[each].shutdown(socket.SHUT_RDWR)
        keep_alive(self.connection, TCP_USER_TIMEOUT=STALL_SECONDS * 1000)
        with socket.create_connection(target, 10) as inside:
            inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n" + protocol.FRAMED * bool(pipe_id) + b"\r\n")
            if not pipe_id:
                return relay(self.connection, inside)
            pipes[pipe_id] = inside
            try:
                relay_framed(inside, self.connection)
            finally:
                pipes.pop(pipe_id, None)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would drown the console."""


def _checked(report: Any) -> Any:
    """The controller reads every VM's state in each round, so one bad state would stall it."""
    state = report["state"]
    troubles = [state[key] for key in ("failure", "trouble") if key in state]
    texts = [each[key] for each in troubles for key in ("kind", "cause", "remedy")]
    texts += [line for each in troubles for line in each["tail"]]
    if state["stage"] not in _STAGES or not all(isinstance(text, str) for text in texts):
        raise Refused(400, "the report makes no sense")
    return report


def _head(status: int, length: int) -> bytes:
    word = "OK" if status == 200 else "Refused"
    return f"HTTP/1.1 {status} {word}\r\nContent-Length: {length}\r\n\r\n".encode()
