"""A provider with a prepared cluster, on the test cloud."""

import uuid

from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.azure.provider import AzureProvider
from dask_vmprovider.model import SCHEDULER, WORKER, ClusterIdentity, Group, LaunchRequest
from dask_vmprovider.placement import offerings, picking


class Start:
    def __init__(self, **options):
        self.options = AzureOptions.load(options).for_start()
        self.provider, self.cluster = AzureProvider(self.options), ClusterIdentity.new()
        self._numbers = {SCHEDULER: 0, WORKER: 0}

    def request(self, count=1, role=WORKER):
        shape = self.options.shape(role)
        best = offerings.rank(picking.offerings_for(self.provider, shape, {}), shape, None, True)[0]
        self.provider.prepare(self.cluster, [best])
        first, self._numbers[role] = self._numbers[role], self._numbers[role] + count
        data, token = "#cloud-config\n", str(uuid.uuid4())
        return LaunchRequest(self.cluster, Group(role, shape), first, count, best, data, token)

    def launch(self, count=1, role=WORKER):
        return self.provider.launch(self.request(count, role))


def sent(machine):
    """The properties that the VM was created with."""
    return machine.record.body["properties"]
