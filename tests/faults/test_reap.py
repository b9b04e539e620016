"""Clearing up after clusters that have ended, and after nobody else."""

import time
import uuid
from types import SimpleNamespace

import pytest

from dask_vmprovider import errors, store
from dask_vmprovider.gcp import firewall
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, ClusterIdentity, Group, LaunchRequest
from dask_vmprovider.session import reaper
from tests.faults.kit import (
    add_disk,
    disks,
    expect,
    firewalls,
    no_guests,
    pick,
    plant,
    script,
    share_firewalls,
    zones,
)
from tests.kit import assert_nothing_left, cluster_class, until


def plant_stopped(cloud, zone=None):
    machines = plant(cloud, zone)
    for machine in machines:
        cloud.stop(machine)
    if cloud.kind == "azure":  # each cluster has things of its own, which are spared while young
        cloud.backdate(machines[0].labels["dask-vm-cluster"])
    return machines


def billed(found):
    return [each for each in found if not getattr(each, "prepared", False)]


@pytest.fixture
def pass_time(monkeypatch):
    """Moves the clock by which reap() judges ages."""

    def move(seconds):
        monkeypatch.setattr(reaper, "time", SimpleNamespace(time=lambda: time.time() + seconds))

    return move


class Start:
    """A start on another computer, which has made all that comes before its first VM."""

    def __init__(self, cloud, **options):
        kind, self.cluster = cluster_class(cloud), ClusterIdentity.new()
        options = kind.options_class.load(options)
        self.provider = kind.provider_class(options)
        self.group = Group(SCHEDULER, options.shape(SCHEDULER))
        self.where = self.provider.offerings(self.group.shape)[0]
        self.provider.prepare(self.cluster, [self.where])

    def launch(self):
        token = str(uuid.uuid4())
        request = LaunchRequest(
            self.cluster, self.group, 0, 1, self.where, "#cloud-config\n", token
        )
        return self.provider.launch(request).vms


def start_with_extras(cloud):
    role = pick(cloud, ec2={"iam_policies": "AmazonS3ReadOnlyAccess"}, gce={}, azure={})
    return Start(cloud, security=False, **role)


@no_guests
def test_reap_takes_only_what_ended_clusters_left(cloud):
    reap = cluster_class(cloud).reap
    live = plant(cloud)
    cloud.stop(live[1])
    ended = plant_stopped(cloud, zones(cloud)[1])
    unlabelled = plant(cloud)
    for machine in unlabelled:
        cloud.stop(machine)
        machine.labels.clear()
    ours = add_disk(cloud, dict(ended[1].labels))
    others = [add_disk(cloud, dict(live[1].labels)), add_disk(cloud, {"team": "data"})]

    found = reap(dry_run=True, firewalls=True)
    assert (len(billed(found)), len(cloud.vms)) == (3, 6)
    assert ours in disks(cloud)
    assert {each.cluster_id for each in found} == {ended[0].labels["dask-vm-cluster"]}

    assert [each.id for each in reap(firewalls=True)] == [each.id for each in found]
    assert cloud.vms == live + unlabelled
    assert ours not in disks(cloud)
    assert all(disk in disks(cloud) for disk in others)
    assert firewalls(cloud)
    until(lambda: reap(dry_run=True) == [])  # GCE lists a VM as stopping while it is deleted


@no_guests
def test_reap_takes_unused_firewalls_only_on_request(cloud):
    share_firewalls(cloud)
    plant_stopped(cloud)
    cloud.deletion_seconds = 0
    assert len(billed(cluster_class(cloud).reap())) == 2
    assert firewalls(cloud)
    cluster_class(cloud).reap(firewalls=True)
    assert firewalls(cloud) == []
    assert_nothing_left(cloud)


@no_guests
def test_reap_meets_a_deletion_that_fails(cloud):
    plant_stopped(cloud)
    refusal = cloud.inject("denied:delete:times=always")
    with pytest.raises(errors.LeakError, match="scheduler-0") as caught:
        cluster_class(cloud).reap()
    assert "close()" not in str(caught.value)

    refusal.times = 0
    if cloud.kind == "gce":
        cloud.failing_deletions, cloud.operation_seconds, cloud.deletion_seconds = 1, 0, 0
    else:
        cloud.inject("denied:delete")
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)


def test_a_new_cluster_reaps_only_what_its_own_records_show_as_ended(cloud, launch):
    with script(cloud, "Cluster(n_workers=1, wait_for_workers=False); print('up'); input()") as old:
        expect(old, "up")
        until(lambda: cloud.worker_vms)
    ours = cloud.vms
    for machine in ours:
        cloud.stop(machine)
    strangers = plant_stopped(cloud)
    with launch(cloud):
        until(lambda: not set(ours) & set(cloud.vms))
    assert cloud.vms == strangers


@no_guests
def test_reap_spares_a_colleagues_start(cloud, pass_time):
    reap, start = cluster_class(cloud).reap, start_with_extras(cloud)
    disk = add_disk(cloud, start.cluster.labels())
    made = sorted(cloud.other_left())
    assert reap(firewalls=True) == []
    assert sorted(cloud.other_left()) == made

    pass_time(reaper.ORPHAN_AGE)
    assert [each.id for each in reap()] == [disk]
    pass_time(reaper.PREPARED_AGE)
    reap()
    assert_nothing_left(cloud)


@no_guests
def test_reap_spares_the_firewall_of_a_start_whose_first_try_failed(cloud):
    start_with_extras(cloud).launch()
    cloud.stop(cloud.vms[0])
    made = firewalls(cloud)
    assert [each.group for each in cluster_class(cloud).reap()] == [SCHEDULER]
    assert firewalls(cloud) == made != []


@no_guests
def test_reap_takes_at_once_what_a_record_shows_as_over(cloud):
    start = start_with_extras(cloud)
    store.create(store.Record(start.cluster, "", {}, "", "", {}, ended="its start failed"))
    assert cluster_class(cloud).reap()
    assert_nothing_left(cloud)


@no_guests
def test_a_start_makes_again_the_shared_firewall_that_a_reap_took(cloud, monkeypatch):
    monkeypatch.setattr(firewall, "FRESH_SECONDS", 0)
    share_firewalls(cloud)
    Start(cloud)
    start = Start(cloud)
    made = sorted(firewalls(cloud))
    cluster_class(cloud).reap(firewalls=True)
    assert firewalls(cloud) == []
    assert start.launch()
    assert sorted(firewalls(cloud)) == made


@no_guests
def test_reap_spares_a_paused_cluster_only_while_it_can_resume(cloud, pass_time):
    reap, cloud.deletion_seconds = cluster_class(cloud).reap, 0
    scheduler, worker = plant_stopped(cloud)
    pass_time(86400)
    # A pause or a resume changes one label after another.
    for labelled in (scheduler, worker):
        scheduler.labels.pop(PAUSED_LABEL, None)
        labelled.labels[PAUSED_LABEL] = "true"
        assert reap() == []

    scheduler.labels.clear()  # which hides it, as a listing that lags does
    pass_time(0)
    assert reap() == []
    cloud.destroy(scheduler)
    pass_time(reaper.ORPHAN_AGE)
    assert [each.group for each in billed(reap())] == ["worker"]
    assert cloud.vms == []


@no_guests
def test_reap_passes_over_a_record_of_nested_brackets(cloud):
    plant_stopped(cloud)
    (store.state_folder("clusters") / "nested.json").write_text("[" * 200_000)
    assert len(billed(cluster_class(cloud).reap())) == 2
