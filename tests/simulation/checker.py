"""The invariants, held against the truth of the simulated world and never a controller's belief."""

import collections
import math

from dask_vmprovider.agent.protocol import LEASE_SECONDS
from dask_vmprovider.controller import commands
from dask_vmprovider.model import WORKER, VMState
from dask_vmprovider.session.phase import Phase
from tests.simulation.guests import BOOT_SECONDS, TICK, Worker

SLACK = 4 * TICK + BOOT_SECONDS


class Checker:
    """A breach is noted and not raised, since the control loop would survive an exception."""

    def __init__(self, world):
        self.breaches = []
        self.leaks = []
        self.seen = collections.Counter()
        """What happened, to show that the histories reach what they are meant to test."""
        self.is_ending = False
        """By a user's order, a limit or the loss of the scheduler's VM."""
        self.target = None
        """What the commands that the hub holds as done add up to, where that is certain."""
        self._world = world
        self._commands = {}
        self._unresolved = {}
        self._polls_unresolved = collections.Counter()
        self._results = {}
        self._intents = set()
        self._accepted_at = {}
        self._excused = set()
        self._forcing = set()
        self._settling = set()
        self._absent_since = {}
        self._client_at = self._used_at = self._powered_at = self._waited_at = 0.0
        self._waits_from = self._spent = 0.0

    def require(self, condition, breach):
        if not condition:
            self.breaches.append(f"at {self._world.kernel.now:.1f} s: {breach}")

    # 1 and 8: nothing healthy is lost.

    def excuse(self, machine):
        self._excused.add(machine)

    def takes(self, machine, how):
        scheduler = self._world.guests.scheduler
        if self.is_ending:
            return
        self.require(not machine.is_scheduler, f"the scheduler's VM was {how}")
        is_paused = machine.is_paused and self._world.scheduler_vm.is_paused
        self.require(not is_paused or machine in self._excused, f"paused {machine.name} was {how}")
        if scheduler and machine.is_on and (worker := scheduler.workers.get(machine.name)):
            is_drained = machine.name in scheduler.leaving and worker == Worker()
            self.require(
                is_drained or machine in self._excused, f"{machine.name} was {how}, undrained"
            )

    def finds_ended(self, client, why):
        machine, cap = self._world.scheduler_vm, self._world.options.max_cost
        if "max_cost" in why.cause and not self.is_ending:
            # A controller goes on counting a VM that it has not yet found gone.
            self.is_ending = self._most_billed() >= cap
        is_lost = not (machine.is_on or machine.is_paused)
        self.require(self.is_ending or is_lost, f"{client.name} wrongly says: {why}")
        self.is_ending = True

    # 2 and 3: what reaches the cloud.

    def cloud_called(self, client, verb, arguments):
        """Returns what the cloud does when the request arrives."""
        world = self._world
        is_teardown = client.session.phase is Phase.CLOSING
        if verb in ("launch", "delete") and not is_teardown and world.has_hub:
            (subject,) = arguments
            keys = [subject.token] if verb == "launch" else [f"deletion/{v.id}" for v in subject]
            self.require(set(keys) <= self._intents, f"the hub never accepted {verb} {keys}")
            age = world.kernel.now - self._accepted_at.get(client, -math.inf)
            self.require(age <= LEASE_SECONDS, f"{client.name} calls {verb} with no lease")

        def arrive():
            for machine in world.cloud.find(arguments[0]) if verb == "delete" else ():
                self.takes(machine, f"deleted by {client.name}")
            before = len(world.cloud.machines)
            result = getattr(world.cloud, verb)(*arguments)
            for machine in world.cloud.machines[before:]:
                # A teardown may repeat a launch that was refused unseen, and deletes what it gets.
                if is_teardown and machine.is_belated:
                    self._settling.add(machine)
                else:
                    self._created(machine)
            return result

        return arrive

    def _created(self, machine):
        machines = [each for each in self._world.machines if each not in self._settling]
        cap = self._world.options.max_hourly_cost
        self.require(sum(m.name == machine.name for m in machines) == 1, f"two of {machine.name}")
        on = [m for m in machines if m.is_on and not m.is_belated]
        self.require(len(on) * self._world.price <= (cap or math.inf), "max_hourly_cost is passed")
        if self._forcing:
            self.excuse(machine)

    # 4: commands.

    def submitted(self, client, command_id, command):
        self._commands[command_id], self._unresolved[command_id] = command, client
        if isinstance(command, commands.Scale) and (command.force or command.size == 0):
            self._forcing.add(command_id)
            self._excused.update(self._world.machines)

    def resolved(self, command_id, error):
        command = self._commands[command_id]
        self.require(self._unresolved.pop(command_id, None), f"{command} has two results")
        self.seen["refusal" if error else "done"] += 1
        if error is None:
            result = self._results.get(command_id)
            self.require(result and not result["error"], f"{command} is done, but not at the hub")
            is_valid = getattr(command, "group", WORKER) == WORKER
            self.require(is_valid, f"{command} is done, though it cannot be")

    def hub_polled(self, client, poll, reply, sent):
        now = self._world.kernel.now
        if poll["is_client"]:
            self._client_at = now
        if not reply["accepted"]:
            if poll["term"] is not None and not (reply["ended"] or self.is_ending):
                self.seen["deposed leader"] += 1
                since = self._accepted_at.get(client, 0) - LEASE_SECONDS
                has_reason = max(client.disturbed_at, self._powered_at) >= since
                self.require(has_reason, f"{client.name} lost its lease, awake and connected")
            if reply["term"] is not None:
                self._accepted_at[client] = sent
            return
        # A slow cloud is no reason to miss the lease.
        last = self._accepted_at.get(client, sent)
        is_undisturbed = max(client.disturbed_at, self._powered_at) < last - 2 * LEASE_SECONDS
        if is_undisturbed and client.is_up:
            self.require(sent - last < LEASE_SECONDS, f"{client.name} let its lease run out")
            for key in (key for key, sender in self._unresolved.items() if sender is client):
                self._polls_unresolved[key] += 1
                self.require(self._polls_unresolved[key] < 5, f"{self._commands[key]} is forgotten")
        self._accepted_at[client] = sent
        for key, entry in poll["board"].items():
            kind, _, name = key.partition("/")
            if entry and kind == "claim" and entry["launch"]:
                self._intents.add(entry["launch"]["token"])
            elif entry and kind == "deletion":
                self._intents.add(key)
            elif entry and kind == "result":
                self._took_effect(name, entry)

    def _took_effect(self, command_id, result):
        command, earlier = self._commands[command_id], self._results.get(command_id)
        self.require(earlier in (None, result), f"{command} was carried out twice")
        self._results[command_id] = result
        self._forcing.discard(command_id)
        if earlier or result["error"]:
            return
        if isinstance(command, commands.Scale):
            self.target = command.size
        elif isinstance(command, commands.Adapt | commands.Release):
            self.target = None
        elif isinstance(command, commands.Pause | commands.Resume):
            self.seen[type(command).__name__.lower()] += 1
            self._powered_at = self._world.kernel.now

    def unanswered(self):
        return [self._commands[key] for key, client in self._unresolved.items() if client.is_up]

    # 6: closing.

    def closed(self, client):
        self.seen["close"] += 1
        # A listing cannot show what is too new for it, and a client cannot know of what another
        # has launched while the hub was out of its reach. Such a VM must end itself.
        now, was_cut_off = self._world.kernel.now, client.disturbed_at > 0
        for machine in self._world.machines:
            is_unknowable = machine.listed_from > now - 60 and (was_cut_off or machine.is_belated)
            is_gone = machine.state is VMState.DELETING
            self.require(is_gone or is_unknowable, f"{client.name} has left {machine.name}")

    # 7: the guards.

    def hub_ends(self, reason):
        world, now = self._world, self._world.kernel.now
        limits, scheduler = world.guests.limits, world.guests.scheduler
        is_working = scheduler and scheduler.is_running_tasks and now > scheduler.blocked_until
        if "idle_timeout" in reason:
            self.seen["idle_timeout"] += 1
            self.require(not is_working, "it ended for idleness while a task ran")
            self.require(now - self._waited_at > SLACK, "it ended for idleness while tasks waited")
            self.require(not scheduler or now >= scheduler.blocked_until, "no answer was idleness")
        elif "no_client_timeout" in reason:
            self.seen["no_client_timeout"] += 1
            self.require(not is_working, "it ended for want of a client while a task ran")
            since = now - limits["no_client"] + SLACK
            steady = [c for c in world.controllers if c.can_act and c.disturbed_at < since]
            self.require(not steady, "it ended for want of a client, with one awake")
        elif "max_cost" in reason:
            self.seen["max_cost"] += 1
        self.is_ending = True

    def tick(self):
        world, now = self._world, self._world.kernel.now
        guests, limits, scheduler = world.guests, world.guests.limits, world.guests.scheduler
        if not world.has_hub:
            return
        self._excuse_the_slow(now)
        self._powered_at = max(self._powered_at, world.scheduler_vm.since)
        if scheduler and (scheduler.is_running_tasks or now < scheduler.blocked_until):
            self._used_at = now
        if not (scheduler and scheduler.waiting and self._is_capacity_awaited(now)):
            self._waits_from = now
        elif now - self._waits_from > SLACK:
            self._waited_at = now
        grace = limits["boot"] + SLACK if self.seen["pause"] else SLACK
        since = max(self._client_at, self._used_at, self._powered_at)
        for machine, agent in guests.agents.items():
            limit = max(limits["no_client"], limits["orphan"]) + grace
            limit += 0 if machine.is_scheduler or agent.orders else guests.patience
            self.require(now - max(since, agent.started) <= limit, f"{machine.name} is unguarded")
        self._count_spending(now, grace)

    def _is_capacity_awaited(self, now):
        steady = [c for c in self._world.controllers if c.can_act and c.disturbed_at < now - 60]
        groups = [c.control.snapshot().groups[WORKER] for c in steady if c.control.status().leads]
        return any(
            g.target and not g.working and "capacity" in str(g.obstacle) and not g.blocked
            for g in groups
        ) and not any(c.control.status().paused for c in steady)

    def _count_spending(self, now, grace):
        world, cap = self._world, self._world.options.max_cost
        # The hub hears of a VM from the leader. One that it never admits ends itself.
        admitted = [m for m, agent in world.guests.agents.items() if m.is_scheduler or agent.orders]
        self._spent += len(admitted) * world.price * TICK / 3600
        if cap and world.guests.hub and not self.is_ending:
            # A restart forgets a few seconds, and a pause holds the limits off.
            excused = grace * (1 + self.seen["pause"] + self.seen["restart"] + self.seen["resume"])
            most = cap + len(world.machines) * world.price * excused / 3600
            self.require(self._spent <= most, f"${self._spent:.0f} is spent, past max_cost")

    def _most_billed(self):
        world = self._world
        return sum(world.kernel.now - m.created for m in world.machines) * world.price / 3600

    def _excuse_the_slow(self, now):
        scheduler = self._world.guests.scheduler
        for machine in self._world.guests.agents:
            if scheduler and machine.name in scheduler.workers:
                self._absent_since.pop(machine, None)
            elif not machine.is_scheduler:
                absent_for = now - self._absent_since.setdefault(machine, now)
                if absent_for > self._world.options.boot_timeout - SLACK:
                    self.excuse(machine)
