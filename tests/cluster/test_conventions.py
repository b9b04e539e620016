"""What programs expect of any Dask cluster manager, and what dask-ctl expects of one."""

import asyncio
import importlib.metadata
import urllib.request
import warnings
from xml.etree import ElementTree

import dask
import pytest
from distributed import Adaptive, SpecCluster

from dask_vmprovider import LocalVMCluster, Manager
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from tests.kit import CHEAP, assert_nothing_left, cluster_class, run_client, until

LINK = "distributed.dashboard.link"


def discovered():
    """As dask-ctl does it: it calls from_name() inside its running loop, and awaits nothing."""
    (point,) = importlib.metadata.entry_points(group="dask_cluster_discovery", name="vmprovider")

    async def discover():
        return {name: kind.from_name(name) async for name, kind in point.load()()}

    return asyncio.run(discover())


def test_a_scatter_gets_a_worker_which_is_then_known_by_its_address(launch, monkeypatch):
    cluster = launch("local", n_workers=[0, 1])
    assert "Adaptive" in cluster._scaling_status()
    with cluster.get_client() as client:
        assert client.scatter(41).result() == 41
        (address,), (name,) = client.nthreads(), cluster.workers
        cluster.wait_for_workers(1)
        assert cluster.scheduler_info["id"] == client.scheduler_info()["id"]
        statuses = {k: each["status"] for k, each in cluster.scheduler_info["workers"].items()}
        assert statuses == {address: "running"}
        assert client.run(lambda dask_worker: dask_worker.name) == {address: name}
        assert client.loop is cluster.loop

    assert repr(cluster).startswith(f"LocalVMCluster({cluster.name}, 'tls://")
    assert "workers=1" in repr(cluster)
    assert list(cluster.get_logs(scheduler=False, workers=False)) == ["Cluster"]
    assert list(cluster.get_logs(cluster=False, workers=False)) == ["Scheduler"]
    assert list(cluster.get_logs(cluster=False, scheduler=False, workers=False)) == []
    only = {"cluster": False, "scheduler": False}
    logs = until(lambda: cluster.get_logs(**only, workers=[name]))
    assert list(logs) == list(cluster.get_logs(**only)) == [name]
    assert ElementTree.fromstring(f"<div>{logs._repr_html_()}</div>").find("details") is not None

    plain = cluster.dashboard_link
    port = int(plain.removeprefix("http://127.0.0.1:").removesuffix("/status"))
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/health") as page:
        assert page.read() == b"ok"
    with dask.config.set({LINK: "{HUB_PREFIX}proxy/{port}/status"}):
        with pytest.warns(VMProviderWarning, match=f"{LINK}.*HUB_PREFIX"):
            assert cluster.dashboard_link == plain
        monkeypatch.setenv("HUB_PREFIX", "/user/me/")
        assert cluster.dashboard_link == f"/user/me/proxy/{port}/status"

    cluster.scale(1)
    assert "Manual" in cluster._scaling_status()
    assert "Workers: 1<" in cluster._scaling_status()
    for typo in (address + "0", name + "0", "typo"):
        with pytest.raises(ConfigurationError, match=f"no worker '{typo}'"):
            cluster.scale_down([address, typo])
    with pytest.raises(ConfigurationError, match="scheduler's VM"):
        cluster.scale_down([cluster.scheduler.name])
    assert cluster.plan == {name}
    cluster.scale_down([address])
    until(lambda: not (cluster.workers or cluster.scheduler_info["workers"]))
    cluster.scale_down([address])  # one that has gone is no mistake

    assert cluster.loop.asyncio_loop.is_running()
    cluster.close()
    assert not cluster.loop.asyncio_loop.is_running()
    assert cluster.scheduler.status.name == "closed"


@pytest.mark.slow
def test_dask_ctl_can_keep_find_scale_and_delete_a_cluster(start_cloud):
    cloud = start_cloud("gce", guests="scheduler")
    assert discovered() == {}
    with run_client(cloud, "Cluster(name='kept').shutdown_on_close = False") as creator:
        assert creator.wait() == 0
    ((name, cluster),) = discovered().items()
    try:
        assert (name, cluster.name, type(cluster)) == ("kept", "kept", cluster_class(cloud))
        assert (cluster.status.name, cluster.shutdown_on_close) == ("running", False)
        assert cluster.scheduler_info["started"] > 0
        cluster.scale(2)
        until(lambda: len(cloud.worker_vms) == 2)
        until(lambda: "Workers: 0 / 2" in cluster._scaling_status())
    finally:
        cluster.close()
    assert_nothing_left(cloud)
    assert discovered() == {}


@pytest.mark.slow
def test_discovery_deletes_nothing_at_exit_or_for_being_paused(start_cloud, launch):
    cloud = start_cloud("ec2", guests="scheduler")
    launch(cloud, name="kept").detach()
    body = "from tests.cluster.test_conventions import discovered; print(*discovered())"
    with run_client(cloud, body) as lister:
        assert lister.stdout.read() == "kept\n"
    manager = Manager("ec2")
    manager.pause("kept")
    with pytest.raises(ConfigurationError, match="paused"):
        discovered()
    assert manager.get("kept").state == "paused"

    body = "Class.from_name('kept').shutdown_on_close = True"
    with run_client(cloud, body) as deleter:
        assert deleter.wait() == 0
    assert_nothing_left(cloud)


@pytest.mark.slow
async def test_a_range_adapts_unless_the_user_has_scaled_since(start_cloud):
    def sizes(cluster):
        groups = cluster._session.snapshot().worker_groups
        return [(g.target, g.policy and (g.policy.minimum, g.policy.maximum)) for g in groups]

    cloud = start_cloud("ec2", guests="scheduler")
    kind = cluster_class(cloud)
    options = {"n_workers": [1, 2, 5], "wait_for_workers": False, "asynchronous": True, **CHEAP}
    async with kind(**options) as cluster:
        await cluster.add_worker_group("large", [1, 3])
        assert sizes(cluster) == [(2, (1, 5)), (1, (1, 3))]
        await cluster.scale(3)
        async with kind.from_name(cluster.name, asynchronous=True) as attached:
            await asyncio.to_thread(until, lambda: sizes(attached) == [(3, None), (1, (1, 3))])

    cluster = kind(**options)
    await cluster.scale(0)
    async with cluster:
        assert sizes(cluster) == [(0, None)]


@pytest.mark.slow
def test_a_subclass_of_dasks_adaptive_drives_the_cluster_and_loses_no_result(launch, caplog):
    class Manual(Adaptive):
        def __init__(self, cluster, *, wish, **keywords):
            self.wish = wish
            super().__init__(cluster, **keywords)

        async def target(self):
            return int(self.wish)

    cluster = launch("local", n_workers=[0, 1], dask_config={"distributed.adaptive.wait-count": 2})
    mine = cluster.adapt(Adaptive=Manual, wish=5, maximum=2, interval="100ms")
    assert (type(mine), mine.maximum, mine.wait_count) == (Manual, 2, 2)
    cluster.wait_for_workers(2)
    with pytest.raises(ConfigurationError, match="Manual is scaling"):
        cluster.add_worker_group("large")
    with cluster.get_client() as client:
        held = [client.scatter(n, workers=[each]) for n, each in enumerate(client.nthreads())]
        mine.wish = 1
        until(lambda: len(cluster.workers) == 1)
        mine.wish = 0
        until(lambda: "could not be drained" in caplog.text)
        assert client.gather(held) == [0, 1]
        mine.wish = "a mistake"
        until(lambda: "error while adapting" in caplog.text)
    assert [entry["status"] for _, entry in mine.log][:2] == ["up", "down"]
    assert mine.state == "running"

    cluster.adapt(maximum=0)
    assert mine.state == "stopped"
    last = cluster.adapt(Adaptive=Manual, wish=0)
    cluster.close()
    assert last.state == "stopped"


def test_a_range_with_a_bad_setting_is_refused_before_any_vm(start_cloud):
    cloud = start_cloud("ec2", guests="none")
    with (
        dask.config.set({"distributed.adaptive.interval": "often"}),
        pytest.raises(ConfigurationError, match=r"distributed\.adaptive\.interval"),
    ):
        cluster_class(cloud)(n_workers=[0, 2], **CHEAP)
    assert cloud.machines == []


async def test_a_cluster_that_was_never_awaited():
    class Mine(LocalVMCluster):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cluster, other = (Mine(name=name, asynchronous=True, **CHEAP) for name in "ab")
        assert isinstance(cluster, SpecCluster)
        assert repr(cluster) == "Mine(a, '<Not Connected>', workers=0, threads=0, memory=0 B)"
        assert [each == cluster for each in (cluster, other, "a")] == [True, False, False]
        with pytest.raises(TypeError, match="async with"), cluster:
            pass

        assert cluster.shutdown_on_close is True
        with pytest.raises(ConfigurationError, match="shutdown_on_close"):
            cluster.shutdown_on_close = "perhaps"
        await asyncio.gather(cluster.close(), other.close())
    assert cluster.status.name == "closed"
