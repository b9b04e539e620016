"""A cluster, its cloud and up to three processes, and the steps that a history is made of."""

import collections
import functools
import math
import random

from dask_vmprovider import store
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.controller import commands, events
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.model import (
    SCHEDULER,
    WORKER,
    ClusterIdentity,
    Group,
    Offering,
    Price,
    VMState,
)
from dask_vmprovider.placement import cost, offerings
from dask_vmprovider.session import attach, close, pausing
from dask_vmprovider.session.phase import Phase
from tests.simulation.checker import Checker
from tests.simulation.client import Client
from tests.simulation.cloud import Cloud
from tests.simulation.guests import Guests
from tests.simulation.kernel import Kernel

MOST_CLIENTS = 3
LIMITS = {"boot_timeout": 90, "no_client_timeout": 120, "idle_timeout": 300, "drain_timeout": 40}
OFFERING = Offering("zone", "medium", "x86_64", 1, 2**30)


@functools.cache
def _options(*settings):
    return EC2Options.from_arguments({**LIMITS, "close_timeout": 120, **dict(settings)})


class World:
    price = 3600
    """A dollar for each second of a VM."""

    def __init__(self, home, power_off_deletes=True, **settings):
        random.seed(0)  # for the jitter of retries
        self.options = _options(*settings.items())
        self.record = store.Record(ClusterIdentity("ours", "ours", "me"), "ec2", {}, "", "", {})
        self.kernel = Kernel()
        self.checker = Checker(self)
        self.cloud = Cloud(self.kernel, power_off_deletes)
        theirs = ClusterIdentity("theirs", "theirs", "them")
        self.neighbour = self.cloud.create("dask-theirs-worker-0", theirs.labels(WORKER))
        self.guests = Guests(self.kernel, self.cloud, self.options, home, self.checker)
        self.clients = []
        self.has_hub = False
        self.last_arrival = 0.0
        self._faults = collections.defaultdict(list)

    @property
    def machines(self):
        return self.cloud.machines[1:]

    @property
    def scheduler_vm(self):
        return self.machines[0]

    @property
    def workers(self):
        return [machine for machine in self.machines[1:] if machine.is_on]

    @property
    def controllers(self):
        return [c for c in self.clients if c.is_up and c.session.role is not Role.OBSERVER]

    def take_fault(self, kind):
        return self._faults[kind].pop() if self._faults[kind] else None

    def found(self):
        """What ``session.start`` does, with no image, environment or handshake."""
        client = self._new_client(Role.FOUNDER)
        session, control = client.session, client.control
        groups = Group(SCHEDULER, self.options.shape(SCHEDULER)), self.options.worker_group()
        session.move(Phase.STARTING)
        control.send(events.Found([self._spec(group) for group in groups], None))
        control.start(session.follow)
        assert self.kernel.run_until(lambda: self.guests.hub, 60)
        manifest = {"scheduler": {"name": self.scheduler_vm.name}, "limits": self.guests.limits}
        self.guests.hub.update_manifest(manifest)
        control.send(events.Connect(self.scheduler_vm.public_address))
        self.has_hub, client.disturbed_at = True, 0
        assert self.kernel.run_until(lambda: control.status().scheduler_joined, 60)
        session.move(Phase.RUNNING)

    def shut_down(self):
        for client in self.clients:
            client.computer.kill()

    # Steps. ``who`` and ``which`` pick among those that there are.

    def wait(self, seconds):
        self.kernel.run(seconds)

    def attach(self, role="ATTACHED"):
        here = [c for c in self.clients if not (c.computer.is_dead or c.control.ended)]
        if len(here) < MOST_CLIENTS:
            self._new_client(Role[role]).run(attach.attach)

    def scale(self, who, size, force=False, group=WORKER):
        self._submit(who, commands.Scale(group, size, force))

    def adapt(self, who, maximum):
        self._submit(who, commands.Adapt(WORKER, Policy(0, maximum, cool_down=20)))

    def release(self, who, which, replace):
        for machine in _pick(self.workers, which):
            self._submit(who, commands.Release([machine.name], replace))

    def pause(self, who):
        self._run(who, pausing.pause)

    def resume(self, who):
        self._run(who, pausing.resume)

    def detach(self, who):
        self._run(who, close.detach, False)

    def close(self, who):
        for client in _pick(self._idle(), who):
            self.checker.is_ending = True
            client.run(client.close)

    def sleep(self, who, seconds, stops_clock=True):
        for client in _pick([c for c in self.controllers if c.can_act], who):
            client.computer.suspend(seconds, stops_clock)
            client.disturbed_at = self.kernel.now + seconds

    def cut_off(self, who, seconds):
        for client in _pick(self.controllers, who):
            client.cut_off_until = self.kernel.now + seconds
            client.disturbed_at = max(client.disturbed_at, client.cut_off_until)

    def scale_unheard(self, size, seconds):
        """The leader gives a command just as it loses the hub, and another may take over."""
        for client in self.controllers:
            if client.can_act and client.control.status().leads and not client.control.ended:
                self.cut_off(self.controllers.index(client), seconds)
                client.control.submit(commands.Scale(WORKER, size))
                self.attach()

    def kill(self, who):
        for client in _pick(self.controllers, who):
            client.computer.kill()

    def fault(self, call, kind, times=1, skip=0):
        self._faults[call] += [kind] * times + [None] * skip

    def limit_capacity(self, room):
        self.cloud.room = math.inf if room is None else room

    def lag_listings(self, seconds):
        self.cloud.listing_lag = seconds

    def spoil_boots(self, fate, count):
        self.guests.next_fates += [fate] * count

    def preempt(self, which, notice):
        for machine in _pick(self.workers, which):
            self.checker.excuse(machine)
            agent = self.guests.agents[machine]
            agent.state = {**agent.state, "notice": "preempted"} if notice else agent.state
            self.kernel.later(notice, lambda m=machine: self.cloud.delete([m]))

    def restart_hub(self):
        machine = self.scheduler_vm
        if machine.is_on and not self.checker.is_ending:
            self.checker.seen["restart"] += 1
            self.cloud.set_state(machine, VMState.RUNNING)

    def lose_scheduler(self):
        self.checker.is_ending = True
        self.cloud.delete([self.scheduler_vm])

    def work(self, tasks, seconds):
        if self.guests.scheduler:
            self.guests.scheduler.waiting += [seconds] * tasks
            self.guests.scheduler.activity += 1

    def block_scheduler(self, seconds):
        if self.guests.scheduler:
            self.guests.scheduler.blocked_until = self.kernel.now + seconds

    # Endings.

    def heal(self):
        """End every fault, and wait until no request is on its way and no process is asleep."""
        self._faults.clear()
        self.cloud.room, self.cloud.listing_lag = math.inf, 0
        self.guests.next_fates.clear()
        for client in self.clients:
            client.cut_off_until = -1

        def is_calm():
            living = [client for client in self.clients if not client.computer.is_dead]
            is_quiet = self.last_arrival < self.kernel.now + 1
            return is_quiet and not any(c.computer.is_asleep or c.is_busy for c in living)

        self.checker.require(self.kernel.run_until(is_calm, 1500), "a call never returned")

    def converge(self):
        """Invariant 5, then 6."""
        self.heal()
        for _ in range(3):
            if not self._idle():
                self.shut_down()  # observers may have taken every place
                self.attach()
            elif any(client.control.status().paused for client in self.controllers):
                self.resume(0)
            elif self.kernel.run_until(self._has_converged, 40, step=4):
                break
            self.heal()
        has_converged = self.kernel.run_until(self._has_converged, 600, step=4)
        self.checker.require(has_converged, f"no agreement: {self._disagreement()}")
        self.checker.seen["converged"] += not self.checker.is_ending
        self.close(0)
        self.heal()
        self.abandon()

    def abandon(self):
        """With every client gone, invariant 7 must leave nothing on."""
        self.shut_down()
        self.work(0, 0)
        is_off = self.kernel.run_until(lambda: not self.guests.agents, 3000, step=30)
        self.checker.require(is_off, "VMs stay on for good")
        self.checker.require(self.neighbour.is_on, "another cluster's VM is gone")

    def _has_converged(self):
        is_lost = not (self.scheduler_vm.is_on or self.scheduler_vm.is_paused)
        return self.checker.is_ending or is_lost or not self._disagreement()

    def _disagreement(self):
        if unanswered := self.checker.unanswered():
            return f"no result for {unanswered}"
        if not (self.controllers and self.guests.scheduler):
            return "nobody controls the cluster"
        real = sorted(m.name for m in self.machines[1:] if m.state is not VMState.DELETING)
        holders = sum(
            bool(w.results or w.busy_until) for w in self.guests.scheduler.workers.values()
        )
        targets = set()
        for client in (client for client in self.clients if client.is_up):
            if not client.control.status().has_state:
                return f"{client.name} has yet to read the state"
            group = client.control.snapshot().groups[WORKER]
            working = sorted(claim.name for claim in group.working)
            targets.add(group.target)
            if working != real or working != sorted(self.guests.scheduler.workers):
                return f"{client.name} has {working} at work, and the cloud has {real}"
            if len(real) < group.target and not group.obstacle:
                return f"{len(real)} VMs of {group.target}, and no obstacle"
            if len(real) > max(group.target, holders):
                return f"{len(real)} VMs where {group.target} are wanted"
        if len(targets | {self.checker.target} - {None}) > 1:
            return f"the targets are {targets}, and the commands make it {self.checker.target}"
        return None

    def _spec(self, group):
        markets = offerings.rank([OFFERING], group.shape, None, roam=True)
        prices = {cost.price_key(each): Price(self.price, 0) for each in markets}
        return GroupSpec(group, [OFFERING], prices)

    def _new_client(self, role):
        self.clients.append(Client(self, f"client-{len(self.clients)}", role))
        return self.clients[-1]

    def _idle(self):
        return [client for client in self.controllers if client.can_act and not client.is_busy]

    def _run(self, who, call, *arguments):
        for client in _pick(self._idle(), who):
            client.run(call, *arguments)

    def _submit(self, who, command):
        for client in _pick([c for c in self.controllers if c.can_act], who):
            if not client.control.ended:
                client.control.submit(command)


def _pick(things, number):
    return [things[number % len(things)]] if things else []
