"""What the fault tests share."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from unittest import mock

import pytest

from dask_vmprovider.model import SCHEDULER, WORKER, ClusterIdentity, Group, LaunchRequest
from tests.clouds.azure import wire
from tests.kit import ZONE_OPTION, ZONES, cluster_class, run_client

no_guests = pytest.mark.parametrize("guests", ["none"], ids=["records"])
real_workers = pytest.mark.parametrize("guests", ["process"], ids=["workers"])

OWN_FIREWALL = {"security": False}
"""Gives a cluster firewall rules of its own, which must go with it."""
allow_own_firewall = pytest.mark.filterwarnings("ignore:With security=False")


def pick(cloud, *, ec2, gce, azure):
    return {"ec2": ec2, "gce": gce, "azure": azure}[cloud.kind]


def zones(cloud):
    return list(ZONES[cloud.kind])


def placed(cloud, zone):
    return {ZONE_OPTION[cloud.kind]: zone}


def plant(cloud, zone=None):
    """The scheduler and the worker of somebody else's cluster, as records that run nothing."""
    kind, cluster, before = cluster_class(cloud), ClusterIdentity.new(), len(cloud.machines)
    options = kind.options_class.load(placed(cloud, zone) if zone else {})
    # What it caches must not spare the cluster under test a call.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, DASK_VM_HOME=home):
        provider = kind.provider_class(options)
        for name in (SCHEDULER, WORKER):
            group = Group(name, options.shape(name))
            where = provider.offerings(group.shape)[0]
            provider.prepare(cluster, [where])
            token = str(uuid.uuid4())
            provider.launch(LaunchRequest(cluster, group, 0, 1, where, "#cloud-config\n", token))
    return cloud.machines[before:]


def add_disk(cloud, labels):
    if cloud.kind == "ec2":
        return cloud.add_volume(labels).id
    name = f"disk-{uuid.uuid4().hex[:8]}"
    if cloud.kind == "azure":
        created = {"timeCreated": wire.timestamp(time.time())}
        return cloud.add(wire.DISKS, name, tags=labels, properties=created)["id"]
    cloud.instances.add_disk(name, zones(cloud)[1], labels)
    return name


def disks(cloud):
    if cloud.kind == "azure":
        return " ".join(each["id"] for each in cloud.resources.of_kind(wire.DISKS))
    return " ".join(cloud.volumes if cloud.kind == "ec2" else cloud.instances.disks)


def firewalls(cloud):
    """The names of those that clusters made."""
    if cloud.kind == "ec2":
        names = [group.name for group in cloud.network.groups.values()]
    elif cloud.kind == "azure":
        names = [each["name"] for each in cloud.resources.kept(wire.SECURITY_GROUPS)]
    else:
        names = [rule["name"] for rule in cloud.networks.rules.values()]
    return [name for name in names if name.startswith("dask-vm-")]


def share_firewalls(cloud):
    """On Azure, clusters share their rules only in a resource group that the user names."""
    if cloud.kind == "azure":
        cloud.add_group("team")
        os.environ["DASK_VMPROVIDER__AZURE__RESOURCE_GROUP"] = "team"


def running(cloud):
    return [machine for machine in cloud.vms if machine.state == "running"]


@contextlib.contextmanager
def script(cloud, body):
    """A user's script, which is not left behind if the test fails."""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with run_client(cloud, body, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def expect(process, word):
    line = process.stdout.readline().strip()
    assert line == word, line or process.stderr.read()


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()


@contextlib.contextmanager
def ctrl_c():
    """Yields a function that presses Ctrl-C, from any thread, and does nothing afterwards."""
    lock, is_open = threading.Lock(), True

    def press():
        with lock:
            if is_open:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A background job inherits a handler that ignores it.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield press
    finally:
        with lock:
            is_open = False
        signal.signal(signal.SIGINT, previous)
