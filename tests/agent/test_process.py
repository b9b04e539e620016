"""The agent's side of a process that stops reading, or exits."""

import sys
import threading
from types import SimpleNamespace

import pytest

from dask_vmprovider.agent import process as module
from dask_vmprovider.agent.process import DaskProcess
from dask_vmprovider.agent.steps import Runtime
from dask_vmprovider.agent.workers import Workers
from tests.kit import until

READY = """input(); print('{"dask-vm": {"ready": {}}}', flush=True)"""


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    def spawn(code):
        monkeypatch.setattr(module, "_LAUNCH", code)
        return DaskProcess(Runtime(sys.executable), tmp_path, {}, {}, print, threading.Event())

    return spawn


@pytest.mark.timeout(30)
def test_a_process_that_reads_nothing_holds_up_no_question_and_no_stop(spawn, monkeypatch):
    monkeypatch.setattr(module, "_STOP_SECONDS", 0.1)
    process = spawn(f"{READY}; import time; time.sleep(60)")
    until(lambda: process.ready is not None)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            process.ask("overview", {"leaving": ["more than a pipe holds"] * 10_000}, timeout=0.1)
    process.stop()
    assert until(lambda: process.status) == -9


def test_a_question_fails_when_the_process_exits(spawn):
    process = spawn(f"{READY}; input()")
    for why in ("has exited", "is not running"):
        with pytest.raises(BrokenPipeError, match=why):
            process.ask("overview", {}, timeout=20)


def test_a_worker_that_keeps_crashing_is_started_ever_more_slowly(spawn, monkeypatch):
    def start(index):
        starts.append(now)
        return spawn(f"{READY}; exit(1)")

    workers, starts = Workers(), []
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("dask_vmprovider.agent.workers.time", clock)
    for now in range(200):  # noqa: B007
        workers.start_missing(1, start)
        until(lambda: all(process.status for process in workers.processes))
        workers.take_exited()
    assert starts == [0, 1, 3, 7, 15, 31, 63, 123, 183]


def test_no_worker_is_started_once_the_vm_is_ending(spawn):
    workers = Workers()
    workers.stop(for_good=True)
    workers.start_missing(2, lambda index: spawn(READY))
    assert workers.processes == []
