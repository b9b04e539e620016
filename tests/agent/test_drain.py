"""A drain lets all work finish, once, and gives a leaving VM no more."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import dask
import pytest
from distributed import get_worker, secede, worker_client
from distributed.core import Status

from tests.agent.kit import Actor, Gate, until

HERE = {"workers": ["going"], "allow_other_workers": True}


def seceded(gate):
    secede()
    return gate.block()


def state(rig):
    return rig.overview()["drains"]["going"]


@pytest.mark.parametrize(
    "kind", ["coroutine", "seceded", pytest.param("process pool", marks=pytest.mark.slow), "run"]
)
async def test_a_drain_waits_for_work_of_any_kind(rig, tmp_path, kind):
    going, _ = await rig.add_worker("going"), await rig.add_worker("staying")
    client, gate = await rig.connect(), Gate(tmp_path)
    if kind == "run":
        work = asyncio.ensure_future(client.run(gate.wait, workers=[going.address]))
    elif kind == "process pool":
        going.executors["pool"] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with dask.annotate(executor="pool"):
            work = client.submit(gate.block, **HERE)
    else:
        work = client.submit(*((gate.wait,) if kind == "coroutine" else (seceded, gate)), **HERE)
    await until(lambda: gate.starts)

    rig.leaving = ["going"]
    rig.overview()
    await asyncio.sleep(0.8)
    assert state(rig) == "draining"
    gate.open()
    await until(lambda: state(rig) == "drained")
    assert await work in ("done", {going.address: "done"})
    assert gate.starts == 1


async def test_a_task_that_waits_for_another_on_its_own_worker_is_not_left_waiting(rig, tmp_path):
    def parent(gate):
        gate.block()
        with worker_client() as client:
            return client.get_dataset("child").result()

    going, _ = await rig.add_worker("going"), await rig.add_worker("staying")
    await rig.scheduler.extensions["stealing"].stop()
    client, gate = await rig.connect(), Gate(tmp_path)
    work = client.submit(parent, gate, **HERE)
    await until(lambda: gate.starts)
    child = client.submit(lambda: get_worker().name, **HERE)
    await client.publish_dataset(child=child)
    await until(lambda: child.key in going.state.tasks)

    rig.leaving = ["going"]
    await until(lambda: state(rig) and going.status is Status.closing_gracefully)
    gate.open()
    await until(lambda: state(rig) == "drained")
    assert await work == "staying"
    assert gate.starts == 1


async def test_a_vm_with_an_actor_is_stuck_until_the_actor_is_let_go(rig):
    for name in ("going.0", "going.1", "staying"):
        await rig.add_worker(name)
    client = await rig.connect()
    future = client.submit(Actor, actor=True, workers=["going.0"])
    actor = await future

    rig.leaving = ["going"]
    await until(lambda: state(rig) == "stuck")
    assert await actor.ping() == "pong"
    actors = {name: worker["actors"] for name, worker in rig.overview()["workers"].items()}
    assert actors == {"going.0": 1, "going.1": 0, "staying": 0}
    await future.cancel()
    await until(lambda: state(rig) == "drained")


async def test_a_worker_that_joins_a_leaving_vm_takes_no_task_and_is_drained(rig, tmp_path):
    client, gate = await rig.connect(), Gate(tmp_path)
    gate.open()
    work = client.submit(gate.block)
    rig.leaving = ["going"]
    await until(lambda: rig.scheduler.tasks and state(rig) == "drained")

    late = await rig.add_worker("going")
    await until(lambda: rig.scheduler.workers[late.address].status is not Status.init)
    assert rig.scheduler.tasks[work.key].state in ("no-worker", "queued")
    assert state(rig) == "draining"
    await until(lambda: state(rig) == "drained" and late.status is Status.closed)
    assert gate.starts == 0


async def test_a_vm_that_is_kept_after_all_takes_tasks_again(rig):
    client = await rig.connect()
    await rig.add_worker("going")
    held = await client.scatter(-1)
    rig.leaving = ["going"]
    await until(lambda: state(rig) == "stuck")
    rig.leaving = []
    assert rig.overview()["drains"] == {}
    assert await client.submit(abs, held) == 1


async def test_a_cordon_holds_for_a_worker_that_is_started_again(rig):
    client = await rig.connect()
    first = await rig.add_worker("vm")
    assert rig.operations["cordon"]("vm", True) == 1
    await first.close()
    await until(lambda: not rig.scheduler.workers)
    second = await rig.add_worker("vm")
    await until(lambda: rig.scheduler.workers[second.address].status is not Status.init)
    assert rig.overview()["workers"]["vm"]["status"] == "closing_gracefully"
    rig.operations["cordon"]("vm", False)
    assert await client.submit(abs, -1) == 1
