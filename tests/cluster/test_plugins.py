"""Dask's own plugins and restarts, on a cluster with nannies."""

import logging
import os
from pathlib import Path

import pytest
from distributed import (
    Environ,
    NannyPlugin,
    SchedulerPlugin,
    UploadDirectory,
    UploadFile,
    WorkerPlugin,
    get_worker,
)
from distributed.diagnostics.plugin import ForwardOutput

from tests.kit import until


@pytest.mark.slow
def test_plugins_reach_every_worker_and_outlast_restarts(launch, tmp_path, caplog, capsys):
    class OnWorker(WorkerPlugin):
        def setup(self, worker):
            worker.greeting = "hello"

    class OnNanny(NannyPlugin):
        def setup(self, nanny):
            nanny.env["FROM_NANNY"] = "yes"

    class OnScheduler(SchedulerPlugin):
        joined = 0

        def add_worker(self, scheduler, worker):
            self.joined += 1

    def look():
        import sent_by_client
        import sent_by_plugin

        worker = get_worker()
        rates = Path(worker.local_directory).parent / "data" / "rates.csv"
        logging.getLogger("pricing").error("logged on %s", worker.address)
        print("printed on", worker.address)
        variables = os.getenv("MODE"), os.getenv("FROM_NANNY")
        return sent_by_client.N, sent_by_plugin.N, rates.read_text(), *variables, worker.greeting

    def check_every_worker(count):
        cluster.wait_for_workers(count)
        until(lambda: len(client.nthreads()) == count)
        for address in client.nthreads():
            seen = client.submit(look, workers=[address], pure=False).result(timeout=60)
            assert seen == (1, 2, "7", "fast", "yes", "hello")
            until(lambda address=address: f"logged on {address}" in caplog.text)
            until(lambda address=address: f"printed on {address}" in capsys.readouterr().out)
        return set(client.nthreads())

    (tmp_path / "sent_by_client.py").write_text("N = 1")
    (tmp_path / "sent_by_plugin.py").write_text("N = 2")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rates.csv").write_text("7")
    cluster = launch("local", n_workers=1, worker_class="distributed.Nanny")
    with cluster.get_client() as client:
        client.upload_file(str(tmp_path / "sent_by_client.py"))
        client.register_plugin(UploadFile(str(tmp_path / "sent_by_plugin.py")))
        client.register_plugin(UploadDirectory(str(tmp_path / "data")))
        client.register_plugin(OnWorker())
        client.register_plugin(OnNanny())
        client.register_plugin(ForwardOutput())
        client.forward_logging("pricing")
        client.register_plugin(Environ({"MODE": "fast"}))
        check_every_worker(1)

        client.register_plugin(OnScheduler(), name="counter")
        cluster.scale(2)
        before, vms = check_every_worker(2), set(cluster.workers)

        client.restart(timeout=120)
        after = check_every_worker(2)
        assert not after & before
        one = after.pop()
        assert client.restart_workers([one], timeout=120) == {one: "OK"}
        assert check_every_worker(2) & {one, *after} == after

        plugin = client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.plugins["counter"].joined
        )
        assert plugin == 1 + 2 + 1
    assert (set(cluster.workers), cluster.errors) == (vms, [])
