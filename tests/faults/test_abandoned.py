"""With nobody to close it, a cluster ends by itself. With work to do, it does not."""

import signal
import time

import pytest

from dask_vmprovider import errors
from tests.faults.kit import expect, real_workers, running, script, tell
from tests.kit import assert_nothing_left, cluster_class, until

SLACK = 20
"""Seconds for a guest to say goodbye and stop Dask, on a busy computer."""


def reap(cloud):
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


@real_workers
@pytest.mark.usefixtures("launch")
def test_the_client_is_killed(cloud):
    body = """
    cluster = Cluster(n_workers=1, no_client_timeout=8)
    client = cluster.get_client()
    print("up")
    input()
    """
    with script(cloud, body) as client:
        expect(client, "up")
        assert cluster_class(cloud).reap() == []
        client.kill()
        killed = time.time()
    until(lambda: not running(cloud))
    assert len(cloud.machines) == 2
    for machine in cloud.machines:
        assert machine.ended - killed < 8 + SLACK
        assert "dask-vm: ending: " in cloud.console(machine)
    reap(cloud)


@pytest.mark.slow
@real_workers
@pytest.mark.usefixtures("launch")
def test_the_client_is_killed_and_the_scheduler_is_lost(cloud):
    with script(cloud, "Cluster(n_workers=1, no_client_timeout=8); print('up'); input()") as client:
        expect(client, "up")
    (worker,) = cloud.worker_vms
    cloud.destroy(cloud.scheduler_vm)
    until(lambda: worker.ended, 8 + SLACK)
    assert "ending: the scheduler cannot be reached" in cloud.console(worker)
    reap(cloud)


@real_workers
@pytest.mark.usefixtures("launch")
@pytest.mark.slow
def test_the_bundle_never_arrives(cloud):
    options = "n_workers=1, boot_timeout=3, allow_ingress_from='198.51.100.0/24'"
    with script(cloud, f"Cluster({options})"):
        until(lambda: cloud.worker_vms)
    until(lambda: not running(cloud))
    assert len(cloud.machines) == 2
    assert all("the bundle never arrived" in cloud.console(each) for each in cloud.machines)
    reap(cloud)


@pytest.mark.slow
@pytest.mark.usefixtures("launch")
def test_the_boot_fails_with_the_client_gone(cloud, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    lines = [f"touch {began}", f"until [ -e {go} ]; do sleep 0.1; done", "false"]
    with script(cloud, f"Cluster(extra_bootstrap={lines!r}, no_client_timeout=5)"):
        until(began.exists)
    go.touch()
    until(lambda: not running(cloud), 5 + SLACK)
    assert "ending: its boot or its Dask process failed" in cloud.console(cloud.machines[0])
    reap(cloud)


@real_workers
@pytest.mark.usefixtures("launch")
@pytest.mark.slow
def test_the_client_sleeps_for_less_than_the_timeout(cloud):
    body = """
    with Cluster(n_workers=1, no_client_timeout=40) as cluster, cluster.get_client() as client:
        held = client.scatter(41)
        print("up")
        input()
        time.sleep(2)  # for the controller to draw any wrong conclusion
        print(client.submit(lambda x: x + 1, held).result(), cluster.errors)
    """
    with script(cloud, body) as client:
        expect(client, "up")
        client.send_signal(signal.SIGSTOP)
        time.sleep(10)
        client.send_signal(signal.SIGCONT)
        tell(client)
        expect(client, "42 []")
        assert client.wait(90) == 0
    assert len(cloud.machines) == 2
    assert_nothing_left(cloud)


@pytest.mark.slow
@pytest.mark.usefixtures("launch")
def test_the_client_sleeps_for_longer_than_the_timeout(cloud):
    body = """
    cluster = Cluster(no_client_timeout=6)
    client = cluster.get_client()
    print("up")
    input()
    cluster.wait_for_workers(1, timeout=60)
    """
    with script(cloud, body) as client:
        expect(client, "up")
        client.send_signal(signal.SIGSTOP)
        until(lambda: not running(cloud), 6 + SLACK)
        client.send_signal(signal.SIGCONT)
        tell(client)
        assert client.wait(90) == 1
        why = "ClusterEndedError: The cluster has ended: no client was in touch for 6 seconds"
        assert why in client.stderr.read()
    assert_nothing_left(cloud)


def test_the_cluster_is_idle(cloud, launch, capsys):
    cluster = launch(cloud, idle_timeout=5, progress="plain")
    said = capsys.readouterr().err
    assert "after 10 minutes with no client, or 5 seconds idle, or 7 days in all" in said
    until(lambda: not (cloud.vms or cloud.other_left()), 5 + SLACK)
    for call in (cluster.adapt, lambda: cluster.scale(1)):
        with pytest.raises(errors.ClusterEndedError, match=r"idle for 5 seconds \(idle_timeout\)"):
            call()
    assert "starting the scheduler" in cluster.get_logs()["Scheduler"]
    assert_nothing_left(cloud)


@pytest.mark.slow
@real_workers
@pytest.mark.usefixtures("launch")
def test_a_running_task_holds_off_both_timeouts(cloud, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    task = f"touch {began}; until [ -e {go} ]; do sleep 0.2; done"
    body = f"""
    import os, distributed
    cluster = Cluster(n_workers=1, no_client_timeout=7, idle_timeout=7)
    distributed.fire_and_forget(cluster.get_client().submit(os.system, {task!r}))
    input()
    """
    with script(cloud, body):
        until(began.exists)
    time.sleep(12)
    assert len(running(cloud)) == 2
    go.touch()
    until(lambda: not running(cloud), 7 + SLACK)
    reap(cloud)


@pytest.mark.slow
def test_the_lifetime_ends_a_busy_cluster(cloud, launch):
    cluster = launch(cloud, max_lifetime=25, worker_on_scheduler=True)
    began = cloud.scheduler_vm.created
    with cluster.get_client() as client:
        task = client.submit(time.sleep, 600)
        until(lambda: any(client.processing().values()))
        assert task.status == "pending"
        until(lambda: not (cloud.vms or cloud.other_left()), 25 + SLACK)
    assert cloud.machines[0].ended - began > 20
    with pytest.raises(errors.ClusterEndedError, match="max_lifetime"):
        cluster.wait_for_workers(2)
    assert_nothing_left(cloud)
