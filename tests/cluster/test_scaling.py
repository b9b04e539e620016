"""Scaling by hand and by demand, on spot VMs, and in groups."""

import collections
import time
from pathlib import Path

import pytest
from distributed import Client, Event, get_worker, wait

from dask_vmprovider.errors import ConfigurationError, CrashError
from tests import kit
from tests.kit import machine_of, until

ONE_THREAD = {"nthreads": 1}


@pytest.fixture
def tally(tmp_path):
    """A task that squares a number, and leaves a mark each time that it finishes."""
    path = str(tmp_path / "tally")

    def square(number, seconds=0.0):
        time.sleep(seconds)
        with open(path, "a") as file:
            file.write(f"{number}\n")
        return number**2

    Path(path).touch()
    square.runs = lambda: collections.Counter(map(int, Path(path).read_text().split()))
    return square


def test_adaptive_grows_with_the_load_and_returns_to_zero_twice(cloud, launch, tally):
    cluster = launch(cloud, worker_options=ONE_THREAD)
    cluster.adapt(minimum=0, maximum=6, wait_count=3, target_duration=4)
    with Client(cluster) as client:
        results = client.gather(client.map(tally, range(40), seconds=0.7))
        assert results == [number**2 for number in range(40)]
        assert tally.runs() == dict.fromkeys(range(40), 1)
        lives = [(m.created, m.ended or time.time()) for m in cloud.machines[1:]]
        assert 3 <= max(sum(a <= born < b for a, b in lives) for born, _ in lives) <= 6
        until(lambda: cloud.worker_vms == [])

        cloud.inject("drop:list:times=3")
        held = client.submit(tally, 99)
        assert held.result() == 99**2
        time.sleep(6)
        assert len(cloud.worker_vms) == 1, "the last holder of a result stays"
        del held
        until(lambda: cloud.worker_vms == [])


def test_preemption_with_notice_recomputes_nothing(cloud, launch, tally):
    cluster = launch(cloud, n_workers=4, spot=True, worker_options=ONE_THREAD)
    assert not cloud.scheduler_vm.spot
    assert all(machine.spot for machine in cloud.worker_vms)
    with Client(cluster) as client:
        squares = client.map(tally, range(48), seconds=0.5)
        until(lambda: len(tally.runs()) >= 8)
        taken = cloud.worker_vms[:2]
        for machine in taken:
            cloud.preempt(machine, notice=120)

        until(lambda: len(cloud.machines) == 7)
        assert client.submit(sum, squares).result() == sum(n**2 for n in range(48))
        until(lambda: not set(taken) & set(cloud.vms))
        assert client.gather(squares) == [n**2 for n in range(48)]
    assert tally.runs() == dict.fromkeys(range(48), 1)
    cluster.wait_for_workers(4)
    assert len(cloud.worker_vms) == 4


@pytest.mark.slow
def test_preemption_without_notice_restores_the_size(cloud, launch, tally):
    cluster = launch(cloud, n_workers=2, preemptible=True, worker_options=ONE_THREAD)
    with Client(cluster) as client:
        total = client.submit(sum, client.map(tally, range(20), seconds=0.3))
        until(lambda: len(tally.runs()) >= 4)
        cloud.preempt(cloud.worker_vms[0])
        assert total.result() == sum(n**2 for n in range(20))
    until(lambda: len(cloud.machines) == 4)
    cluster.wait_for_workers(2)
    assert len(cloud.worker_vms) == 2


def test_a_shutdown_signal_moves_results_and_spot_replacement_can_be_off(cloud, launch):
    cluster = launch(cloud, n_workers=2, spot=True, spot_replacement=False)
    name, worker = next(iter(cluster.workers.items()))
    with Client(cluster) as client:
        data = client.scatter(123, workers=[name])
        machine_of(cloud, worker).guest.process.terminate()
        until(lambda: len(cloud.worker_vms) == len(cluster.workers) == 1)
        assert data.result() == 123
    assert len(cloud.machines) == 3


def test_scaling_down_drops_booting_vms_first_and_drains_the_rest(cloud, launch, tally):
    cluster = launch(cloud, n_workers=3, worker_options=ONE_THREAD)
    joined = set(cluster.workers)
    with Client(cluster) as client:
        data = [client.scatter(f"on {name}", workers=[name]) for name in sorted(joined)]
        cloud.inject("never-boots:worker")
        cluster.scale(4)
        until(lambda: len(cloud.worker_vms) == 4)
        cluster.scale(3)
        assert cluster.plan == joined

        running = client.map(tally, range(3), seconds=3)
        until(lambda: all(client.processing().values()))
        cluster.scale(1)
        until(lambda: len(cloud.worker_vms) == 1)
        assert client.gather(data) == [f"on {name}" for name in sorted(joined)]
        assert client.gather(running) == [0, 1, 4]
        assert tally.runs() == {0: 1, 1: 1, 2: 1}

        cluster.adapt(maximum=0)
        until(lambda: any("kept" in event.reason for event in cluster.history))
        assert data[0].result().startswith("on ")
        cluster.scale(0)
        until(lambda: cloud.worker_vms == [])


def test_a_busy_vm_is_kept_with_a_warning_until_it_is_forced(launch, caplog):
    cluster = launch("local", n_workers=2, drain_timeout=2)
    with Client(cluster) as client:
        blocked = [
            client.submit(lambda: Event("go").wait(), workers=[name], pure=False)
            for name in cluster.workers
        ]
        until(lambda: sum(map(bool, client.call_stack().values())) == len(blocked))
        cluster.scale(1)
        until(lambda: "could not be drained" in caplog.text)
        assert len(cluster.workers) == 2
        cluster.scale(1, force=True)
        until(lambda: len(cluster.workers) == 1)


@pytest.mark.parametrize("kind", ["ec2", "gce"])
@pytest.mark.slow
def test_quick_changes_of_mind_end_at_the_last_one(kind, start_cloud, launch):
    cloud = start_cloud(kind, guests="scheduler", latency=0.05)
    cloud.listing_lag = 1
    cluster = launch(cloud)
    for pause in (0, 0.5):
        cluster.scale(0)
        until(lambda: cloud.worker_vms == [] and not cluster.workers)
        for size in (50, 3, 20):
            cluster.scale(size)
            time.sleep(pause)
        until(lambda: all(worker.internal_ip for worker in cluster.workers.values()))
        until(lambda: len(cloud.worker_vms) == len(cluster.workers) == 20)
        addresses = {worker.internal_ip for worker in cluster.workers.values()}
        assert addresses == {machine.private_address for machine in cloud.worker_vms}

    cluster.scale(cores=9)
    assert len(cluster.plan) == 3
    cluster.scale(memory="70 GiB")
    assert len(cluster.plan) == 5
    assert cluster.adapt(minimum_cores=4, maximum_memory="50 GiB").maximum == 3
    assert cluster.adapt().maximum == 20
    for bad in ({"maximum": float("inf")}, {"minimum": 3, "maximum": 2}, {"maximun": 2}):
        with pytest.raises(ConfigurationError, match="maximum"):
            cluster.adapt(**bad)
    with pytest.raises(ConfigurationError, match="whole number"):
        cluster.scale(-1)


def test_markets_types_and_zones_are_tried_in_rank(cloud, launch):
    cloud.host.kind = "scheduler"
    usual, large = kit.USUAL_TYPE[cloud.kind], kit.LARGE_TYPE[cloud.kind]
    home, away = kit.ZONES[cloud.kind]
    cloud.capacity = {(home, usual, "spot"): 2, (home, large, "spot"): 1, (away, "spot"): 1}
    cluster = launch(
        cloud,
        spot_policy="spot_with_fallback",
        **{
            kit.ZONE_OPTION[cloud.kind]: [home, away],
            kit.MACHINE_OPTION[cloud.kind]: [usual, large],
        },
    )
    cluster.scale(6)
    until(lambda: len(cloud.worker_vms) == 6)
    assert [(m.zone, m.machine_type, m.spot) for m in cloud.worker_vms] == [
        *[(home, usual, True)] * 2,
        (home, large, True),
        (away, usual, True),
        *[(home, usual, False)] * 2,
    ]


def test_the_scheduler_fails_over_and_multizone_spreads(cloud, launch):
    cloud.host.kind = "scheduler"
    zones = kit.ZONES[cloud.kind]
    cloud.inject("stockout")
    cluster = launch(cloud, multizone=True, **{kit.ZONE_OPTION[cloud.kind]: zones})
    assert cloud.scheduler_vm.zone == zones[1]
    cluster.add_worker_group(
        "wide", 6, **{kit.MACHINE_OPTION[cloud.kind]: kit.LARGE_TYPE[cloud.kind]}
    )
    until(lambda: len(cloud.worker_vms) == 6)
    assert collections.Counter(m.zone for m in cloud.worker_vms) == dict.fromkeys(zones, 3)


def test_a_crash_loop_trips_the_breaker(launch):
    cluster = launch("local", worker_options={"no_such_keyword": 1})
    cluster.scale(1)
    with pytest.raises(CrashError, match=r"(?s)keep failing.*no_such_keyword"):
        cluster.wait_for_workers(1)
    assert sum(event.stage == "booting" and "worker" in event.vm for event in cluster.history) == 3


@pytest.mark.slow
def test_processes_share_a_vm_and_are_counted_as_one(cloud, launch):
    cluster = launch(cloud, n_workers=1, processes=2)
    cluster.adapt(minimum=1, maximum=1)
    (name,) = cluster.observed
    with Client(cluster) as client:
        workers = list(client.scheduler_info()["workers"].values())
        cores, memory = client.submit(
            lambda: (
                __import__("dask").system.CPU_COUNT,
                __import__("distributed").system.MEMORY_LIMIT,
            )
        ).result()
    assert sorted(worker["name"] for worker in workers) == [f"{name}.0", f"{name}.1"]
    assert sum(worker["nthreads"] for worker in workers) == max(cores, 2)
    assert {worker["memory_limit"] for worker in workers} == {memory // 2}

    cloud.destroy(cloud.worker_vms[0])
    until(lambda: cluster.observed - {name})
    cluster.wait_for_workers(2)
    assert len(cloud.machines) == 3


@pytest.mark.slow
def test_adaptive_grows_the_group_that_has_what_tasks_ask_for(cloud, launch, caplog):
    cluster = launch(cloud)
    large = {kit.MACHINE_OPTION[cloud.kind]: kit.LARGE_TYPE[cloud.kind]}
    cluster.add_worker_group("highmem", resources={"MEMORY": 30e9}, spot=True, **large)
    with pytest.raises(ConfigurationError, match="whole cluster's"):
        cluster.add_worker_group("other", boot_timeout=5)
    with pytest.raises(ConfigurationError, match="Did you mean 'highmem'"):
        cluster.scale(1, group="himem")

    with Client(cluster) as client:
        name = client.submit(lambda: get_worker().name, resources={"MEMORY": 20e9})
        until(lambda: "the cluster has no workers" in caplog.text)
        cluster.adapt(maximum=2, wait_count=2)
        wait(name)
        assert "-highmem-" in name.result()
        (machine,) = cloud.worker_vms
        assert (machine.machine_type, machine.spot) == (kit.LARGE_TYPE[cloud.kind], True)
        del name
        until(lambda: cloud.worker_vms == [])
