"""The frames and heartbeats of the hub's pipes."""

import random
import socket
import time

import pytest

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent import relay, wire
from dask_vmprovider.transport import tls
from dask_vmprovider.transport.dialers import Dialer
from dask_vmprovider.transport.hub_client import HubClient


@pytest.fixture
def pair():
    made = []

    def pair():
        made.extend(socket.socketpair())
        return made[-2:]

    yield pair
    for each in made:
        each.close()


def carry(plain, pipe, patience=60):
    def run():
        with plain, pipe:
            return relay.relay_framed(plain, pipe, patience)

    return in_thread(run)


def test_every_byte_arrives_before_the_end(pair):
    (writer, near), (far, reader), (up, down) = pair(), pair(), pair()
    ends = carry(near, up), carry(far, down)
    data = random.Random(0).randbytes(3_000_000)
    in_thread(lambda: (writer.sendall(data), writer.close()))
    with reader.makefile("rb") as stream:
        assert stream.read() == data
    assert [each.result(10) for each in ends] == [True, True]


def test_frames_may_be_split_anywhere(pair):
    (reader, plain), (pipe, peer) = pair(), pair()
    end = carry(plain, pipe)
    for byte in b"\0\0\0\0" + b"\0\0\0\3abc" + b"\0\0\0\0" + b"\0\0\0\1d" + b"\xff" * 4:
        peer.send(bytes([byte]))
        time.sleep(0.002)
    with reader.makefile("rb") as stream:
        assert stream.read() == b"abcd"
    assert end.result(10)


def test_an_idle_pipe_sends_bytes_and_a_silent_one_is_given_up(pair, monkeypatch):
    monkeypatch.setattr(relay, "HEARTBEAT_SECONDS", 0.5)
    (_, plain), (pipe, peer) = pair(), pair()
    assert carry(plain, pipe, patience=2.5).result(30) is False
    beats = peer.recv(100)
    assert len(beats) >= 8
    assert not any(beats)


def test_a_tunnel_that_is_down_lets_dask_begin_tls_and_so_try_again():
    hub = HubClient("127.0.0.1", 1, tls.boot_keys("0123456789", None), Dialer())
    with socket.create_connection(("127.0.0.1", hub.tunnel("scheduler")), 0.5) as local:
        with pytest.raises(TimeoutError):
            local.recv(1)
        local.sendall(b"\x16")
        local.settimeout(30)
        assert local.recv(1) == b""
    hub.close()


def test_tcp_probes_well_within_a_minute():
    with socket.socket() as connection:
        wire.keep_alive(connection)
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 30
