"""Choosing the region: beside a bucket, or the first of a list that has the machines."""

import json
import os
import re
import warnings

import pytest

from dask_vmprovider import Manager, errors, store
from dask_vmprovider.cli import main
from tests import kit

HOME = {"ec2": "us-east-2", "gce": "us-central1", "azure": "eastus"}
AWAY = {"ec2": "eu-west-1", "gce": "europe-west4", "azure": "westeurope"}
GPU_TYPE = {"ec2": "g6.xlarge", "gce": "g2-standard-4", "azure": "Standard_NC4as_T4_v3"}
URL = {
    "ec2": "s3://trips/2026/*.parquet",
    "gce": "gs://trips/2026/*.parquet",
    "azure": "abfs://data@trips.dfs.core.windows.net/2026/*.parquet",
}


def part_for(cloud, region):
    """The test cloud that holds a region's VMs."""
    if cloud.kind != "ec2":
        return cloud
    return cloud.regions.get(region) or cloud.add_region(region)


def add_bucket(cloud, region):
    part_for(cloud, region)
    if cloud.kind == "ec2":
        cloud.add_bucket("trips", region=region)
    elif cloud.kind == "azure":
        cloud.add("Microsoft.Storage/storageAccounts", "trips", location=region)
    else:
        cloud.storage.add_bucket("trips", region)


def limit_gpus(cloud, region, most):
    """The first zone has so many, and the others none."""
    part = part_for(cloud, region)
    zones = [region]
    if cloud.kind != "azure":
        zones = part.zones if cloud.kind == "ec2" else cloud.catalog.zones
    for number, zone in enumerate(zone for zone in zones if zone.startswith(region)):
        part.capacity[zone, GPU_TYPE[cloud.kind]] = 0 if number else most


def in_region(cloud, region):
    return [vm for vm in part_for(cloud, region).vms if vm.zone.startswith(region)]


def two_regions(cloud):
    part_for(cloud, AWAY[cloud.kind])
    return {"region": [HOME[cloud.kind], AWAY[cloud.kind]]}


def gpu_workers(cloud, count):
    return {"n_workers": count, f"worker_{kit.MACHINE_OPTION[cloud.kind]}": GPU_TYPE[cloud.kind]}


def regions_of(plan):
    zones = (each.groups[1].offering.zone for each in (plan, *plan.other_regions))
    return [re.sub(r"(?<=\d)-?[a-z]$", "", zone) for zone in zones]


def test_the_vms_run_in_the_buckets_region(cloud, launch):
    add_bucket(cloud, AWAY[cloud.kind])
    cluster = launch(cloud, n_workers=1, near=URL[cloud.kind], name="beside")
    assert len(in_region(cloud, AWAY[cloud.kind])) == 2
    assert in_region(cloud, HOME[cloud.kind]) == []
    with kit.cluster_class(cloud).from_name("beside") as again, again.get_client() as client:
        assert client.submit(abs, -1).result() == 1
    assert [each.name for each in Manager(cloud.kind, near=URL[cloud.kind]).list()] == ["beside"]
    cluster.close()
    kit.assert_nothing_left(part_for(cloud, AWAY[cloud.kind]))


@pytest.mark.parametrize(("kind", "price"), [("ec2", "0.02"), ("gce", "0.05"), ("azure", "0.02")])
def test_a_named_region_wins_with_one_warning_that_gives_the_price(start_cloud, kind, price):
    cloud = start_cloud(kind, guests="none")
    add_bucket(cloud, AWAY[kind])
    with pytest.warns(errors.VMProviderWarning) as caught:
        plan = kit.cluster_class(kind).plan(near=URL[kind], region=HOME[kind])
    (warning,) = (each for each in caught if each.category is errors.VMProviderWarning)
    assert f"is in {AWAY[kind]}, so reading it from {HOME[kind]} costs" in str(warning.message)
    assert f"about ${price} a GB" in str(warning.message)
    assert regions_of(plan) == [HOME[kind]]
    with warnings.catch_warnings(action="error", category=errors.VMProviderWarning):
        kit.cluster_class(kind).plan(near=URL[kind], region=AWAY[kind])


@pytest.mark.parametrize("kind", HOME)
def test_a_bucket_that_cannot_be_meant_is_refused_before_any_launch(start_cloud, kind):
    cloud = start_cloud(kind, guests="none")
    other = URL["gce" if kind == "ec2" else "ec2"]
    wrong = {
        URL[kind]: "no .*(bucket|account) 'trips'",
        other: "bucket's cloud",
        "trips": "bucket's URL",
    }
    for near, words in wrong.items():
        with pytest.raises(errors.ConfigurationError, match=words):
            kit.cluster_class(kind)(near=near, **kit.CHEAP)
    assert cloud.count("launch") == 0


@pytest.mark.parametrize("access", ["public", "forbidden"])
def test_s3_gives_the_region_of_another_accounts_bucket(start_cloud, access):
    cloud = start_cloud("ec2", guests="none")
    add_bucket(cloud, "eu-west-1")
    getattr(cloud, f"{access}_buckets").add("trips")
    assert regions_of(kit.cluster_class("ec2").plan(near="S3A://trips")) == ["eu-west-1"]


def test_each_kind_of_google_bucket_gets_a_region_or_a_reason(start_cloud):
    storage, plan = start_cloud("gce", guests="none").storage, kit.cluster_class("gce").plan
    storage.add_bucket("dual", "nam4")
    storage.add_bucket("custom", "us", ["us-east1", "us-central1"])
    storage.add_bucket("multi", "eu")
    storage.add_bucket("shared", "europe-west4", readable_under="team/")
    storage.add_bucket("closed", "europe-west4", readable_under=None)
    with warnings.catch_warnings(action="error", category=errors.VMProviderWarning):
        assert regions_of(plan(near="gs://dual")) == ["us-central1", "us-east1"]
        assert regions_of(plan(near="gcs://custom")) == ["us-east1", "us-central1"]
        assert regions_of(plan(near="gs://shared/team/*.csv")) == ["europe-west4"]
    with pytest.warns(errors.VMProviderWarning, match=r"multi-region EU.*\$0\.02 a GB"):
        assert regions_of(plan(near="gs://multi")) == ["europe-west4"]
    with pytest.raises(errors.PermissionDeniedError, match="pass its region as zone="):
        plan(near="gs://closed")
    with pytest.warns(errors.VMProviderWarning, match="may not be beside it"):
        assert regions_of(plan(near="gs://closed", zone="us-east1")) == ["us-east1"]


@pytest.mark.filterwarnings("error::dask_vmprovider.errors.VMProviderWarning")
@pytest.mark.slow
def test_with_the_first_region_out_of_gpus_the_cluster_runs_in_the_second(
    cloud, launch, stand_in_gpus, capsys
):
    home, away, where = HOME[cloud.kind], AWAY[cloud.kind], two_regions(cloud)
    cloud.host.env["PATH"] = stand_in_gpus(1)
    cloud.deletion_seconds = 60  # so the first scheduler is still listed
    limit_gpus(cloud, home, 1)
    cluster = launch(cloud, name="scarce", max_cost=5, **where, **gpu_workers(cloud, 2))
    assert (len(in_region(cloud, home)), len(in_region(cloud, away))) == (0, 3)
    assert sum(vm.zone.startswith(home) for vm in cloud.machines) == 2
    assert cluster.cost.total > 0
    for given in ({}, where):
        with kit.cluster_class(cloud).from_name("scarce", **given) as again:
            assert again.workers.keys() == cluster.workers.keys()
    with cluster.get_client() as client:
        assert client.submit(abs, -1, resources={"GPU": 1}).result() == 1
    listing = ["ls", "--cloud", cloud.kind, "-o", f"region={home},{away}", "--json"]
    main(listing, standalone_mode=False)
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["name"], listed["state"]) == ("scarce", "running")

    cluster.detach()
    (scheduler,) = (vm for vm in in_region(cloud, away) if vm.group == "scheduler")
    part_for(cloud, away).stop(scheduler)
    store.update(cluster._session.record.cluster.id, lambda record: setattr(record, "ended", "."))
    reaped = kit.cluster_class(cloud).reap(**where)
    assert sum(each.zone.startswith(away) for each in reaped) == 3
    for region in (home, away):
        kit.assert_nothing_left(part_for(cloud, region))


@pytest.mark.parametrize("kind", HOME)
def test_with_every_region_out_the_error_names_each_and_nothing_is_left(start_cloud, kind):
    cloud = start_cloud(kind, guests="none")
    where = two_regions(cloud)
    for region in where["region"]:
        limit_gpus(cloud, region, 0)
    identity = {"iam_policies": ["AmazonS3ReadOnlyAccess"]} if kind == "ec2" else {}
    with pytest.raises(errors.CapacityError) as caught:
        kit.cluster_class(kind)(**where, **gpu_workers(cloud, 1), **identity, **kit.CHEAP)
    for region in where["region"]:
        assert f"\n{region}: " in str(caught.value)
        kit.assert_nothing_left(part_for(cloud, region))


def test_a_region_with_no_quota_is_passed_by_with_no_launch(start_cloud, launch):
    cloud = start_cloud("ec2", guests="scheduler")
    where = two_regions(cloud)
    cloud.quotas["g", "on-demand"] = 4
    launch(cloud, wait_for_workers=False, **where, **gpu_workers(cloud, 2))
    assert (cloud.count("launch"), len(in_region(cloud, "eu-west-1"))) == (0, 3)
    # With no record, as on another computer.
    os.environ["DASK_VM_HOME"] += "-elsewhere"
    (found,) = Manager("ec2", **where).list()
    assert Manager("ec2", **where).get(found.name).id == found.id


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("ec2", {"region": "us-east-2,eu-west-1", "ami": "ami-0123456789abcdef0"}, "one region"),
        ("ec2", {"region": "us-east-2,eu-west-1", "availability_zone": "us-east-2a"}, "one region"),
        ("gce", {"zone": "us-east1,europe-west4", "reservation": "mine"}, "one region"),
        ("gce", {"zone": "us-east1,europe-west4-a"}, "not of both"),
        ("gce", {"multizone": True, "zone_fallback": False}, "Drop one"),
    ],
)
def test_what_contradicts_a_list_of_regions_is_refused(kind, options, words):
    with pytest.raises(errors.ConfigurationError, match=words):
        kit.cluster_class(kind)(**options)
