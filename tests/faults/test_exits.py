"""Signals that come during a teardown, or to a program that made its cluster in a thread."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

from dask_vmprovider._support import exits
from tests.faults.kit import ctrl_c, expect, script, tell
from tests.kit import assert_nothing_left, until

PROLOGUE = """
import faulthandler, os, signal, sys, threading, time
from dask_vmprovider._support import exits

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

def teardown():
    print("closing")
    sys.stdin.readline()
    print("closed")

def register_in_thread():
    thread = threading.Thread(target=exits.register, args=(teardown,))
    thread.start()
    thread.join()
"""


@contextlib.contextmanager
def program(body):
    """One with no cloud, whose teardown lasts until it is given a line."""
    command = [sys.executable, "-u", "-c", PROLOGUE + textwrap.dedent(body)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def press(process):
    """Returns what the program says to that."""
    process.send_signal(signal.SIGINT)
    return process.stderr.readline()


@pytest.mark.usefixtures("launch")
def test_ctrl_c_during_the_teardown_at_exit(cloud):
    def interrupt(call):
        if cloud.verbs.get(call.operation) == "delete" and not said:
            said.append(press(client))

    said = []
    body = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cluster = Cluster()
    """
    cloud.before_call = interrupt
    cloud.inject("throttle:delete")
    with script(cloud, body) as client:
        assert client.wait(90) == 0
    assert "Waiting for the cluster to close" in said[0]
    assert_nothing_left(cloud)


@pytest.mark.usefixtures("launch")
def test_sigterm_with_a_cluster_that_a_thread_started(cloud):
    body = """
    from concurrent.futures import ThreadPoolExecutor
    cluster = ThreadPoolExecutor().submit(Cluster, n_workers=1, wait_for_workers=False).result()
    print("up")
    time.sleep(600)
    """
    with script(cloud, body) as client:
        expect(client, "up")
        until(lambda: cloud.worker_vms)
        client.terminate()
        assert client.wait(90) == -signal.SIGTERM
    assert_nothing_left(cloud)


def test_a_user_who_insists_gets_out_and_is_told_how_to_clean_up():
    with program("exits.register(teardown)") as process:
        expect(process, "closing")
        assert "press Ctrl-C 3 times" in press(process)
        assert "press Ctrl-C 3 times" in press(process)
        assert "dask-vm down NAME" in press(process)
        process.wait(30)
        assert process.stdout.read() == process.stderr.read() == ""


def test_a_teardown_that_the_programs_own_handler_interrupts_is_repeated():
    body = "signal.signal(signal.SIGINT, lambda *_: sys.exit(1)); exits.register(teardown)"
    with program(body) as process:
        expect(process, "closing")
        assert "Waiting for the cluster" in press(process)
        expect(process, "closing")
        tell(process)
        expect(process, "closed")


def test_ctrl_c_is_put_off_until_the_outermost_block_is_over(capsys):
    def elsewhere():
        with exits.uninterrupted():
            steps.append("thread")

    def close():
        with exits.uninterrupted():
            with exits.uninterrupted():
                signal.raise_signal(signal.SIGINT)
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
            steps.append("outer")

    steps = []
    with ctrl_c():
        for _ in range(3):  # presses that were waited out do not add up to insisting
            with pytest.raises(KeyboardInterrupt):
                close()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert steps == ["thread", "outer"] * 3
    assert capsys.readouterr().err.count("Waiting for the cluster") == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["SIGTERM", "SIGHUP"])
def test_a_repeated_signal_waits_for_the_teardown_of_a_threads_cluster(number):
    with program("register_in_thread(); print('up'); time.sleep(600)") as process:
        expect(process, "up")
        process.send_signal(number)
        expect(process, "closing")
        process.send_signal(number)
        tell(process)
        expect(process, "closed")
        assert process.wait(30) == -number


def test_a_signal_to_a_forked_child_ends_only_the_child():
    body = """
    register_in_thread()
    for _ in range(30):
        child = os.fork() or time.sleep(20) or os._exit(0)
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    print("alive")
    """
    with program(body) as process:
        expect(process, "alive")


@pytest.mark.parametrize(
    "body",
    [
        "signal.signal(signal.SIGTERM, own); register_in_thread()",
        "register_in_thread(); signal.signal(signal.SIGTERM, own); register_in_thread()",
        "faulthandler.register(signal.SIGTERM); register_in_thread()",
    ],
    ids=["before", "after", "faulthandler"],
)
def test_a_programs_own_signal_handler_stays(body):
    own = "def own(*_): print('most recent call', file=sys.stderr)"
    ending = "signal.raise_signal(signal.SIGTERM); time.sleep(0.2); print('alive'); os._exit(0)"
    with program(f"{own}\n{body}\n{ending}") as process:
        expect(process, "alive")
        assert "most recent call" in process.stderr.read()
