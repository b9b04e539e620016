"""A cluster that has ended says when and why, and its last logs can be read."""

import json
import os
import random
import time

import pytest

from dask_vmprovider import LocalVMCluster, Manager, store
from dask_vmprovider.agent.hub import watchdog
from dask_vmprovider.agent.hub.tail import MOST_VMS, tail
from dask_vmprovider.controller.endings import local_time
from dask_vmprovider.errors import (
    BootstrapError,
    ClusterEndedError,
    ClusterNotFoundError,
    ConfigurationError,
)
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.session import last_logs
from tests.clouds import KINDS
from tests.front.kit import CHEAP_FLAGS, plant
from tests.kit import CHEAP, cluster_class, run_client, until

SECRET = "hunter2-hunter2"
HOUR = 3600
BY_NAME = {
    **dict.fromkeys(("get", "details", "delete", "pause", "resume", "nodes", "utilization"), ()),
    **dict.fromkeys(("preempt", "console_url", "has_script", "script_output", "dashboard"), ()),
    **dict.fromkeys(("ssh_command", "export"), ()),
    **dict.fromkeys(("cordon", "uncordon", "drain"), ("worker-0",)),
}


def put_on_record(name, age=10 * HOUR, cloud="local", cluster=None, **fields):
    cluster = cluster or ClusterIdentity.new(name)
    location = dict(Manager(cloud).site().location)
    section = cluster_class(cloud).options_class.section
    record = store.Record(cluster, section, location, "", "", {}, created=time.time() - age)
    vars(record).update(fields)
    store.create(record)
    return record


def ending_of(name, cloud="local"):
    with pytest.raises(ClusterEndedError) as caught:
        Manager(cloud).get(name)
    return caught.value


def test_a_closed_cluster_says_so_by_every_route_and_keeps_its_logs(launch, local, vm):
    def fail():
        print("token:", os.environ["TOKEN"], flush=True)
        raise ValueError(" ".join(["price", "is", "missing"]))

    cluster = launch("local", name="Night Run", n_workers=1, env_vars={"TOKEN": SECRET})
    with cluster.get_client() as client:
        [address], [worker] = client.nthreads(), cluster.workers
        only = {"cluster": False, "scheduler": False}
        assert list(cluster.get_logs(workers=[address], **only)) == [address]
        assert {line.vm for line in local.logs("Night Run", nodes=address)} == {worker}
        with pytest.raises(ConfigurationError, match=r"no worker at 'tls://127\.0\.0\.1:1'"):
            cluster.get_logs(workers="tls://127.0.0.1:1")
        client.submit(fail).exception()
        until(lambda: "is missing" in cluster.get_logs()[worker])
    before = time.time()
    cluster.close()

    with pytest.raises(ClusterEndedError) as held:
        cluster.scale(2)
    assert before <= held.value.earliest == held.value.latest <= time.time()
    said = f"has ended: it was closed. That was at {local_time(held.value.latest)}."
    assert said in str(held.value)
    assert said in repr(cluster)
    calls = [
        lambda: LocalVMCluster.from_name("night-run"),
        lambda: local.update("night-run", size=1),
    ]
    calls += [lambda m=m, a=a: getattr(local, m)("night-run", *a) for m, a in BY_NAME.items()]
    for call in calls:
        # Programs start a cluster when they catch this class.
        with pytest.raises(ClusterNotFoundError) as caught:
            call()
        assert said in str(caught.value)
    for command in ("status", "pause", "resume", "down", "dashboard", "ssh", "export"):
        assert said in vm(command, "night-run", status=3).stderr
    assert said in vm("scale", "night-run", 1, status=3).stderr
    assert said in vm("wait", "night-run", status=125).stderr
    assert f"at {local_time(held.value.latest)}: it was closed" in vm("ls", "--ended").stdout
    assert vm.json("ls", "--ended")[0]["ending"]["latest"] == held.value.latest

    assert "is missing" in cluster.get_logs(workers=[address], **only)[address]
    printed = vm("logs", "night-run", "--follow")
    assert "token: ***" in printed.stdout
    assert said in printed.stderr
    errors = vm("logs", "night-run", "--errors-only", "--node", address).stdout
    assert "is missing" in errors
    assert "starting the" not in errors
    (path,) = store.state_folder("logs").iterdir()
    assert SECRET not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0

    path.write_text("[")
    assert "none of its logs" in vm("logs", "night-run", status=3).stderr


def test_a_failed_start_leaves_its_reason_and_its_logs(launch, start_cloud):
    cloud = start_cloud("ec2")
    with pytest.raises(BootstrapError):
        launch(cloud, name="broken", extra_bootstrap=["echo no such $((6 * 7)); false"])
    assert ending_of("broken", "ec2").reason.startswith("its start failed: ")
    assert "no such 42" in [line.text for line in Manager("ec2").logs("broken")]


@pytest.mark.slow
def test_a_failed_script_leaves_its_status_and_its_traceback(local, vm, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import os\nraise KeyError('bad ' + os.environ['TOKEN'])\n")
    run = ("run", "--cloud", "local", "--name", "etl", "-o", f"env_vars.TOKEN={SECRET}")
    vm(*run, *CHEAP_FLAGS, script, status=1)
    printed = vm("logs", "etl")
    assert "KeyError: 'bad ***'" in printed.stdout
    assert "its script exited with status 1" in printed.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "local"])
def test_a_cluster_that_ended_with_nobody_there(kind, start_cloud):
    cloud = None if kind == "local" else start_cloud(kind)
    manager = Manager(kind, **CHEAP)
    manager.create("nightly", idle_timeout=4)
    left = time.time()
    if cloud:
        (machine,) = cloud.machines
        until(lambda: machine.ended)
    until(lambda: [each.state for each in manager.list()] in ([], ["leftover"]))
    manager.reap()

    with pytest.raises(ClusterEndedError, match=r"idle for 4 seconds \(idle_timeout\)") as caught:
        cluster_class(kind).from_name("nightly")
    if kind != "azure":  # whose console can be read only until the VM has gone
        # A stopped VM of GCE has no console, but says when it stopped.
        assert ("most likely" in caught.value.reason) == (kind == "gce")
        assert left - 1 < caught.value.earliest == caught.value.latest < time.time()
    assert any("starting the scheduler" in line.text for line in manager.logs("nightly"))


@pytest.mark.slow
def test_a_client_that_is_killed_leaves_its_logs_and_its_cost(local):
    options = "name='lost', no_client_timeout=5, prices={'process': 36}"
    body = f"cluster = Cluster({options}); time.sleep(99)"
    with run_client("local", body) as client:
        try:
            until(lambda: list(store.state_folder("logs").glob("*.json")))
        finally:
            client.kill()
    until(lambda: local.get("lost").state == "leftover")
    ending = local.delete("lost").ending
    assert "no_client_timeout" in ending.reason
    assert ending_of("lost").reason == ending.reason
    assert {line.source for line in local.logs("lost")} == {"system", "dask"}
    age = ending.time - store.latest("local", "lost").created
    assert local.spend().total.cost == pytest.approx(age / 100, abs=0.03)


def test_a_stopped_vm_tells_when_but_is_not_written_off(start_cloud, vm):
    cloud = start_cloud("gce", guests="none")
    cluster = plant(cloud, "over", workers=0)
    put_on_record("over", cloud="gce", cluster=cluster, limits={"idle": 1200})
    cloud.stop(cloud.vms[0])
    manager = Manager("gce")
    ending = until(lambda: (e := manager.get("over").ending) and e.time and e)
    assert ending.time == pytest.approx(cloud.machines[0].ended, abs=1)
    assert "most likely it was idle for 20 minutes" in vm("ssh", "over", status=3).stderr
    assert not store.find(cluster.id).ended  # somebody may start it again

    manager.reap()
    until(lambda: not cloud.vms and not manager.list())
    assert ending_of("over", "gce").latest == ending.time


@pytest.mark.parametrize(
    ("fields", "likely"),
    [
        ({"limits": {"idle": 1200, "no_client": 600}}, "it was idle for 20 minutes"),
        ({"limits": {"idle": 1200, "no_client": 600}, "holder": [1, 0]}, "no client was in touch"),
        ({"limits": {"idle": 1200}, "ends_with_script": True}, "its script has finished"),
        ({"limits": {"idle": 1200, "cost": 5}}, "(idle_timeout), or it has spent its max_cost"),
        ({"limits": {"idle": None}, "expires": time.time() - HOUR}, "its max_lifetime"),
        ({"limits": {"idle": 24 * HOUR}}, "stopped or deleted from elsewhere"),
        ({"format": 1}, "idle_timeout or another of its limits"),
    ],
)
def test_with_nothing_left_to_ask_the_limits_give_the_likely_reason(fields, likely):
    seen = time.time() - 9 * HOUR
    record = put_on_record("nightly", last_seen=seen, **fields)
    error = ending_of("nightly")
    assert "most likely" in error.reason
    assert likely in error.reason
    assert f"That was between {local_time(seen)} and " in str(error)
    assert not store.find(record.cluster.id).ended  # it may only be in another account


def test_the_latest_cluster_of_a_name_answers_and_one_that_is_starting_has_not_ended():
    put_on_record("nightly", age=30 * HOUR)
    put_on_record("nightly", ended="The cluster has ended: it was shut down.", format=1)
    assert "it was shut down. That was after " in str(ending_of("nightly"))
    put_on_record("nightly", age=1, holder=store.process_stamp())
    with pytest.raises(ClusterNotFoundError) as caught:
        Manager("local").get("nightly")
    assert not isinstance(caught.value, ClusterEndedError)


def test_the_console_gives_the_last_ending_of_either_version():
    paused = f"dask-vm: {watchdog.ending_line(watchdog.SHUTTING_DOWN, 1000)}\r\n"
    resumed = f"{paused}[ 9.1] env[7]: dask-vm: starting the scheduler\r\n"
    ended = f"{resumed}[ 99.1] env[7]: dask-vm: {watchdog.ending_line('a, b', 2000)}\r\nPower down"
    assert watchdog.ending_in(resumed) == (None, None)
    assert watchdog.ending_in(ended) == ("a, b", 2000)
    assert watchdog.ending_in("dask-vm: ending: it was idle\n") == ("it was idle", None)


def test_kept_logs_are_bounded_and_favour_the_scheduler_and_errors():
    draw = random.Random(1)
    logs = {
        f"dask-a-worker-{n}": [
            (100.0 + i, "dask", False, "é" * draw.randrange(300)) for i in range(99)
        ]
        for n in range(60)
    }
    logs["dask-a-scheduler-0"] = [(1.0, "system", False, "long ago")]
    logs["dask-a-worker-59"].insert(0, error := (2.0, "dask", True, "MemoryError"))
    kept = tail(logs, 100_000)
    assert len(kept) == MOST_VMS
    assert 80_000 < sum(len(json.dumps(lines)) for lines in kept.values()) <= 100_000
    assert kept["dask-a-worker-59"][0] == error
    assert all(lines[-1] == logs[name][-1] for name, lines in kept.items())
    assert "dask-a-scheduler-0" in kept


def test_logs_outlast_a_restart_of_the_hub_but_only_the_latest_clusters_have_them(monkeypatch):
    monkeypatch.setattr(store, "_MOST_LOGS", 2)
    records = [put_on_record(name) for name in "abc"]
    lines = [[float(n), "dask", False, str(n)] for n in range(3)]
    for age, record in enumerate(records):
        last_logs.add(record, {"dask-a-worker-0": lines[:2]})
        last_logs.add(record, {"dask-a-worker-0": lines[1:]})
        os.utime(store.state_folder("logs") / f"{record.cluster.id}.json", (age, age))
    whole = {"dask-a-worker-0": list(map(tuple, lines))}
    assert [last_logs.read(record) for record in records] == [{}, whole, whole]


@pytest.mark.slow
def test_logs_that_never_come_do_not_hold_up_a_close(launch, local, monkeypatch):
    cluster, released = launch("local"), []
    hub = cluster._session.control.hub()
    call = hub.call

    def hanging(path, *rest):
        if path == "/logs":
            until(lambda: released, 200)
        return call(path, *rest)

    monkeypatch.setattr(hub, "call", hanging)
    try:
        cluster.close()
        assert not local.list()
    finally:
        released.append(True)
