"""Clusters behind a proxy or a proxy_command, and what is said when a leg fails."""

import logging
import os
import socket

import psutil
import pytest
from distributed import Client

from dask_vmprovider import EC2Cluster, Manager
from dask_vmprovider.errors import NetworkError, UnreachableError, VMProviderWarning
from dask_vmprovider.gcp.connection import Http
from dask_vmprovider.options.proxies import Proxy as Address
from dask_vmprovider.transport.dialers import Dial, DialError, DirectOr, web_context
from dask_vmprovider.transport.proxies import ProxyDialer
from tests.clouds import nat
from tests.clouds.certificates import server_context
from tests.kit import CHEAP, assert_nothing_left, cluster_class, until
from tests.network.kit import NETCAT, USUAL_PORT, assert_kept_secret, page
from tests.network.proxy import ASCII_PASSWORD


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A dial to a server that answers over TLS."""
    context, listener = server_context(tmp_path / "site"), socket.create_server(("127.0.0.1", 0))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "site/ca.pem"))

    def answer(raw):
        with context.wrap_socket(raw, server_side=True) as peer:
            peer.recv(1000)
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")

    def serve():
        while True:
            nat.spawn(quietly, answer, listener.accept()[0])

    def quietly(call, *arguments):
        try:
            call(*arguments)
        except OSError:
            return

    nat.spawn(quietly, serve)
    yield Dial(*listener.getsockname(), web_context(), 10)
    nat.close_all([listener])


def greeting(dialer, dial):
    with dialer.connect(dial) as connection:
        connection.sendall(b"GET")
        return connection.recv(100)[-2:]


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_each_kind_of_proxy_carries_tls_and_says_which_leg_fails(
    scheme, site, start_proxy, tmp_path, monkeypatch
):
    tls = server_context(tmp_path / "proxy", authority="it") if scheme == "https" else None
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "proxy/ca.pem"))
    proxy = start_proxy(
        scheme, tls=tls, **({"password": ASCII_PASSWORD} if scheme == "socks5" else {})
    )
    dialer = ProxyDialer(Address.at(proxy.url))
    assert greeting(dialer, site) == b"hi"

    with pytest.raises(DialError, match=r"got no answer from 127\.0\.0\.1:1") as caught:
        dialer.connect(Dial("127.0.0.1", 1, None, 10))
    assert not caught.value.is_final
    proxy.allows = lambda host, port: False
    with pytest.raises(DialError, match="policy of the proxy"):
        dialer.connect(site)
    stranger = ProxyDialer(Address.at(proxy.url_with("hunter2-wrong")))
    for _ in range(3):
        with pytest.raises(DialError, match="refused the login") as caught:
            stranger.connect(site)
    assert proxy.refused_logins == 1, "the account would be locked"
    assert "hunter2" not in caught.value.cause + caught.value.remedy


def test_a_proxy_from_the_variables_is_used_only_where_it_is_needed(site, proxy, tmp_path):
    proxy.inspects = server_context(tmp_path / "inspector", authority="Inspector")
    dialer = DirectOr(ProxyDialer(Address.at(proxy.url)))
    assert greeting(dialer, site) == b"hi"
    assert dialer.is_direct
    nowhere = Dial("127.0.0.1", 1, site.context, 10)
    with pytest.raises(ConnectionRefusedError):  # it keeps to the route that has worked
        dialer.connect(nowhere)
    with pytest.raises(DialError, match=r"directly gave: .*refused.* issued by 'CN=Inspector'"):
        dialer.connect(nowhere)


def test_calls_to_google_go_through_the_proxy_of_the_variables(site, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("https_proxy", proxy.url)
    reach = proxy._reach
    proxy._reach = lambda host, port: reach(host, site.port)
    http = Http(timeout=10, ca_certs=str(tmp_path / "site/ca.pem"))
    assert http.request("https://127.0.0.1:1/")[1] == b"hi"
    http.close()


def break_route(case, proxy):
    """The options of a route that is broken in this way."""
    if case == "ntlm":
        proxy.offers = "NTLM"
    proxy.allows = lambda host, port: case != "port" or port == 443
    return {
        "login": {"proxy": proxy.url_with("hunter2-wrong")},
        "no login": {"proxy": proxy.address},
        "down": {"proxy": "http://jo:hunter2@127.0.0.1:1"},
        "program": {"proxy_command": "no-such-program %h %p"},
        "cloud's program": {"proxy_command": "no-such-program %i"},
        "key": {"proxy_command": "echo Permission denied, token=hunter2 >&2; exit 255 # %h"},
    }.get(case, {"proxy": proxy.url})


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("login", "refused the login"),
        ("no login", "wants a login"),
        ("ntlm", "only a login by NTLM"),
        ("port", "allows port 443, and not port 8788"),
        ("down", "127.0.0.1:1 cannot be reached"),
        ("program", "no-such-program.* not found"),
        ("cloud's program", "no-such-program, which is not installed"),
        ("key", "Permission denied"),
    ],
)
def test_a_route_that_cannot_work_is_refused_before_any_vm(case, words, start_cloud, proxy):
    cloud, options = start_cloud("gce", guests="none"), {**USUAL_PORT, **break_route(case, proxy)}
    with pytest.raises(NetworkError, match=words) as caught:
        cluster_class(cloud)(**CHEAP, **options)
    assert cloud.machines == []
    assert_kept_secret("hunter2", cloud, caught.value)
    if case in ("login", "key"):
        (route,) = (f for f in Manager("gce", **options).diagnose() if f.check == "route")
        assert (route.passed, route.detail) == (False, caught.value.cause)


@pytest.mark.parametrize("leg", ["inspection", "policy"])
def test_what_only_a_vm_can_show_ends_the_start_at_once(leg, start_cloud, proxy, tmp_path):
    cloud = start_cloud("gce", guests="none")
    proxy.inspects = server_context(tmp_path, authority="Acme Inspection")
    proxy.allows = lambda host, port: leg != "policy"
    words = {"inspection": "issued by 'CN=Acme Inspection'", "policy": "policy of the proxy"}[leg]
    with (
        pytest.warns(VMProviderWarning, match="addresses"),
        pytest.raises(UnreachableError, match=words),
    ):
        cluster_class(cloud)(**CHEAP, **USUAL_PORT, proxy=proxy.url)
    assert_nothing_left(cloud)


def test_a_cluster_works_through_a_proxy_and_comes_back_after_a_cut(cloud, proxy, launch, caplog):
    caplog.set_level(logging.DEBUG, "dask_vmprovider")
    cluster = launch(cloud, name="behind", n_workers=1, proxy=proxy.url, **USUAL_PORT)
    assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
    with Client(cluster) as client:
        assert client.submit(sum, [1, 2]).result() == 3
        before = client.scheduler_comm
        proxy.cut(only_clients=True)
        until(lambda: client.status == "running" and client.scheduler_comm is not before)
        until(lambda: "is back" in caplog.text)
        assert client.submit(sum, [3, 4]).result() == 7
        # The hub has let go of the old connection, whose late end would close the client.
        actions = [each["action"] for _, each in client.get_events(client.id)]
        assert [each for each in actions if "client" in each][1:] == ["remove-client", "add-client"]
        cluster.scale(0)
        until(lambda: not cluster.scheduler_info["workers"])
    assert set(proxy.targets) == {(cloud.scheduler_vm.public_address, 8788)}

    manager, asked = Manager(cloud.kind, proxy=proxy.url), len(proxy.targets)
    with manager.dashboard("behind") as tunnel:
        assert page(f"{tunnel.url}/health") == b"ok"
    assert len(proxy.targets) > asked
    with pytest.raises(UnreachableError, match="refused the login") as caught:
        cluster_class(cloud).from_name("behind", proxy=proxy.url_with("hunter2-wrong"))
    assert_kept_secret(
        "hunter2", cloud, caplog.text, caught.value, cluster.get_logs(), cluster.report()
    )


@pytest.mark.slow
def test_a_direct_route_goes_on_working_beside_a_useless_proxy(
    start_cloud, proxy, launch, monkeypatch
):
    cloud = start_cloud("ec2")
    monkeypatch.setenv("https_proxy", proxy.url_with("wrong"))
    with pytest.warns(VMProviderWarning, match="only a direct connection can work"):
        cluster = launch(cloud, worker_on_scheduler=True, **USUAL_PORT)
    assert cluster.scheduler_address == f"tls://{cloud.scheduler_vm.public_address}:8786"
    with Client(cluster) as client:
        assert client.submit(sum, [1, 2]).result() == 3
    assert proxy.refused_logins <= 2


@pytest.mark.slow
def test_the_cluster_object_comes_back_after_a_direct_route_is_cut(cloud, launch, caplog):
    cluster = launch(cloud, n_workers=1)
    cloud.scheduler_vm.guest.nat.cut()
    until(lambda: "is back" in caplog.text)
    cluster.scale(2)
    until(lambda: len(cluster.scheduler_info["workers"]) == 2)


@pytest.mark.slow
def test_proxy_command_is_told_of_the_vm_and_leaves_no_process(start_cloud, tmp_path):
    cloud, log = start_cloud("ec2"), tmp_path / "log"
    options = {"public_ip": False, "proxy_command": f"{NETCAT} %h %p {log} %n %i %z 100%%"}
    with (
        EC2Cluster(**CHEAP, **options, worker_on_scheduler=True) as cluster,
        Client(cluster) as client,
    ):
        assert client.submit(bytes, 5_000_000).result() == bytes(5_000_000)
        vm = cloud.scheduler_vm
        runs = [line.split() for line in log.read_text().splitlines()]
        assert {tuple(run[1:]) for run in runs} == {
            (cluster.scheduler.name, vm.id, vm.zone, "100%")
        }
        assert all(
            os.getsid(int(r[0])) != os.getsid(0) for r in runs[-1:] if psutil.pid_exists(int(r[0]))
        )
    until(lambda: not any(psutil.pid_exists(int(run[0])) for run in runs), 30)
