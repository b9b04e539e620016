"""What the hub's timers take for work."""

import asyncio

import pytest
from distributed import Event, Lock, Nanny, Queue, Semaphore, Variable

from tests.agent.kit import Actor, Gate, until


def running(rig):
    return {name: worker["running"] for name, worker in rig.overview()["workers"].items()}


async def activity(rig, worker):
    await worker.heartbeat()
    return rig.overview()["activity"]


@pytest.mark.parametrize("direct", [False, True], ids=["relayed", "direct"])
async def test_each_short_call_is_work(rig, direct):
    worker, client = await rig.add_worker("vm"), await rig.connect(direct_to_workers=direct)
    actor = await client.submit(Actor, actor=True)
    held, queue, lock = await client.scatter(1), await Queue(), Lock("lock")
    calls = {
        "actor's method": actor.ping,
        "actor's attribute": lambda: actor.size,
        "run": lambda: client.run(abs, 1),
        "run_on_scheduler": lambda: client.run_on_scheduler(abs, 1),
        "gather": lambda: client.gather(held),
        "scatter": lambda: client.scatter(1),
        "put": lambda: queue.put(1),
        "get": queue.get,
        "variable": lambda: Variable("variable").set(1),
        "event": Event("event").set,
        "acquire": lock.acquire,
        "release": lock.release,
        "publish": lambda: client.publish_dataset(one=1),
    }
    for name, call in calls.items():
        before = await activity(rig, worker)
        await call()
        assert await activity(rig, worker) != before, name


@pytest.mark.parametrize("direct", [False, True], ids=["relayed", "direct"])
@pytest.mark.parametrize("method", ["block", "wait"])
async def test_a_long_call_of_an_actor_is_work_in_progress(rig, tmp_path, method, direct):
    worker, _ = await rig.add_worker("vm"), await rig.add_worker("other")
    client, gate = await rig.connect(direct_to_workers=direct), Gate(tmp_path)
    actor = await client.submit(Actor, actor=True, workers=["vm"])
    call = getattr(actor, method)(gate)
    await until(lambda: gate.starts)
    await worker.heartbeat()
    assert running(rig) == {"vm": 1, "other": 0}
    gate.open()
    await call
    await until(lambda: running(rig) == {"vm": 0, "other": 0})


async def test_calls_that_block_the_worker_of_a_nanny_are_work_in_progress(
    rig, tmp_path, monkeypatch
):
    await rig.add_worker("vm", Nanny)
    client = await rig.connect(direct_to_workers=True)
    actor = await client.submit(Actor, actor=True)
    before = rig.overview()["activity"]
    await actor.ping()
    await until(lambda: rig.overview()["activity"] != before)

    for name in ("run", "actor"):
        (tmp_path / name).mkdir()
        gate = Gate(tmp_path / name)
        if name == "run":
            call = asyncio.ensure_future(client.run(gate.block))
        else:
            monkeypatch.setattr("dask_vmprovider.agent.runner.activity._LATE_SECONDS", 0)
            call = actor.block(gate, separate_thread=False)
        await until(lambda gate=gate: gate.starts and running(rig) == {"vm": 1}, 10)
        gate.open()
        await call
        await until(lambda: running(rig) == {"vm": 0})


async def test_a_long_call_on_a_scheduler_with_no_workers_is_work(rig, tmp_path):
    client, gate = await rig.connect(), Gate(tmp_path)
    call = asyncio.ensure_future(client.run_on_scheduler(gate.wait))
    await until(lambda: gate.starts)
    first, second = rig.overview(), rig.overview()
    assert first["activity"] != second["activity"]
    assert second["calls"] == 1
    gate.open()
    await call
    assert rig.overview()["calls"] == 0


async def test_looking_waiting_and_an_idle_actor_are_not_work(rig):
    worker, client = await rig.add_worker("vm"), await rig.connect()
    actor = await client.submit(Actor, actor=True)
    semaphore = await Semaphore()
    await semaphore.acquire()
    waiting = asyncio.ensure_future(Event("never").wait())
    await until(lambda: rig.scheduler.extensions["events"]._waiter_count)
    before = await activity(rig, worker)

    await semaphore._refresh_leases()
    await client.scheduler.identity()
    await client.set_metadata("cluster-manager-info", {})
    await client.scheduler.broadcast(msg={"op": "versions"})
    for look in (client.has_what, client.call_stack, client.profile, client.get_worker_logs):
        await look()
    for operation in ("usage", "report"):
        rig.operations[operation]()
    await (await rig.add_worker("passing")).close()
    await until(lambda: running(rig) == {"vm": 0})
    assert await activity(rig, worker) == before

    await Event("never").set()
    await waiting
    assert await actor.ping() == "pong"
