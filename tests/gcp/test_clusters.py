"""Whole clusters, for what only Google Cloud has."""

import socket

import pytest
from distributed import get_worker

from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.gcp import GCPCluster
from dask_vmprovider.transport.tls import boot_keys
from tests.gcp.conftest import Driver, eventually

CHEAP = {"bootstrap": False, "worker_class": "distributed.Worker", "progress": "none"}


def hosts_that_run_tasks(client):
    workers = client.scheduler_info(n_workers=-1)["workers"]
    tasks = [client.submit(lambda: get_worker().ip, workers=each, pure=False) for each in workers]
    return set(client.gather(tasks))


@pytest.mark.slow
def test_a_job_runs_on_every_host_of_a_slice_and_a_lost_host_replaces_it(start_cloud):
    cloud = start_cloud("gce")
    options = {"tpu_type": "v5p-16", **cloud.controller_options(), **CHEAP}
    with GCPCluster(n_workers=1, **options) as cluster, cluster.get_client() as client:
        (first,) = cloud.tpus.nodes
        assert hosts_that_run_tasks(client) == {host.private_address for host in first.hosts}
        assert len(first.hosts) == 2

        cloud.stop(first.hosts[1])

        eventually(lambda: cloud.tpus.nodes not in ([], [first]) and first.gone_at, seconds=120)
        (second,) = cloud.tpus.nodes
        cluster.wait_for_workers(2)
        assert hosts_that_run_tasks(client) == {host.private_address for host in second.hosts}
    assert (cloud.vms, cloud.tpus.nodes, cloud.other_left()) == ([], [], [])


def test_a_slice_whose_stub_gives_up_deletes_itself(start_cloud):
    cloud = start_cloud("gce")
    driver = Driver(tpu_type="v5p-16", **cloud.controller_options())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host, port = deaf.getsockname()
        boot = Boot(boot_keys(driver.cluster.id, None), port, 8786, boot_timeout=0.1)
        driver.user_data = boot.user_data(host, None)
        driver.launch()
        eventually(lambda: cloud.tpus.nodes == [], seconds=30)
    assert any("the bundle never arrived" in cloud.console(host) for host in cloud.machines)
