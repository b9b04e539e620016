"""One worker's exit costs its VM's other processes nothing."""

import os
import signal

import pytest
from distributed import Client

from tests.kit import until


def stages(cluster):
    return [(event.vm, event.stage) for event in cluster.history]


def replaced(client, address, count):
    return until(lambda: address not in (now := client.nthreads()) and len(now) == count)


def test_a_worker_is_retired_and_then_killed_beside_its_sibling(launch):
    cluster = launch("local", n_workers=1, processes=2)
    with Client(cluster) as client:
        going, staying = client.nthreads()
        pieces = client.scatter(list(range(10)), hash=False)
        history = stages(cluster)

        assert going in client.retire_workers([going])
        replaced(client, going, 2)
        assert client.gather(pieces) == list(range(10))
        assert cluster.errors == []

        (going,) = client.nthreads().keys() - {staying}
        os.kill(client.submit(os.getpid, workers=[going]).result(), signal.SIGKILL)
        replaced(client, going, 2)
        cluster.wait_for_workers(2)
        assert staying in client.nthreads()
        assert client.gather(pieces) == list(range(10))
    assert "killed by SIGKILL" in until(lambda: cluster.errors)[0].cause
    assert stages(cluster) == history


@pytest.mark.slow
def test_the_worker_on_the_schedulers_vm_is_killed(launch):
    cluster = launch("local", worker_on_scheduler=True)
    with Client(cluster) as client:
        ((address, pid),) = client.run(os.getpid).items()
        os.kill(pid, signal.SIGKILL)
        replaced(client, address, 1)
        assert client.submit(abs, -1).result() == 1


@pytest.mark.slow
def test_a_vm_whose_workers_all_close_joins_again_and_one_whose_last_crashes_is_replaced(launch):
    slow_start = {"preload": "import time; time.sleep(3)"}  # so that the controller sees the stage
    cluster = launch("local", n_workers=1, processes=2, worker_options=slow_start)
    (name,) = cluster.workers
    with Client(cluster) as client:
        client.restart()
        until(lambda: stages(cluster).count((name, "joined")) == 2)
        cluster.wait_for_workers(2)
        assert list(cluster.workers) == [name]

        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)
        until(lambda: name not in cluster.workers)
        cluster.wait_for_workers(2)


@pytest.mark.slow
def test_workers_with_staggered_lifetimes_hand_their_results_on(launch):
    def end_life_in(seconds, dask_worker):
        dask_worker.io_loop.call_later(seconds, dask_worker.close_gracefully)

    cluster = launch("local", n_workers=1, processes=2, worker_class="distributed.Nanny")
    with Client(cluster) as client:
        pieces = client.scatter(list(range(10)), hash=False)
        for address in client.nthreads():
            client.run(end_life_in, 0.1, workers=[address])
            replaced(client, address, 2)
        assert client.gather(pieces) == list(range(10))
    assert cluster.errors == []
