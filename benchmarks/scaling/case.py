"""One library, one cloud and one size, from the constructor to the end of teardown."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.processes import peak_megabytes
from benchmarks.scaling.client import PULSE
from benchmarks.scaling.libraries import LIBRARIES
from tests.clouds import make_cloud

ROOT = Path(__file__).resolve().parents[2]
_IMPORT_SECONDS = 120


@dataclass(frozen=True)
class Case:
    library: str
    cloud: str
    workers: int
    latency: float = 0.1
    boot_seconds: float = 45
    start_deadline: float = 240
    close_deadline: float = 120

    @property
    def floor(self):
        """Two launches and one boot."""
        return 2 * self.latency + self.boot_seconds


@dataclass(frozen=True)
class Phase:
    """The start or the teardown, as the cloud saw it."""

    requests: collections.Counter
    """HTTP requests, by operation."""
    batched: int
    """Calls inside batch requests."""
    refused: int
    vms: int
    """Those that were running at its end."""
    seconds: float | None
    """Until the last VM had booted, or its deletion was accepted. None if that never was."""
    returned: float | None
    """Until the library's own call returned."""
    error: str | None


@dataclass(frozen=True)
class Result:
    case: Case
    start: Phase
    teardown: Phase
    megabytes: float
    processor_seconds: float
    stall: float
    busy_stall: float
    constructor_stall: float
    own_stall: float


def run(case):
    """Call it with the environment isolated."""
    settings = {"latency": case.latency, "boot_seconds": case.boot_seconds, "rate_limits": True}
    with contextlib.ExitStack() as stack:
        cloud = stack.enter_context(make_cloud(case.cloud, guests="scheduler", **settings))
        # A client that is killed at its deadline resets hundreds of connections.
        cloud.server.handle_error = lambda request, address: None
        return _Run(case, cloud, stack).measure()


class _Run:
    def __init__(self, case, cloud, stack):
        self.case = case
        self.cloud = cloud
        self.notes = {}
        self._stack = stack
        self._library = LIBRARIES[case.library]
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._log = stack.enter_context((self._folder / "log").open("w"))
        self._notes = stack.enter_context((self._folder / "notes").open("w+"))
        self._scheduler = None
        module, name, options = self._library.cluster(case.cloud, cloud)
        options = json.dumps(options | {"n_workers": case.workers})
        program = [self._library.python, "-m", "benchmarks.scaling.client"]
        self.client = self._spawn([*program, module, name, options, self._notes.name])

    def measure(self):
        if not self._wait(lambda: "began" in self.notes, _IMPORT_SECONDS):
            raise TimeoutError("the client never began")
        start = self._start()
        teardown = self._close()
        used = sum(psutil.Process(self.client.pid).cpu_times()[:2])
        at, used_then = self.notes["pulse"]
        return Result(
            self.case,
            start,
            teardown,
            peak_megabytes(self.client.pid),
            used,
            max(self.notes.get("stall", 0), time.time() - at - 2 * PULSE),
            max(self.notes.get("busy_stall", 0), used - used_then - 2 * PULSE),
            self.notes.get("constructor_stall", 0),
            self.notes.get("own_stall", 0),
        )

    def _start(self):
        def is_over():
            return "started" in self.notes and (self._booted() or "started_error" in self.notes)

        self._wait(is_over, self.case.start_deadline)
        return self._phase("started", self.notes["began"], self._booted())

    def _close(self):
        began = time.time()
        self.client.send_signal(signal.SIGUSR1)
        self._wait(lambda: "closed" in self.notes, self.case.close_deadline)
        ends = [machine.ended for machine in self.cloud.machines]
        return self._phase("closed", began, max(ends) if ends and all(ends) else None)

    def _booted(self):
        """When the last VM booted, if all have."""
        times = [vm.booted for vm in self.cloud.vms if vm.booted and vm.booted <= time.time()]
        return max(times) if len(times) > self.case.workers else None

    def _phase(self, step, began, ended):
        calls = [call for call in list(self.cloud.calls) if call.at >= began]
        batched = [call for call in list(getattr(self.cloud, "batched", ())) if call.at >= began]
        return Phase(
            requests=collections.Counter(call.operation for call in calls),
            batched=len(batched),
            # How GCE, Azure and EC2 answer when a rate limit is reached.
            refused=sum(call.status in (403, 429, 503) for call in calls + batched),
            vms=len(self.cloud.vms),
            seconds=ended and ended - began,
            returned=self.notes[step] - began if step in self.notes else None,
            error=self.notes.get(f"{step}_error"),
        )

    def _wait(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            if self.client.poll() is not None:
                raise RuntimeError(f"the client died:\n{Path(self._log.name).read_text()[-4000:]}")
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
            for line in self._notes.readlines():
                self.notes |= json.loads(line)
            if not self._scheduler and (command := self._library.scheduler_command(self.cloud)):
                self._scheduler = self._spawn(command)
        return True

    def _spawn(self, command):
        env = os.environ | self.cloud.environ() | {"DASK_VM_HOME": str(self._folder / "state")}
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=self._log, stderr=self._log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process
