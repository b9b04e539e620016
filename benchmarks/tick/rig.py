"""A real controller and a real hub over TLS. The cloud and Dask's scheduler are tables in memory.

A test cloud would spend more on describing 10,000 VMs than the controller does on its tick, and no
small computer runs 10,000 Dask workers.
"""

import itertools
import json
import time
import uuid

from dask_vmprovider._support.clock import Clock
from dask_vmprovider.agent.hub.jobs import Jobs
from dask_vmprovider.agent.hub.server import serve
from dask_vmprovider.agent.hub.state import Hub
from dask_vmprovider.agent.ports import free_port
from dask_vmprovider.agent.wire import tls_context
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller import events
from dask_vmprovider.controller.calls import Caller
from dask_vmprovider.controller.core import Controller, Role
from dask_vmprovider.controller.loop import ControlLoop
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.model import SCHEDULER, VM, ClusterIdentity, Offering, VMState, vm_name
from dask_vmprovider.provider import Launched
from dask_vmprovider.transport import tls
from dask_vmprovider.transport.dialers import Dialer
from dask_vmprovider.transport.hub_client import HubClient
from tests import kit


def new_token():
    return str(uuid.uuid4())


class MemoryCloud:
    def __init__(self):
        self.vms = {}
        self._numbers = itertools.count(1)

    def prepare(self, cluster, offerings):
        pass

    def launch(self, request):
        for name in request.names:
            # Nothing is ever sent to these addresses.
            address = "127.1.{}.{}".format(*divmod(next(self._numbers), 256))
            place = request.offering.zone, request.offering.machine_type
            facts = *place, VMState.RUNNING, time.time(), False, address, address
            self.vms[name] = VM(f"id-{name}", name, request.labels, *facts)
        return Launched([self.vms[name] for name in request.names])

    def list_vms(self, cluster_id):
        return list(self.vms.values())


class MemoryScheduler:
    ready, status = True, None

    def __init__(self):
        self.workers = {}

    def join(self, vm):
        load = {"threads": 4, "running": 4, "results": 100, "bytes": 10**9, "memory_limit": 10**10}
        where = {"claim": vm.name, "address": f"tls://{vm.private_address}:40000"}
        self.workers[vm.name] = {**where, "status": "running", **load}

    def ask(self, operation, arguments, timeout):
        rest = {"drains": {}, "demand": [], "activity": 0, "calls": 0, "client_silence": 0}
        # The real answer comes through a pipe.
        return json.loads(json.dumps({"workers": self.workers, **rest}))


class PatientClient(HubClient):
    """Only processor time is measured, so a busy computer need not end a poll early."""

    def call(self, path, message=None, timeout=None):
        return super().call(path, message, timeout=300)


class OneThread(Clock):
    """The cloud's calls run within the tick that asks for them, and so count toward it."""

    def start_thread(self, call, name=None):
        call()


class Rig:
    def __init__(self, claims, home):
        options = EC2Options.load({"n_workers": claims, "boot_timeout": "1 hour"})
        self._cloud, self._scheduler = MemoryCloud(), MemoryScheduler()
        self._stages = {}
        cluster, clock = ClusterIdentity.new(), OneThread()
        keys = tls.boot_keys(cluster.id, None)
        self._hub = Hub(home, lambda: self._scheduler, Jobs(home, spawn=None))
        self._hub.update_manifest({"scheduler": {"name": vm_name(cluster.id, SCHEDULER, 0)}})
        port = free_port()
        context = tls_context(keys.ca(SCHEDULER), keys.identity(SCHEDULER), server=True)
        serve(self._hub, "127.0.0.1", port, context)
        boot = Boot(keys, port, options.inner_scheduler_port, options.boot_timeout)
        self.control = ControlLoop(
            Controller(cluster, options, Role.FOUNDER, new_token, clock.now()),
            Caller(cluster, self._cloud, boot),
            lambda address: PatientClient(address, port, keys, Dialer()),
            new_token,
            clock,
        )
        offerings = [Offering("zone-a", "medium", "x86_64", 4, 16 << 30)]
        groups = self.control.snapshot().groups.values()
        self.control.send(events.Found([GroupSpec(g.spec.group, offerings) for g in groups], None))
        self.control.send(events.Connect("127.0.0.1"))
        kit.until(lambda: self.tick() and len(self._cloud.vms) > claims, 300)
        self._hub.report(None, {"name": None, "state": {"stage": "joined"}, "lines": []})
        self.vms = [vm for vm in self._cloud.vms.values() if vm.group != SCHEDULER]
        self.settle()

    def tick(self, listing=False):
        """The processor seconds of the controller, and of the hub's thread that answers it."""
        self._send_reports()
        whole, own = time.process_time(), time.thread_time()
        self.control.send(events.Refresh(listing))
        self.control.send(events.Tick())
        own, whole = time.thread_time() - own, time.process_time() - whole
        now = self.control.snapshot()
        if now.errors or now.status.last_answered != now.status.polls_sent:
            raise RuntimeError(f"The tick did not run in full: {now.errors}")
        return own, whole - own

    def settle(self):
        """A listing counts from the next tick on, and takes another to reach the hub."""
        self.tick(listing=True)
        self.tick()
        self.tick()

    def advance(self, vms, stage):
        for vm in vms:
            self._stages[vm.name] = stage
            if stage == "joined":
                self._scheduler.join(vm)

    def _send_reports(self):
        """Agents repeat themselves, or the hub would list them as silent."""
        for name, stage in self._stages.items():
            message = {"name": name, "state": {"stage": stage}, "lines": []}
            self._hub.report(self._cloud.vms[name].private_address, message)
