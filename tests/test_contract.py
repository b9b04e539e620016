"""What every provider must do. ``pytest -m live`` runs the same against a real account."""

import contextlib
import dataclasses
import os
import shlex
import time
import uuid

import pytest

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.errors import MachineTypeError
from dask_vmprovider.model import (
    CLUSTER_LABEL,
    WORKER,
    ClusterIdentity,
    LaunchRequest,
    Shape,
    VMState,
)
from dask_vmprovider.session import groups, teardown
from dask_vmprovider.transport import tls
from tests import fourth_cloud, kit

LIVE_LIFETIME = 900
LIVE_MOST_VMS = 3
LIVE_CAP = float(os.environ.get("DASK_VM_LIVE_MAX_COST", "0.25"))
"""USD that one live test may cost, if all its VMs should run for their whole lifetime."""


class Subject:
    """A provider, and one cluster to try it with."""

    def __init__(self, cluster_class, is_live):
        self.cluster_class = cluster_class
        self.is_live = is_live
        self.options = cluster_class.options_class.load({"n_workers": LIVE_MOST_VMS})
        self.provider = self.fresh_provider()
        self.clusters = []
        self.launched = []

    def fresh_provider(self):
        return self.cluster_class.provider_class(self.options)

    def request(self, count, first=0, cluster=None):
        group = self.options.worker_group()
        offering = self.provider.offerings(group.shape)[0]
        if cluster is None:
            cluster = ClusterIdentity.new("Contract Suite")
            self.clusters.append(cluster)
            self.provider.prepare(cluster, [offering])
        # A stub that finds no hub at its own loopback, and so just waits.
        boot = Boot(tls.boot_keys(cluster.id, LIVE_LIFETIME), 1, 2, LIVE_LIFETIME / 3)
        user_data = boot.user_data("127.0.0.1", LIVE_LIFETIME)
        token = str(uuid.uuid4())
        return LaunchRequest(
            cluster, group, first, count, offering, user_data, token, LIVE_LIFETIME
        )

    def launch(self, request):
        launched = self.provider.launch(request)
        self.launched += launched.vms
        assert launched.shortfall is None
        return launched.vms

    def listed(self, cluster, count, provider=None):
        """The cluster's VMs that are not on their way out, once there are ``count``."""
        deadline = time.monotonic() + 120
        while True:
            vms = (provider or self.provider).list_vms(cluster.id)
            vms = [vm for vm in vms if vm.state is not VMState.DELETING]
            if len(vms) == count and all(vm.private_address for vm in vms):
                return vms
            assert time.monotonic() < deadline, vms
            time.sleep(2 if self.is_live else 0.1)


@pytest.fixture(
    params=[
        "ec2",
        "gce",
        "azure",
        "local",
        "fourth",
        pytest.param("live-ec2", marks=pytest.mark.live),
        pytest.param("live-gce", marks=pytest.mark.live),
        pytest.param("live-azure", marks=pytest.mark.live),
    ]
)
def subject(request, start_cloud):
    kind = request.param.removeprefix("live-")
    is_live = kind != request.param
    if kind in kit.ZONES and not is_live:
        start_cloud(kind, guests="none").listing_lag = 0.3
    subject = Subject(fourth_cloud.load() if kind == "fourth" else kit.cluster_class(kind), is_live)
    if is_live:
        hourly = groups.plan(subject.options, subject.provider).hourly
        assert hourly is not None, "the price is unknown: set the option `prices`"
        assert hourly * LIVE_LIFETIME / 3600 <= LIVE_CAP, "raise DASK_VM_LIVE_MAX_COST"
    yield subject
    with contextlib.ExitStack() as sweeps:
        for cluster in subject.clusters:
            known = [vm for vm in subject.launched if vm.cluster_id == cluster.id]
            sweeps.callback(teardown.sweep, subject.provider, cluster.id, known, Deadline(300))
    for cluster in subject.clusters:
        assert subject.listed(cluster, 0) == []


def test_offerings_describe_real_machines_and_unknown_ones_are_refused(subject):
    shape = subject.options.shape(WORKER)
    offerings = subject.provider.offerings(shape)

    assert subject.provider.site().description
    assert {offering.machine_type for offering in offerings} == set(shape.machine_types)
    assert all(o.cpus >= 1 and o.memory >= 2**29 and not o.spot for o in offerings)
    with pytest.raises(MachineTypeError, match="z9"):
        subject.provider.offerings(Shape(("z9-none-1", "z9.none")))


def test_vms_are_named_and_labelled_from_birth(subject):
    request = subject.request(2, first=5)
    vms = subject.launch(request)

    assert sorted(vm.name for vm in vms) == request.names
    listed = subject.listed(request.cluster, 2, subject.fresh_provider())
    assert {(vm.id, vm.name) for vm in listed} == {(vm.id, vm.name) for vm in vms}
    for vm in listed:
        assert vm.labels.items() >= request.labels.items()
        assert (vm.zone, vm.machine_type) == (request.offering.zone, request.offering.machine_type)
        assert vm.alive
        assert abs(vm.created - time.time()) < 600


def test_a_repeated_launch_creates_nothing_new(subject):
    request = subject.request(2)
    first = subject.launch(request)
    again = subject.launch(dataclasses.replace(request))

    assert {vm.id for vm in again} == {vm.id for vm in first}
    assert len(subject.listed(request.cluster, 2)) == 2


def test_deleting_is_repeatable_and_spares_the_neighbour(subject):
    ours, theirs = subject.request(2), subject.request(1)
    subject.launch(theirs)
    vms = subject.launch(ours)

    subject.provider.delete(vms[:1])
    subject.provider.delete(vms)

    assert subject.listed(ours.cluster, 0) == []
    assert [each for each in subject.provider.leftovers(ours.cluster.id) if not each.prepared] == []
    (neighbour,) = subject.listed(theirs.cluster, 1)
    everything = subject.provider.list_vms(None)
    assert neighbour.id in {vm.id for vm in everything}
    assert all(CLUSTER_LABEL in vm.labels for vm in everything)


def test_a_person_is_told_how_to_remove_a_vm_and_its_console_never_raises(subject):
    (vm,) = subject.launch(subject.request(1))
    command = subject.provider.removal_command([vm])
    assert any(vm.id in word or vm.name in word for word in shlex.split(command))

    subject.provider.delete([vm])
    assert isinstance(subject.provider.console(vm), str)


def test_a_cluster_computes_and_leaves_nothing(subject, request):
    if subject.is_live:
        options = {"max_cost": LIVE_CAP, "max_lifetime": LIVE_LIFETIME}
    else:
        options = kit.CHEAP
        if request.node.callspec.id in kit.ZONES:
            request.getfixturevalue("start_cloud")(request.node.callspec.id)
    with subject.cluster_class(n_workers=1, **options) as cluster, cluster.get_client() as client:
        assert client.submit(pow, 2, 10).result() == 1024
        cluster_id = cluster.scheduler.vm.cluster_id

    left = subject.fresh_provider().list_vms(cluster_id)
    assert [vm for vm in left if vm.alive] == []
