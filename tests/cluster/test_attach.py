"""Leaving a cluster, and coming back to it."""

import json
import os
import stat
from pathlib import Path

import pytest

from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterExistsError,
    ClusterNotFoundError,
    RecordError,
)
from tests.kit import assert_nothing_left, cluster_class, run_client, until


def attach(cloud, name, **options):
    return cluster_class(cloud).from_name(name, progress="none", **options)


def test_a_second_process_takes_up_what_the_first_left(cloud, launch):
    first = run_client(
        cloud,
        """
        cluster = Cluster(name="My_Run", n_workers=1, shutdown_on_close=False, no_client_timeout=8)
        client = cluster.get_client()
        client.publish_dataset(answer=client.scatter(42))
        """,
    )
    assert first.wait() == 0
    first.stdout.close()
    (inherited,) = cloud.worker_vms

    with pytest.raises(ClusterExistsError, match="from_name"):
        launch(cloud, name="My_Run")
    with pytest.raises(ClusterNotFoundError, match="my-run"):
        attach(cloud, "my-rum")

    with attach(cloud, "My_Run") as cluster, cluster.get_client() as client:
        assert client.get_dataset("answer").result() == 42
        cluster.scale(2)
        cluster.wait_for_workers(2)
    assert len(cloud.worker_vms) == 2
    assert inherited in cloud.worker_vms

    attach(cloud, "My_Run").shutdown()
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_two_attached_objects_agree_on_the_size(cloud, launch):
    founder = launch(cloud, n_workers=1)
    with attach(cloud, founder.name) as visitor:
        visitor.scale(2)
        visitor.wait_for_workers(2)
        assert founder.workers.keys() == visitor.workers.keys()

        founder.scale(1)
        until(lambda: len(visitor.workers) == len(cloud.worker_vms) == 1)

        founder.detach()
        visitor.scale(0)
        until(lambda: cloud.worker_vms == [])
        assert len(cloud.machines) == 3
        visitor.shutdown()
    assert_nothing_left(cloud)


def test_the_founder_hears_why_when_another_shuts_the_cluster_down(launch):
    founder = launch("local")
    attach("local", founder.name).shutdown()
    until(lambda: founder.status.name == "closed")
    with pytest.raises(ClusterEndedError):
        founder.scale(1)


def test_the_record_is_a_secret_that_can_be_carried_to_another_computer(
    launch, start_cloud, tmp_path
):
    cloud = start_cloud("ec2")
    cluster = launch(cloud, name="shared", env_vars={"TOKEN": "hunter2-hunter2"})
    exported = cluster.export()
    (path,) = Path(os.environ["DASK_VM_HOME"], "clusters").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    whole = path.read_text()
    assert json.loads(whole)["format"] == 2
    assert "hunter2" not in whole

    for text, words in ((whole[:200], "cut short"), ('{"format": 99}', "Upgrade")):
        path.write_text(text)
        with pytest.raises(RecordError, match=words):
            attach(cloud, "shared")
        with pytest.raises(RecordError, match=words):
            attach(cloud, "shared", record=exported)
    cluster.detach()
    assert path.read_text() == '{"format": 99}'

    os.environ["DASK_VM_HOME"] = str(tmp_path)
    with pytest.raises(RecordError, match="export"):
        attach(cloud, "shared")
    with pytest.raises(RecordError, match="cut short"):
        attach(cloud, "shared", record=exported[:-20])
    attach(cloud, "shared", record=exported).shutdown()
    assert_nothing_left(cloud)
    assert "PRIVATE KEY" not in next((tmp_path / "clusters").iterdir()).read_text()
