"""Code that has only the scheduler's address."""

import os
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client, Security, get_client, get_worker, worker_client
from distributed.comm.core import FatalCommClosedError

from dask_vmprovider.cluster import addresses
from dask_vmprovider.errors import ConfigurationError
from tests.kit import until

LOADER = "distributed.client.security-loader"
NANNY = {"worker_class": "distributed.Nanny", "worker_options": {"port": 9200}}
USERS_KEYS = Security()


def users_loader(info):
    return USERS_KEYS


def reached(address):
    """Which scheduler a new client reaches, and where it has really connected."""
    with Client(address, set_as_default=False, timeout=30) as client:
        return client.scheduler_info()["id"], client.scheduler_comm.comm.peer_address


def check_both_addresses_from_both_sides(cluster):
    outside, inside = cluster.scheduler_address, cluster.scheduler.address
    identity = cluster.scheduler_info["id"]
    assert outside != inside
    # In the tests either address leads to the scheduler from anywhere, so the peer is compared.
    assert reached(outside) == reached(inside) == (identity, outside)

    def in_a_task():
        def reach(address):
            with Client(address, set_as_default=False) as client:
                return client.scheduler_info()["id"], client.scheduler_comm.comm.peer_address

        with ThreadPoolExecutor(1) as pool:
            found = [reach(inside), reach(outside), pool.submit(reach, outside).result()]
        with worker_client() as client:
            answers = [client.submit(abs, -1).result()]
            answers += [get_client(each).submit(abs, -2).result() for each in (inside, outside)]
        # Straight from the worker, which takes the same keys.
        get_worker().left_open = client = Client(outside, set_as_default=False)
        answers.append(client.gather(client.scatter(3, direct=True), direct=True))
        return found, answers, str(dask.config.config) + str(os.environ)

    with Client(outside) as client:
        found, answers, settings = client.submit(in_a_task).result(timeout=120)
    assert found == [(identity, inside)] * 3
    assert answers == [1, 2, 2, 3]
    assert "-----BEGIN" not in settings + str(dask.config.config) + str(os.environ)


@pytest.mark.slow
def test_two_open_clusters_are_each_reached_by_address(start_cloud, launch):
    cloud = start_cloud("ec2")
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(launch, "local")
        first = launch(cloud, n_workers=1, **NANNY)
        second = starting.result()
    assert until(lambda: [*first.scheduler_info["workers"].values()])[0]["nanny"].endswith(":9200")
    check_both_addresses_from_both_sides(first)
    assert reached(second.scheduler_address)[0] == second.scheduler_info["id"]

    # The clients that the task left open are not the user's, and do not keep the cluster alive.
    assert first._session.ask_scheduler("overview", leaving=[])["client_silence"] is None
    with pytest.raises(FatalCommClosedError):
        Client(first.scheduler_address, security=second.security)

    first.close()
    assert (
        get_client(second.scheduler_address).scheduler_info()["id"] == second.scheduler_info["id"]
    )
    get_client().close()
    second.close()
    assert dask.config.get(LOADER) is None


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"security": False}, {"scheduler_port": 8788}], ids=str)
def test_a_tunnels_address_works_in_a_task(start_cloud, launch, options, recwarn):
    cluster = launch(start_cloud("gce"), n_workers=1, **options)
    assert "127.0.0.1:" in cluster.scheduler_address
    check_both_addresses_from_both_sides(cluster)


@pytest.mark.slow
def test_the_address_works_after_a_resume_and_in_a_process_that_attaches(start_cloud, launch):
    cluster = launch(start_cloud("ec2"))
    cluster.pause()
    cluster.resume()
    assert reached(cluster.scheduler_address)[0] == cluster.scheduler_info["id"]
    cluster.detach()
    assert dask.config.get(LOADER) is None
    attached = type(cluster).from_name(cluster.name)
    assert reached(attached.scheduler_address)[0] == attached.scheduler_info["id"]
    attached.shutdown()


@pytest.fixture
def route():
    routes = []

    def add(name, address, private_address):
        routes.append(addresses.Route(name, name, address, private_address, Security()))
        addresses.register(routes[-1])
        return routes[-1]

    with dask.config.set({LOADER: f"{__name__}.users_loader"}):
        yield add
        for each in routes:
            addresses.unregister(each)
        assert dask.config.get(LOADER) == f"{__name__}.users_loader"


def test_the_users_own_loader_gets_every_other_address(route):
    ours = route("a", "tls://127.0.0.2:8786", "tls://127.0.0.3:8786")
    assert addresses.load_security({"address": ours.address}) is ours.security
    assert addresses.load_security({"address": "tls://127.0.0.2:9"}) is USERS_KEYS


def test_a_private_address_that_two_clusters_share_is_refused(route):
    route("east", "tls://127.0.0.2:8786", "tls://127.0.0.9:8786")
    route("west", "tls://127.0.0.3:8786", "tls://127.0.0.9:8786")
    with pytest.raises(ConfigurationError, match=r"(?s)east and west.*scheduler_address"):
        Client("tls://127.0.0.9:8786")

    nearby = route("nearby", "tls://127.0.0.9:8786", "tls://127.0.0.9:8786")
    assert addresses.load_security({"address": nearby.address}) is nearby.security
