"""``dask-vm batch`` on clusters that run."""

import json
import os
import re
from pathlib import Path

import psutil
import pytest

from dask_vmprovider import Manager
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import CrashError
from tests.batch.kit import AWKWARD, LOCAL, outcomes, text_of
from tests.front.kit import CHEAP_FLAGS, HOSTILE, assert_inert
from tests.kit import CHEAP, USUAL_TYPE, assert_nothing_left, until

JOB = """#!/bin/sh
# dask-vm: --cloud local --retries 5 --timeout 1s --pull out
# dask-vm: --file data --tasks-per-vm 2 --values never,used
test "$1" = "$DASK_VM_INPUT" || exit 9
echo "$1" >> "$SCRATCH/ran"
ls -A . data | tr '\\n' ' '
mkdir out
printf %s "$1" > out/input
cat data/rate > out/rate
echo spoilt > data/rate
touch data/litter
case "$1" in
  flaky) test "$DASK_VM_ATTEMPT" = 2 ;;
  big) head -c 3000000 /dev/zero > out/big ;;
  hangs) test -e "$SCRATCH/mended" || { sleep 600 & echo $! >> "$SCRATCH/children"; wait; } ;;
  bad*) test -e "$SCRATCH/mended" || { touch out/stale; echo "no $TOKEN" >&2; exit 4; } ;;
esac
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_batch_and_a_second_run_of_what_failed(local, vm, tmp_path, monkeypatch):
    Path("job.sh").write_text(JOB)
    Path("data").mkdir()
    Path("data/rate").write_text("7")
    bad = f"bad {HOSTILE}"
    values = [*AWKWARD, "flaky", "big", "hangs", bad]
    Path("list.txt").write_text("\r\n".join([*values, "", "big"]), encoding="utf-8-sig")
    monkeypatch.setenv("TOKEN", "hunter2-long")
    flags = [*CHEAP_FLAGS, "--name", "tiles", "--env", f"SCRATCH={tmp_path}", "--secret", "TOKEN"]
    flags += ["--inputs", "list.txt", "--retries", 1, "--max-workers", 1, "-o", "prices.process=9"]

    done = vm("batch", *flags, "--", "job.sh", "{}", status=1)
    found = outcomes()
    assert {key: each["error"] for key, each in found.items()} == dict.fromkeys(values) | {
        "hangs": "timed out after 1 s",
        bad: "exit status 4",
    }
    assert {key for key, each in found.items() if each["attempts"] == 2} == {"flaky", "hangs", bad}
    for key, each in found.items():
        assert (text_of(each, "files/out/input"), text_of(each, "files/out/rate")) == (key, "7")
        assert text_of(each) == ".: data job.sh  data: rate "
    assert (found["big"]["folder"] / "files/out/big").read_bytes() == bytes(3_000_000)
    assert all(map(is_gone, map(int, (tmp_path / "children").read_text().split())))
    assert not list(tmp_path.rglob("hacked"))
    assert "10 of 12 tasks succeeded, 2 failed. It has cost $0." in done.stdout
    assert any("exit status 4" in row and "no ***" in row for row in done.stdout.splitlines())
    assert "1 of the inputs repeat" in done.stderr
    assert_inert(done.output)
    assert not local.list()

    assert vm.json("status", "tiles")["batch"]["failed"] == 2
    assert "timed out" in vm("wait", "tiles", status=1).stdout
    assert "'hangs' failed: timed out" in vm("logs", "tiles").stdout
    assert "hunter2" not in Path("results/batch.json").read_text() + vm("logs", "tiles").stdout
    assert "another command" in vm("batch", *flags, "--", "job.sh", status=125).stderr

    (tmp_path / "mended").touch()
    (tmp_path / "ran").unlink()
    Path("list.txt").write_text("\n".join(["new", *reversed(values)]), encoding="utf-8")
    assert "(10 in earlier runs)" in vm("batch", *flags, "--", "job.sh", "{}").stdout
    assert set((tmp_path / "ran").read_text().splitlines()) == {"new", "hangs", bad}
    assert not list(Path("results").rglob("stale"))

    vm("batch", *flags, "--", "job.sh", "{}")
    assert len(local.list(ended=True).clusters) == 2


@pytest.mark.slow
def test_two_thousand_inputs_outlast_a_preemption_and_a_lost_vm(cloud, launch, vm, tmp_path):
    values = [f"{AWKWARD[n % len(AWKWARD)]} {n}" for n in range(2000)]
    failing = {value for n, value in enumerate(values) if n % 200 == 199}
    Path("list.txt").write_text("\n".join(values), encoding="utf-8")
    Path("job.sh").write_text(
        'printf "%s\\n" "$1" >> "$SCRATCH/ran"\n'
        'sleep 0.05\ncase "$1" in *[13579]99) test -e "$SCRATCH/mended" || exit 4;; esac\n'
        'printf %s "$1" | tee answer\n'
    )
    command = ["batch", "--cloud", cloud.kind, *CHEAP_FLAGS, "--spot", "--n-workers", "3:3"]
    command += ["--env", f"SCRATCH={tmp_path}", "--inputs", "list.txt", "--pull", "answer"]
    command += ["--json", "--", "job.sh", "{}"]

    def disturb():
        def have_run(count):
            until(lambda: len(list(Path("results").glob("*/status.json"))) > count, 200)

        have_run(300)
        first, second, _ = cloud.worker_vms
        cloud.preempt(first, notice=2)
        have_run(700)
        cloud.preempt(second)
        return first, second

    disturbing = in_thread(disturb)
    status = json.loads(vm(*command, status=1).stdout)
    assert all(machine.spot and machine.ended for machine in disturbing.result())
    assert (status["succeeded"], status["failed"]) == (1990, 10)
    assert {each["input"] for each in status["failures"]} == failing
    found = outcomes()
    assert {each["attempts"] for each in found.values()} == {1}
    right = {k for k, e in found.items() if not e["error"] and text_of(e, "files/answer") == k}
    assert right == {key for key, each in found.items() if text_of(each) == key}
    assert right == set(values) - failing
    assert_nothing_left(cloud)

    (tmp_path / "mended").touch()
    (tmp_path / "ran").unlink()
    assert json.loads(vm(*command).stdout)["succeeded"] == 2000
    assert sorted((tmp_path / "ran").read_text("utf-8").splitlines()) == sorted(failing)
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_detached_batch_is_followed_from_another_computer_and_after_its_end(
    local, vm, folder, tmp_path
):
    Path("rows.csv").write_text("Site;Year\nOslo;1\nBern;2\n")
    gate = tmp_path / "gate"
    code = f'until [ -e {gate} ]; do sleep 0.1; done; echo "$1 $DASK_VM_INPUT_YEAR"; [ $1 = Oslo ]'
    command = ("--", "sh", "-c", code, "sh", "{site}")
    flags = ("--detach", "--name", "sites", "--inputs", "rows.csv", "--tasks-per-vm", 1)
    assert vm("batch", *LOCAL, *flags, "--max-workers", 1, *command).stdout == "sites\n"
    until(lambda: "1 wait: the most VMs that are allowed, 1," in vm("status", "sites").stdout)

    # It sees the same cloud, and has no keys.
    (tmp_path / "other").mkdir()
    (tmp_path / "other/local").symlink_to(Path(os.environ["DASK_VM_HOME"], "local"))
    other = {"env": {"DASK_VM_HOME": str(tmp_path / "other")}}
    there = ("sites", "--cloud", "local", "--results", folder / "results")
    assert not vm.json("status", *there, **other)["batch"]["is_over"]
    vm("wait", *there, "--timeout", "0.1s", status=124, **other)
    gate.touch()
    assert "site=Bern year=2" in vm("wait", "sites", status=1).stdout
    until(lambda: not local.list())

    assert "1 of 2 tasks succeeded" in vm("wait", *there, status=1, **other).stdout
    assert "1 failed" in vm("status", *there, **other).stdout
    assert "Bern" in vm("logs", *there, **other).stdout
    assert {key: text_of(each) for key, each in outcomes().items()} == {
        ("Oslo", "1"): "Oslo 1\n",
        ("Bern", "2"): "Bern 2\n",
    }


@pytest.mark.slow
def test_preemptions_are_no_tries_however_many_there_are(start_cloud, tmp_path):
    cloud = start_cloud("gce")
    started = tmp_path / "started"
    started.touch()
    code = f'echo $DASK_VM_ADDRESS >> {started}; [ "$(wc -l < {started})" = 3 ] || sleep 600'
    manager = Manager("gce", **CHEAP, dask_config={"distributed.scheduler.allowed-failures": 0})
    running = in_thread(manager.run_batch, ["sh", "-c", code], ["a"], spot=True)
    for count in (1, 2):
        address = until(lambda n=count: started.read_text().split()[n - 1 :])[0]
        cloud.preempt(next(m for m in cloud.machines if m.private_address == address), notice=4)
    assert running.result(120).ok
    assert outcomes()["a"]["attempts"] == 1
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_task_that_kills_its_workers_fails_alone_and_leaves_no_process(local, tmp_path):
    code = (
        f"[ $1 = a ] || {{ sleep 600 & echo $! >> {tmp_path}/pids; sleep 1; kill -9 $PPID; wait; }}"
    )
    options = {**CHEAP, "worker_class": "distributed.Nanny", "tasks_per_vm": 1, "max_workers": 1}
    options["dask_config"] = {"distributed.scheduler.allowed-failures": 1}
    status = local.run_batch(["sh", "-c", code, "sh", "{}"], ["a", "b"], **options)
    assert [(each.input, "SIGKILL" in each.error) for each in status.failures] == [("b", True)]
    assert (status.succeeded, outcomes()["b"]["exit_status"]) == (1, None)
    assert all(map(is_gone, map(int, (tmp_path / "pids").read_text().split())))


@pytest.mark.slow
def test_max_cost_stops_a_batch_which_keeps_what_it_has(cloud, launch):
    prices = {USUAL_TYPE[cloud.kind]: 1800, "disk": 0}  # a dollar a second, for the two VMs
    options = {**CHEAP, "prices": prices, "max_cost": 25, "max_workers": 1}
    status = Manager(cloud.kind).run_batch(["sleep", "{}"], [0, 600], **options)
    assert (status.ok, status.succeeded, status.failed) == (False, 1, 0)
    assert "max_cost" in status.stopped
    assert list(outcomes()) == ["0"]
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_tasks_say_why_they_wait_and_a_batch_with_no_worker_ends(start_cloud, capsys):
    cloud = start_cloud("ec2")
    cloud.capacity[("spot",)] = 0
    options = {**CHEAP, "spot": True, "wait_for_workers": False, "start_timeout": 25}
    status = Manager("ec2").run_batch(["true"], range(3), **options | {"progress": "plain"})
    assert "no worker for 25 seconds" in status.stopped
    assert "capacity" in capsys.readouterr().err.partition("3 wait: ")[2].lower()
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_each_gpu_runs_one_task_at_a_time(local, stand_in_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", stand_in_gpus(2))
    lock = f"{tmp_path}/$CUDA_VISIBLE_DEVICES"
    code = f"mkdir {lock} && sleep 1 && rmdir {lock} && echo $CUDA_VISIBLE_DEVICES"
    options = {**CHEAP, "worker_gpu": 2, "max_workers": 1}
    assert local.run_batch(["sh", "-c", code], range(6), **options).ok
    assert {text_of(each) for each in outcomes().values()} == {"0\n", "1\n"}


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_word_of_files_that_are_thrown_away(local, vm):
    command = ["batch", *LOCAL[:-1], "--progress", "rich", "--range", "1-4", "--tasks-per-vm", 1]
    command += [
        "--max-workers",
        1,
        "-o",
        "prices.process=9",
        "--",
        "sh",
        "-c",
        "sleep 2; touch out",
    ]
    shown = vm(*command, env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}).stderr
    assert re.search(r"━.*of 4 succeeded, 0 failed, 1 running, \$0\.\d+, 0:0\d left", shown, re.S)
    assert shown.count("A task wrote out, and --pull names none of that") == 1
    assert "4 of 4 tasks succeeded. " in vm(*command[:1], "--rerun", "all", *command[1:]).stdout


@pytest.mark.slow
def test_results_that_the_vms_cannot_write_stop_the_batch_before_any_task(local, tmp_path):
    (tmp_path / "out/batch.log").mkdir(parents=True)
    with pytest.raises(CrashError, match="IsADirectoryError"):
        local.start_batch(["touch", tmp_path / "ran"], ["a"], results=tmp_path / "out", **CHEAP)
    assert not (tmp_path / "ran").exists()
    assert not local.list()
