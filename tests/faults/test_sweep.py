"""Each cloud call of a whole life cycle in turn is refused, loses its reply, or is interrupted."""

import collections
import contextlib
import threading

import pytest

from dask_vmprovider.errors import LeakError, PermissionDeniedError
from tests.faults.kit import OWN_FIREWALL, allow_own_firewall, ctrl_c, firewalls, plant
from tests.kit import until

pytestmark = allow_own_firewall

CALLS = {
    "ec2": {
        "start": "DescribeVpcs DescribeSubnets DescribeRouteTables DescribeInstanceTypes "
        "DescribeInstanceTypeOfferings DescribeImages DescribeSecurityGroups CreateSecurityGroup "
        "AuthorizeSecurityGroupIngress RunInstances DescribeInstances "
        "GetServiceQuota GetAccountPlanState",
        "up": "RunInstances",
        "down": "TerminateInstances",
        "close": "TerminateInstances DescribeInstances DescribeSpotInstanceRequests "
        "DescribeVolumes DescribeSecurityGroups DeleteSecurityGroup",
    },
    "gce": {
        "start": "batch.projects.get regions.get batch.machineTypes.get images.getFromFamily "
        "networks.get "
        "firewalls.list firewalls.insert firewalls.insert firewalls.insert globalOperations.wait "
        "instances.bulkInsert zoneOperations.wait instances.list instances.aggregatedList",
        "up": "instances.bulkInsert zoneOperations.wait instances.list",
        "down": "batch.instances.delete",
        "close": "batch.instances.delete instances.aggregatedList disks.aggregatedList "
        "tpu:projects.locations.nodes.list tpu:projects.locations.queuedResources.list "
        "firewalls.list "
        "instances.list firewalls.delete firewalls.delete firewalls.delete globalOperations.wait",
    },
    "azure": {
        "start": "skus.list compute.usages network.usages images.get images.get resourceGroups.get "
        "resourceGroups.put virtualNetworks.get virtualNetworks.put networkSecurityGroups.get "
        "applicationSecurityGroups.put networkSecurityGroups.put operations.get permissions.list "
        "roleDefinitions.get userAssignedIdentities.put roleAssignments.put deployments.get "
        "deployments.put deployments.operations virtualMachines.list virtualMachines.instanceView "
        "networkInterfaces.list publicIPAddresses.list",
        "up": "deployments.get deployments.put virtualMachines.list deployments.operations",
        "down": "virtualMachines.delete",
        "close": "virtualMachines.delete virtualMachines.delete virtualMachines.list "
        "resourceGroups.list resourceGroups.delete",
    },
}
"""By phase. Calls that poll are listed once, since how often they come is a matter of timing."""
SAMPLE = {
    "ec2-start-CreateSecurityGroup-0-interrupt",
    "ec2-close-TerminateInstances-0-denied",
    "gce-start-instances.bulkInsert-0-interrupt",
    "gce-start-firewalls.insert-1-denied",
    "gce-up-instances.bulkInsert-0-lose-reply",
    "azure-start-deployments.operations-0-denied",
}


def cases():
    for kind, phases in CALLS.items():
        for phase, calls in phases.items():
            for operation, times in collections.Counter(calls.split()).items():
                for nth in range(times):
                    for fault in ("denied", "lose-reply", "interrupt"):
                        case = kind, phase, operation, nth, fault
                        name = "-".join(map(str, case))
                        marks = () if name in SAMPLE else pytest.mark.slow
                        yield pytest.param(*case, id=name, marks=marks)


class Life:
    """Start, scale up, scale down and close, next to another cluster."""

    def __init__(self, cloud, launch):
        self.cloud, self._launch = cloud, launch
        self._neighbours, self._firewalls = plant(cloud), firewalls(cloud)
        self._theirs = list(cloud.other_left())
        cloud.deletion_seconds = 0
        self.cluster = self.phase = None

    def live(self):
        self.phase = "start"
        cluster = self.cluster = self._launch(self.cloud, boot_timeout=120, **OWN_FIREWALL)
        self.phase = "up"
        cluster.scale(2)
        until(lambda: cluster.errors or all(vm.internal_ip for vm in cluster.workers.values()))
        self.phase = "down"
        cluster.scale(1)
        until(lambda: cluster.errors or len(self.cloud.vms) == len(self._neighbours) + 2)
        self.phase = "close"
        cluster.close()

    def check_what_is_left(self):
        assert len(self.cloud.machines) <= len(self._neighbours) + 3, "a VM was doubled"
        assert self.cloud.vms == self._neighbours
        assert {machine.state for machine in self._neighbours} == {"running"}
        assert firewalls(self.cloud) == self._firewalls
        assert list(self.cloud.other_left()) == self._theirs


def test_the_sweep_knows_every_call(cloud, launch):
    life, seen = Life(cloud, launch), set()
    cloud.before_call = lambda call: seen.add(call.operation)
    life.live()
    life.check_what_is_left()
    known = {call for calls in CALLS[cloud.kind].values() for call in calls.split()}
    assert seen - {"batch.zoneOperations.get"} == known


@pytest.mark.parametrize(("kind", "phase", "operation", "nth", "fault"), list(cases()))
def test_a_fault_at_each_call(start_cloud, launch, kind, phase, operation, nth, fault):
    life = Life(start_cloud(kind, guests="scheduler"), launch)
    met, lock = [], threading.Lock()

    def strike(call):
        with lock:
            if (life.phase, call.operation) == (phase, operation):
                met.append(call)
                if len(met) == nth + 1 and fault == "interrupt":
                    press()
                elif len(met) == nth + 1:
                    life.cloud.inject(f"{fault}:any").on = operation

    outcome = {
        "denied": contextlib.suppress(PermissionDeniedError, LeakError),
        "lose-reply": contextlib.nullcontext(),
        "interrupt": pytest.raises(KeyboardInterrupt),
    }
    with outcome[fault], ctrl_c() as press:
        life.cloud.before_call = strike
        life.live()
    assert len(met) > nth, "the call was never made"
    assert all(each.fired for each in life.cloud.faults)
    # A refusal that comes once must not make close() fail, and a failed start cleans up by itself.
    if life.cluster and fault == "interrupt" and phase != "close":
        life.cluster.close()
    life.check_what_is_left()
