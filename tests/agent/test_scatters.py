"""``scatter`` on a scheduler that has no worker yet."""

import asyncio

import dask
import pytest

from tests.agent.kit import until


@pytest.mark.parametrize("direct", [False, True])
async def test_a_scatter_is_demand_until_a_worker_has_taken_it(rig, direct):
    client = await rig.connect()
    assert rig.overview()["demand"] == []
    scattering = asyncio.ensure_future(client.scatter(41, direct=direct))
    (demand,) = await until(lambda: rig.overview()["demand"])
    assert (demand["resources"], demand["tasks"]) == ({}, 1)

    await rig.add_worker("vm-0")
    assert await (await scattering) == 41
    assert rig.overview()["demand"] == []


async def test_only_a_timeout_of_the_users_own_is_shorter_than_a_boot(rig):
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        client = await rig.connect()
        patient = asyncio.ensure_future(client.scatter(41))
        with pytest.raises(TimeoutError, match=r"within 1.2 s\. Call scale\(n\) or adapt\(\)"):
            await client.scatter(42, timeout=1.2)
    await rig.add_worker("vm-0")
    assert await (await patient) == 41


async def test_the_demand_goes_with_the_client(rig):
    client = await rig.connect()
    scattering = asyncio.ensure_future(client.scatter(41))
    await until(lambda: rig.overview()["demand"])
    assert rig.overview()["calls"] == 0  # or it would hold off no_client_timeout
    await client.close()
    await until(lambda: not rig.overview()["demand"])
    await asyncio.gather(scattering, return_exceptions=True)
