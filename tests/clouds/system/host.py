"""The host of system guests: their network, metadata service, package index and registry."""

import contextlib
import itertools
import os
import queue
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

from tests.clouds import guests
from tests.clouds.system import image, index, network, qemu
from tests.clouds.system.registry import Registry
from tests.clouds.web import Response, Server


class SystemHost:
    """Runs every machine under QEMU.

    Until ``close``, the thread that made it is in the guests' network, and ``os.environ`` leads
    the processes that it starts to the package index there.
    """

    api_address = network.GATEWAY

    def __init__(self):
        # These download, so they come before the way out is closed.
        self.disk = image.folder() / image.DISK
        """What guests boot from."""
        self.units = {}
        """More systemd units for guests to start as they boot: texts by name."""
        self.nvme = {}
        """By group, the files of its one machine's NVMe disks."""
        wheels = index.wheelhouse()
        qemu.accelerator()  # It takes seconds, which a boot would spend holding the cloud's lock.
        self._numbers = itertools.count(2)
        self.index = index.Index(wheels)
        self.registry = Registry()
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(network.namespace())
            self.metadata = stack.enter_context(contextlib.closing(_Metadata()))
            packages = Server(self.index, network.GATEWAY)
            stack.callback(packages.close)
            stack.callback(Server(self.registry, network.GATEWAY, Registry.PORT).close)
            stack.enter_context(mock.patch.dict(os.environ, _environ(packages.url), clear=True))
            self.close = stack.pop_all().close

    def allocate(self):
        """A private and a public address."""
        number = next(self._numbers)
        return tuple(
            each.replace("0/24", str(number))
            for each in (network.PRIVATE_RANGE, network.PUBLIC_RANGE)
        )

    def runs(self, machine):
        return True

    def boot(self, cloud, machine, fault):
        return SystemGuest(self, cloud, machine, fault)

    def bake(self, user_data, folder, timeout, units=None):
        """Boot a machine of no cloud until it powers off, and return it for its disk."""
        vm = qemu.VirtualMachine(folder, self.disk, "baker", self.allocate()[0], user_data)
        exits = queue.SimpleQueue()
        vm.power_on({}, units or {}, exits.put)
        try:
            complaint = exits.get(timeout=timeout)
        except queue.Empty:
            complaint = f"it still ran after {timeout} s"
        finally:
            vm.cut_power()
        assert not complaint, f"{complaint}\n{vm.console()}"
        return vm


def _environ(index_url):
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PIP_", "UV_")) and not name.lower().endswith("_proxy")
    }
    return {
        **kept,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{index_url}/simple",
        "TEST_GUARD_ALLOW": f"{network.PRIVATE_RANGE},{network.PUBLIC_RANGE}",
    }


class _Metadata(Server):
    """Answers at the real service's address, as the machine that asks."""

    def __init__(self):
        self.applications = {}
        self.asked = set()
        """Each guest's address, with each path that it asked for."""
        self._connection = threading.local()
        super().__init__(self._answer, network.METADATA, 80)

    def finish_request(self, request, client_address):
        self._connection.peer = client_address[0]
        super().finish_request(request, client_address)

    def _answer(self, request):
        self.asked.add((self._connection.peer, request.path))
        application = self.applications.get(self._connection.peer)
        return application(request) if application else Response(403)


class SystemGuest:
    def __init__(self, host, cloud, machine, fault):
        self._vm = self.nat = None
        boot = guests.boot_settings(machine)
        if fault == "powers-off":
            cloud.later(0, cloud.guest_exited, machine)
        elif fault is None and (not boot or guests.reaches_hub(cloud, machine, boot)):
            self._start(host, cloud, machine)
        self.nat = guests.publish(cloud, machine, boot)

    def _start(self, host, cloud, machine):
        def exited(complaint):
            if complaint:
                cloud.bugs.append(complaint)
            cloud.guest_exited(machine)

        address = machine.private_address
        host.metadata.applications[address] = lambda request: cloud.metadata(machine, request)
        environ = cloud.guest_environ(network.METADATA)
        environ.pop("GCE_METADATA_HOST", None)  # The image resolves the real name.
        folder = host.folder / address
        folder.mkdir()
        disk = cloud.saved_disks.get(cloud.image_of(machine), host.disk)
        self._vm = qemu.VirtualMachine(folder, disk, machine.id, address, machine.user_data)
        self._vm.power_on(environ, host.units, exited, host.nvme.get(machine.group, ()))

    def copy_disk(self):
        """As a snapshot would: with what the guest has flushed, and its deleted files' blocks."""
        return Path(shutil.copy(self._vm.disk, self._vm.disk.with_name("image.qcow2")))

    def console(self):
        return self._vm.console() if self._vm else ""

    def cut_power(self):
        if self._vm:
            self._vm.cut_power()
        if self.nat:
            self.nat.close()
