"""A cloud in memory. It lists late, fills launches partly, and allows two VMs of one name."""

import itertools
import math
from dataclasses import dataclass

from dask_vmprovider.errors import CapacityError
from dask_vmprovider.model import CLUSTER_LABEL, GROUP_LABEL, PAUSED_LABEL, SCHEDULER, VM, VMState
from dask_vmprovider.provider import Launched
from tests.simulation.kernel import EPOCH

LISTED_AFTER_DELETION = 10


@dataclass(eq=False)
class Machine:
    id: str
    name: str
    labels: dict
    spot: bool
    created: float
    listed_from: float
    private_address: str
    public_address: str
    is_belated: bool = False
    """Made by a request that arrived after the same launch had been refused."""
    state: VMState = VMState.RUNNING
    since: float = 0.0
    """When it came into its state."""

    @property
    def is_on(self):
        return self.state is VMState.RUNNING

    @property
    def is_scheduler(self):
        return self.labels[GROUP_LABEL] == SCHEDULER

    @property
    def is_paused(self):
        return self.state is VMState.STOPPED and PAUSED_LABEL in self.labels

    def describe(self):
        addresses = self.private_address, self.public_address if self.is_on else None
        facts = "zone", "medium", self.state, EPOCH + self.created, self.spot, *addresses
        return VM(self.id, self.name, dict(self.labels), *facts)


class Cloud:
    def __init__(self, kernel, power_off_deletes):
        self.machines = []
        self.room = math.inf
        """For more workers."""
        self.listing_lag = 0
        self.on_change = lambda machine: None
        self._kernel = kernel
        self._power_off_deletes = power_off_deletes
        self._launches = {}
        self._refused = set()
        self._numbers = itertools.count()

    def create(self, name, labels, spot=False, is_belated=False):
        now, number = self._kernel.now, next(self._numbers)
        addresses = f"private-{number}", f"public-{number}"
        times = now, now + self.listing_lag
        machine = Machine(f"id-{number}", name, dict(labels), spot, *times, *addresses, is_belated)
        self.machines.append(machine)
        self.set_state(machine, VMState.RUNNING)
        return machine

    def set_state(self, machine, state):
        machine.state, machine.since = state, self._kernel.now
        self.on_change(machine)

    def power_off(self, machine):
        self.set_state(machine, VMState.DELETING if self._power_off_deletes else VMState.STOPPED)

    def find(self, vms):
        ids = {vm.id for vm in vms}
        return [m for m in self.machines if m.id in ids and m.state is not VMState.DELETING]

    # The provider's calls.

    def launch(self, request):
        made, is_worker = self._launches.get(request.token), request.group.name != SCHEDULER
        if made is None:
            count = min(request.count, self.room) if is_worker else 1
            if not count:
                self._refused.add(request.token)
                raise CapacityError("There is no capacity.")
            self.room -= count * is_worker
            traits = request.offering.spot, request.token in self._refused
            made = [self.create(name, request.labels, *traits) for name in request.names[:count]]
            self._launches[request.token] = made
        return Launched([machine.describe() for machine in made])

    def list_vms(self, cluster_id):
        now = self._kernel.now
        return [
            m.describe()
            for m in self.machines
            if m.labels[CLUSTER_LABEL] == cluster_id and m.listed_from <= now
            if m.state is not VMState.DELETING or now - m.since < LISTED_AFTER_DELETION
        ]

    def delete(self, vms):
        for machine in self.find(vms):
            self.set_state(machine, VMState.DELETING)

    def stop(self, vms):
        for machine in self.find(vms):
            if machine.is_on:
                self.set_state(machine, VMState.STOPPED)

    def start(self, vms):
        for machine in self.find(vms):
            if not machine.is_on:
                machine.public_address = f"public-{next(self._numbers)}"
                self.set_state(machine, VMState.RUNNING)

    def relabel(self, vms, labels):
        for machine in self.find(vms):
            machine.labels = {k: v for k, v in (machine.labels | labels).items() if v is not None}
