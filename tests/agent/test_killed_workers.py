"""The scheduler's side of a worker's death, and of an error about something that is missing."""

import asyncio
import importlib
import pickle
import subprocess
import sys

import pytest
from distributed import KilledWorker

from dask_vmprovider.agent.runner import killed
from tests.agent.kit import Gate, until

CRASH = {"status": -11, "cause": "It crashed.", "remedy": "Mend it.", "tail": []}


@pytest.fixture
async def running(rig, tmp_path):
    """A client, and a worker with a task that fails when it has lost one."""
    rig.scheduler.allowed_failures = 0
    client, worker, gate = await rig.connect(), await rig.add_worker("vm-0.1"), Gate(tmp_path)
    future = client.submit(gate.wait, key="slow")
    await until(lambda: gate.starts)
    yield client, worker, future
    gate.open()


def cut_off(worker):
    worker.batched_stream.abort()


async def test_the_exception_waits_for_the_cause_and_needs_only_dask(rig, running):
    client, worker, future = running
    dependent = client.submit(len, future)
    await until(lambda: dependent.key in rig.scheduler.tasks)
    cut_off(worker)
    await until(lambda: not rig.scheduler.running)
    answer = await rig.operations["worker_died"](address=worker.address, **CRASH)
    assert answer == {
        "is_failure": True,
        "tasks": "It was running the task 'slow'.",
        "raised": True,
    }

    message = "VM vm-0: It crashed. It had the task 'slow'. Mend it."
    with pytest.raises(KilledWorker) as caught:
        await dependent
    error = caught.value
    assert (str(error), error.task, error.last_worker.address) == (message, "slow", worker.address)
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), again.__notes__) == (KilledWorker, [message])
    assert rig.operations["report"]()["exceptions"][0]["exception"] == message

    code = "import pickle, sys; sys.modules['dask_vmprovider'] = None; "
    code += "print(pickle.load(sys.stdin.buffer))"
    sent = rig.scheduler.tasks["slow"].exception
    loaded = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-c", code], input=sent
    )
    assert loaded.decode().strip() == message


@pytest.mark.parametrize(("notice", "said"), [("preempted", "spot_policy"), (None, "vanished")])
async def test_a_vm_that_goes_says_no_more(rig, running, monkeypatch, notice, said):
    _, worker, future = running
    monkeypatch.setattr(killed, "_WAIT_SECONDS", 60 if notice else 0.05)
    if notice:
        rig.operations["vm_is_going"](vm="vm-0", notice=notice)
    cut_off(worker)
    with pytest.raises(KilledWorker, match=f"VM vm-0: .*'slow'.*{said}|VM vm-0: .*{said}.*'slow'"):
        await asyncio.wait_for(future.result(), 30)


@pytest.mark.parametrize("how", ["restart_workers", "nanny-close", "dask-vm-sync", "lifetime"])
async def test_a_worker_that_is_asked_to_go_fails_no_task(rig, running, tmp_path, how):
    _, worker, future = running
    if how == "restart_workers":
        await rig.scheduler.restart_workers(wait_for_workers=False, stimulus_id="test")
    elif how == "lifetime":
        await worker.close_gracefully()
    else:
        await worker.close(reason=how)
    await until(lambda: not rig.scheduler.workers)
    answer = await rig.operations["worker_died"](address=worker.address, **CRASH)
    assert not answer["is_failure"]
    Gate(tmp_path).open()
    await rig.add_worker("vm-1")
    assert await future == "done"


class Unloadable:
    """It needs a module that is missing where it is loaded for the given time."""

    def __init__(self, loads_left):
        self._loads_left = loads_left

    def __reduce__(self):
        if self._loads_left == 1:
            return importlib.import_module, ("absent_engine",)
        return Unloadable, (self._loads_left - 1,)


async def test_a_missing_module_is_named_wherever_it_is_met(rig):
    client, worker = await rig.connect(), await rig.add_worker("vm-0")
    lacks = "The VM lacks the Python module absent_engine."

    error = await client.submit(id, Unloadable(1), key="graph").exception()
    assert type(error) is RuntimeError
    assert f"{lacks} That was found while loading the task 'graph'." in str(error)

    for key, call in (
        ("load", (id, Unloadable(2))),
        ("run", (importlib.import_module, "absent_engine")),
    ):
        error = await client.submit(*call, key=key).exception()
        assert type(error) is ModuleNotFoundError
        (note,) = error.__notes__
        assert note.startswith(f"VM vm-0: {lacks} That stopped the task {key!r}.")
        assert "pip=" in note
    with pytest.raises(ModuleNotFoundError, match=f"VM vm-0: {lacks}"):
        await client.run(importlib.import_module, "absent_engine")
    assert list(rig.scheduler.workers) == [worker.address]
    assert not hasattr(await client.submit(int, "x").exception(), "__notes__")
