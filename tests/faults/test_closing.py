"""``close()`` from odd places, with odd arguments, and with parts of this computer broken."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import fire_and_forget

from dask_vmprovider import Manager, errors
from tests.faults.kit import expect, real_workers, running, script, tell
from tests.kit import assert_nothing_left, cluster_class, until


@pytest.mark.parametrize("method", ["close", "shutdown"])
def test_a_timeout_for_closing_is_text_or_is_nonsense(cloud, launch, method):
    cluster = launch(cloud)
    for nonsense in ("soon", -1, [30]):
        with pytest.raises(errors.ConfigurationError, match="timeout"):
            getattr(cluster, method)(timeout=nonsense)
    with cluster.get_client() as client:
        assert client.run_on_scheduler(abs, -1) == 1
    cluster.scale(1)
    until(lambda: cloud.worker_vms)

    getattr(cluster, method)(timeout="30s")
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
@pytest.mark.slow
def test_a_forked_child_leaves_the_with_block(cloud):
    body = """
    import os, signal
    with Cluster() as cluster:
        if not (child := os.fork()):
            signal.alarm(30)  # a child that hangs must not outlive the test
            sys.exit(0)
        print(os.waitpid(child, 0)[1])
        input()
        print(cluster.get_client().run_on_scheduler(abs, -1))
    """
    with script(cloud, body) as parent:
        status = parent.stdout.readline()
        assert running(cloud)
        assert status == "0\n"
        tell(parent)
        expect(parent, "1")
        assert parent.wait(90) == 0
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_several_threads_close_at_once(cloud, launch):
    together = threading.Barrier(8)

    def close(cluster):
        together.wait()
        cluster.close()
        return cloud.vms

    for _ in range(12):  # it is a race
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(close, [launch(cloud)] * 8)) == [[]] * 8
    assert_nothing_left(cloud)


@pytest.mark.slow
@real_workers
def test_the_credentials_have_expired_by_the_close(cloud, launch):
    cluster = launch(cloud, n_workers=1)
    with cluster.get_client() as client:
        fire_and_forget(client.submit(time.sleep, 3600))
        until(lambda: any(client.processing().values()))
    refusal = cloud.inject("expired-credentials:delete:times=always")
    try:
        with pytest.raises(errors.LeakError):
            cluster.close()
        until(lambda: not running(cloud), 30)
    finally:
        refusal.times = 0
    cluster.close()
    assert_nothing_left(cloud)


def test_the_state_folder_cannot_be_made(cloud, launch, tmp_path):
    launch(cloud, name="kept").detach()
    (tmp_path / "file").touch()
    os.environ["DASK_VM_HOME"] = str(tmp_path / "file" / "state")

    with pytest.raises(errors.VMProviderError, match="DASK_VM_HOME"):
        launch(cloud)
    assert len(cloud.machines) == 1
    manager = Manager(cloud.kind)
    assert [(each.name, each.has_keys) for each in manager.list()] == [("kept", False)]
    assert cluster_class(cloud).reap() == []
    manager.delete("kept")
    assert_nothing_left(cloud)
