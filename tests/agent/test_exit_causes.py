"""What the agent makes of an exit, of an error about something missing, and of a log's lines."""

import ctypes
import importlib
import signal
import subprocess
import sys
import threading
import time

import pytest

from dask_vmprovider.agent import exits, missing
from dask_vmprovider.agent import process as process_module
from dask_vmprovider.agent.exits import Exit, explain, explain_script
from dask_vmprovider.agent.journal import Journal
from dask_vmprovider.agent.steps import Runtime
from tests.kit import until

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
KILLED = "Out of memory: Killed process 4242 (python) total-vm:9000kB, anon-rss:8000kB"


@pytest.fixture
def kernel_log(tmp_path, monkeypatch):
    def write(seconds_ago):
        at = int(max(0, time.monotonic() - seconds_ago) * 1e6)
        path.write_text(
            f"6,1,{at},-;eth0: link up\n SUBSYSTEM=net\n3,2,{at},-;{KILLED}, file-rss:0kB, UID:0\n"
        )

    path = tmp_path / "kmsg"
    monkeypatch.setattr(exits, "_KERNEL_LOG", str(path))
    return write


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("SIGSEGV", "another version"),
        ("SIGABRT", "assertion"),
        ("SIGBUS", "filesystem_size"),
        ("SIGILL", "newer machine type"),
        ("SIGTERM", "that sent it"),
    ],
)
def test_each_signal_is_named_with_its_own_remedy(name, remedy):
    number = int(getattr(signal, name))
    found = explain("worker", Exit(-number))
    assert f"{name} (signal {number})" in found.cause
    assert remedy in found.remedy
    assert found.kind == "crash"


@pytest.mark.parametrize(
    ("pid", "seconds_ago", "is_memory"),
    [(4242, 0, True), (424, 0, False), (None, 0, True), (None, 31, False)],
    ids=["its pid", "another pid", "in a container", "in a container, long after"],
)
def test_sigkill_is_a_lack_of_memory_if_the_kernel_says_so(kernel_log, pid, seconds_ago, is_memory):
    kernel_log(seconds_ago)
    found = explain("worker", Exit(-9, pid))
    assert (found.kind == "memory") == (f'"{KILLED}"' in found.cause) == is_memory
    assert ("logged no lack of memory" in found.cause) != is_memory


def test_without_the_kernels_log_memory_is_only_the_likely_cause(kernel_log):
    found = explain("scheduler", Exit(-9, 4242))
    assert (found.kind, "most often" in found.cause) == ("memory", True)
    assert "scheduler_memory" in found.remedy


def test_an_exit_is_explained_by_the_last_lines():
    full = explain("worker", Exit(1, lines=["OSError: [Errno 28] No space left on device"]))
    assert (full.kind, "filesystem_size" in full.remedy) == ("disk", True)
    lacking = explain("worker", Exit(1, lines=["No module named 'dask_cuda'"], started=False))
    assert "lacks the Python module dask_cuda" in lacking.remedy


def test_a_containers_status_is_read_as_a_signal_and_a_false_word_is_passed_over(
    tmp_path, monkeypatch
):
    class Container(Runtime):
        def command(self, arguments, env):
            return ["env", self.python, *arguments], env

    words = [process_module.WORKER_EXIT + news for news in ("{", '{"status": -9, "pid": 7}')]
    code = f"import sys; print('50%', end='', file=sys.stderr); sys.stderr.write({words!r}[0] + "
    code += f"'\\n' + {words!r}[1] + '\\n'); sys.exit(139)"
    monkeypatch.setattr(process_module, "_LAUNCH", code)
    lines, ended = [], []
    process = process_module.DaskProcess(
        Container(sys.executable), tmp_path, {}, {}, lines.append, threading.Event(), ended.append
    )
    until(lambda: process.status)
    assert (process.exit.status, process.exit.pid) == (-11, None)
    assert (lines, ended) == (["50%"], [Exit(-9, None, ["50%"])])


def reworded():
    try:
        importlib.import_module("absent_engine")
    except ImportError:
        raise ImportError("Missing optional dependency.")  # noqa: B904


def unrelated():
    try:
        importlib.import_module("absent_engine")
    except ImportError:
        raise ValueError("The price is negative.")  # noqa: B904


def fill_disk():
    with open("/dev/full", "wb", buffering=0) as disk:
        disk.write(b"x")


@pytest.mark.parametrize(
    ("call", "cause", "option"),
    [
        (lambda: ctypes.CDLL("libabsent.so.1"), "library libabsent.so.1.", "extra_bootstrap="),
        (lambda: importlib.import_module("absent_engine"), "module absent_engine.", "pip="),
        (reworded, "module absent_engine.", "pip="),
        (lambda: subprocess.run(["absent-tool"]), "program absent-tool.", "conda="),
        (
            lambda: subprocess.run("absent-tool", shell=True, check=True, capture_output=True),
            "program absent-tool.",
            "docker_image",
        ),
        (lambda: subprocess.check_call("absent-tool", shell=True), "a program", "conda="),
        (lambda: subprocess.run(["ls"], cwd="absent"), "no 'absent'", "files="),
        (lambda: subprocess.run(["./absent.sh"]), "no './absent.sh'", "files="),
        (lambda: open("absent.csv").close(), "no 'absent.csv'", "files="),
        (fill_disk, "disk is full", "filesystem_size"),
        (lambda: bytes(1 << 60), "that much memory", "more memory"),  # refused, never touched
        (unrelated, None, None),
        (lambda: subprocess.check_call("exit 1", shell=True), None, None),
    ],
)
def test_an_exception_tells_what_the_vm_lacks(call, cause, option):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        call()
    found = missing.in_exception(caught.value)
    assert (cause in found.cause and option in found.remedy) if cause else found is None


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (f"{NO_CORE}; import os; os.abort()", "killed by SIGABRT"),
        ("import absent_engine", "lacks the Python module absent_engine"),
        ("import subprocess; subprocess.run(['absent-tool'])", "lacks the program absent-tool"),
        ("import ctypes; ctypes.CDLL('libabsent.so')", "lacks the shared library libabsent.so"),
        ("open('absent.csv')", "has no 'absent.csv'"),
        ("raise ValueError('its own')", None),
        ("import sys; print(\"No module named 'x'\", file=sys.stderr)", None),
        (
            "e = ImportError(\"No module named 'x'\"); e.add_note('VM w-0: It lacks.'); raise e",
            None,
        ),
    ],
)
def test_a_scripts_output_ends_with_why_it_died(tmp_path, code, said):
    path = tmp_path / "stderr"
    with path.open("wb") as log:
        script = subprocess.Popen([sys.executable, "-S", "-c", code], stderr=log, cwd=tmp_path)
    status, before = script.wait(), path.read_text()
    explain_script(path, status, script.pid, "the-vm")
    added = path.read_text().removeprefix(before)
    assert (added.startswith("dask-vm: VM the-vm: ") and said in added) if said else not added


def test_every_line_of_an_error_counts_as_one():
    text = """\
- 12:00 - distributed.worker - INFO - Starting
+ 12:00 - distributed.worker - ERROR - Compute Failed
+ Key:       fail-1
+ Task:  <Task 'fail-1' fail(   price
+ 0   1
- Length: 1)>
+ Exception: "ValueError('price is missing')"
+ Traceback: '  File "job.py", line 2'
- printed by a task
+ Traceback (most recent call last):
+   File "job.py", line 2, in fail
+ KeyError: 'price'
+ During handling of the above exception, another exception occurred:
+ Fatal Python error: Segmentation fault
+ Current thread 0x00007f (most recent call first):
+   File "job.py", line 3 in crash
+ Fatal Python error: Aborted
+ Stack (most recent call first):
+   File "job.py", line 4 in abort
- 12:01 - distributed.nanny - WARNING - Restarting worker"""
    journal = Journal()
    for line in text.splitlines():
        journal.dask(line[2:])
    marked = [f"{'-+'[is_error]} {line}" for _, _, is_error, line in journal.take()]
    assert marked == text.splitlines()
