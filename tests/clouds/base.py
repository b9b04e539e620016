"""What the test clouds share: calls, faults, machines and their guests."""

import math
import threading
import time
import traceback
from dataclasses import dataclass, field

from tests.clouds import faults
from tests.clouds.faults import Fault
from tests.clouds.guests import CLIENT_ADDRESS, admitted_ports, make_host
from tests.clouds.web import Response, Server

OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


@dataclass(eq=False)
class Machine:
    """The truth about a VM, whatever the API says of it."""

    id: str
    zone: str
    machine_type: str
    labels: dict
    user_data: str = field(repr=False)
    """As cloud-init would read it: decoded and unzipped."""
    spot: bool = False
    private_address: str = ""
    public_address: str | None = None
    state: str = "running"
    """running, stopped, deleting or deleted."""
    created: float = field(default_factory=time.time)
    booted: float | None = None
    ended: float | None = None
    stops: list = field(default_factory=list)
    """From when to when it was stopped, for each time that it was started again."""
    noticed: bool = False
    """Whether the cloud has announced its preemption."""
    guest: object = field(default=None, repr=False)

    @property
    def group(self):
        return self.labels.get("dask-vm-group")


@dataclass
class Call:
    operation: str
    at: float
    """``time.time()`` when it arrived."""
    answered: float | None = None
    status: int | None = None


class Cloud:
    """A test cloud. Subclasses speak a cloud's API, and fill in the methods at the end."""

    verbs = {}  # noqa: RUF012
    """launch, list or delete, by operation."""

    def __init__(
        self, guests="process", latency=0.0, boot_seconds=0.0, rate_limits=False, account="roomy"
    ):
        self.account = account
        """Roomy, or new: with the quotas and restrictions that a new account has."""
        self.host = make_host(guests)
        self.latency = latency
        self.boot_seconds = boot_seconds
        self.rate_limits = rate_limits
        self.listing_lag = 0.0
        """Seconds for which a new VM is unknown to listings and to deletion."""
        self.deletion_seconds = 0.3
        self.capacity = {}
        """The most VMs, by a tuple of any of zone, machine type, "spot" and "on-demand"."""
        self.cpu_quota = math.inf
        self.client_address = CLIENT_ADDRESS
        self.image_seconds = 0.3
        self.image_failure = None
        """The words with which every new image fails."""
        self.saved_disks = {}
        """What guests boot from, by the image that was made of a VM's disk."""
        self.before_call = lambda call: None
        self.lock = threading.RLock()
        self.calls = []
        self.machines = []
        self.faults = []
        self.bugs = []
        self._timers = []
        self._closed = False

    def __enter__(self):
        self.server = Server(self._serve, self.host.api_address)
        return self

    def __exit__(self, *exception):
        self.power_down()
        self.server.close()
        self.host.close()
        assert not self.bugs, "the test cloud itself failed:\n" + "\n".join(self.bugs)

    def power_down(self):
        with self.lock:
            self._closed = True
        for timer in list(self._timers):
            timer.cancel()
        for machine in self.machines:
            self._halt(machine)

    # For tests.

    @property
    def vms(self):
        """The VMs that will go on costing money, stopped ones too."""
        return [m for m in list(self.machines) if m.state in ("running", "stopped")]

    @property
    def worker_vms(self):
        return [m for m in self.vms if m.group != "scheduler"]

    @property
    def scheduler_vm(self):
        (machine,) = (m for m in self.vms if m.group == "scheduler")
        return machine

    def count(self, verb):
        """How many calls were of this verb or operation."""
        return sum(verb in self._names(call.operation) for call in list(self.calls))

    def inject(self, spec):
        self.faults.append(Fault.parse(spec))
        return self.faults[-1]

    def preempt(self, machine, notice=0.0):
        """Take a VM back, ``notice`` seconds after its metadata has said so."""
        if notice:
            machine.noticed = True
            self.later(notice, self.destroy, machine)
        else:
            self.destroy(machine)

    def move_client(self, address):
        """Its connections are cut, and firewalls see its new ones come from this address."""
        self.client_address = address
        self._apply_firewalls()
        self.scheduler_vm.guest.nat.cut()

    # For subclasses.

    def save_disk(self, machine, image):
        if machine.guest:
            self.saved_disks[image] = machine.guest.copy_disk()

    def take_fault(self, kinds, *names):
        """The kind of the injected fault that fires now, if any."""
        with self.lock:
            return next((f.kind for f in self.faults if f.fires(kinds, names)), None)

    def room_for(self, zone, machine_type, spot):
        """How many more such VMs are in stock."""

        def traits(*offering):
            return {*offering[:2], "spot" if offering[2] else "on-demand"}

        used = [traits(m.zone, m.machine_type, m.spot) for m in self.vms]
        return min(
            (
                max(0, most - sum(each >= set(key) for each in used))
                for key, most in self.capacity.items()
                if traits(zone, machine_type, spot) >= set(key)
            ),
            default=math.inf,
        )

    def create(self, machine, public):
        """Give a machine its addresses, and boot it in a while."""
        machine.private_address, public_address = self.host.allocate()
        machine.public_address = public_address if public else None
        self.machines.append(machine)
        if self.host.runs(machine):
            self.later(self.boot_seconds, self._boot, machine)
        else:
            machine.booted = machine.created + self.boot_seconds

    def destroy(self, machine):
        with self.lock:
            if machine.state in ("running", "stopped"):
                machine.state = "deleting"
                machine.ended = machine.ended or time.time()
                self._halt(machine)
                machine.gone_at = time.time() + self.deletion_seconds

    def stop(self, machine):
        with self.lock:
            if machine.state == "running":
                machine.state = "stopped"
                machine.ended = time.time()
                self._halt(machine)

    def start(self, machine):
        """Start a stopped machine: the same disk and private address, and a new public one."""
        with self.lock:
            if machine.state == "stopped":
                machine.stops.append((machine.ended, time.time()))
                machine.state, machine.ended = "running", None
                machine.public_address = machine.public_address and self.host.allocate()[1]
                if self.host.runs(machine):
                    self.later(self.boot_seconds, self._boot, machine)

    def later(self, seconds, action, *args):
        timer = threading.Timer(seconds, action, args)
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def console(self, machine):
        return machine.guest.console() if machine.guest else ""

    def _names(self, operation):
        return operation, self.verbs.get(operation)

    def _serve(self, request):
        try:
            operation = self.operation(request)
            if operation is None:
                return self.handle(request)
            return self._call(Call(operation, time.time()), request)
        except Exception:
            self.bugs.append(traceback.format_exc())
            return Response(500, self.bugs[-1].encode())

    def _call(self, call, request):
        self.calls.append(call)
        self.before_call(call)
        time.sleep(self.latency)
        self._finish_deletions()
        fault = self.take_fault(faults.TRANSPORT + faults.REFUSALS, *self._names(call.operation))
        if fault == "drop":
            return None
        response = self.refuse(fault, request) if fault in faults.REFUSALS else self.handle(request)
        call.answered, call.status = time.time(), response.status
        if self.client_address != CLIENT_ADDRESS:
            self._apply_firewalls()
        return None if fault == "lose-reply" else response

    def _apply_firewalls(self):
        with self.lock:
            for machine in self.vms:
                if machine.state == "running" and machine.guest and machine.guest.nat:
                    machine.guest.nat.admit(admitted_ports(self, machine))

    def _finish_deletions(self):
        now = time.time()
        with self.lock:
            for machine in self.machines:
                if machine.state == "deleting" and machine.gone_at <= now:
                    machine.state = "deleted"

    def _boot(self, machine):
        with self.lock:
            if self._closed or machine.state != "running":
                return
            machine.booted = time.time()
            fault = self.take_fault(faults.GUEST, machine.group)
            machine.guest = self.host.boot(self, machine, fault)

    def _halt(self, machine):
        if machine.guest:
            machine.guest.cut_power()

    def guest_exited(self, machine):
        with self.lock:
            if not self._closed and machine.state == "running":
                self.powered_off(machine)

    # What a cloud fills in.

    def image_of(self, machine):
        """Its key in ``saved_disks``, if it has one."""

    def environ(self):
        """The variables that lead the SDK here: endpoint, dummy credentials, project or region."""
        raise NotImplementedError

    def guest_environ(self, metadata_address):
        """The variables that lead a guest to its metadata service at HOST:PORT, and to the API."""
        raise NotImplementedError

    def operation(self, request):
        """The API's name for a request, or None for one that is no API call, such as a login."""
        raise NotImplementedError

    def handle(self, request):
        raise NotImplementedError

    def refuse(self, fault, request):
        """The cloud's own reply for one of ``faults.REFUSALS``."""
        raise NotImplementedError

    def metadata(self, machine, request):
        raise NotImplementedError

    def powered_off(self, machine):
        """Stop or destroy a machine whose guest has powered itself off."""
        raise NotImplementedError

    def admits(self, machine, port, source):
        """Whether the firewall lets ``source``, a Machine or an outside address, reach a port."""
        raise NotImplementedError

    def other_left(self):
        """Descriptions of all but VMs that clusters made and left, shared firewall rules aside."""
        raise NotImplementedError
