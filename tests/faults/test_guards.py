"""A VM that is on is under the limits, and no limit ends a cluster that is wanted."""

import time

import pytest

from dask_vmprovider import Manager, errors
from tests.faults.kit import pick, real_workers, running, script
from tests.kit import USUAL_TYPE, assert_nothing_left, cluster_class, until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Pausing loses")]

SLACK = 20
"""Seconds for a guest to say goodbye and stop Dask, on a busy computer."""


def right_to_stop(cloud):
    return pick(
        cloud,
        ec2="ec2:StopInstances",
        gce="compute.instances.stop",
        azure="Microsoft.Compute/virtualMachines/deallocate/action",
    )


def right_to_start(cloud):
    return pick(
        cloud,
        ec2="ec2:StartInstances",
        gce="compute.instances.start",
        azure="Microsoft.Compute/virtualMachines/start/action",
    )


def assert_computes(cluster):
    with cluster.get_client() as client:
        assert client.submit(abs, -1).result(60) == 1


@real_workers
def test_a_pause_that_fails_is_undone(cloud, launch):
    cluster = launch(cloud, n_workers=1)
    names = [cluster.scheduler.name, *cluster.workers]
    cloud.denied.add(right_to_stop(cloud))
    with pytest.raises(errors.VMProviderError, match=right_to_stop(cloud)) as caught:
        cluster.pause()
    assert Manager(cloud.kind).get(cluster.name).state == "running"
    assert all(name in str(caught.value) for name in names)
    assert len(running(cloud)) == 2
    assert_computes(cluster)
    cluster.close()
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_a_script_dies_of_a_pause_that_fails(cloud):
    cloud.denied.add(right_to_stop(cloud))
    with script(cloud, "Cluster(idle_timeout=10, shutdown_on_close=False).pause()") as client:
        assert right_to_stop(cloud) in client.communicate(timeout=90)[1]
    until(lambda: not running(cloud), 10 + SLACK)
    assert "idle_timeout" in cloud.console(cloud.machines[0])
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


@real_workers
def test_a_resume_that_fails_is_undone(cloud, launch):
    cluster = launch(cloud, n_workers=1)
    cluster.pause()
    # The scheduler's VM starts, and then the worker's may not.
    cloud.before_call = lambda call: running(cloud) and cloud.denied.add(right_to_start(cloud))
    with pytest.raises(errors.VMProviderError, match=right_to_start(cloud)):
        cluster.resume()
    assert cloud.scheduler_vm.stops
    assert [machine.state for machine in cloud.machines] == ["stopped"] * 2
    assert Manager(cloud.kind).get(cluster.name).state == "paused"

    cloud.before_call = lambda call: None
    cloud.denied.clear()
    cluster.resume()
    assert_computes(cluster)
    cluster.close()
    assert_nothing_left(cloud)


def test_the_budget_outlasts_a_restart(cloud, launch):
    dollar_a_second = {USUAL_TYPE[cloud.kind]: 3600, "disk": 0}
    launch(cloud, max_cost=20, prices=dollar_a_second).detach()
    machine = cloud.scheduler_vm
    cloud.stop(machine)
    cloud.start(machine)
    assert machine.stops
    until(lambda: not running(cloud), 20 + SLACK)
    assert "max_cost" in cloud.console(machine)
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


def test_a_task_that_waits_for_capacity_is_not_idleness(cloud, launch):
    cluster = launch(cloud, idle_timeout=6)
    stockout = cloud.inject("stockout:launch:times=always")
    with cluster.get_client() as client:
        cluster.adapt(maximum=1)
        task = client.submit(abs, -1)
        until(lambda: stockout.fired)
        time.sleep(6 + 8)
        assert running(cloud)
        assert task.status == "pending"
    until(lambda: not cloud.vms, 6 + SLACK)
    with pytest.raises(errors.ClusterEndedError, match="idle_timeout"):
        cluster.scale(1)
    cluster.close()
    assert_nothing_left(cloud)


@real_workers
def test_spot_workers_power_off_as_they_boot(cloud, launch):
    cluster = launch(cloud, spot=True)
    cloud.inject("powers-off:worker:times=always")
    cluster.scale(2)
    with pytest.raises(errors.BootError):
        cluster.wait_for_workers(2, timeout=60)
    assert len(cloud.machines) <= 1 + 12
    assert any(isinstance(error, errors.BootError) for error in cluster.errors)
    cluster.close()
    assert_nothing_left(cloud)
