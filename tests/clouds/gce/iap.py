"""Identity-Aware Proxy's TCP forwarding. A client that breaks its rules is a bug of the run."""

import asyncio
import contextlib
import logging
import secrets
import struct
import threading
from urllib.parse import parse_qsl, urlsplit

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from tests.clouds.certificates import server_context

SUBPROTOCOL = "relay.tunnel.cloudproxy.app"
PERMISSION = "iap.tunnelInstances.accessViaIAP"
_SOURCE = "35.235.241.9"
_LARGEST_FRAME = 16384
_WINDOW = 1 << 20
"""It sends no more than this beyond what the client has acknowledged."""
_QUERIES = {
    "/v4/connect": {"project", "zone", "instance", "interface", "port", "newWebsocket"},
    "/v4/reconnect": {"sid", "ack", "zone", "newWebsocket"},
}


class _Close(Exception):
    pass


class _Session:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.received = self.confirmed = self.sent = 0
        self.unconfirmed = bytearray()
        self.acknowledged = asyncio.Event()
        self.client = None


class Iap:
    def __init__(self, cloud, folder):
        self.cloud = cloud
        self.resumptions = 0
        self.ack_error = 0
        """Added to each ack, to play a server that has gone wrong."""
        self._sessions = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        address = cloud.host.api_address
        self._server = self._on_loop(self._serve(address, server_context(folder, address)))
        port = self._server.sockets[0].getsockname()[1]
        self.environ = {
            "DASK_VM_IAP_URL": f"wss://{address}:{port}/v4",
            "SSL_CERT_FILE": str(folder / "ca.pem"),
        }

    def cut(self, code=None, forget=False):
        """Drop every WebSocket, or close it with a code."""

        async def cut():
            clients = [each.client for each in self._sessions.values() if each.client]
            for session in list(self._sessions) if forget else ():
                self._sessions.pop(session).writer.close()
            for client in clients:
                await client.close(code) if code else client.transport.abort()

        self._on_loop(cut())

    def close(self):
        async def close():
            self._server.close()
            await self._server.wait_closed()

        self.cut(forget=True)
        self._on_loop(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _serve(self, address, context):
        settings = {"subprotocols": [SUBPROTOCOL], "origins": ["bot:iap-tunneler"]}
        settings |= {"ping_interval": None, "compression": None, "close_timeout": 1}
        settings["logger"] = logging.Logger(__name__, logging.CRITICAL)
        return await serve(self._handle, address, 0, ssl=context, **settings)

    async def _handle(self, client):
        target = urlsplit(client.request.path)
        query, sid = dict(parse_qsl(target.query)), None
        try:
            self._demand(query.keys() == _QUERIES.get(target.path), f"the request {target}")
            self._demand(query["newWebsocket"] == "True", "newWebsocket")
            if not (caller := self.cloud.auth.caller(client.request.headers)):
                raise _Close(4004, "reauthentication required")
            if not self.cloud.iam.allows(caller, PERMISSION):
                raise _Close(4033, "not authorized")
            begin = self._connect if target.path.endswith("/connect") else self._reconnect
            sid, greeting = await begin(query)
            await self._carry(self._sessions[sid], client, greeting)
        except _Close as close:
            self._end(sid if close.args[0] != 4004 else None)
            await client.close(*close.args)
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd_then_sent:  # by the client, and no drop
                self._end(sid)

    def _end(self, sid):
        if session := self._sessions.pop(sid, None):
            session.writer.close()

    def _demand(self, holds, what, code=4007):
        if not holds:
            self.cloud.bugs.append(f"IAP refuses {what}")
            raise _Close(code, "protocol error")

    async def _connect(self, query):
        self._demand(query["interface"] == "nic0", "the interface")
        path = "projects/{project}/zones/{zone}/instances/{instance}".format(**query)
        machine, port = self.cloud.instances.by_path.get(path), int(query["port"])
        if not machine or machine.status != "RUNNING":
            raise _Close(4047, "Failed to lookup instance")
        try:
            if not self.cloud.admits(machine, port, _SOURCE):
                raise ConnectionRefusedError
            streams = await asyncio.open_connection(machine.private_address, port)
        except OSError:
            raise _Close(4003, "failed to connect to backend") from None
        sid = secrets.token_urlsafe(30) + "+/="
        self._sessions[sid] = _Session(*streams)
        return sid, struct.pack(">HI", 1, len(sid)) + sid.encode()

    async def _reconnect(self, query):
        if not (session := self._sessions.get(query["sid"])):
            raise _Close(4001, "unknown session")
        if session.client:
            raise _Close(4002, "session in use")
        self._confirm(session, int(query["ack"]))
        session.sent = session.confirmed
        self.resumptions += 1
        return query["sid"], struct.pack(">HQ", 2, session.received)

    def _confirm(self, session, count):
        self._demand(count >= session.confirmed, "an ack that goes back", 4005)
        self._demand(count <= session.sent, "an ack beyond what was sent", 4006)
        del session.unconfirmed[: count - session.confirmed]
        session.confirmed = count
        session.acknowledged.set()

    async def _carry(self, session, client, greeting):
        session.client, tasks = client, []
        try:
            await client.send(struct.pack(">H", 99))  # a tag from the future
            await client.send(greeting)
            tasks = [
                asyncio.ensure_future(each(session, client)) for each in (self._up, self._down)
            ]
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            session.client = None

    async def _up(self, session, client):
        while True:
            message = await client.recv()
            self._demand(isinstance(message, bytes) and len(message) >= 6, "a message's form")
            if message[:2] == b"\0\7":
                self._demand(len(message) == 10, "an ack's length")
                self._confirm(session, int.from_bytes(message[2:]))
                continue
            tag, length = struct.unpack_from(">HI", message)
            self._demand(tag == 4 and length == len(message) - 6, "a frame's form")
            self._demand(0 < length <= _LARGEST_FRAME, "a frame's size")
            session.writer.write(message[6:])
            session.received += length
            try:
                await session.writer.drain()
            except OSError:
                raise _Close(4009, "failed to write to the backend") from None
            # An ack may fall inside a frame.
            await client.send(
                struct.pack(">HQ", 7, session.received - length // 2 + self.ack_error)
            )

    async def _down(self, session, client):
        while True:
            start = session.sent - session.confirmed
            if start >= _WINDOW:
                session.acknowledged.clear()
                await session.acknowledged.wait()
            elif data := bytes(session.unconfirmed[start : start + _LARGEST_FRAME]):
                session.sent += len(data)
                await client.send(struct.pack(">HI", 4, len(data)) + data)
            else:
                with contextlib.suppress(OSError):
                    data = await session.reader.read(1 << 18)
                if not data:
                    raise _Close(4010, "failed to read from the backend")
                session.unconfirmed += data
