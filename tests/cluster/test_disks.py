"""Asking the cloud for fast disks, and what they cost. ``tests/system`` has the guest's part."""

import pytest

from dask_vmprovider import errors
from tests import kit


@pytest.mark.parametrize("kind", ["ec2", "gce"])
@pytest.mark.parametrize("options", [{"local_ssd": True}, {"disk_throughput": "1000 MiB/s"}])
@pytest.mark.slow
def test_fast_disks_are_picked_or_attached_and_their_cost_is_the_clouds(
    start_cloud, launch, kind, options
):
    cloud = start_cloud(kind, guests="scheduler")
    cluster = launch(cloud, n_workers=1, wait_for_workers=False, worker_cpu=16, **options)
    (vm,) = kit.until(lambda: cloud.worker_vms)
    if "local_ssd" in options and kind == "ec2":
        assert "d" in vm.machine_type.partition(".")[0][2:]
    elif "local_ssd" in options:
        assert {disk.get("interface") for disk in vm.properties.body["disks"][1:]} == {"NVME"}
    elif kind == "ec2":
        assert [volume.throughput for volume in vm.volumes] == [1000]
    else:
        assert vm.properties.disk["provisionedThroughput"] == "1000"
    assert cluster.cost.hourly == pytest.approx(sum(map(cloud.hourly_price, cloud.vms)))
    if "local_ssd" in options:  # a process guest has none, and must not look at this computer's
        assert "no local disk is free" in cluster.get_logs(errors_only=True)["Scheduler"]


def test_disks_that_come_with_a_machine_are_priced_and_not_asked_for(start_cloud):
    start_cloud("gce", guests="none")
    plain, bundled = (
        kit.cluster_class("gce").plan(machine_type=name).groups[1]
        for name in ("c3-standard-4", "c3-standard-4-lssd")
    )
    assert (plain.offering.local_ssd, bundled.offering.local_ssd) == (0, 375)
    assert bundled.price.total - plain.price.total == pytest.approx(375 * 0.08 / 730)


def test_throughput_is_added_to_the_users_own_price_of_a_gb(start_cloud):
    start_cloud("ec2", guests="none")

    def disk(**prices):
        plan = kit.cluster_class("ec2").plan(disk_throughput=500, prices={"disk": 0.1, **prices})
        return plan.groups[1].price.disk * 730

    assert disk() == pytest.approx(5 + 375 * 0.04)
    assert disk(throughput=0.01) == pytest.approx(5 + 5)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("ec2", {"local_ssd": True, "instance_type": "m5.large"}, "m5.large has no local SSD"),
        ("ec2", {"local_ssd": True, "instance_type": "d3.xlarge"}, "has no local SSD"),
        ("ec2", {"disk_throughput": 5000}, "from 125 to 2000"),
        ("ec2", {"disk_throughput": 500, "disk_type": "gp2"}, "on a gp2 disk"),
        ("ec2", {"disk_throughput": 2000, "filesystem_size": 10}, "boot disk of 16 GB"),
        ("gce", {"local_ssd": True, "machine_type": "e2-standard-8"}, "has no local SSD"),
        ("gce", {"disk_throughput": 420, "machine_type": "n2-standard-8"}, "filesystem_size=1000"),
        ("gce", {"disk_throughput": 420, "disk_type": "pd-ssd"}, "disk_type"),
    ],
)
def test_a_disk_that_cannot_be_had_is_refused_before_any_launch(start_cloud, kind, options, words):
    cloud = start_cloud(kind, guests="none")
    with pytest.raises(errors.ConfigurationError, match=words):
        kit.cluster_class(kind)(**options, **kit.CHEAP)
    assert cloud.count("launch") == 0
