"""Identity-Aware Proxy: the stream's rules, and clusters that go through it."""

import logging
import random
import socket
import types

import pytest
from distributed import Client

from dask_vmprovider import GCPCluster, Manager
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import NetworkError, PermissionDeniedError, UnreachableError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.transport.dialers import DialError
from tests.clouds import nat
from tests.clouds.gce.iap import PERMISSION
from tests.front.kit import plant
from tests.kit import CHEAP, assert_nothing_left, until
from tests.network.kit import page

DATA = random.Random(0).randbytes(12_000_000)


@pytest.fixture
def rig(start_cloud, start_iap):
    """A VM whose port 8788 echoes, and a way to open a tunnel to it."""
    cloud = start_cloud("gce", guests="none")
    iap, provider = start_iap(cloud), Account("gce", {"tunnel": "iap"}).provider()
    (vm,) = provider.list_vms(plant(cloud, "echo", workers=0, tunnel="iap").id)
    listener = socket.create_server((cloud.scheduler_vm.private_address, 8788))

    def echo(connection):
        with connection:
            while data := connection.recv(1 << 16):
                connection.sendall(data)

    def accept():
        while True:
            in_thread(echo, listener.accept()[0])

    in_thread(accept)
    yield types.SimpleNamespace(
        cloud=cloud, iap=iap, open=lambda port=8788: provider.open_tunnel(vm, port, 30)
    )
    nat.close_all([listener])


@pytest.mark.parametrize("how", ["drop", "login"])
def test_no_byte_is_lost_either_way_when_the_tunnel_resumes(how, rig, caplog):
    caplog.set_level(logging.DEBUG)
    with rig.open() as tunnel, tunnel.makefile("rb") as stream:
        in_thread(tunnel.sendall, DATA)
        received = b""
        for count in range(3):
            until(lambda: rig.iap.resumptions == count)  # noqa: B023
            received += stream.read(100_001)
            if how == "login":
                rig.cloud.auth.expire_tokens()
            rig.iap.cut(4004 if how == "login" else None)
        assert received + stream.read(len(DATA) - len(received)) == DATA
    assert rig.iap.resumptions == 3
    until(lambda: not rig.iap._sessions, 10)
    assert "test-token" not in caplog.text


@pytest.mark.parametrize("fault", ["forgotten", "closed", "bad ack"])
def test_a_tunnel_that_cannot_resume_ends(fault, rig):
    with rig.open() as tunnel:
        if fault == "bad ack":
            rig.iap.ack_error = 1000
            tunnel.sendall(b"x")
        else:
            rig.iap.cut(4010 if fault == "closed" else None, forget=fault == "forgotten")
        assert tunnel.recv(1) + tunnel.recv(1) in (b"", b"x")
    assert rig.iap.resumptions == 0


def test_each_refusal_names_its_leg(rig):
    with pytest.raises(DialError, match=r"no answer from \S+ on port 22 \(4003") as caught:
        rig.open(22)
    assert not caught.value.remedy
    rig.cloud.denied.add(PERMISSION)
    with pytest.raises(DialError, match="4033") as caught:
        rig.open()
    assert "roles/iap.tunnelResourceAccessor" in caught.value.remedy


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("rights", PermissionDeniedError, PERMISSION),
        ("inspected", NetworkError, "issued by 'CN=corp'.* SSL_CERT_FILE"),
        ("proxy", NetworkError, "IAP cannot be reached. The proxy .* refused the login"),
    ],
)
def test_iap_is_tried_before_any_vm(
    fault, error, words, start_cloud, start_iap, proxy, monkeypatch
):
    cloud, options = start_cloud("gce", guests="none"), {"tunnel": "iap"}
    start_iap(cloud)
    if fault == "rights":
        cloud.denied.add(PERMISSION)
    elif fault == "inspected":
        monkeypatch.delenv("SSL_CERT_FILE")
    else:
        options["proxy"] = proxy.url_with("wrong")
    with pytest.raises(error, match=words) as caught:
        GCPCluster(**CHEAP, **options)
    assert cloud.machines == []
    failed = {f.check: f.detail for f in Manager("gce", **options).diagnose() if not f.passed}
    assert failed == {"route": caught.value.cause}


def test_a_cluster_with_no_public_address_keeps_its_futures_through_a_drop(
    start_cloud, start_iap, proxy
):
    cloud = start_cloud("gce")
    iap, options = start_iap(cloud), {"tunnel": "iap", "public_ip": False, "proxy": proxy.url}
    with (
        GCPCluster(**CHEAP, **options, name="inside", worker_on_scheduler=True) as cluster,
        Client(cluster) as client,
    ):
        vm = cloud.scheduler_vm
        assert vm.public_address is None
        assert [s for s in ("35.235.240.1", "10.0.0.1") if cloud.admits(vm, 8788, s)] == [
            "35.235.240.1"
        ]
        future = client.submit(bytes, 1_000_000)
        future.result()
        proxy.cut()
        assert future.result() == bytes(1_000_000)
        assert iap.resumptions
        with Manager("gce").dashboard("inside") as tunnel:
            assert page(f"{tunnel.url}/health") == b"ok"
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_firewall_that_keeps_iap_out_is_named(start_cloud, start_iap):
    cloud = start_cloud("gce")
    start_iap(cloud)
    with pytest.raises(UnreachableError, match=r"firewall is in the way. .*4003.* 35.235.240.0/20"):
        GCPCluster(**CHEAP, tunnel="iap", manage_firewall=False)
    assert_nothing_left(cloud)
