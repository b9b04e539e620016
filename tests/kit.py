"""What cluster tests share."""

import subprocess
import sys
import textwrap
import time

import dask_vmprovider

CLASSES = {
    "ec2": "EC2Cluster",
    "gce": "GCPCluster",
    "azure": "AzureVMCluster",
    "local": "LocalVMCluster",
}
CHEAP = {
    "bootstrap": False,
    "worker_class": "distributed.Worker",
    "scheduler_options": {"dashboard": False},
    "progress": "none",
}
"""The image's own Python, no nanny and no dashboard: a third of the usual processor time."""

MACHINE_OPTION = {"ec2": "instance_type", "gce": "machine_type", "azure": "vm_size"}
ZONE_OPTION = {"ec2": "availability_zone", "gce": "zone", "azure": "zone"}
ZONES = {
    "ec2": ("us-east-2a", "us-east-2b"),
    "gce": ("us-central1-a", "us-central1-b"),
    "azure": ("eastus-1", "eastus-2"),
}
USUAL_TYPE = {"ec2": "m6i.xlarge", "gce": "e2-standard-4", "azure": "Standard_D4s_v5"}
LARGE_TYPE = {"ec2": "m6i.2xlarge", "gce": "e2-standard-8", "azure": "Standard_D8s_v5"}


def kind_of(cloud):
    return getattr(cloud, "kind", cloud)


def cluster_class(cloud):
    """For a test cloud, or for "local"."""
    return getattr(dask_vmprovider, CLASSES[kind_of(cloud)])


def reachable_network(cloud):
    """Options for a network that the client is in. Azure has no default one."""
    return {"vnet": cloud.add_network()} if cloud.kind == "azure" else {}


def until(condition, seconds=90):
    """Wait for a condition to hold, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


def run_client(cloud, body, **popen):
    """Run a user's script in a process of its own. It has ``Cluster``, with cheap defaults."""
    prologue = (
        "import functools, sys, time\n"
        f"from dask_vmprovider import {CLASSES[kind_of(cloud)]} as Class\n"
        f"Cluster = functools.partial(Class, **{CHEAP!r})\n"
    )
    command = [sys.executable, "-u", "-c", prologue + textwrap.dedent(body)]
    return subprocess.Popen(command, **{"stdout": subprocess.PIPE, "text": True, **popen})


def machine_of(cloud, vm):
    """The test cloud's record of one of ``cluster.workers``, or of ``cluster.scheduler``."""
    return next(m for m in cloud.machines if m.private_address == vm.internal_ip)


def assert_nothing_left(cloud):
    assert cloud.vms == []
    assert list(cloud.other_left()) == []
