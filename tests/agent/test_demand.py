"""From a real scheduler's tasks to a number of VMs."""

import time

import dask
import pytest

from dask_vmprovider.controller.claims import loads_of
from dask_vmprovider.controller.demand import vms_worth
from tests.agent.kit import until


def worth(rig, threads=1, target_duration=5):
    return vms_worth(rig.overview()["demand"], [], threads, {}, target_duration)


@pytest.mark.parametrize("saturation", [1.1, float("inf")])
async def test_the_size_follows_durations_and_threads_and_never_passes_the_tasks(rig, saturation):
    rig.scheduler.WORKER_SATURATION = saturation
    client = await rig.connect()
    with dask.config.set({"distributed.scheduler.default-task-durations": {"abs": "1 minute"}}):
        futures = client.map(abs, range(120))
        await until(lambda: len(rig.scheduler.tasks) == len(futures))
    assert worth(rig) == 120
    assert worth(rig, threads=8) == 15
    assert worth(rig, target_duration=600) == 12
    assert worth(rig, target_duration=1800) == 4


async def test_a_chain_of_tasks_is_worth_one_vm(rig):
    client = await rig.connect()
    link = 0
    for _ in range(50):
        link = client.submit(time.sleep, link)
    await until(lambda: len(rig.scheduler.tasks) == 50)
    assert worth(rig, target_duration=0.01) == 1


async def test_results_on_a_worker_with_no_memory_limit_ask_for_no_more(rig):
    client = await rig.connect()
    await rig.add_worker("vm-0", memory_limit=0)
    held = await client.scatter(bytes(10**6))
    (load,) = loads_of(rig.overview()).values()
    assert (held.status, load.memory_limit, load.results) == ("finished", 0, 1)
    assert vms_worth([], [load], 1, {}, 5) == 1


async def test_only_the_users_graphs_count_as_submissions(rig):
    users, tasks = await rig.connect(name="my-worker"), await rig.connect(name="worker")
    futures = [users.submit(abs, 1), *users.map(abs, [2, 3]), tasks.submit(abs, 4)]
    await until(lambda: len(rig.scheduler.tasks) == len(futures))
    assert rig.overview()["submissions"] == 2
