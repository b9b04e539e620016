"""The hub of a running cluster, given requests that no client of ours would send."""

import contextlib
import http.client
import json
import random
import socket

import pytest

from dask_vmprovider import store
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub import logs
from dask_vmprovider.agent.wire import tls_context
from tests.kit import assert_nothing_left, until


class Door:
    """Raw connections to the hub of the test's one cluster."""

    def __init__(self, cloud, stack):
        (record,) = store.records()
        self._keys, self._stack = record.boot_keys, stack
        self._address = cloud.scheduler_vm.private_address, 8788

    def plain(self, source=None):
        connection = socket.create_connection(self._address, 30, source and (source, 0))
        return self._stack.enter_context(connection)

    def secure(self, role, source=None):
        context = tls_context(self._keys.ca(role), self._keys.identity(role))
        return self._stack.enter_context(context.wrap_socket(self.plain(source)))

    def post(self, role, path, body, length=None, source=None):
        """The reply's status."""
        with self.secure(role, source) as peer, peer.makefile("rb") as reply:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            head = f"POST {path} HTTP/1.1\r\nContent-Length: {length or len(body)}\r\n\r\n"
            peer.sendall(head.encode() + body)
            return int(reply.readline().split()[1])


@pytest.fixture
def cluster(cloud, launch):
    with launch(cloud, n_workers=1, wait_for_workers=False) as cluster:
        yield cluster
        assert "Traceback" not in cloud.console(cloud.scheduler_vm)
    assert_nothing_left(cloud)


@pytest.fixture
def door(cloud, cluster):
    with contextlib.ExitStack() as stack:
        yield Door(cloud, stack)


@pytest.mark.usefixtures("launch")
def test_the_hub_survives_bad_requests_and_idle_connections(cloud, cluster, door):
    noise = random.Random(0).randbytes
    worker = until(lambda: cloud.worker_vms)[0].private_address

    def report(state=(), lines=(), **more):
        message = {"name": None, "state": {"stage": "booting", **dict(state)}, "lines": lines}
        return door.post("worker", "/report", message, source=worker, **more)

    until(lambda: report() == 200)
    for _ in range(500):
        door.plain()
    door.plain().sendall(b"\x16\x03\x01\x02\x00")  # a handshake that goes no further
    for stalled in (b"POST /po", b"POST /poll HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"):
        for _ in range(20):
            door.secure("client").sendall(stalled)
    for garbage in (noise(5000), b"GET / HTTP/1.1\r\n\r\n", b"GET /" + b"x" * 100_000):
        for peer in (door.plain(), door.secure("client")):
            with contextlib.suppress(OSError):
                peer.sendall(garbage)

    for path in ("/poll", "/logs", "/missing", "/scheduler", "/jobs/read", "/manifest"):
        for body in (noise(100), b"[" * 100_000, b"7", b"null"):
            assert door.post("client", path, body) == 400, (path, body[:9])
    assert door.post("client", "/poll", b"", length=1 << 40) == 413
    assert door.post("client", "/poll", b"", length=-1) == 413
    assert door.post("client", "/poll", b"", length="many") == 400
    assert door.post("client", "/nothing", None) == 404
    assert door.post("worker", "/end", "no reason", source=worker) == 403
    assert door.post("worker", "/report", {}) == 403
    assert report(length=5 << 20) == 413
    assert report({"padding": "x" * 200_000}) == 413
    assert report(lines=[[10**400, "dask", False, "from the far future"]]) == 400
    for state in ({"stage": "confused"}, {"failure": 7}, {"trouble": {"kind": "disk"}}):
        assert report(state) == 400, state

    assert "starting the scheduler" in cluster.get_logs()["Scheduler"]
    with cluster.get_client() as client:
        assert client.run_on_scheduler(abs, -1) == 1
    cluster.scale(2)
    until(lambda: len(cloud.worker_vms) == 2)
    assert cluster.errors == []


@pytest.mark.usefixtures("launch")
def test_stalled_workers_hold_up_no_other_worker(cloud, door):
    worker = until(lambda: cloud.worker_vms)[0].private_address
    report = json.dumps({"name": None, "state": {"stage": "booting"}, "lines": []}).encode()
    until(lambda: door.post("worker", protocol.REPORT, report, source=worker) == 200)

    def request(path, body):
        return f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body

    def status(replies):
        code = int(replies.readline().split()[1])
        replies.read(int(http.client.parse_headers(replies)["Content-Length"]))
        return code

    whole = request(protocol.REPORT, report)
    halfway = {cut: door.secure("worker", worker) for cut in (5, len(whole) - 5)}
    for cut, peer in halfway.items():
        peer.sendall(whole[:cut])
    # It reads none of the replies, which are more than the kernel will hold.
    door.secure("worker", worker).sendall(f"GET {protocol.AGENT} HTTP/1.1\r\n\r\n".encode() * 500)

    # The wait for the scheduler takes the connection to a thread, and the next report back.
    peer = door.secure("worker", worker)
    with peer.makefile("rb") as replies:
        peer.sendall(whole + request(protocol.SCHEDULER_UP, b"null") + whole)
        assert [status(replies) for _ in range(3)] == [200] * 3
        peer.sendall(whole)
        assert status(replies) == 200
    for cut, peer in halfway.items():
        peer.sendall(whole[cut:])
        with peer.makefile("rb") as replies:
            assert status(replies) == 200


def test_the_logs_of_a_thousand_vms_are_bounded():
    kept = logs.Logs()
    for number in range(1000):
        kept.add(f"vm-{number}", [(at, "dask", False, f"{at} " * 400) for at in range(100, 160)])
    everything = kept.read()
    assert sum(len(line[3]) for lines in everything.values() for line in lines) < logs.IN_ALL
    assert [lines[-1][0] for lines in everything.values()] == [159] * 1000
