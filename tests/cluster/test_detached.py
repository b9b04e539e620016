"""Clusters that run themselves, scripts, and functions."""

import threading

import psutil
import pytest

from dask_vmprovider.errors import ClusterNotFoundError, ConfigurationError, PermissionDeniedError
from tests.kit import assert_nothing_left, cluster_class, run_client, until

JOB = """
import os, sys, time
from distributed import Client

def square(number, gate):
    while not os.path.exists(gate):
        time.sleep(0.1)
    return number ** 2

with Client() as client:
    print(sum(client.gather(client.map(square, range(30), gate=sys.argv[1]))))
print(open("inputs/note.txt").read())
"""


def controller_of(cloud):
    """The one process on the scheduler's VM that listens on no port."""
    children = psutil.Process(cloud.scheduler_vm.guest.process.pid).children()
    (controller,) = (
        child
        for child in children
        if not any(each.status == "LISTEN" for each in child.net_connections())
    )
    return controller


def test_a_detached_job_outlives_its_client_and_its_workers(cloud, launch, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs" / "note.txt").write_text("shipped")
    gate, output = tmp_path / "gate", tmp_path / "output"
    options = {"detached": True, "spot": True, "worker_options": {"nthreads": 1}}
    body = f"""
        cluster = Cluster(no_client_timeout=20, **{options | cloud.controller_options()!r})
        cluster.adapt(maximum=3, target_duration=1)
        cluster.submit_script(
            "job.py", [{str(gate)!r}], files=["inputs"], output={output.as_uri()!r}, shutdown=True
        )
        print("submitted")
        time.sleep(600)
    """
    with run_client(cloud, body, cwd=tmp_path) as client:
        assert client.stdout.readline() == "submitted\n"
        client.kill()
    alone_since = len(cloud.calls)

    def joined():
        return [m for m in cloud.worker_vms if "starting the worker" in cloud.console(m)]

    until(lambda: len(joined()) == 3)
    for machine in cloud.worker_vms[:2]:
        cloud.preempt(machine, notice=5)
    until(lambda: len(cloud.machines) == 6 and len(joined()) == 3)
    gate.touch()

    until(lambda: cloud.vms == [])
    assert (output / "stdout").read_text() == f"{sum(n**2 for n in range(30))}\nshipped\n"
    assert (output / "status").read_text() == "0\n"
    assert cloud.calls[alone_since:]
    assert all(map(cloud.made_by_vm, cloud.calls[alone_since:]))
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_controller_that_is_killed_mid_launch_doubles_and_loses_nothing(cloud, launch):
    cloud.host.kind = "scheduler"
    cluster = launch(cloud, detached=True, **cloud.controller_options())
    first, killed = controller_of(cloud), threading.Event()
    launches = cloud.count("launch")

    def kill_the_caller(call):
        if cloud.count("launch") > launches and not killed.is_set():
            first.kill()
            killed.set()

    cloud.before_call = kill_the_caller
    cluster.scale(3)
    assert killed.wait(60)
    until(lambda: sum(bool(worker.internal_ip) for worker in cluster.workers.values()) == 3)

    assert controller_of(cloud) != first
    assert len(cloud.machines) == 4
    addresses = {worker.internal_ip for worker in cluster.workers.values()}
    assert addresses == {machine.private_address for machine in cloud.worker_vms}
    cluster.close()
    assert_nothing_left(cloud)


def test_a_missing_permission_is_named_before_the_hand_over(cloud, launch):
    with pytest.raises(
        PermissionDeniedError, match=r"RunInstances|instances\.create|virtualMachines/write"
    ):
        launch(cloud, detached=True, **cloud.controller_options(missing=("launch",)))
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_failing_script_gives_its_status_and_traceback(cloud, launch, tmp_path, capsys):
    script = tmp_path / "bad.py"
    script.write_text("import sys\nprint(sys.argv[1:])\n1 / 0")
    cluster = launch(cloud, n_workers=1, detached=True, **cloud.controller_options())
    with pytest.raises(ConfigurationError, match="no file"):
        cluster.submit_script(tmp_path / "missing.py")

    job = cluster.submit_script(script, ["a b", "$HOME", 3], shutdown=True, keep_output=12)
    assert job.wait() == 1
    printed = capsys.readouterr()
    assert printed.out == "['a b', '$HOME', '3']\n"
    assert "ZeroDivisionError" in printed.err
    until(lambda: cloud.worker_vms == [])
    assert cloud.scheduler_vm.state == "running"
    until(lambda: cloud.vms == [])


@pytest.mark.slow
def test_the_next_attach_removes_the_role_of_a_cluster_that_ended_by_itself(start_cloud, launch):
    cloud = start_cloud("ec2")
    launch(cloud, name="brief", detached=True, idle_timeout=10).detach()
    until(lambda: cloud.vms == [])
    assert cloud.other_left()

    with pytest.raises(ClusterNotFoundError):
        cluster_class(cloud).from_name("brief")
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_running_script_holds_off_the_idle_timeout(launch, tmp_path):
    script = tmp_path / "slow.py"
    script.write_text("import sys, time\ntime.sleep(8)\nsys.exit(7)")
    cluster = launch("local", idle_timeout=5)
    assert cluster.submit_script(script).wait() == 7
    until(lambda: cluster.status.name == "closed")
    assert "idle_timeout" in repr(cluster)
