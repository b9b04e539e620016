"""Simulated agents: a boot's requests, each VM from its own address with the real certificate."""

import contextlib
import hashlib
import http.client
import resource
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from dask_vmprovider.agent.wire import CHUNK, HubConnection, tls_context

LINES_A_REPORT = 20
STAGES = ("booting", "installing", "starting")
_PATIENCE = 180


@dataclass(frozen=True)
class Door:
    """What a worker's user-data says of the hub."""

    host: str
    port: int
    ca: str
    identity: str = field(repr=False)
    is_released: bool = False
    """The first release's agents ask for OpenSSL's default key exchange, and connect anew."""


@dataclass
class Outcome:
    """One agent's."""

    name: str = ""
    seconds: float = 0.0
    report_seconds: list = field(default_factory=list)
    retries: int = 0


def boot_all(door, addresses, digest):
    """Let an agent at each address boot and pull this blob, all at once."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(1)  # or a thousand threads that wait for the lock keep both cores busy
    context = tls_context(door.ca, door.identity, on_vm=not door.is_released)
    agents = [_Agent(door, context, address) for address in addresses]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(agents)) as pool:
        for agent in agents:
            # Not before all are done: a real agent keeps its line, and its thread on the hub.
            stack.callback(agent.line.close)
        outcomes = pool.map(lambda agent: agent.boot(digest), agents)
        # A gate each, since a barrier lets its threads through one by one.
        began = time.monotonic()
        for agent in agents:
            agent.gate.set_result(began)
        return list(outcomes)


class _Agent:
    def __init__(self, door, context, address):
        self.line = HubConnection(door.host, door.port, context, address)
        self.gate = Future()
        self._door = door
        self._context = context
        self._address = address
        self._outcome = Outcome()

    def boot(self, digest):
        began = self.gate.result(_PATIENCE)
        self._insist(self._pull_agent)
        self._report("booting")
        self._insist(self.line.call, "/manifest")
        self._report("installing")
        if self._insist(self._hash_of, f"/blobs/{digest}") != digest:
            raise ValueError(f"{self._outcome.name} got a damaged file")
        self._report("starting")
        self._outcome.seconds = time.monotonic() - began
        return self._outcome

    def _report(self, stage):
        lines = [(time.time(), "system", False, f"{stage} {n:060}") for n in range(LINES_A_REPORT)]
        message = {"name": None, "state": {"stage": stage}, "lines": lines}
        began = time.monotonic()
        self._outcome.name = self._insist(self.line.call, "/report", message)["name"]
        self._outcome.report_seconds.append(time.monotonic() - began)

    def _pull_agent(self):
        """As the stub does."""
        door = self._door
        connection = http.client.HTTPSConnection(
            door.host,
            door.port,
            timeout=10,
            source_address=(self._address, 0),
            context=self._context,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            connection.request("GET", "/agent")
            reply = connection.getresponse()
            if reply.status != 200:
                raise OSError(f"the hub answered {reply.status}")
            reply.read()
            if not door.is_released:
                self.line.adopt(connection)
                stack.pop_all()

    def _hash_of(self, path):
        """Keep nothing: these agents share one disk."""
        seen = hashlib.sha256()
        with self.line.get(path) as reply:
            while chunk := reply.read(CHUNK):
                seen.update(chunk)
        return seen.hexdigest()

    def _insist(self, action, *arguments):
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return action(*arguments)
            except (OSError, http.client.HTTPException):
                if time.monotonic() > deadline:
                    raise
                self._outcome.retries += 1
                time.sleep(0.5)
