"""``dask-vm run -- COMMAND``."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from dask_vmprovider import Manager
from tests.batch.kit import AWKWARD, LOCAL, in_a_terminal
from tests.environment.kit import write
from tests.front.kit import CHEAP_FLAGS
from tests.kit import LARGE_TYPE, assert_nothing_left, until

JOB = """#!/bin/sh
printf '%s\\n' "$@" "threads: $OMP_NUM_THREADS" "$TOKEN"
mkdir -p out/deep
cp data.txt out/deep/copy.txt
head -c 3000000 /dev/zero > out/big
touch unasked
exit 3
"""


def test_a_command_runs_on_one_vm_of_its_size_and_its_files_come_back(
    cloud, launch, vm, folder, monkeypatch
):
    Path("job.sh").write_bytes(b"\xef\xbb\xbf" + JOB.replace("\n", "\r\n").encode())
    Path("data.txt").write_text("7")
    monkeypatch.setenv("TOKEN", "hunter2-long")
    flags = ["--cloud", cloud.kind, *CHEAP_FLAGS, "--worker-vm-types", LARGE_TYPE[cloud.kind]]
    flags += ["--file", "data.txt", "--secret", "TOKEN", "--pull", "out", "--pull", "*.txt"]
    done = vm("run", *flags, "--results", "back", "--", "job.sh", *AWKWARD, "--", "", status=3)

    assert done.stdout.splitlines() == [*AWKWARD, "--", "", "threads: ", "hunter2-long"]
    found = {p.as_posix(): p.stat().st_size for p in Path("back").rglob("*") if p.is_file()}
    assert found == {"back/out/deep/copy.txt": 1, "back/out/big": 3_000_000}
    assert [machine.machine_type for machine in cloud.machines] == [LARGE_TYPE[cloud.kind]]
    assert "hunter2" not in vm("logs", Manager(cloud.kind).list(ended=True).clusters[0].id).output
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["jbo.py"], "no file 'jbo.py'"),
        (["--", "jbo.py"], "no file 'jbo.py'"),
        (["--", "python", "bad.py"], "not valid Python"),
        (["--spot", "--", "true"], "never a spot VM"),
        (["--results", "out", "--", "true"], "--results takes the files that --pull names"),
        (["--pull", "/etc/*", "--", "true"], "stay inside"),
        (["--pull", "out", "--detach", "--", "true"], "Give a URL"),
        (["--keep-warm", "1h", "--", "true"], "--keep-warm needs a name"),
        (["--cpu", "8", "--worker-cpu", "4", "--", "true"], "both choose the one VM"),
    ],
)
def test_a_mistake_is_refused_before_any_vm(start_cloud, vm, words, cause):
    cloud = start_cloud("ec2", guests="none")
    Path("bad.py").write_text("(")
    assert cause in vm("run", "--cloud", "ec2", *CHEAP_FLAGS, *words, status=125).stderr
    assert cloud.machines == []


@pytest.mark.slow
def test_a_script_with_no_workers_may_still_have_options_for_them(start_cloud, vm):
    cloud = start_cloud("ec2")
    Path("job.py").write_text("print(42)")
    flags = ("--spot", "--worker-cpu", 16, "-o", "scheduler_instance_type=m6i.2xlarge")
    done = vm("run", "--cloud", "ec2", *CHEAP_FLAGS, *flags, "job.py")
    assert (done.stdout, done.stderr.count("Warning: With no workers")) == ("42\n", 2)
    assert [machine.machine_type for machine in cloud.machines] == ["m6i.2xlarge"]


@pytest.mark.slow
def test_a_warm_vm_is_reused_gets_what_changed_and_then_goes(local, vm, folder):
    write(folder, {"code/job.py": "import rate; print(rate.rate, open('a').read())", "a": "1"})
    write(folder, {"code/rate.py": "rate = 1"})
    run = ("run", *LOCAL, "--name", "lab", "--file", "a", "--env", "KEY=hunter2-long")
    assert vm(*run, "--keep-warm", "1h", "--", "python", "code/job.py").stdout == "1 1\n"
    (first,) = local.list()

    vm(*run, "--", "sh", "-c", "echo built > cache; echo spoilt > a")
    write(folder, {"code/rate.py": "rate = 2"})
    assert vm(*run, "--", "python", "code/job.py").stdout == "2 1\n"
    assert vm(*run, "--", "cat", "cache").stdout == "built\n"
    assert "lacks the program absent" in vm(*run, "--", "absent", status=127).stderr
    assert "another env_vars" in vm(*run, "--env", "B=1", "--", "true", status=125).stderr
    assert [cluster.id for cluster in local.list()] == [first.id]

    vm(*run, "--keep-warm", "2s", "--", "true")
    until(lambda: all(cluster.state == "leftover" for cluster in local.list()))
    assert "hunter2" not in "".join(
        path.read_text() for path in Path(os.environ["DASK_VM_HOME"], "clusters").glob("*.json")
    )


@pytest.mark.slow
def test_a_warm_vm_gets_changed_modules_and_is_replaced_once_it_has_gone(local, vm, folder):
    flags = [flag for flag in LOCAL if "bootstrap" not in flag]
    run = ("run", *flags, "--pip", "six", "--name", "lab", "--keep-warm", "1h")
    command = ("--", "python", "-c", "import rate, six; print(rate.rate)")
    write(folder, {"rate.py": "rate = 1"})
    assert vm(*run, *command).stdout == "1\n"
    write(folder, {"rate.py": "rate = 2"})
    assert vm(*run, *command).stdout == "2\n"
    local.delete("lab")
    assert vm(*run, *command).stdout == "2\n"


@pytest.mark.slow
def test_ctrl_c_ends_the_command_and_its_children_and_keeps_the_warm_vm(local):
    flags = (*LOCAL, "--name", "lab", "--keep-warm", "1h")
    with in_a_terminal("run", *flags, "--", "sh", "-c", "sleep 600 & echo $!; wait") as client:
        child = psutil.Process(int(client.stdout.readline()))
        client.send_signal(signal.SIGINT)
        assert client.wait(60) == 130
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert local.get("lab").state == "running"


@pytest.mark.slow
def test_a_detached_command_stores_its_files(local, vm):
    flags = ("--detach", "--json", "--output", "log", "--pull", "*.csv", "--results", "out")
    started = vm("run", *LOCAL, *flags, "--", "sh", "-c", "echo 1 > a.csv; echo done")
    assert vm("wait", json.loads(started.stdout)["name"], "--output", "log").stdout == "done\n"
    assert Path("out/a.csv").read_text() == "1\n"
    until(lambda: not local.list())
