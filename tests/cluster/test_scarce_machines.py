"""Capacity advice, reservations and flex-start."""

import pytest

from dask_vmprovider import EC2Cluster, GCPCluster, errors
from tests import kit

UNJOINED = {"wait_for_workers": False}
"""Only the scheduler's VM runs a guest."""


def choices(plan):
    return [(each.offering.machine_type, each.offering.zone) for each in plan.groups[1].choices]


@pytest.mark.slow
def test_spot_workers_and_their_scheduler_go_to_the_zone_with_the_best_score(start_cloud, launch):
    cloud = start_cloud("ec2", guests="scheduler")
    cloud.scarcity.scores = {"us-east-2a": 2, "us-east-2b": 3, "us-east-2c": 8}
    options = {"n_workers": 2, "spot": True, "worker_cpu": 4}
    assert "in us-east-2c (4 cores" in (printed := str(EC2Cluster.plan(**options)))
    assert "an hour, obtainability 0.8" in printed
    launch(cloud, **options, **UNJOINED)
    assert {vm.zone for vm in cloud.vms} == {"us-east-2c"}

    zones = ["us-east-2a", "us-east-2c"]
    assert choices(EC2Cluster.plan(**options, availability_zone=zones))[0][1] == zones[0]
    cloud.denied.add("ec2:GetSpotPlacementScores")
    assert choices(EC2Cluster.plan(**options))[0][1] == "us-east-2a"


def test_googles_advice_orders_zones_and_picked_types_but_not_named_ones(start_cloud):
    cloud = start_cloud("gce", guests="none")
    cloud.scarcity.scores = {("us-central1-c", "g2-standard-8"): 1.0, "g2-standard-4": 0.1}
    picked = GCPCluster.plan(worker_gpu=1)
    assert choices(picked)[0] == ("g2-standard-8", "us-central1-c")
    assert choices(picked)[-1][0] == "g2-standard-4"
    assert [each.obtainability for each in picked.groups[1].choices] == [1.0, 0.9, 0.1]
    assert all(each.price.total for each in picked.groups[1].choices)
    named = GCPCluster.plan(worker_machine_type=["g2-standard-4", "g2-standard-8"])
    assert choices(named)[0][0] == "g2-standard-4"

    cloud.denied.add("compute.advice.capacity")
    assert choices(GCPCluster.plan(worker_gpu=1))[0] == ("g2-standard-4", "us-central1-a")
    asked = cloud.count("batch.advice.capacity")
    GCPCluster.plan(n_workers=100)
    assert cloud.count("batch.advice.capacity") == asked


@pytest.mark.parametrize("kind", ["ec2", "gce"])
def test_a_reservation_gives_the_workers_its_zone_and_type_when_all_else_is_out(
    start_cloud, launch, kind
):
    cloud = start_cloud(kind, guests="scheduler")
    zone, large = kit.ZONES[kind][1], {"ec2": "g6.xlarge", "gce": "g2-standard-4"}[kind]
    cloud.capacity[(large,)] = 0
    if kind == "ec2":
        name = cloud.scarcity.reserve(zone, large, 2)
        cloud.quotas["g", "on-demand"] = 0
    else:
        cloud.scarcity.reserve(name := "ours", zone, large, 2, localSsds=[{"interface": "NVME"}])
        cloud.quotas["NVIDIA_L4_GPUS"] = 0
    cluster = launch(cloud, n_workers=2, reservation=name, **UNJOINED)
    kit.until(lambda: len(cloud.worker_vms) == 2)
    assert {(vm.zone, vm.machine_type) for vm in cloud.worker_vms} == {(zone, large)}
    assert (cloud.scheduler_vm.zone, cloud.scheduler_vm.machine_type) == (
        zone,
        kit.USUAL_TYPE[kind],
    )
    cluster.scale(3)
    assert isinstance(kit.until(lambda: cluster.errors)[0], errors.CapacityError)

    other = {f"worker_{kit.MACHINE_OPTION[kind]}": kit.LARGE_TYPE[kind]}
    unknown = "cr-0123456789abcdef0" if kind == "ec2" else "theirs"
    for options, words in (
        ({"reservation": name, **other}, f"is for {large} in {zone}"),
        ({"reservation": name, "spot": True}, "spot"),
        ({"reservation": unknown}, "does not exist|has no reservation"),
    ):
        with pytest.raises(errors.ConfigurationError, match=words):
            kit.cluster_class(kind).plan(**options)


@pytest.fixture
def no_gpus(start_cloud, stand_in_gpus):
    cloud = start_cloud("gce")
    cloud.capacity[("a3-highgpu-1g",)] = 0
    cloud.host.env["PATH"] = stand_in_gpus(1)
    return cloud


def test_a_flex_start_worker_waits_unbilled_and_joins_when_there_is_a_gpu(no_gpus, launch):
    options = {"worker_gpu_type": "H100", "flex_start": "30 minutes", "boot_timeout": 600}
    cluster = launch(no_gpus, n_workers=2, **options, **UNJOINED)
    assert cluster.options.start_timeout == 50 * 60
    kit.until(lambda: len(no_gpus.scarcity.queue) == 2)
    # No request outlasts a cluster whose client is killed.
    for waiting, *_ in no_gpus.scarcity.queue:
        assert waiting.properties.body["params"]["requestValidForDuration"] == {"seconds": 600}
    assert cluster.cost.hourly == pytest.approx(no_gpus.hourly_price(no_gpus.scheduler_vm))

    no_gpus.capacity[("a3-highgpu-1g",)] = 1
    cluster.wait_for_workers(1)
    expected = pytest.approx(sum(map(no_gpus.hourly_price, no_gpus.vms)))
    kit.until(lambda: cluster.cost.hourly == expected)
    cluster.close()
    kit.assert_nothing_left(no_gpus)


@pytest.mark.slow
def test_a_flex_start_wait_is_renewed_up_to_its_limit_and_then_says_so(no_gpus):
    no_gpus.scarcity.queue_scale = 2 / 600
    with pytest.raises(errors.CapacityError, match=r"no a3-highgpu-1g in .* within 40 minutes"):
        GCPCluster(n_workers=1, worker_gpu_type="H100", flex_start="40 minutes", **kit.CHEAP)
    assert no_gpus.count("batch.instances.insert") == 4
    kit.assert_nothing_left(no_gpus)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"flex_start": True}, "which is for GPUs"),
        ({"flex_start": True, "worker_cpu": 8}, "which is for GPUs"),
        ({"flex_start": "1 minute", "worker_gpu": 1}, "90 seconds or more"),
        ({"flex_start": True, "worker_gpu": 1, "spot": True}, "two ways to buy"),
        ({"flex_start": True, "worker_gpu": 1, "reservation": "ours"}, "two ways to buy"),
        ({"flex_start": True, "tpu_type": "v5litepod-4"}, "TPU slices take no flex_start"),
    ],
)
def test_flex_start_is_refused_where_it_cannot_work(options, words):
    with pytest.raises(errors.ConfigurationError, match=words):
        GCPCluster(**options)
