"""Picking machines, what they cost, GPUs, and pausing."""

import os
import time

import pytest
from distributed import Client

from dask_vmprovider.errors import (
    BudgetError,
    ClusterEndedError,
    ConfigurationError,
    GPUError,
    MachineTypeError,
    VMProviderWarning,
)
from tests import kit
from tests.kit import assert_nothing_left, cluster_class, run_client, until

GIB = 2**30


def own_prices(cloud, hourly):
    return {kit.USUAL_TYPE[cloud.kind]: hourly, "disk": 0}


def billed(cloud, now):
    """From the test cloud's own record of its VMs."""
    return sum(
        cloud.hourly_price(m) * ((m.ended or now) - m.created) / 3600 for m in cloud.machines
    )


@pytest.mark.slow
def test_a_plan_picks_the_cheapest_that_fits_and_creates_nothing(cloud):
    plan = cluster_class(cloud).plan
    picked = plan(n_workers=3, worker_cpu=8, worker_memory="32 GiB")
    scheduler, workers = picked.groups
    assert workers.offering.cpus >= 8
    assert workers.offering.memory >= 32 * GIB
    assert picked.hourly == pytest.approx(scheduler.price.total + 3 * workers.price.total)
    option = f"worker_{kit.MACHINE_OPTION[cloud.kind]}"
    assert workers.fallbacks
    for fallback in workers.fallbacks:
        assert plan(**{option: fallback}).groups[1].price.machine >= workers.price.machine
    assert workers.offering.machine_type in str(picked)

    cheap = {workers.fallbacks[0]: 0.001}
    assert plan(worker_cpu=8, worker_memory="32 GiB", prices=cheap).groups[1].price.machine == 0.001
    assert not plan(worker_cpu=1).groups[1].offering.burstable
    assert {group.offering.architecture for group in plan(arm=True).groups} == {"aarch64"}
    assert [group.offering.gpus for group in plan(worker_gpu_type="T4").groups] == [0, 1]
    with pytest.raises(MachineTypeError, match=r"5000 cores.*nearest are: \S+ \(\d+ cores"):
        plan(worker_cpu=5000)
    with pytest.raises(ConfigurationError, match="both choose"):
        plan(worker_cpu=2, **{option: kit.USUAL_TYPE[cloud.kind]})
    assert cloud.machines == []


def test_an_unknown_price_stays_unknown_and_refuses_a_cap(cloud):
    if cloud.kind == "ec2":
        cloud.denied.add("pricing:GetProducts")
    elif cloud.kind == "azure":
        cloud.inject("server-error:prices.list:times=always")
    else:
        cloud.disabled_apis.add("cloudbilling")
    plan = cluster_class(cloud).plan(n_workers=1, worker_cpu=8, worker_memory="32 GiB")
    assert plan.hourly is None
    assert "unknown" in str(plan)
    assert (plan.groups[1].offering.cpus, plan.groups[1].offering.memory) == (8, 32 * GIB)
    with pytest.raises(ConfigurationError, match="prices="):
        cluster_class(cloud)(max_cost=5, **kit.CHEAP)
    assert cloud.machines == []


@pytest.mark.slow
def test_the_cost_follows_the_clouds_own_record(cloud, launch):
    cluster = launch(cloud, n_workers=2, spot=True)
    cloud.preempt(cloud.worker_vms[0])
    until(lambda: len(cloud.machines) == 4)
    cluster.wait_for_workers(2)
    cluster.scale(1)
    until(lambda: len(cloud.worker_vms) == len(cluster.workers) == 1)
    assert cluster.cost.hourly == pytest.approx(sum(map(cloud.hourly_price, cloud.vms)))

    time.sleep(8)  # so that the bill is well above the slack
    cluster.close()
    # A VM's end is seen a tick after it happens, and EC2 gives its start in whole seconds.
    slack = sum(map(cloud.hourly_price, cloud.machines)) * 2 / 3600
    assert cluster.cost.total == pytest.approx(billed(cloud, time.time()), abs=slack)
    assert cluster.cost.total > 3 * slack
    assert cluster.cost.hourly == 0


@pytest.mark.slow
def test_max_cost_ends_the_guests_with_the_client_killed(cloud, launch):
    # A dollar a second for each VM, and so forty seconds' worth for the two.
    options = {"n_workers": 1, "max_cost": 80, "prices": own_prices(cloud, 3600)}
    with run_client(cloud, f"Cluster(**{options!r}); print('up'); time.sleep(600)") as client:
        assert client.stdout.readline() == "up\n"
        client.kill()
    until(lambda: all(machine.ended for machine in cloud.machines))
    spent = sum(machine.ended - machine.created for machine in cloud.machines)
    # The hub looks five times a second; the VMs then need a few seconds to hear and power off.
    assert 77 <= spent <= 92
    assert "max_cost" in cloud.console(cloud.machines[0])


def test_max_hourly_cost_bounds_scaling(cloud, launch):
    cloud.host.kind = "scheduler"
    options = {"max_hourly_cost": 3.5, "prices": own_prices(cloud, 1)}
    with pytest.raises(ConfigurationError, match=r"\$4\.00 an hour"):
        launch(cloud, n_workers=3, **options)
    cluster = launch(cloud, **options)
    cluster.scale(10)
    until(lambda: len(cloud.worker_vms) == 2 and cluster.cost.hourly == 3)
    assert isinstance(cluster.errors[0], BudgetError)
    time.sleep(1)
    assert len(cloud.machines) == 3


def test_each_gpu_gets_a_worker_and_missing_gpus_fail_the_boot(cloud, launch, stand_in_gpus):
    cloud.host.env["PATH"] = stand_in_gpus(4)
    cluster = launch(cloud, n_workers=1, worker_gpu=4, gpu_type="T4")
    with Client(cluster) as client:
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == list("0123")
        workers = client.scheduler_info()["workers"].values()
        assert [worker["resources"] for worker in workers] == [{"GPU": 1}] * 4

    stand_in_gpus(3)
    cluster.scale(2)
    with pytest.raises(GPUError, match="should have 4 GPUs, but nvidia-smi shows 3"):
        cluster.wait_for_workers(8)


CUDA_WORKER = """
import asyncio, subprocess
from distributed import Worker

class CUDAWorker:
    # As dask-cuda's: a worker for each GPU, the name extended, and resources as text.
    def __init__(self, scheduler, name=None, resources=None, **keywords):
        pairs = (pair.split("=") for pair in resources.replace(",", " ").split())
        offered = {key: float(amount) for key, amount in pairs}
        gpus = subprocess.check_output(["nvidia-smi", "-L"]).splitlines()
        self.workers = [
            Worker(scheduler, name=f"{name}-{n}", resources=offered, **keywords)
            for n in range(len(gpus))
        ]

    def __await__(self):
        return asyncio.gather(*self.workers).__await__()

    async def finished(self):
        await asyncio.gather(*(worker.finished() for worker in self.workers))

    async def close(self):
        await asyncio.gather(*(worker.close() for worker in self.workers))
"""


def test_a_cuda_worker_divides_the_machine_itself(launch, stand_in_gpus, tmp_path):
    (tmp_path / "dask_cuda.py").write_text(CUDA_WORKER)
    os.environ["PATH"] = stand_in_gpus(2)
    cluster = launch(
        "local",
        n_workers=1,
        worker_gpu=2,
        worker_class="dask_cuda.CUDAWorker",
        worker_options={"resources": "FAST=1"},
        env_vars={"PYTHONPATH": tmp_path},
    )
    cluster.wait_for_workers(2)
    workers = cluster.scheduler_info["workers"].values()
    assert [worker["resources"] for worker in workers] == [{"GPU": 1, "FAST": 1}] * 2
    assert len(cluster.observed) == 1


def test_a_paused_cluster_keeps_its_disks_and_resumes_at_new_addresses(cloud, launch):
    cluster = launch(cloud, n_workers=1, name="nap", extra_bootstrap="echo once >> boots")
    running, address = cluster.cost.hourly, cloud.scheduler_vm.public_address
    with pytest.warns(VMProviderWarning, match="results in memory"):
        cluster.pause()
    until(lambda: [machine.state for machine in cloud.machines] == ["stopped"] * 2)
    assert 0 < cluster.cost.hourly < running / 5
    assert cluster_class(cloud).reap() == []
    with pytest.raises(ConfigurationError, match="resume"):
        cluster.scale(2)
    with pytest.raises(ConfigurationError, match="resume"):
        Client(cluster)
    assert "paused" in repr(cluster)
    assert "nap" in cluster._repr_html_()
    cluster.detach()
    with pytest.raises(ClusterEndedError, match="detached"):
        cluster.resume()

    again = cluster_class(cloud).from_name("nap", progress="none")
    again.resume()
    assert (cloud.scheduler_vm.public_address == address) == (cloud.kind == "azure")  # static there
    with Client(again) as client:
        assert client.submit(abs, -4).result() == 4
    assert again.cost.hourly == pytest.approx(running)
    for machine in cloud.machines:
        assert (machine.guest.root / "var/lib/dask-vm/boots").read_text() == "once\n"
        assert "dask-vm-paused" not in machine.labels
    assert len(cloud.machines) == 2

    cloud.host.kind = "scheduler"
    again.add_worker_group("cheap", 1, spot=True)
    until(lambda: any(event.reason.startswith("spot") for event in again.history))
    with pytest.raises(ConfigurationError, match="spot"):
        again.pause()
    again.shutdown()
    assert_nothing_left(cloud)
