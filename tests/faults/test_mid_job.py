"""Trouble on a cluster that has started, and the logs that tell of it."""

import logging
import os
import sys
import time

import pytest

from dask_vmprovider import errors
from tests.faults.kit import real_workers
from tests.kit import assert_nothing_left, machine_of, until

SECRET = "hunter2 'with' \"quotes\" $HOME\nand-a-second-line"


def noted(cluster, kind):
    return until(lambda: next((each for each in cluster.errors if type(each) is kind), None))


@real_workers
def test_a_worker_runs_out_of_disk_and_of_memory(cloud, launch, tmp_path):
    def fill_disk():
        with open("/dev/full", "wb", buffering=0) as disk:
            disk.write(b"x")

    def fill_memory(flag):
        if not flag.exists():  # Dask runs it again on the new worker
            flag.touch()
            held = b"x" * 400_000_000
            time.sleep(600)
            del held

    nanny = {"worker_class": "distributed.Nanny", "worker_options": {"memory_limit": "300MB"}}
    with launch(cloud, n_workers=1, **nanny) as cluster, cluster.get_client() as client:
        (name,) = cluster.workers
        assert isinstance(client.submit(fill_disk).exception(), OSError)
        disk = noted(cluster, errors.OutOfDiskError)
        assert (disk.vm, disk.stage) == (name, "joined")
        assert "filesystem_size" in disk.remedy
        assert "No space left on device" in disk.log[-1]

        client.submit(fill_memory, tmp_path / "filled").result()
        memory = noted(cluster, errors.OutOfMemoryError)
        assert memory.vm == name
        assert "more memory" in memory.remedy
        assert "memory_limit of 0.28 GiB" in memory.cause
    assert len(cloud.machines) == 2
    assert_nothing_left(cloud)


@real_workers
def test_logs_are_filtered_keep_no_secret_and_outlive_their_vm(cloud, launch, caplog):
    def speak(word, level=logging.WARNING):
        logging.getLogger("distributed.worker").log(level, "%s", word)

    def leak():
        speak(f"plain {os.environ['TOKEN']}")
        speak(f"quoted {os.environ['TOKEN']!r}")
        return os.environ["TOKEN"]

    def text(**filters):
        return "\n".join(cluster.get_logs(**filters).values())

    caplog.set_level(logging.DEBUG, "dask_vmprovider")
    options = {"env_vars": {"TOKEN": SECRET}, "extra_bootstrap": ['echo "boot $TOKEN"']}
    with launch(cloud, n_workers=1, **options) as cluster, cluster.get_client() as client:
        (name,) = cluster.workers
        assert client.submit(leak).result() == SECRET
        client.run(speak, "early \x1b[2Jword")
        until(lambda: "early word" in text())
        between = time.time()
        client.run(speak, "late error", logging.ERROR)
        until(lambda: "late error" in text())

        cloud.destroy(machine_of(cloud, cluster.workers[name]))
        cluster.scale(0)
        until(lambda: name not in cluster.workers)
        assert cluster.get_logs().keys() == {"Cluster", "Scheduler", name}
        assert cluster.get_logs(cluster=False, workers=False).keys() == {"Scheduler"}
        assert cluster.get_logs(False, False, "worker-0").keys() == {name}
        words = ("boot ***", "early word", "late error")
        for filters, wanted in (
            ({}, words),
            ({"source": "system"}, words[:1]),
            ({"source": "dask"}, words[1:]),
            ({"until": between}, words[:2]),
            ({"since": between}, words[2:]),
            ({"since": "1 hour", "errors_only": True}, words[2:]),
        ):
            found = text(**filters)
            assert tuple(word for word in words if word in found) == wanted, filters
        with pytest.raises(errors.ConfigurationError, match="no VM or group"):
            cluster.get_logs(workers="worker-7")

        everything = [text(), caplog.text, repr(cluster), repr(cluster.options)]
        everything += map(cloud.console, cloud.machines)
    assert "quoted" in everything[0]
    for secret in ("hunter2", "second-line", "PRIVATE KEY"):
        assert not [each for each in everything if secret in each], secret
    assert not any("hunter2" in machine.user_data for machine in cloud.machines)
    assert_nothing_left(cloud)


@real_workers
@pytest.mark.slow
def test_a_task_floods_the_log(cloud, launch):
    def flood():
        sys.stderr.write(("\N{SNOWMAN}" * 3000 + "\n") * 3000 + "the last line\n")

    def log():
        return cluster.get_logs(False, False).get(name, "")

    with launch(cloud, n_workers=1) as cluster, cluster.get_client() as client:
        (name,) = cluster.workers
        client.submit(flood).result()
        until(lambda: "the last line" in log(), 30)
        assert 100_000 < len(log()) < 1 << 20
        assert max(map(len, log().splitlines())) == 2000
    assert len(cloud.machines) == 2
    assert_nothing_left(cloud)
