"""Several processes, or several objects, hold one cluster."""

import contextlib
import signal
import time

import pytest
from distributed import Client

from dask_vmprovider import Manager, errors, store
from tests.faults.kit import expect, real_workers, running, script, tell
from tests.kit import assert_nothing_left, cluster_class, until

pause_warns = pytest.mark.filterwarnings("ignore:Pausing loses")

LISTING_IS_DUE = 35
"""Seconds after which a client that wakes lists the cloud's VMs at once."""


def attach(cloud, name, **options):
    return cluster_class(cloud).from_name(name, progress="none", **options)


@contextlib.contextmanager
def asleep(process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


@pytest.mark.slow
@real_workers
@pytest.mark.usefixtures("launch")
def test_a_client_wakes_after_another_has_added_workers(cloud):
    body = """
    cluster = Cluster(name="shared", n_workers=1)
    print("up")
    input()
    cluster.wait_for_workers(2, timeout=60)
    cluster.scale(3)  # so that it has led again before anything is counted
    cluster.wait_for_workers(3, timeout=60)
    print("grown")
    input()
    client = cluster.get_client()
    print(client.gather(client.get_dataset("pieces")))
    """
    with script(cloud, body) as sleeper:
        expect(sleeper, "up")
        with asleep(sleeper):
            wake_at = time.monotonic() + LISTING_IS_DUE
            with attach(cloud, "shared") as other, other.get_client() as client:
                other.scale(2)
                other.wait_for_workers(2)
                pieces = [client.scatter(7, workers=[w], hash=False) for w in client.nthreads()]
                client.publish_dataset(pieces=pieces)
            until(lambda: time.monotonic() > wake_at)
        tell(sleeper)
        expect(sleeper, "grown")
        assert [machine.state for machine in cloud.machines] == ["running"] * 4
        tell(sleeper)
        expect(sleeper, "[7, 7]")
        assert sleeper.wait(90) == 0
    assert_nothing_left(cloud)


@pytest.mark.slow
@pause_warns
@real_workers
@pytest.mark.usefixtures("launch")
def test_a_client_wakes_after_another_has_paused(cloud):
    body = """
    cluster = Cluster(name="nap", n_workers=1)
    print("up")
    while cluster.status.name not in ("paused", "closed"):
        time.sleep(0.1)
    print(cluster.status.name)
    """
    manager = Manager(cloud.kind)
    with script(cloud, body) as sleeper:
        expect(sleeper, "up")
        with asleep(sleeper):
            manager.pause("nap")
        assert sleeper.communicate(timeout=90)[0] == "paused\n"
    assert [machine.state for machine in cloud.machines] == ["stopped"] * 2
    assert manager.get("nap").state == "paused"
    manager.delete("nap")
    assert_nothing_left(cloud)


@pytest.mark.slow
@pause_warns
def test_another_process_pauses_and_resumes(cloud, launch):
    holder = launch(cloud, no_client_timeout=10, worker_on_scheduler=True)
    with attach(cloud, holder.name) as other:
        other.pause()
        other.resume()
    time.sleep(10 + 8)  # only the holder is left to hold off the timeout
    assert running(cloud)
    with holder.get_client() as client:
        assert client.submit(abs, -1).result(60) == 1
    holder.close()
    assert_nothing_left(cloud)


@pytest.mark.slow
@pytest.mark.usefixtures("launch")
@pytest.mark.parametrize("computers", [1, 2])
def test_two_starts_take_one_name_at_once(cloud, computers, tmp_path):
    body = """
    import os
    from dask_vmprovider.errors import ClusterExistsError
    os.environ["DASK_VM_HOME"] = input()
    try:
        with Cluster(name="twin"):
            print("started")
            input()
    except ClusterExistsError:
        print("refused")
    """

    def overlap(call):
        """Neither has a VM until the other has launched too, or has given up."""
        if cloud.verbs.get(call.operation) == "launch":
            until(lambda: cloud.count("launch") > 1 or any(t.poll() is not None for t in twins))

    with script(cloud, body) as one, script(cloud, body) as other:
        twins, cloud.before_call = (one, other), overlap
        for number, twin in enumerate(twins):
            print(tmp_path / str(number % computers), file=twin.stdin, flush=True)
        assert sorted(twin.stdout.readline() for twin in twins) == ["refused\n", "started\n"]
        assert len(running(cloud)) == 1
        assert Manager(cloud.kind).get("twin").state == "running"
        for twin in twins:
            twin.communicate("\n", timeout=90)
        assert (one.returncode, other.returncode) == (0, 0)
    assert_nothing_left(cloud)


def test_a_client_shuts_down_an_attached_cluster(cloud, launch):
    launch(cloud, name="kept").detach()
    Client(attach(cloud, "kept")).shutdown()
    until(lambda: not running(cloud), 20)
    assert_nothing_left(cloud)


def test_options_on_attaching_are_applied_or_refused(cloud, launch):
    founder = launch(cloud)
    with pytest.raises(errors.ConfigurationError, match="max_cost"):
        attach(cloud, founder.name, max_cost=5)
    with attach(cloud, founder.name, close_timeout=7) as visitor:
        assert visitor.options.close_timeout == 7
    founder.close()
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_a_visitor_leaves_after_the_founder_has_detached(cloud):
    body = "cluster = Cluster(name='kept'); print('up'); input(); cluster.detach()"
    with script(cloud, body) as founder:
        expect(founder, "up")
        with attach(cloud, "kept"):
            tell(founder)
            assert founder.wait(90) == 0
    (record,) = store.records()
    assert not record.has_ended
    assert cluster_class(cloud).reap() == []
    attach(cloud, "kept").shutdown()
    assert_nothing_left(cloud)


@pause_warns
def test_a_visitor_leaves_after_the_founder_has_closed(cloud, launch):
    founder = launch(cloud)
    with attach(cloud, founder.name):
        founder.pause()  # so that no hub can tell the visitor of the end
        founder.shutdown()
    (path,) = store.state_folder("clusters").glob("*.json")
    assert "PRIVATE KEY" not in path.read_text()
    assert "shut down" in Manager(cloud.kind).report(founder.name).ended
    assert_nothing_left(cloud)
