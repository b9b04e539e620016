"""Managing clusters that run."""

import asyncio
import io
import socket
import time
import urllib.request
from pathlib import Path

import pytest
from distributed import Client

from dask_vmprovider import Manager
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning, WaitTimeoutError
from tests.kit import CHEAP, assert_nothing_left, until


@pytest.mark.slow
def test_load_room_cordons_and_preemption(launch, local, tmp_path):
    one_slot = {"nthreads": 1, "resources": {"GPU": 1}}
    cluster = launch(
        "local", name="busy", n_workers=1, worker_class="distributed.Nanny", worker_options=one_slot
    )

    def block(path):
        Path(path).touch()
        time.sleep(600)

    with Client(cluster) as client:
        scheduler, worker = local.nodes("busy")
        assert (scheduler.usage, worker.state, worker.address) == (None, "joined", "127.0.0.1")
        assert 0 < worker.usage.memory.used < worker.usage.memory.total
        fitting = local.with_room(cpus=1, memory="1 MiB", gpus=1, on_one_node=True)
        assert [each.name for each in fitting] == ["busy"]
        assert local.with_room(cpus=2) == []

        kept = client.submit(abs, -1)
        assert kept.result() == 1
        local.cordon("busy", "worker-0")
        held = client.submit(block, str(tmp_path / "started"), resources={"GPU": 1})
        until(lambda: local.utilization("busy").queued_tasks == 1)
        assert local.nodes("busy")[1].state == "cordoned"
        assert local.with_room(cpus=1) == []
        assert not (tmp_path / "started").exists()
        with pytest.raises(ConfigurationError, match="no worker"):
            local.cordon("busy", "scheduler")

        local.uncordon("busy", worker.name)
        until((tmp_path / "started").exists)
        behind = [client.submit(abs, -2), client.submit(str, held)]
        until(lambda: (u := local.utilization("busy")).running_tasks == u.queued_tasks == 1)
        load = local.details("busy").utilization
        assert (load.cpu.used, load.cpu.free, load.gpu.used, load.gpu.free) == (1, 0, 1, 0)

        preempted = local.preempt("busy")
        assert (preempted.cancelled, preempted.restarted) == (3, [worker.name])
        until(lambda: all(future.cancelled() for future in (held, *behind)))
        assert client.submit(lambda n: n + 1, kept).result() == 2

        with pytest.raises(ConfigurationError, match="no other worker"):
            local.drain("busy", "worker-0")
        assert list(cluster.workers) == [worker.name]


async def test_a_cluster_that_no_client_holds(cloud, launch):
    manager = Manager(cloud.kind, asynchronous=True, **CHEAP)
    created = await manager.create("kept", n_workers=1)
    assert (created.state, created.workers) == ("running", 1)
    assert (await manager.get("kept")).id == created.id

    await manager.update("kept", spot=True)
    await manager.drain("kept", "worker-0", replace=True)
    await manager.update("kept", size=1, wait=True)
    (spot,) = until(lambda: len(cloud.worker_vms) == 1 and cloud.worker_vms)
    node = (await manager.nodes("kept"))[1]
    assert (spot.spot, node.spot, node.address) == (True, True, spot.private_address)

    with pytest.warns(VMProviderWarning, match="adapts only while"):
        await manager.update("kept", maximum=5)
    (group,) = (await manager.details("kept")).groups
    assert (group.minimum, group.maximum, group.spot_policy) == (1, 5, "spot")
    with pytest.raises(ConfigurationError, match="above the maximum"):
        await manager.update("kept", size=3, maximum=2)

    await manager.delete("kept")
    assert_nothing_left(cloud)
    history = await manager.history("kept")
    assert [c.state for c in history if not c.vm] == ["starting", "running", "ended"]
    first = await manager.history("kept", "worker-0")
    assert (first[0].state, first[-1].state) == ("requested", "deleted")
    assert first[-1].reason == "scaled down"


async def test_a_scripts_cluster_is_watched_and_then_let_go_of(local, tmp_path):
    manager = Manager("local", asynchronous=True, prices={"process": 2}, **CHEAP)
    script, gate = tmp_path / "job.py", tmp_path / "gate"
    script.write_text(
        "import os, sys, time\n"
        "print('waiting', flush=True)\n"
        "while not os.path.exists(sys.argv[1]): time.sleep(0.1)\n"
        "sys.exit('through')\n"
    )
    started = await manager.start_script(script, [gate], name="job", keep_output="30 minutes")
    assert (started.cluster.name, started.keep_output, started.keep_output_cost) == ("job", 1800, 1)
    assert await manager.has_script("job")
    with pytest.raises(WaitTimeoutError):
        await manager.script_output("job", follow=True, timeout=0.1, out=io.StringIO())

    with await manager.dashboard("job") as tunnel:
        with urllib.request.urlopen(f"{tunnel.url}/health") as reply:
            assert reply.read() == b"ok"
        port = int(tunnel.url.rpartition(":")[2])
        with pytest.raises(ConfigurationError, match=f"Port {port} cannot be used"):
            await manager.dashboard("job", port=port)
        waiting = asyncio.create_task(asyncio.to_thread(tunnel.wait))
    await asyncio.wait_for(waiting, 60)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))

    so_far = list(local.logs("job", nodes="scheduler", source="system"))
    assert {line.source for line in so_far} == {"system"}
    stream, followed = await manager.logs("job", source="system", follow=True), []
    async for line in stream:
        followed.append(line)
        stream.close()
    assert followed[: len(so_far)] == so_far

    gate.touch()
    out, err = io.StringIO(), io.StringIO()
    assert await manager.script_output("job", follow=True, out=out, err=err) == 1
    assert (out.getvalue(), err.getvalue()) == ("waiting\n", "through\n")
