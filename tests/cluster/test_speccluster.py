"""The places where an unchanged SpecCluster blocks, loses data or leaks VMs."""

import asyncio
import inspect
import threading

import pytest
from distributed import Client, SpecCluster
from distributed.deploy.cluster import Cluster

from dask_vmprovider.cluster.speccluster import SessionCluster
from dask_vmprovider.errors import ClusterEndedError, LeakError, PermissionDeniedError
from tests.kit import CHEAP, assert_nothing_left, cluster_class, machine_of, run_client, until


@pytest.fixture(params=["ec2", "gce"])
def cloud(request, start_cloud):
    """Workers are only records here, unless a test says otherwise."""
    return start_cloud(request.param, guests="scheduler")


def hold_launches(cloud, skip=0):
    """Make launch calls hang inside the cloud until the returned event is set."""
    released, before = threading.Event(), cloud.count("launch") + skip

    def hold(call):
        if cloud.verbs.get(call.operation) == "launch" and cloud.count("launch") > before:
            released.wait(60)

    cloud.before_call = hold
    return released


def test_every_private_method_that_we_override_is_still_upstreams():
    overridden = {name for name in vars(SessionCluster) if hasattr(SpecCluster, name)}
    assert overridden >= {"_start", "_close", "_correct_state_internal", "_update_worker_status"}
    assert "self._start" in inspect.getsource(SpecCluster.__init__)
    assert "_correct_state_internal" in inspect.getsource(SpecCluster._correct_state)
    assert "self._close" in inspect.getsource(Cluster.__aexit__)
    assert "self.cluster.close()" in inspect.getsource(Client._shutdown)
    assert "_update_worker_status" in inspect.getsource(Cluster._watch_worker_status)


def test_a_slow_launch_holds_up_no_other_call_and_close_awaits_it(cloud, launch):
    cluster = launch(cloud)
    released = hold_launches(cloud)
    cluster.scale(1)
    until(lambda: cloud.count("launch") == 2)
    assert len(cluster.workers) == len(cluster.requested) == 1

    cluster.scale(2)
    until(lambda: cloud.count("launch") == 3)
    with Client(cluster) as client:
        assert client.scheduler_info()["workers"] == {}
    assert cloud.worker_vms == []

    threading.Timer(1, released.set).start()
    cluster.close()
    assert len(cloud.machines) == 3
    assert_nothing_left(cloud)


def test_a_failed_launch_is_raised_by_the_next_wait_and_names_are_never_reused(cloud, launch):
    cluster = launch(cloud)
    cloud.inject("denied:launch")
    cluster.scale(1)
    with pytest.raises(PermissionDeniedError):
        cluster.wait_for_workers(1)

    names = []
    for size in (0, 1, 0, 1, 3, 0, 3):
        cluster.scale(size)
        until(lambda size=size: len(cloud.worker_vms) == len(cluster.workers) == size)
        names += [name for name in cluster.workers if name not in names[-1:]]
    assert len(names) == len(set(names)) == 7


@pytest.mark.slow
def test_a_vm_that_never_joins_is_replaced_under_adapt(cloud, launch):
    cluster = launch(cloud, boot_timeout=15)
    cluster.adapt(minimum=1, maximum=1)
    (first,) = until(lambda: cloud.worker_vms)
    until(lambda: cloud.worker_vms and first not in cloud.worker_vms)
    assert "did not join within 15 seconds" in str(cluster.errors[0])


def test_close_needs_no_scheduler_and_a_late_remove_does_not_break_it(cloud, launch):
    cluster = launch(cloud, n_workers=2, wait_for_workers=False)
    until(lambda: len(cloud.worker_vms) == 2)
    cluster._update_worker_status("remove", "tls://127.0.0.1:1")
    with cloud.lock:
        guest, cloud.scheduler_vm.guest = cloud.scheduler_vm.guest, object()
        guest.cut_power()
        cloud.scheduler_vm.guest = None
    cluster.close()
    cluster.close()
    assert cluster.status.name == "closed"
    assert_nothing_left(cloud)


def test_a_failed_deletion_is_an_error_and_close_can_be_repeated(cloud, launch):
    cluster = launch(cloud, n_workers=1, wait_for_workers=False)
    until(lambda: cloud.worker_vms)
    fault = cloud.inject("denied:delete:times=always")
    with pytest.raises(LeakError, match="scheduler-0"):
        cluster.close()
    assert cluster.status.name == "closed"

    cloud.faults.remove(fault)
    cluster.close()
    assert_nothing_left(cloud)


@pytest.mark.parametrize("how", ["close", "cancel"])
async def test_ending_a_start_under_way_deletes_what_it_made(cloud, how):
    cloud.boot_seconds = 60
    cluster = cluster_class(cloud)(n_workers=2, asynchronous=True, **CHEAP)
    released = hold_launches(cloud, skip=1)
    starting = asyncio.ensure_future(cluster.__aenter__())
    await asyncio.to_thread(until, lambda: cloud.count("launch") == 2)

    threading.Timer(0.5, released.set).start()
    if how == "close":
        await cluster.close()
    else:
        starting.cancel()
    with pytest.raises((ClusterEndedError, asyncio.CancelledError)):
        await starting
    assert len(cloud.machines) == 3
    assert_nothing_left(cloud)
    with pytest.raises(ClusterEndedError):
        await cluster


def test_a_scheduler_that_cannot_be_launched_raises_its_own_error(cloud):
    cloud.inject("denied:launch")
    with pytest.raises(PermissionDeniedError):
        cluster_class(cloud)(n_workers=2, **CHEAP)
    assert cloud.machines == []


@pytest.mark.slow
def test_the_exit_hook_outlasts_slow_deletions(cloud):
    def slow_deletes(call):
        if cloud.verbs.get(call.operation) == "delete" or call.operation == "batch":
            threading.Event().wait(12)

    cloud.before_call = slow_deletes
    with run_client(cloud, "Cluster(n_workers=2, wait_for_workers=False)") as client:
        assert client.wait() == 0
    assert len(cloud.machines) == 3
    assert_nothing_left(cloud)


def test_a_lost_worker_is_replaced_and_shutdown_closes_the_cluster(cloud, launch):
    cloud.host.kind = "process"
    cluster = launch(cloud, n_workers=1)
    ((name, worker),) = cluster.workers.items()
    cloud.destroy(machine_of(cloud, worker))
    until(lambda: cluster.observed - {name})
    assert worker.status.name == "closed"
    assert len(cloud.worker_vms) == 1

    Client(cluster).shutdown()
    assert_nothing_left(cloud)
