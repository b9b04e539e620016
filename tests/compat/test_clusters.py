"""Clusters that the first release started, in the hands of the current code."""

import os

import pytest

from dask_vmprovider import Manager
from dask_vmprovider.errors import ConfigurationError
from tests.kit import assert_nothing_left, cluster_class, until

slow = pytest.mark.slow

START_AND_LEAVE = """
cluster = Cluster(name="old", n_workers=1, **options)
with cluster.get_client() as client:
    client.publish_dataset(answer=client.scatter(41))
cluster.detach()
"""


def attach(cloud, **options):
    return cluster_class(cloud).from_name("old", progress="none", **options)


def scale_up_and_down(cloud, cluster, release):
    """From one worker to two and back, with a result on each that must survive."""
    (inherited,) = cloud.worker_vms
    with cluster.get_client() as client:
        cluster.scale(2)
        cluster.wait_for_workers(2)
        assert inherited in cloud.worker_vms
        release.assert_runs_on_every_worker_and_the_scheduler(client)
        held = [client.scatter(21, workers=[each], hash=False) for each in client.nthreads()]

        cluster.scale(1)
        until(lambda: len(cluster.workers) == len(cloud.worker_vms) == 1)
        assert client.submit(sum, held).result() == 42
    assert len(cloud.machines) == 3
    assert cluster.errors == []


def assert_still_computes(cluster):
    with cluster.get_client() as client:
        assert client.submit(lambda x: x + 1, client.get_dataset("answer")).result() == 42


@pytest.mark.parametrize("kind", ["gce", pytest.param("ec2", marks=slow)])
def test_a_plain_cluster_is_taken_over(release, start_cloud, kind):
    cloud = start_cloud(kind)
    release.run(cloud, START_AND_LEAVE, options={})
    with attach(cloud) as cluster:
        scale_up_and_down(cloud, cluster, release)
        assert_still_computes(cluster)
        with pytest.raises(ConfigurationError, match="a release that has no fast disks"):
            cluster.add_worker_group("fast", 1, local_ssd=True)
        cluster.shutdown()
    assert_nothing_left(cloud)
    assert len(Manager(kind).report("old").vms) == 3


@pytest.mark.parametrize("kind", ["ec2", pytest.param("gce", marks=slow)])
def test_a_detached_cluster_takes_commands(release, start_cloud, kind):
    cloud = start_cloud(kind)
    release.run(cloud, START_AND_LEAVE, options={"detached": True, **cloud.controller_options()})
    release.assert_controls(cloud)
    left_at = len(cloud.calls)
    with attach(cloud) as cluster:
        scale_up_and_down(cloud, cluster, release)
        assert_still_computes(cluster)
        changes = [
            call
            for call in cloud.calls[left_at:]
            if cloud.verbs.get(call.operation) in ("launch", "delete")
        ]
        assert len(changes) >= 2
        assert all(map(cloud.made_by_vm, changes))
        cluster.shutdown()
    assert_nothing_left(cloud)


@slow
def test_an_old_client_leads_while_a_new_one_scales(release, cloud):
    body = """
    with Cluster(name="old", n_workers=1) as cluster:
        print("up")
        input()
        print(cluster._deployment.line.leads, len({e.vm for e in cluster.history}), cluster.errors)
    """
    with release.script(cloud, body) as old:
        assert old.stdout.readline() == "up\n"
        with attach(cloud) as cluster:
            scale_up_and_down(cloud, cluster, release)
            assert old.communicate("\n", timeout=90)[0] == "True 3 []\n"
            until(lambda: cluster.status.name == "closed")
    assert old.returncode == 0
    assert_nothing_left(cloud)


@slow
@pytest.mark.parametrize("detached", [False, True], ids=["plain", "detached"])
def test_a_paused_cluster_is_resumed(release, cloud, detached):
    options = {"detached": True, **cloud.controller_options()} if detached else {}
    release.run(cloud, "Cluster(name='old', n_workers=1, **options).pause()", options=options)
    assert [machine.state for machine in cloud.vms] == ["stopped", "stopped"]
    assert Manager(cloud.kind).get("old").state == "paused"
    with attach(cloud) as cluster:
        cluster.resume()
        assert Manager(cloud.kind).get("old").state == "running"
        scale_up_and_down(cloud, cluster, release)
        cluster.shutdown()
    assert_nothing_left(cloud)


@slow
def test_an_export_is_adopted_on_another_computer(release, cloud, tmp_path):
    body = START_AND_LEAVE.replace("cluster.detach()", "print(cluster.export()); cluster.detach()")
    exported = release.run(cloud, body, options={})
    os.environ["DASK_VM_HOME"] = str(tmp_path)
    with attach(cloud, record=exported) as cluster:
        assert_still_computes(cluster)
        cluster.shutdown()
    assert_nothing_left(cloud)
