"""``allow_ingress_from="me"``."""

import types

import pytest
from distributed import Client

from dask_vmprovider import EC2Cluster, Manager
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.options.proxies import Proxy
from dask_vmprovider.transport import own_address
from dask_vmprovider.transport.proxies import ProxyDialer
from tests.clouds import KINDS
from tests.clouds.guests import CLIENT_ADDRESS
from tests.clouds.web import Response, Server
from tests.front.kit import plant
from tests.kit import assert_nothing_left, cluster_class, until

HOME, HOTEL, COLLEAGUE, OFFICE = CLIENT_ADDRESS, "198.51.100.1", "198.51.100.2", "192.0.2.9"


@pytest.fixture
def checkip(monkeypatch):
    """A page that tells this computer its address."""
    checkip = types.SimpleNamespace(answer=f"{HOME}\n")
    server = Server(lambda request: Response(200, checkip.answer.encode()))
    monkeypatch.setenv("DASK_VM_CHECKIP_URL", server.url)
    yield checkip
    server.close()


def admitted(cloud, port=8788):
    addresses = HOME, HOTEL, COLLEAGUE, OFFICE
    return {each for each in addresses if cloud.admits(cloud.scheduler_vm, port, each)}


def test_an_address_that_cannot_be_had_stops_the_start(checkip, start_cloud):
    cloud, checkip.answer = start_cloud("ec2", guests="none"), "<html>Log in to the hotel</html>"
    with pytest.raises(ConfigurationError, match="this computer's public address"):
        EC2Cluster(allow_ingress_from="Me", progress="none")
    with pytest.raises(ConfigurationError, match="private address or range"):
        EC2Cluster(allow_ingress_from="me", public_ip=False)
    assert cloud.machines == []
    assert_nothing_left(cloud)


def test_the_address_is_asked_for_by_the_clusters_route(checkip, proxy):
    assert own_address.public_ranges(ProxyDialer(Proxy.at(proxy.url))) == (f"{HOME}/32",)
    assert len(proxy.targets) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fixed", [(), (OFFICE,)])
def test_each_computer_replaces_only_its_own_address(kind, fixed, start_cloud):
    cloud = start_cloud(kind, guests="none")
    options = {"allow_ingress_from": ["me", *fixed], "extra_ports": [22]}
    cluster, provider = plant(cloud, "mine", 0, **options), Account(kind, options).provider()
    assert admitted(cloud) == {*fixed}
    for computer, address in ("a" * 8, HOME), ("b" * 8, COLLEAGUE), *[("a" * 8, HOTEL)] * 2:
        provider.admit(cluster, computer, [f"{address}/32"])
    assert admitted(cloud) == admitted(cloud, 22) == {HOTEL, COLLEAGUE, *fixed}
    assert admitted(cloud, 8787) == set()

    Manager(kind).delete("mine")
    provider.admit(cluster, "a" * 8, [f"{HOME}/32"])
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_the_firewall_follows_this_computer_to_another_network(cloud, launch, checkip):
    cluster = launch(cloud, allow_ingress_from="me", worker_on_scheduler=True)
    assert admitted(cloud) == {HOME}
    with Client(cluster, timeout=120) as client:
        before, checkip.answer = client.scheduler_comm, HOTEL
        cloud.move_client(HOTEL)
        until(lambda: admitted(cloud) == {HOTEL})
        until(lambda: client.status == "running" and client.scheduler_comm is not before)
        assert client.submit(sum, [1, 2]).result() == 3
    cluster.detach()

    checkip.answer = COLLEAGUE
    cloud.move_client(COLLEAGUE)
    cluster_class(cloud).from_name(cluster.name, progress="none").shutdown()
    assert_nothing_left(cloud)
