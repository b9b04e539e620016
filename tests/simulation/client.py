"""A user's process: a real session and control loop, whose calls cross a faulty network."""

import contextlib
import copy
import functools
import itertools
import json

from dask_vmprovider.controller import events
from dask_vmprovider.controller.calls import Caller
from dask_vmprovider.controller.core import Controller, Role
from dask_vmprovider.controller.loop import ControlLoop
from dask_vmprovider.errors import LeakError, PermissionDeniedError, TransientError, VMProviderError
from dask_vmprovider.session import close
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.transport.dialers import Dialer
from tests.simulation.kernel import Computer, Condition

LATENCY = 0.2
CLOUD_TIMEOUT = 40
FAULTS = {
    # Seconds until the request arrives, and until the reply does. None is never.
    "drop": (None, None),
    "lose reply": (LATENCY, None),
    "slow": (LATENCY, 25),
    "slow request": (20, LATENCY),
    "late": (CLOUD_TIMEOUT + 10, None),
    "denied": (None, None),
}


class RecordingController(Controller):
    def step(self, event, now):
        effects = super().step(event, now)
        self.record(event, effects)
        return effects


class Hub:
    """Stands in for ``HubClient``."""

    port = 8788
    failure = None
    dialer = Dialer()

    def __init__(self, client, address):
        self.host = address
        self._client = client

    def call(self, path, message, timeout=10):
        client, world, text = self._client, self._client.world, json.dumps(message)
        sent = world.kernel.now

        def arrive():
            reply = world.guests.call_hub(self.host, path, text)
            if path == "/poll":
                world.checker.hub_polled(client, json.loads(text), reply, sent)
            return reply

        if path == "/logs":
            return {}
        try:
            return client.request("poll" if path == "/poll" else "hub", arrive, timeout)
        except OSError:
            client.disturbed_at = world.kernel.now
            raise

    def close(self):
        pass


class Provider:
    def __init__(self, client):
        self._client = client

    def _call(self, verb, *arguments):
        client, world = self._client, self._client.world
        arrive = world.checker.cloud_called(client, verb, arguments)
        try:
            return client.request(verb, arrive, CLOUD_TIMEOUT)
        except PermissionError:
            raise PermissionDeniedError(f"You may not {verb}.") from None
        except TimeoutError:
            raise TransientError(f"The call to {verb} got no answer.") from None

    launch = functools.partialmethod(_call, "launch")
    list_vms = functools.partialmethod(_call, "list_vms")
    delete = functools.partialmethod(_call, "delete")
    stop = functools.partialmethod(_call, "stop")
    start = functools.partialmethod(_call, "start")
    relabel = functools.partialmethod(_call, "relabel")

    def prepare(self, cluster, offerings):
        pass

    def leftovers(self, cluster_id):
        return []

    def console(self, vm):
        return "Booting"

    def removal_command(self, things):
        return "delete"


class Boot:
    def user_data(self, hub, lifetime):
        return ""


class Client:
    def __init__(self, world, name, role):
        self.world, self.name = world, name
        self.computer = computer = Computer(world.kernel)
        self.cut_off_until = -1.0
        """From the hub, but not from the cloud."""
        self.disturbed_at = world.kernel.now
        """When it last had a reason to miss the hub."""
        self.is_busy = False
        numbers = itertools.count()

        def new_token():
            return f"{name}-{next(numbers)}"

        options, record, provider = world.options, copy.copy(world.record), Provider(self)
        controller = RecordingController(record.cluster, options, role, new_token, computer.now())
        controller.record = self._record
        caller, connect = Caller(record.cluster, provider, Boot()), functools.partial(Hub, self)
        self.control = ControlLoop(controller, caller, connect, new_token, computer)
        self.session = Session(options, provider, record, role, Listener(), self.control)
        self.session.is_recorded = True
        if role is not Role.OBSERVER:
            self.session.on_end = self._on_end

    @property
    def is_up(self):
        return not self.computer.is_dead and self.session.phase.is_up

    @property
    def can_act(self):
        return self.is_up and not self.computer.is_asleep

    def run(self, call, *arguments):
        """As the user's thread would. Any error but one of the library's fails the history."""

        def run():
            try:
                with contextlib.suppress(VMProviderError):
                    call(self.session, *arguments)
            finally:
                self.is_busy = False

        self.is_busy = True
        self.computer.start_thread(run)

    def close(self, session):
        try:
            close.close(session)
        except LeakError as leak:
            self.world.checker.leaks.append(leak)
        else:
            self.world.checker.closed(self)

    def request(self, kind, arrive, timeout):
        """Once sent, a request goes on whatever becomes of this process."""
        kernel, answered, outcome = self.world.kernel, Condition(), []
        if self.computer.is_dead:
            self.computer.sleep(0)
        fault = self.world.take_fault(kind)
        if kind in ("poll", "hub") and kernel.now < self.cut_off_until:
            fault = "drop"
        if fault and kind == "poll":
            self.disturbed_at = kernel.now
        there, back = FAULTS.get(fault, (LATENCY, LATENCY))

        def reply(*result):
            outcome.extend(result)
            answered.notify_all()

        def serve():
            try:
                result = arrive(), None
            except (OSError, VMProviderError) as error:
                result = None, error
            if back is not None:
                kernel.later(back, lambda: reply(*result))

        if there is not None:
            self.world.last_arrival = max(self.world.last_arrival, kernel.now + there)
            kernel.later(there, serve)
        elif fault == "denied":
            kernel.later(LATENCY, lambda: reply(None, PermissionError()))
        self.computer.block_until(answered, lambda: outcome, timeout)
        result, error = outcome or (None, TimeoutError())
        if error:
            raise error
        return result

    def _record(self, event, effects):
        if isinstance(event, events.Submit):
            self.world.checker.submitted(self, event.id, event.command)
        for effect in effects:
            if isinstance(effect, events.Resolved):
                self.world.checker.resolved(effect.id, effect.error)

    def _on_end(self, why):
        self.world.checker.finds_ended(self, why)
        self.close(self.session)
