"""The command line on clusters that run."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.clouds import KINDS
from tests.front.kit import CHEAP_FLAGS, HOSTILE, assert_inert
from tests.kit import USUAL_TYPE, assert_nothing_left, until

PROGRAM = [sys.executable, "-m", "dask_vmprovider.cli"]


@pytest.mark.parametrize("kind", KINDS)
def test_with_the_record_deleted_ls_lists_and_down_removes(kind, start_cloud, vm):
    cloud = start_cloud(kind)
    vm("up", "--cloud", kind, "--name", "My_Run", *CHEAP_FLAGS)
    assert [(c["name"], c["has_keys"]) for c in vm.json("ls")] == [("My_Run", True)]
    shutil.rmtree(Path(os.environ["DASK_VM_HOME"], "clusters"))

    assert "my-run" in vm("ls", "--cloud", kind).stdout
    assert "does not have its keys" in vm("status", "My_Run", "--cloud", kind).stdout
    vm("down", "My_Run", "--cloud", kind)
    assert_nothing_left(cloud)
    until(lambda: vm.json("ls", "--cloud", kind) == [])


def test_a_cluster_from_up_to_down(local, vm, tmp_path):
    name = f"night {HOSTILE}"
    started = vm("up", "--cloud", "local", "--name", name, *CHEAP_FLAGS, "-o", "prices.process=36")
    assert_inert(started.output)

    assert vm.json("scale", name, 1)["workers"] == 1
    status = vm("status", name).stdout
    assert "worker: 1 of 1 joined" in status
    assert "$72.00 an hour" in status
    assert_inert(status)
    assert "processes on this computer" in vm("ssh", name, status=2).stderr

    lines = vm("logs", name, "--node", "worker-0", "--source", "system", "--json").stdout
    origins = {(e["vm"][-8:], e["source"]) for e in map(json.loads, lines.splitlines())}
    assert origins == {("worker-0", "system")}
    assert vm("logs", name, "--until", "1 day").stdout == ""
    assert "no such script" in vm("wait", name, status=125).stderr

    secret = vm("export", name).stdout
    shutil.rmtree(Path(os.environ["DASK_VM_HOME"], "clusters"))
    vm("logs", name, "--cloud", "local", status=1)
    vm("export", name, "--cloud", "local", "--adopt", "-", input=secret)

    pipes = {"stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*PROGRAM, "dashboard", name, "--no-open"], **pipes) as tunnel,
        subprocess.Popen([*PROGRAM, "logs", name, "--follow"], **pipes) as follower,
    ):
        try:
            link = tunnel.stdout.readline().strip()
            with urllib.request.urlopen(link.replace("status", "health")) as reply:
                assert reply.read() == b"ok"
            followed = [follower.stdout.readline()]
            vm("scale", name, 0)
            while "Remove worker" not in followed[-1]:
                followed.append(follower.stdout.readline())
                assert followed[-1]
            assert sum("starting the scheduler" in line for line in followed) == 1
            vm("down", name)
            assert (tunnel.wait(90), follower.wait(90)) == (0, 0)
        finally:
            tunnel.kill()
            follower.kill()

    vm("status", name, status=3)
    assert [cluster["state"] for cluster in vm.json("ls", "--ended")] == ["ended"]
    assert "it was deleted" in vm("status", name, "--history").stdout
    cost = vm.json("cost", name)
    assert (cost["hourly"], cost["is_complete"]) == (0, True)
    assert cost["total"] == pytest.approx(36 * sum(each["hours"] for each in cost["vms"]))
    vm("report", name, tmp_path / "report.html")
    assert "worker-0" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_pause_and_resume(cloud, vm):
    vm("up", "--cloud", cloud.kind, "--name", "nap", "--n-workers", 1, *CHEAP_FLAGS)
    assert vm.json("pause", "nap")["state"] == "paused"
    assert {node["state"] for node in vm.json("status", "nap")["nodes"]} == {"paused"}
    assert "paused" in vm("scale", "nap", 2, status=2).stderr

    assert vm.json("resume", "nap")["state"] == "running"
    states = [c["state"] for c in vm.json("status", "nap", "--history") if not c["vm"]]
    assert states == ["starting", "running", "paused", "starting", "running"]
    vm("pause", "nap")
    vm("down", "nap")
    assert_nothing_left(cloud)


def test_a_failing_script_gives_its_status_and_the_cluster_goes(
    cloud, launch, vm, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("input.txt").write_text("shipped")
    Path("job.py").write_text(
        "import sys, traceback\n"
        "print(open('input.txt').read(), *sys.argv[1:])\n"
        "try: 1 / 0\n"
        "except Exception: traceback.print_exc(); sys.exit(7)\n"
    )
    run = ("run", "--cloud", cloud.kind, *CHEAP_FLAGS)
    assert "no file" in vm(*run, "--file", "absent", "job.py", status=125).stderr
    assert "goes with the VM" in vm(*run, "--output", "here", "job.py", status=125).stderr
    assert cloud.machines == []

    result = vm(*run, "--file", "input.txt", "job.py", "--name", "its own", status=7)
    assert result.stdout == "shipped --name its own\n"
    assert "ZeroDivisionError" in result.stderr
    assert_nothing_left(cloud)


def gated_script(folder):
    """It computes on the cluster, and ends with status 3 once the gate exists."""
    script, gate = folder / "job.py", folder / "gate"
    script.write_text(
        "import os, sys, time\n"
        "from distributed import Client\n"
        f"print({HOSTILE!r})\n"
        f"while not os.path.exists({str(gate)!r}): time.sleep(0.1)\n"
        "print('answer', Client().submit(abs, -42).result())\n"
        "sys.exit(3)\n"
    )
    return script, gate


@pytest.mark.slow
def test_a_detached_script_is_picked_up_later_and_from_storage(local, vm, tmp_path):
    (script, gate), stored = gated_script(tmp_path), ("--output", tmp_path / "out")
    run = ("run", "--cloud", "local", "--detach", "--adapt", "0:1", *stored, *CHEAP_FLAGS)
    name = vm(*run, script).stdout.strip()

    so_far = until(lambda: vm("logs", name).stdout)
    assert "[red] OR labels.a:*" in so_far
    assert_inert(so_far)
    vm("wait", name, "--timeout", "0.1s", status=124)
    gate.touch()
    whole = f"{HOSTILE}\nanswer 42\n"
    assert vm("wait", name, *stored, status=3).stdout == whole

    until(lambda: not local.list())
    assert vm("wait", name, *stored, status=3).stdout == whole
    assert "answer 42" in vm("logs", name, *stored).stdout
    assert "--output" in vm("wait", name, status=125).stderr
    assert "No script's status" in vm("wait", name, "--output", tmp_path, status=125).stderr
    assert vm.json("report", name)["ended"]


@pytest.mark.slow
def test_with_no_storage_the_scheduler_stays_and_its_price_is_said(cloud, launch, vm, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("print('done')")
    run = ["run", "--cloud", cloud.kind, "--detach", "--name", "brief", *CHEAP_FLAGS]
    kind = USUAL_TYPE[cloud.kind]
    run += ["-o", f"prices.{kind}=0.5", "-o", "prices.disk=0"]
    run += [f"--option={key}={value}" for key, value in cloud.controller_options().items()]

    said = vm(*run, script).stderr
    assert "stays for 1 hour" in said
    assert "about $0.500" in said
    assert vm("wait", "brief").stdout == "done\n"
    assert len(cloud.vms) == 1
    vm("down", "brief")
    assert_nothing_left(cloud)
