"""A zone that is down, and listings that leave it out."""

import logging

import pytest

from dask_vmprovider import GCPCluster, Manager, errors
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.session import finding, reaper, teardown
from tests.gcp.conftest import Driver, eventually

A, B, NEAR, FAR = "us-central1-a", "us-central1-b", "us-central1-c", "europe-west4-a"
SLICE = {"tpu_type": "v2-8", "service_account": "default"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("dask_vmprovider.retry.random.uniform", lambda *_: 0.01)


def spread(**options):
    """A scheduler in the first zone, and a worker in the second."""
    driver = Driver(**options)
    return driver, [*driver.launch(group=SCHEDULER), *driver.launch(choice=1)]


@pytest.mark.parametrize("sign", ["unreachables", "scope", "page", "error"])
def test_a_missing_zone_is_not_taken_for_an_empty_one(gce, monkeypatch, sign):
    monkeypatch.setattr(reaper, "ORPHAN_AGE", 0)
    driver, vms = spread()
    gce.dead_zones, gce.outage_sign = {A}, sign
    with pytest.raises(errors.TransientError):
        GCPCluster.reap()
    assert len(gce.vms) == 2
    for provider in (driver.provider, Driver().provider):
        for listing in (provider.list_vms, provider.leftovers):
            with pytest.raises(errors.TransientError):
                listing(driver.cluster.id)
    with pytest.raises(errors.LeakError, match="could not confirm"):
        teardown.sweep(driver.provider, driver.cluster.id, vms[1:], Deadline(0.3))
    gce.dead_zones = set()
    teardown.sweep(driver.provider, driver.cluster.id, (), Deadline(10))
    eventually(lambda: gce.vms == [])


@pytest.mark.parametrize("sign", ["unreachables", "scope", "error"])
@pytest.mark.parametrize("zone", [NEAR, FAR])
def test_a_zone_that_a_cluster_never_used_does_not_hold_it_up(gce, caplog, zone, sign):
    gce.dead_zones, gce.outage_sign = {zone}, sign
    driver, vms = spread(security=False)
    assert len(driver.list()) == 2
    found = finding.vms_of(stranger := Driver().provider, driver.cluster.id)
    assert {vm.id for vm in found} == {vm.id for vm in vms}
    with caplog.at_level(logging.WARNING):
        teardown.sweep(stranger, driver.cluster.id, found, Deadline(10))
    eventually(lambda: gce.vms == gce.other_left() == [])
    assert caplog.text.count(zone) == (zone == NEAR)


def test_what_can_be_seen_is_deleted_although_the_scheduler_cannot(gce):
    driver, _ = spread()
    gce.dead_zones = {A}
    with pytest.raises(errors.LeakError, match=A):
        teardown.sweep(driver.provider, driver.cluster.id, (), Deadline(1))
    eventually(lambda: [vm.zone for vm in gce.vms] == [A])


def test_machines_are_picked_from_the_zones_that_answer(gce):
    gce.dead_zones = {A}
    assert [vm.zone for vm in Driver(worker_cpu=2).launch()] == [B]
    for options in ({"worker_cpu": 2}, {}):
        with pytest.raises(errors.TransientError):
            Driver(zone=A, **options).prepare()


def test_a_cluster_is_not_said_to_be_absent_while_a_zone_is_down(gce):
    gce.dead_zones = {FAR}
    with pytest.raises(errors.PartialListingError, match=FAR):
        Manager("gcp").delete("mine")


def test_slices_in_a_zone_that_is_down_are_not_taken_for_gone(gce):
    driver, _ = spread(**SLICE)
    gce.dead_zones = {B}
    with pytest.raises(errors.PartialListingError, match=B):
        driver.list()
    slices = Driver().provider._project.slices
    assert slices.with_tags(None) == ([], {B})
    assert slices.with_tags(driver.cluster.id) == ([], set())
    gce.dead_zones = set()
    assert len(slices.with_tags(driver.cluster.id)[0]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("zone", [NEAR, FAR])
def test_named_clusters_start_attach_close_and_are_deleted_beside_an_outage(
    start_cloud, launch, zone
):
    cloud = start_cloud("gce")
    cloud.dead_zones = {zone}
    with launch(cloud, name="first", n_workers=0):
        with pytest.raises(errors.ClusterExistsError):
            launch(cloud, name="first", n_workers=0)
        with GCPCluster.from_name("first") as attached:
            assert attached.name == "first"
    eventually(lambda: cloud.vms == [])
    with launch(cloud, name="second", n_workers=0):
        assert Manager("gcp").delete("second").state == "ended"
        eventually(lambda: cloud.vms == [])
