"""The hub's HTTP: which certificate may ask for what."""

from __future__ import annotations

import contextlib
import errno
import json
import re
import socket
import ssl
import threading
import time
from pathlib import Path
from typing import Any, Callable

from .. import protocol
from ..relay import relay, relay_framed
from ..wire import CHUNK, Refused, keep_alive, save_blob
from .connections import STALL_SECONDS, THREAD, Connections, Peer, Steps
from .deaths import needs_scheduler
from .state import Hub

LARGEST_MESSAGE = {"client": 64 << 20, "vm": 4 << 20}
_LARGEST_HEAD = 1 << 16
_SMALL_FILE = 4 << 20
"""A larger one would hold up the reports, and so gets a thread."""
_NONSENSE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_STAGES = ("booting", "installing", "starting", "joined")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:(.*)", re.IGNORECASE)
_BLOB = re.compile(protocol.BLOBS + "([0-9a-f]{64})")
_HELD = re.compile(protocol.HELD + "([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]{64})")


def serve(hub: Hub, address: str, port: int, context: ssl.SSLContext) -> None:
    """Start serving from background threads."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(hub)
    listener = socket.create_server((address, port), backlog=4096)
    connections = Connections(listener, context, lambda peer: _Handler(server, peer).converse())
    threading.Thread(target=connections.serve_forever, daemon=True).start()


class _Server:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.transfers = threading.Semaphore(32)
        self.pipes: dict[str, socket.socket] = {}
        """The inner ends, by the ids that the clients gave."""


class _Handler:
    """One connection's requests."""

    def __init__(self, server: _Server, peer: Peer) -> None:
        self.server = server
        self.peer = peer
        self.command = self.path = ""
        self._stated_length = b""
        self._is_open = True

    def converse(self) -> Steps:
        while self._is_open:
            if self.peer.role == "worker":
                yield from self.peer.idle()
            else:  # these are few, and must not queue behind the workers
                yield THREAD
            try:
                if not (yield from self._read_head()):
                    return
            except _NONSENSE:
                yield from self._refuse(400, "the request makes no sense")
            else:
                yield from self._answer()

    def _read_head(self) -> Steps:
        """False if the peer has hung up."""
        while not (end := _END_OF_HEAD.search(self.peer.buffer)):
            if len(self.peer.buffer) > _LARGEST_HEAD:
                raise ValueError
            if not (yield from self.peer.receive()):
                return False
        head = self.peer.read(end.end())
        self.command, self.path, _ = head.partition(b"\n")[0].decode("latin-1").split()
        if self.command not in ("GET", "POST", "PUT", "CONNECT"):
            raise ValueError
        length = _LENGTH.search(head)
        self._stated_length = length[1] if length else b""
        return True

    def _answer(self) -> Steps:
        try:
            if self.peer.role == "client":
                yield from self._answer_client(self.server.hub)
            else:
                yield from self._answer_vm(self.server.hub, self._address_of_vm())
        except Refused as refusal:
            yield from self._refuse(refusal.status, str(refusal).partition(": ")[2])
        except _NONSENSE:
            yield from self._refuse(400, "the request makes no sense")
        except OSError as error:
            yield from self._refuse(507 if error.errno == errno.ENOSPC else 503, str(error))

    def _address_of_vm(self) -> str | None:
        # Boot certificates lie in user-data, so they count only from the cluster's own VMs.
        peer = self.peer
        if peer.role == "scheduler" and peer.address == peer.socket.getsockname()[0]:
            return None
        if peer.role == "worker" and self.server.hub.knows(peer.address):
            return peer.address
        raise Refused(403, "this address is no VM of the cluster")

    def _answer_vm(self, hub: Hub, address: str | None) -> Steps:
        request = self.command, self.path
        if request == ("POST", protocol.REPORT):
            report = _checked((yield from self._message("vm")))
            if needs_scheduler(report["state"]):
                yield THREAD
            yield from self._reply(hub.report(address, report))
        elif request == ("POST", protocol.MANIFEST):
            yield from self._message("vm")
            yield from self._reply(hub.manifest(address))
        elif request == ("POST", protocol.SCHEDULER_UP):
            yield from self._message("vm")
            yield THREAD
            yield from self._reply(hub.scheduler_up.wait(STALL_SECONDS / 2))
        elif request == ("GET", protocol.AGENT):
            yield from self.peer.send([_head(200, len(hub.agent)), hub.agent])
        elif self.command == "GET" and (blob := _BLOB.fullmatch(self.path)):
            yield from self._send_file(hub.blobs / blob.group(1))
        elif request == ("POST", protocol.ROOM):
            yield THREAD
            yield from self._reply(hub.jobs.has_room((yield from self._message("vm"))))
        elif self.command == "PUT" and (held := _HELD.fullmatch(self.path)):
            yield THREAD
            save_blob(self.peer.read, self._length(None), held[3], hub.jobs.held(held[1], held[2]))
            yield from self._reply(None)
        else:
            raise Refused(403, "only the client may ask for that")

    def _answer_client(self, hub: Hub) -> Steps:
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
            yield from self._reply(calls[self.path]((yield from self._message("client"))))
        elif self.command == "PUT" and blob:
            save_blob(self._read_upload, self._length(None), blob.group(1), hub.blobs)
            yield from self._reply(None)
        elif (self.command, self.path) == ("PUT", protocol.AGENT):
            # The stub's reply was lost, and the client is trying again.
            self.peer.read(self._length(LARGEST_MESSAGE["client"]))
            yield from self._reply(None)
        elif self.command == "GET" and (held := _HELD.fullmatch(self.path)):
            yield from self._send_file(hub.jobs.held(held[1], held[2]) / held[3])
        elif self.command == "CONNECT":
            *ids, service = self.path[len(protocol.PIPE) :].split("/")
            self._pipe(hub.port_of(service), *ids)
        else:
            raise Refused(404, "there is no such call")

    def _read_upload(self, size: int) -> bytes:
        self.server.hub.last_upload = time.monotonic()
        return self.peer.read(size)

    def _length(self, limit: int | None) -> int:
        length = int(self._stated_length)
        if length < 0 or (limit is not None and length > limit):
            raise Refused(413, "the request is too large")
        return length

    def _message(self, sender: str) -> Steps:
        length = self._length(LARGEST_MESSAGE[sender])
        if not (yield from self.peer.fill(length)):
            raise ValueError
        return json.loads(self.peer.read(length))

    def _reply(self, message: Any) -> Steps:
        body = json.dumps(message).encode()
        return self.peer.send([_head(200, len(body)) + body])

    def _refuse(self, status: int, reason: str) -> Steps:
        self._is_open = False
        return self.peer.send([_head(status, len(reason.encode())) + reason.encode()])

    def _send_file(self, path: Path) -> Steps:
        if not path.exists():
            raise Refused(404, "there is no such file")
        size = path.stat().st_size
        with contextlib.ExitStack() as stack:
            if size > _SMALL_FILE:
                yield THREAD
                stack.enter_context(self.server.transfers)
            file = stack.enter_context(path.open("rb", buffering=0))
            yield from self.peer.send([_head(200, size)])
            yield from self.peer.send(iter(lambda: file.read(CHUNK), b""))

    def _pipe(self, target: tuple[str, int], pipe_id: str = "", cut: str = "") -> None:
        self._is_open = False
        pipes, outside = self.server.pipes, self.peer.socket
        # Or Dask would drop a client that has come back, once its old connection timed out.
        for each in cut.split(","):
            with contextlib.suppress(KeyError, OSError):
                pipes[each].shutdown(socket.SHUT_RDWR)
        keep_alive(outside, TCP_USER_TIMEOUT=STALL_SECONDS * 1000)
        with socket.create_connection(target, 10) as inside:
            inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outside.sendall(b"HTTP/1.1 200 OK\r\n" + protocol.FRAMED * bool(pipe_id) + b"\r\n")
            if not pipe_id:
                return relay(outside, inside)
            pipes[pipe_id] = inside
            try:
                relay_framed(inside, outside)
            finally:
                pipes.pop(pipe_id, None)
        return None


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
