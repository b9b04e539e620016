"""Workers that really die, on a cluster: the one message that says why."""

import functools
import os
import re
import resource
import signal
import sys
import threading
import time

import pytest
from distributed import KilledWorker

from dask_vmprovider import errors
from tests.kit import until

AT_ONCE = {"distributed.scheduler.allowed-failures": 0}
SECRET = "hunter2-token"


@pytest.fixture
def launch(launch):
    """With a nanny, as users have by default."""
    return functools.partial(launch, worker_class="distributed.Nanny")


@pytest.fixture
def die():
    def die(how, argument=None):
        import ctypes

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if how == "segfault":
            print(os.environ.get("TOKEN"), file=sys.stderr)
            ctypes.string_at(0)
        if how == "hold the lock":
            ctypes.PyDLL(None).sleep(120)
        if how == "fill memory":
            held = b"x" * 400_000_000
            time.sleep(120)
            del held
        {"signal": signal.raise_signal, "_exit": os._exit, "exit": sys.exit}[how](argument)

    return die


def message_of(future):
    with pytest.raises(KilledWorker) as caught:
        future.result(90)
    return str(caught.value)


def test_a_segfault_is_explained_in_the_exception_and_a_restart_is_no_failure(launch, die, caplog):
    cluster = launch("local", n_workers=1, dask_config=AT_ONCE, env_vars={"TOKEN": SECRET})
    (name,) = cluster.workers
    with cluster.get_client() as client:
        said = message_of(client.submit(die, "segfault", key="crash"))
        assert said.startswith(f"VM {name}: The worker was killed by SIGSEGV (signal 11)")
        assert "the task 'crash'" in said
        assert "another version of the library" in said
        assert re.search(r", line \d+ in die", said)
        assert "***" in said
        assert SECRET not in said
        (error,) = until(lambda: cluster.errors)
        assert (type(error), error.vm) == (errors.CrashError, name)
        assert "the task 'crash'" in error.cause
        assert "SIGSEGV" not in caplog.text

        busy = client.submit(time.sleep, 120)
        until(lambda: any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))
        client.restart_workers(list(client.nthreads()))
        client.submit(int, "a price").exception()
        until(lambda: "a price" in "".join(cluster.get_logs(errors_only=True).values()))
        assert (busy.status, len(cluster.errors)) == ("pending", 1)


@pytest.mark.slow
def test_every_other_death_is_explained_too(launch, die):
    cluster = launch(
        "local",
        n_workers=1,
        dask_config={**AT_ONCE, "distributed.scheduler.worker-ttl": "8s"},
        worker_options={"memory_limit": "300MB"},
    )
    deaths = {
        ("signal", signal.SIGABRT): "SIGABRT",
        ("signal", signal.SIGBUS): "SIGBUS",
        ("signal", signal.SIGILL): "SIGILL",
        ("signal", signal.SIGKILL): "SIGKILL",
        ("_exit", 0): "exited with status 0",
        ("exit", 3): "sys.exit()",
        ("fill memory",): "near its memory_limit of 0.28 GiB",
        ("hold the lock",): "worker-ttl",
    }
    with cluster.get_client() as client:
        for count, (how, words) in enumerate(deaths.items(), 1):
            assert words in message_of(client.submit(die, *how))
            until(lambda: len(cluster.errors) == count)  # noqa: B023
            assert words in cluster.errors[-1].summary


@pytest.mark.slow
@pytest.mark.parametrize("worker_class", ["distributed.Nanny", "distributed.Worker"])
def test_busy_threads_do_not_hide_the_cause_of_a_crash(launch, die, worker_class):
    def descend(depth):
        return depth and descend(depth - 1)

    def spin():
        while True:
            descend(500)

    def abort_beside_busy_threads():
        for _ in range(4):
            threading.Thread(target=spin, daemon=True).start()
        die("signal", signal.SIGABRT)

    cluster = launch("local", n_workers=1, dask_config=AT_ONCE, worker_class=worker_class)
    with cluster.get_client() as client:
        said = message_of(client.submit(abort_beside_busy_threads))
    assert "SIGABRT" in said
    assert re.search(r", line \d+ in abort_beside_busy_threads", said)
    # Reading their calls crashes only now and then, so check that it is not even tried.
    log = until(lambda: "in die" in (text := "".join(cluster.get_logs().values())) and text)
    assert "Thread 0x" not in log


@pytest.mark.slow
def test_a_death_is_explained_though_the_nanny_has_yet_to_hear_of_the_start(launch, die):
    def slow_down():
        from distributed.nanny import WorkerProcess

        WorkerProcess._init_msg_interval = 3

    cluster = launch("local", n_workers=1, dask_config=AT_ONCE)
    with cluster.get_client() as client:
        client.run(slow_down, nanny=True)
        deaths = {("signal", signal.SIGABRT): "SIGABRT", ("signal", signal.SIGBUS): "SIGBUS"}
        for how, words in {**deaths, ("_exit", 0): "exited with status 0"}.items():
            assert words in message_of(client.submit(die, *how))
        assert client.submit(abs, -1).result(60) == 1
        until(lambda: len(cluster.errors) >= 3)
        assert len(cluster.errors) == 3


@pytest.mark.slow
def test_a_worker_with_no_nanny_is_explained_even_if_its_vm_is_then_replaced(launch, die):
    cluster = launch("local", n_workers=1, dask_config=AT_ONCE, worker_class="distributed.Worker")
    with cluster.get_client() as client:
        assert "status 0" in message_of(client.submit(die, "_exit", 0))
        cluster.wait_for_workers(1)
        assert "SIGSEGV" in message_of(client.submit(die, "segfault", key="crash"))
        until(lambda: len(cluster.errors) == 2)
        assert re.search("SIGSEGV.*the task 'crash'", cluster.errors[1].cause)


@pytest.mark.slow
def test_a_death_that_the_task_survives_is_one_warning_and_reaches_a_scripts_output(
    launch, tmp_path, caplog
):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, pathlib, distributed\n"
        "def once(flag):\n"
        "    if not flag.exists():\n"
        "        flag.touch()\n"
        "        os._exit(7)\n"
        f"flag = pathlib.Path({str(tmp_path / 'flag')!r})\n"
        "distributed.Client().submit(once, flag, key='once').result()\n"
    )
    cluster = launch("local", n_workers=1)
    (name,) = cluster.workers
    with (tmp_path / "stderr").open("w") as stderr:
        assert cluster.submit_script(script).wait(90, err=stderr) == 0
    said = "The worker exited with status 7. It was running the task 'once'."
    assert f"VM {name}: {said}" in (tmp_path / "stderr").read_text()
    until(lambda: said in caplog.text)
    assert caplog.text.count(said) == 1


@pytest.mark.slow
def test_restarts_and_scaling_down_under_a_running_task_are_no_failures(launch):
    def start_a_task():
        future = client.submit(time.sleep, 120, pure=False)
        until(lambda: any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))
        return future

    cluster = launch("local", n_workers=1, dask_config=AT_ONCE)
    with cluster.get_client() as client:
        future = start_a_task()
        client.restart()
        future = start_a_task()
        # A VM that is deleted undrained is one lost worker to Dask, which by default allows three.
        client.run_on_scheduler(
            lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 1)
        )
        cluster.scale(0, force=True)
        until(lambda: not client.nthreads() and not cluster.workers)
        cluster.scale(1)
        assert client.submit(abs, -1).result() == 1
        assert (future.status, cluster.errors) == ("pending", [])
