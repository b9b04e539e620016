import itertools
import os
import time
import uuid
from dataclasses import replace

import pytest

from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.provider import GCPProvider
from dask_vmprovider.model import WORKER, ClusterIdentity, Group, LaunchRequest
from tests.clouds.web import Server


class Driver:
    """A provider and one cluster, driven as a controller would."""

    def __init__(self, **options):
        self.options = GCPOptions.load(options)
        self.provider = GCPProvider(self.options)
        self.cluster = ClusterIdentity.new()
        self.user_data = "#cloud-config\n"
        self._numbers = itertools.count(0, 10_000)

    def prepare(self, group=WORKER):
        shape = self.options.shape(group)
        if shape.machine_types:
            offerings = self.provider.offerings(shape)
        else:
            offerings = [each for each in self.provider.catalogue(shape) if each.gpus >= shape.gpus]
        self.provider.prepare(self.cluster, offerings)
        return offerings

    def request(self, count=1, group=WORKER, spot=False, choice=0, **fields):
        return LaunchRequest(
            self.cluster,
            Group(group, self.options.shape(group)),
            next(self._numbers),
            count,
            replace(self.prepare(group)[choice], spot=spot),
            self.user_data,
            str(uuid.uuid4()),
            **fields,
        )

    def launch(self, *args, **kwargs):
        return self.provider.launch(self.request(*args, **kwargs)).vms

    def list(self):
        return self.provider.list_vms(self.cluster.id)

    def states(self):
        return [vm.state for vm in self.list()]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def gce(start_cloud):
    cloud = start_cloud("gce", guests="none")
    cloud.operation_seconds = 0.01
    return cloud


@pytest.fixture
def enter(gce):
    """Gives this process a machine's metadata service."""
    servers = []

    def enter(machine):
        servers.append(Server(lambda request: gce.metadata(machine, request)))
        os.environ.update(gce.guest_environ(servers[-1].address))

    yield enter
    for server in servers:
        server.close()
