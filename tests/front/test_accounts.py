"""What needs only the cloud's labels. The VMs here have no guests."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import pytest
import yaml

from dask_vmprovider import Manager, store
from dask_vmprovider._support import clock
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import ClusterNotFoundError, ConfigurationError, TransientError
from dask_vmprovider.model import ClusterIdentity
from tests.clouds import KINDS
from tests.faults.test_hung_api import PATIENCE, hanging
from tests.front.kit import HOSTILE, assert_inert, plant
from tests.kit import LARGE_TYPE, MACHINE_OPTION, assert_nothing_left, until


@pytest.fixture(params=KINDS)
def cloud(request, start_cloud):
    cloud = start_cloud(request.param, guests="none")
    os.environ["DASK_VM_CLOUD"] = cloud.kind
    return cloud


async def test_clusters_of_all_zones_are_listed_in_pages_that_survive_a_deletion(cloud):
    for number, name in enumerate("cab"):
        plant(cloud, name, workers=number, owner="ada" if name == "b" else None, zone=number % 2)
    manager = Manager(cloud.kind, asynchronous=True)

    first = await manager.list(page_size=2)
    assert [(c.name, c.workers, c.has_keys) for c in first] == [("a", 1, False), ("b", 2, False)]
    assert len({cluster.zones for cluster in first}) == 2
    assert (await manager.delete("a")).state == "ended"
    second = await manager.list(page_size=2, page_token=first.next_token)
    assert ([c.name for c in second], second.next_token) == (["c"], None)
    assert [c.name for c in await manager.list(owner="Ada")] == ["b"]

    details = await manager.details("b")
    assert "keys" in details.note
    assert details.nodes == await manager.nodes("b")
    assert [node.group for node in details.nodes] == ["scheduler", "worker", "worker"]
    assert details.cluster.id in await manager.console_url("b")
    assert await manager.with_room(cpus=1) == []
    with pytest.raises(ClusterNotFoundError):
        await manager.get("d")
    with pytest.raises(ConfigurationError, match="next_token"):
        await manager.list(page_token="nonsense")


def test_deleting_more_than_was_named_needs_a_confirmation(cloud, vm):
    plant(cloud, "run")
    plant(cloud, "run-2")
    plant(cloud, "theirs", owner="somebody-else")

    assert "There is no cluster" in vm("down", "run", "*", status=3).stderr
    assert "--yes" in vm("down", "run*", status=1).stderr
    asked = vm("down", "--all", input="n\n", status=1).stderr
    assert "run-2" in asked
    assert "theirs" not in asked
    assert len(cloud.vms) == 6

    vm("down", "--all", input="y\n")
    until(lambda: [cluster["name"] for cluster in vm.json("ls")] == ["theirs"])
    vm("down", "theirs")
    assert_nothing_left(cloud)


def test_reap_shows_what_is_left_and_asks(cloud, vm):
    plant(cloud, "alive", workers=0)
    over = plant(cloud, "over", workers=0)
    cloud.stop(cloud.vms[-1])
    assert [cluster["state"] for cluster in vm.json("ls")][-1] == "leftover"

    assert [each["cluster"] for each in vm.json("reap", "--dry-run")] == [over.id]
    vm("reap", status=1)
    assert len(cloud.vms) == 2
    vm("reap", "--yes")
    until(lambda: [cluster["name"] for cluster in vm.json("ls")] == ["alive"])


def test_reap_takes_only_what_was_shown(cloud):
    manager, shown = Manager(cloud.kind), plant(cloud, "shown", workers=0)
    cloud.stop(cloud.vms[-1])
    found = manager.reap(dry_run=True)
    later = plant(cloud, "later", workers=0)
    cloud.stop(cloud.vms[-1])

    assert manager.reap(only=[]) == []
    assert [each.cluster_id for each in manager.reap(only=found)] == [shown.id]
    until(lambda: [cluster.id for cluster in manager.list()] == [later.id])


@pytest.fixture
def outlasting(cloud, monkeypatch):
    """A call that missed its deadline goes on, and must end while the test cloud is there."""
    calls = []

    def recorded(call):
        calls.append(future := in_thread(call))
        return future

    monkeypatch.setattr(clock, "in_thread", recorded)
    yield
    until(lambda: all(call.done() for call in calls))


@pytest.mark.slow
@pytest.mark.usefixtures("outlasting")
def test_no_call_outwaits_an_api_that_hangs(cloud):
    plant(cloud, "there")
    manager = Manager(cloud.kind, start_timeout=0.1, close_timeout=0.1)
    by_name = "get details nodes utilization report history logs dashboard export ssh_command"
    calls = [(name, "there") for name in (*by_name.split(), "pause", "delete", "script_output")]
    calls += [("list",), ("with_room",), ("plan",), ("reap",)]
    with ThreadPoolExecutor(len(calls) + 1) as pool, hanging(cloud):
        findings = pool.submit(manager.diagnose)
        ends = {name: pool.submit(getattr(manager, name), *args) for name, *args in calls}
        raised = {name: type(end.exception(PATIENCE)) for name, end in ends.items()}
        assert "did not answer" in findings.result(PATIENCE)[0].detail
    assert raised == dict.fromkeys(ends, TransientError)


@pytest.mark.parametrize(
    ("method", "args", "keywords", "said"),
    [
        ("create", (), {"adapt": 3}, "a minimum and a maximum"),
        ("create", (), {"adapt": (3, 1)}, "above its maximum"),
        ("create", (), {"adapt": (0, 10**6)}, "'adapt'"),
        ("create", (), {"adapt": (0, 1), "detached": False}, "needs a detached"),
        ("update", ("a",), {"maximum": 3, "force": True}, "fixed size"),
        ("run_script", ("absent.py",), {}, "no file"),
        ("run_script", (__file__,), {"files": "absent"}, "no file 'absent'"),
        ("start_script", (__file__,), {"detached": False}, "needs a detached"),
        ("start_script", (__file__,), {"keep_output": "long"}, "'keep_output'"),
        ("script_output", ("a",), {"timeout": 3}, "Drop timeout"),
        ("logs", ("a",), {"follow": True, "until": "1 hour"}, "no end"),
        ("logs", ("a",), {"since": "lately"}, "no time"),
        ("dashboard", ("a",), {"port": 70000}, "'port'"),
        ("reap", (), {"only": ["i-0123"]}, "dry_run"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_starts(local, method, args, keywords, said):
    with pytest.raises(ConfigurationError, match=said):
        getattr(local, method)(*args, **keywords)
    assert not local.list(ended=True)


def test_a_script_that_is_missing_gets_its_error_and_no_advice(vm):
    said = vm("run", "--cloud", "local", "absent.py", status=125).stderr
    assert "There is no file" in said
    assert "no workers" not in said


def test_a_file_that_is_huge_or_no_text_is_refused(vm, tmp_path):
    settings = Path(os.environ["DASK_CONFIG"], "vmprovider-local.yaml")
    settings.parent.mkdir(exist_ok=True)
    doctor = ("doctor", "--cloud", "local", "--n-workers", 1, "--write")
    adopt = ("export", "a", "--cloud", "local", "--adopt", settings)
    settings.write_bytes(b"\xff\xfe")
    assert "holds something else" in vm(*doctor, status=2).stderr
    assert "The exported record" in vm(*adopt, status=1).stderr
    os.truncate(settings, 2**30)
    assert "Larger than 16 MiB" in vm(*doctor, status=1).stderr
    assert "larger than 16 MiB" in vm(*adopt, status=2).stderr


def test_a_cluster_in_another_region_is_pointed_at_and_not_called_ended(start_cloud, vm):
    start_cloud("ec2", guests="none")
    store.create(
        store.Record(ClusterIdentity.new("far"), "ec2", {"region": "eu-west-1"}, "", "", {})
    )

    assert "'far' was started elsewhere (eu-west-1)" in vm("ls").stderr
    assert vm.json("ls", "--ended") == []
    vm("report", "far", "--region", "us-east-2", status=3)


def test_a_hostile_label_stays_text(start_cloud, vm):
    cloud = start_cloud("ec2", guests="none")  # the other cloud refuses such labels
    # XML cannot carry ESC, but it can carry the one-byte form of "ESC [".
    plant(cloud, "plain", workers=0, owner="\x9b2J[red] OR labels.a:*\nforged running")
    for words in (["ls"], ["status", "plain"]):
        text = vm("--cloud", "ec2", *words).stdout
        assert "[red] OR labels.a:*" in text
        assert "\nforged" not in text
        assert "\x9b" not in text
    assert_inert(vm("status", HOSTILE, "--cloud", "ec2", status=3).output)


def test_flags_and_pairs_become_options(cloud, vm):
    machine = f"--{MACHINE_OPTION[cloud.kind].replace('_', '-')}"
    kind = LARGE_TYPE[cloud.kind]
    prices = f'prices={{"{kind}": 1, "spot:{kind}": 0.25, "disk": 0}}'
    words = ("plan", "--n-workers", 4, "--spot", machine, kind, "-o", prices)
    planned = vm.json(*words)
    assert planned["hourly"] == 2
    assert [group["count"] for group in planned["groups"]] == [1, 4]
    assert "$2.00 an hour" in vm(*words).stdout
    assert cloud.machines == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("ls", "which cloud"),
        ("ls --cloud oracle", "no cloud 'oracle'"),
        ("ls --cloud local --region us-east-1", "no option 'region'"),
        ("ls --cloud local -o n_workers=3", "no effect"),
        ("up --cloud local -o n_wrokers=3", "Did you mean 'n_workers'"),
        ("up --cloud local --n-workers many", "n_workers"),
        ("up --cloud local --n-workers 1 -o n-workers=2", "twice"),
        ("up --cloud local -o hunter2", "KEY=VALUE"),
        ("up --cloud local -o env_vars={hunter2", "JSON"),
        ("up --cloud local --adapt 3:1", "MIN:MAX"),
        ("up --cloud local --adapt 0:1 --no-detached", "needs a detached"),
        ("scale --cloud local x", "SIZE"),
        ("down --cloud local", "--all"),
        ("logs --cloud local x --since lately", "--since='lately' is no time"),
        ("logs --cloud local x --source script --errors-only", "no filter"),
    ],
)
def test_a_mistake_is_refused_in_words(vm, words, said):
    result = vm(*words.split(), status=2)
    assert said in result.stderr
    assert "hunter2" not in result.output
    assert result.stdout == ""


def test_doctor_saves_settings_that_work_and_gives_the_fix_otherwise(cloud, vm):
    folder = Path(os.environ["DASK_CONFIG"])
    words = ("doctor", "--n-workers", 2, "-o", "env_vars.TOKEN=hunter2")
    assert "--write" in vm(*words).stderr
    assert not list(folder.glob("*"))

    assert "FAILED" not in vm(*words, "--write").stdout
    (path,) = folder.iterdir()
    assert "hunter2" not in path.read_text()
    del os.environ["DASK_VM_CLOUD"]
    with dask.config.set(yaml.safe_load(path.read_text())):
        assert vm.json("plan")["groups"][1]["count"] == 2
        cloud.inject("expired-credentials:times=always")
        assert "To fix " in vm("doctor", status=1).stdout
        assert "Traceback" not in vm("ls", status=4).stderr


def test_ssh_gives_the_command_or_says_what_it_needs(cloud, vm):
    plant(cloud, "box")
    assert "worker-0" in vm("ssh", "box", "worker-7", "--print", status=2).stderr
    assert "extra_ports=[22]" in vm("ssh", "box", "--print", status=2).stderr
    if cloud.kind == "gce":
        plant(cloud, "open", extra_ports=[22])
        assert "worker-0" in vm("ssh", "open", "worker-0", "--print").stdout


def test_help_imports_neither_distributed_nor_an_sdk():
    script = """if True:
        import sys
        from importlib.metadata import entry_points
        (entry,) = entry_points(group="dask_cli", name="vm")
        main = entry.load()
        for words in ([], ["up"], ["run"]):
            main([*words, "--help"], standalone_mode=False)
        heavy = {"distributed", "boto3", "botocore", "googleapiclient", "google.auth", "azure"}
        sys.exit(", ".join(heavy & sys.modules.keys()) or None)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "doctor" in result.stdout
    assert "How many worker VMs to start with." in result.stdout
