"""However the client lets go, the VMs go too."""

import asyncio
import signal
import time

import pytest

from dask_vmprovider import errors
from tests.faults.kit import (
    OWN_FIREWALL,
    allow_own_firewall,
    ctrl_c,
    expect,
    firewalls,
    pick,
    script,
    tell,
)
from tests.kit import CHEAP, assert_nothing_left, cluster_class, until

TWO = {"n_workers": 2, "wait_for_workers": False}
WAITS = """
    cluster = Cluster(n_workers=2, wait_for_workers=False)
    print("up")
    input()
"""


def test_an_exception_in_the_users_code(cloud, launch):
    with pytest.raises(ZeroDivisionError), launch(cloud, **TWO) as cluster:
        len(until(lambda: cloud.worker_vms)) / 0
    assert_nothing_left(cloud)

    calls = len(cloud.calls)
    cluster.close()
    assert len(cloud.calls) == calls
    with pytest.raises(errors.ClusterEndedError, match="it was closed"):
        cluster.scale(1)


@pytest.mark.usefixtures("launch")
@pytest.mark.parametrize(
    "how",
    [
        "exit",
        "SIGTERM",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("SIGINT", "SIGHUP")),
    ],
)
def test_a_script_ends_without_close(cloud, how):
    prologue = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    """
    with script(cloud, prologue + WAITS) as client:
        expect(client, "up")
        until(lambda: cloud.worker_vms)
        if how == "exit":
            tell(client)
        else:
            client.send_signal(signal.Signals[how])
        assert client.wait(90) == {"exit": 0, "SIGINT": -2, "SIGTERM": 143, "SIGHUP": 129}[how]
        assert how == "SIGINT" or client.stderr.read() == ""
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_sigterm_during_the_start_and_again_during_teardown(cloud):
    def terminate(call):
        if cloud.worker_vms and cloud.verbs.get(call.operation) == "delete":
            client.terminate()

    with script(cloud, "Cluster(n_workers=2)") as client:
        cloud.before_call = terminate
        cloud.inject("throttle:delete:times=2")
        until(lambda: cloud.worker_vms)
        client.terminate()
        assert client.wait(90) == 143
    assert_nothing_left(cloud)


@pytest.mark.slow
@pytest.mark.usefixtures("launch")
def test_sigterm_while_a_thread_keeps_python_alive(cloud):
    body = """
    import threading
    threading.Thread(target=time.sleep, args=(600,)).start()
    """
    with script(cloud, body + WAITS) as client:
        expect(client, "up")
        client.terminate()
        assert client.wait(90) == 143
    assert_nothing_left(cloud)


def test_ctrl_c_while_the_start_waits_for_workers(cloud, launch):
    def press_once_there_are_workers(call):
        if cloud.worker_vms and not cloud.count("delete") and not pressed:
            pressed.append(press())

    pressed = []
    with ctrl_c() as press, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        cloud.before_call = press_once_there_are_workers
        launch(cloud, n_workers=2)
    assert len(cloud.machines) == 3
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
async def test_an_asynchronous_start_is_cancelled(cloud):
    cloud.latency = 0.2
    start = asyncio.ensure_future(cluster_class(cloud)(n_workers=2, asynchronous=True, **CHEAP))
    await asyncio.to_thread(until, lambda: cloud.count("launch"))
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert cloud.machines
    assert_nothing_left(cloud)


def test_close_comes_while_a_launch_is_in_flight(cloud, launch):
    cluster = launch(cloud)
    cloud.before_call = lambda call: time.sleep(cloud.verbs.get(call.operation) == "launch")
    cloud.inject("lose-reply:launch")
    cloud.inject("server-error:delete")
    cluster.scale(3)
    until(lambda: cloud.count("launch") == 2)
    cluster.close()
    assert len(cloud.machines) == 1 + 3
    assert_nothing_left(cloud)


@pytest.mark.parametrize("what", ["process", "vm"])
def test_the_scheduler_dies(cloud, launch, what):
    cluster = launch(cloud, **TWO)
    until(lambda: cloud.worker_vms)
    if what == "vm":
        cloud.destroy(cloud.scheduler_vm)
    else:
        with cluster.get_client() as client:
            client.run_on_scheduler(
                exec, "import os, threading; threading.Timer(1, os._exit, [7]).start()"
            )
    until(lambda: not cloud.vms)
    why = {"process": "scheduler exited with status 7", "vm": "scheduler's VM is lost"}[what]
    with pytest.raises(errors.ClusterEndedError, match=why):
        cluster.scale(1)
    cluster.close()
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_the_vms_are_deleted_by_someone_else(cloud):
    with script(cloud, WAITS) as client:
        expect(client, "up")
        until(lambda: cloud.worker_vms)
        for machine in cloud.vms:
            cloud.destroy(machine)
        tell(client)
        assert client.wait(30) == 0
        said = client.stderr.read()
    assert "Traceback" not in said
    assert "LeakError" not in said
    assert_nothing_left(cloud)


@pytest.mark.slow
@allow_own_firewall
def test_the_firewall_outlasts_its_vms_and_the_name_is_used_again(cloud, launch):
    cloud.deletion_seconds = 2
    for _ in range(2):
        with launch(cloud, name="again", **OWN_FIREWALL):
            assert firewalls(cloud)
        assert firewalls(cloud) == []
    assert_nothing_left(cloud)


def test_spot_requests_are_cancelled(cloud, launch):
    with launch(cloud, spot=True, **TWO):
        (worker, _) = until(lambda: len(cloud.worker_vms) == 2 and cloud.worker_vms)
        assert worker.spot
        if cloud.kind == "ec2":  # GCE has no such thing
            cloud.add_spot_request(worker.labels)
    assert_nothing_left(cloud)


def test_deletion_is_refused(cloud, launch):
    cluster = launch(cloud, **TWO)
    until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
    names = [*cluster.workers, cluster.scheduler.name]
    permission = pick(
        cloud,
        ec2="ec2:TerminateInstances",
        gce="compute.instances.delete",
        azure="Microsoft.Compute/virtualMachines/delete",
    )
    cloud.denied.add(permission)
    with pytest.raises(errors.LeakError, match=permission) as caught:
        cluster.close()

    listing, _, command = str(caught.value).partition("remove it with:\n")
    assert all(f"VM {name} in " in listing for name in names)
    verb = pick(
        cloud,
        ec2="aws --region us-east-2 ec2 terminate",
        gce="gcloud compute instances del",
        azure="az vm delete",
    )
    assert command.startswith(verb)
    left = pick(cloud, ec2=[machine.id for machine in cloud.vms], gce=names, azure=names)
    assert len(left) == 3
    assert set(left) <= set(command.replace("/", " ").split())

    cloud.denied.clear()
    cluster.close()
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
@pytest.mark.slow
def test_deletion_is_refused_as_python_exits(cloud):
    with script(cloud, WAITS) as client:
        expect(client, "up")
        refusal = cloud.inject("denied:delete:times=always")
        tell(client)
        client.wait(90)
        assert "LeakError: Teardown could not finish" in client.stderr.read()
    assert cloud.scheduler_vm.state == "running"
    refusal.times = 0
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_the_start_fails_and_so_does_its_teardown(cloud):
    refusal = cloud.inject("denied:delete:times=always")
    with pytest.raises(
        errors.LeakError, match=r"(?s)extra_bootstrap failed.*This is left"
    ) as caught:
        cluster_class(cloud)(extra_bootstrap=["false"], **CHEAP)
    assert type(caught.value.__cause__) is errors.BootstrapError
    refusal.times = 0
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)
