"""What runs on the simulated VMs: the real hub, beside models of the agents and of Dask."""

import json
from dataclasses import dataclass

from dask_vmprovider.agent.hub.jobs import Jobs
from dask_vmprovider.agent.hub.state import Hub
from dask_vmprovider.agent.hub.watchdog import orphan_limit
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.boot import bundle

TICK = 3
BOOT_SECONDS = 6


@dataclass
class Worker:
    busy_until: float = 0
    results: int = 0


class Scheduler:
    """Answers the hub as ``agent.runner.scheduler`` does."""

    ready, status = True, None

    def __init__(self, kernel):
        self.workers = {}
        self.waiting = []
        """Tasks, by how long they take."""
        self.blocked_until = 0
        self.activity = 0
        self._kernel = kernel
        self.leaving = []

    @property
    def is_running_tasks(self):
        return any(worker.busy_until for worker in self.workers.values())

    def tick(self):
        now = self._kernel.now
        for name, worker in self.workers.items() if now >= self.blocked_until else ():
            if 0 < worker.busy_until <= now:
                worker.busy_until, worker.results = 0, worker.results + 1
                self.activity += 1
            if self.waiting and not worker.busy_until and name not in self.leaving:
                worker.busy_until = now + self.waiting.pop()
                self.activity += 1

    def ask(self, operation, arguments, timeout):
        if self._kernel.now < self.blocked_until:
            raise TimeoutError
        if operation in ("report", "vm_is_going"):
            return {}
        self.leaving = arguments["leaving"]
        drains = {name: self._drain(name) for name in sorted(self.leaving)}
        tasks = len(self.waiting) + sum(bool(w.busy_until) for w in self.workers.values())
        demand = [{"resources": {}, "tasks": tasks, "seconds": 60 * tasks}] if tasks else []
        fixed = {"status": "running", "threads": 1, "bytes": 0, "memory_limit": 0}
        workers = {
            name: {"claim": name, "address": f"{name}:1", **fixed}
            | {"running": int(bool(worker.busy_until)), "results": worker.results}
            for name, worker in self.workers.items()
        }
        rest = {"activity": self.activity, "client_silence": None, "calls": 0}
        return {"workers": workers, "drains": drains, "demand": demand, **rest}

    def _drain(self, name):
        worker = self.workers.get(name)
        staying = [each for other, each in self.workers.items() if other not in self.leaving]
        if worker and worker.results and not staying:
            return "stuck"
        if worker and worker.busy_until:
            return "draining"
        if worker and self.workers.pop(name).results:
            staying[0].results += worker.results
        return "drained"


@dataclass
class Agent:
    """From one boot of a VM. It ends the VM for the reasons in ``agent.main``."""

    started: float
    last_contact: float
    state: dict
    orders: dict
    fate: str = ""
    """If it is not to work, it hangs, fails or powers off."""


class Guests:
    def __init__(self, kernel, cloud, options, home, checker):
        self.hub = None
        self.scheduler = None
        self.agents = {}
        self.next_fates = []
        self.limits = bundle.limits(options)
        self.patience = 2 * options.boot_timeout + 60
        self._kernel, self._cloud, self._home, self._checker = kernel, cloud, home, checker
        self._ending = False
        cloud.on_change = self._on_power
        kernel.later(TICK, self._tick)

    def call_hub(self, address, path, message):
        """Messages go through JSON, as on the network."""
        machine = next((m for m in self.agents if m.is_scheduler), None)
        if not (self.hub and machine and machine.public_address == address):
            raise ConnectionRefusedError
        calls = {
            "/poll": self.hub.poll,
            "/end": self.hub.end,
            "/manifest": self.hub.update_manifest,
            "/scheduler": self.hub.ask_scheduler,
        }
        return json.loads(json.dumps(calls[path](json.loads(message))))

    def _on_power(self, machine):
        self.agents.pop(machine, None)
        if machine.is_scheduler:
            self.hub = self.scheduler = None
        elif self.scheduler:
            self.scheduler.workers.pop(machine.name, None)
        if machine.is_on:
            now = self._kernel.now
            fate = self.next_fates.pop() if self.next_fates and not machine.is_scheduler else ""
            self.agents[machine] = Agent(now, now, {"stage": "installing"}, {}, fate)

    def _tick(self):
        self._kernel.later(TICK, self._tick)
        for machine, agent in list(self.agents.items()):
            if self._kernel.now - agent.started >= BOOT_SECONDS:
                (self._run_hub if machine.is_scheduler else self._run_worker)(machine, agent)
        self._checker.tick()

    def _run_hub(self, machine, agent):
        if self.hub is None:
            jobs, clock = Jobs(self._home, spawn=None), lambda: self._kernel.now
            self.hub, self._ending = Hub(self._home, lambda: self.scheduler, jobs, clock), False
        if not self.hub.manifest(None):
            return
        self.hub.report(None, {"name": None, "state": agent.state, "lines": []})
        if self._ending:
            self._cloud.power_off(machine)
        elif reason := self.hub.reason_to_end():
            self._checker.hub_ends(reason)
            self.hub.end(reason)
            self._ending = True
        elif self.scheduler is None:
            self.scheduler, agent.state = Scheduler(self._kernel), {"stage": "joined"}
        else:
            self.scheduler.tick()

    def _run_worker(self, machine, agent):
        now = self._kernel.now
        if agent.fate == "powers off":
            return self._cloud.power_off(machine)
        if agent.fate == "fails":
            failure = {"kind": "crash", "cause": "It crashed.", "remedy": "", "tail": []}
            agent.state = {**agent.state, "failure": failure}
        if not self._report(machine, agent):
            limit = orphan_limit(self.limits, agent.orders.get("paused"))
            if now - agent.last_contact > (limit if agent.orders else self.patience):
                self._cloud.power_off(machine)
        elif agent.orders["ended"] or agent.fate == "fails":
            self._cloud.power_off(machine)
        elif agent.state["stage"] == "starting" and self.scheduler and agent.fate != "hangs":
            self.scheduler.workers.setdefault(machine.name, Worker())
            agent.state = {**agent.state, "stage": "joined"}
        elif agent.orders["wanted"] and machine.name not in self.scheduler.workers:
            agent.state = {**agent.state, "stage": "starting"}
        return None

    def _report(self, machine, agent):
        if not (self.hub and self.hub.manifest(None)):
            return False
        message = {"name": None, "state": agent.state, "lines": []}
        try:
            agent.orders = self.hub.report(machine.private_address, message)
        except Refused:
            if not agent.orders:
                return False
            self._checker.takes(machine, "dismissed by the hub")
            agent.orders = {**agent.orders, "ended": "it was dismissed"}
        agent.last_contact = self._kernel.now
        return True
