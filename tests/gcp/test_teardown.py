import time

import pytest

from dask_vmprovider import errors
from dask_vmprovider.model import Resource, VMState
from tests.gcp.conftest import Driver, eventually


def test_a_thousand_vms_come_and_go_in_a_handful_of_calls(gce):
    gce.rate_limits, gce.deletion_seconds = True, 60
    driver = Driver()
    request = driver.request(1000)
    gce.calls.clear()
    driver.provider.launch(request)
    driver.provider.delete(driver.list())
    assert driver.states() == [VMState.DELETING] * 1000
    assert (gce.vms, len(gce.calls)) == ([], 10)


def test_a_fresh_provider_finds_the_cluster_in_any_zone_and_on_any_page(gce):
    gce.page_size = 2
    driver, neighbour = Driver(zone=["europe-west4-b", "us-east1-c"]), Driver()
    mine = {vm.id for choice in (0, 1) for vm in driver.launch(3, choice=choice)}
    neighbour.launch()
    fresh = Driver().provider
    assert {vm.id for vm in fresh.list_vms(driver.cluster.id)} == mine
    assert len(fresh.list_vms(None)) == 7
    assert fresh.list_vms("absent") == []


def test_a_running_cluster_lists_only_its_zones_until_it_deletes(gce):
    driver, successor = Driver(), Driver(zone="us-east1-b")
    vms = driver.launch()
    driver.list()
    gce.calls.clear()
    driver.list()
    assert [call.operation for call in gce.calls] == ["instances.list"]
    successor.cluster = driver.cluster
    successor.launch()
    driver.provider.delete(vms)
    assert "us-east1-b" in {vm.zone for vm in driver.list()}


def test_a_stopped_vm_is_deleting_only_once_it_has_been_deleted(gce):
    gce.deletion_seconds = 60
    driver = Driver()
    vms = driver.launch()
    gce.stop(gce.vms[0])
    assert driver.states() == [VMState.STOPPED]
    driver.provider.delete(vms)
    assert driver.states() == [VMState.DELETING]


def test_a_deletion_that_fails_later_shows_and_can_be_repeated(gce):
    gce.failing_deletions = 1
    driver = Driver()
    vms = driver.launch()
    driver.provider.delete(vms)
    eventually(lambda: driver.states() == [VMState.RUNNING])
    driver.provider.delete(vms)
    assert gce.vms == []


def test_a_deletion_that_someone_else_began_counts(gce):
    gce.deletion_seconds = 60
    driver = Driver()
    vms = driver.launch()
    Driver().provider.delete(vms)
    driver.provider.delete(vms)
    assert driver.states() == [VMState.DELETING]


def test_only_the_throttled_parts_of_a_batch_are_sent_again(gce):
    driver = Driver()
    vms = driver.launch(10)
    gce.inject("throttle:instances.delete:skip=2:times=3")
    gce.batched.clear()
    driver.provider.delete(vms)
    assert (gce.vms, len(gce.batched), gce.count("delete")) == ([], 13, 2)


def test_one_refusal_does_not_spare_the_others(gce):
    driver = Driver()
    vms = driver.launch(4)
    gce.inject("denied:instances.delete")
    with pytest.raises(errors.PermissionDeniedError, match=r"compute\.instances\.delete"):
        driver.provider.delete(vms)
    assert len(gce.vms) == 1


def test_a_vm_that_is_not_known_yet_is_not_taken_for_deleted(gce):
    gce.listing_lag = 0.6
    driver = Driver()
    vms = driver.launch()
    assert vms[0].private_address is None
    driver.provider.delete(vms)
    assert gce.vms == []


def test_a_vm_that_is_gone_is_deleted_at_once(gce):
    gce.deletion_seconds = 0
    driver = Driver()
    vms = driver.launch()
    gce.destroy(gce.vms[0])
    driver.provider.delete(vms)
    assert gce.count("delete") == 1


def test_only_our_unattached_disks_are_leftovers(gce):
    driver = Driver()
    driver.launch()
    gce.instances.add_disk("ours", "us-east1-b", driver.cluster.labels())
    gce.instances.add_disk("theirs", "us-east1-b", {"team": "data"})
    disk = Resource("disk", "ours", driver.cluster.id, "us-east1-b")
    assert driver.provider.leftovers(driver.cluster.id) == driver.provider.leftovers(None) == [disk]
    driver.provider.remove(disk)
    driver.provider.remove(disk)
    assert [path.rpartition("/")[2] for path in gce.other_left()] == ["theirs"]


def test_the_removal_command_names_each_thing_where_it_is(gce):
    gce.networks.add("shared", project="host")
    driver = Driver(network="shared", network_projectid="host")
    one, two = driver.launch(2)
    things = [Resource("firewall rule", "r", None), Resource("disk", "d", "c", "us-east1-b")]
    assert driver.provider.removal_command([*things, one, two]).splitlines() == [
        f"gcloud compute instances delete {one.name} {two.name} "
        "--zone us-central1-a --project test-project",
        "gcloud compute firewall-rules delete r --project host",
        "gcloud compute disks delete d --zone us-east1-b --project test-project",
    ]


def test_the_console_is_its_tail_and_is_lost_when_the_vm_stops(gce):
    driver = Driver()
    (vm,) = driver.launch()
    gce.console = lambda machine: "x" * 200_000 + "the end"
    tail = driver.provider.console(vm)
    assert (len(tail), tail[-7:]) == (65536, "the end")
    gce.stop(gce.vms[0])
    started = time.monotonic()
    assert driver.provider.console(vm) == ""
    assert time.monotonic() - started < 2


def test_a_vm_that_is_listed_without_its_type_can_still_be_deleted(gce):
    driver = Driver()
    driver.launch()
    machine = gce.vms[0]
    described = machine.describe()
    del described["machineType"]
    machine.describe = lambda: described
    driver.provider.delete(driver.list())
    eventually(lambda: gce.vms == [])
