"""Guests that are processes, each on a loopback address of its own behind a NAT."""

import contextlib
import itertools
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
from pathlib import Path

import yaml

from dask_vmprovider.local import guest as local
from tests.clouds.nat import Nat
from tests.clouds.web import Server

KINDS = ("none", "scheduler", "process", "system")
CLIENT_ADDRESS = "203.0.113.7"
"""Where firewalls take the client to be. Nothing is ever sent there."""
GUARD = str(Path(__file__).parent / "guard")


def make_host(kind):
    if kind == "system":
        from tests.clouds.system import SystemHost

        return SystemHost()
    return ProcessHost(kind)


def boot_settings(machine):
    """The boot.json in a machine's user-data, or None if it has none."""
    config = yaml.safe_load(machine.user_data)
    files = config.get("write_files", []) if isinstance(config, dict) else []
    found = (yaml.safe_load(f["content"]) for f in files if f["path"].endswith("/boot.json"))
    return next(found, None)


class ProcessHost:
    """Runs every machine as a process, only the scheduler's, or none."""

    api_address = "127.0.0.1"

    def __init__(self, kind):
        self.kind = kind
        self.python = sys.executable
        """The image's Python."""
        self.env = {}
        """More variables for the guests."""
        self.folder = Path(tempfile.mkdtemp(prefix="dask-vm-guests-"))
        self._numbers = itertools.count(1)
        self._block, self._reservation = _reserve_block()

    def allocate(self):
        """A private and a public address."""
        high, low = divmod(next(self._numbers), 250)
        return tuple(f"127.{self._block}.{base + high}.{low + 1}" for base in (1, 128))

    def runs(self, machine):
        return self.kind in ("process", machine.group)

    def boot(self, cloud, machine, fault):
        return ProcessGuest(self, cloud, machine, fault)

    def close(self):
        self._reservation.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _reserve_block():
    """Take a 127.N.0.0/16 that no other test cloud on this computer has."""
    for block in random.SystemRandom().sample(range(10, 250), 240):
        with contextlib.suppress(OSError):
            return block, socket.create_server((f"127.{block}.0.1", 8700))
    raise OSError("process guests need the whole of 127.0.0.0/8, as on Linux")


class ProcessGuest:
    def __init__(self, host, cloud, machine, fault):
        self._is_first_boot = machine.guest is None
        if self._is_first_boot:
            self.root = Path(tempfile.mkdtemp(prefix=f"{machine.group}-", dir=host.folder))
            if saved := cloud.saved_disks.get(cloud.image_of(machine)):
                shutil.copytree(saved, self.root, symlinks=True, dirs_exist_ok=True)
        else:
            self.root = machine.guest.root
        self.process = None
        self._services = []
        self._lock = threading.Lock()
        (self.root / local.CONSOLE).write_text("Booting Linux\n")
        boot = boot_settings(machine)
        if fault == "powers-off":
            cloud.later(0, cloud.guest_exited, machine)
        elif fault is None and boot and reaches_hub(cloud, machine, boot):
            self._start(host, cloud, machine)
        self.nat = publish(cloud, machine, boot)
        if self.nat:
            self._services.append(self.nat)

    def _start(self, host, cloud, machine):
        metadata = Server(lambda request: cloud.metadata(machine, request), machine.private_address)
        self._services.append(metadata)
        env = {
            "PYTHONPATH": GUARD,
            **{k: v for k, v in os.environ.items() if k.startswith("TEST_GUARD_")},
            **cloud.guest_environ(metadata.address),
            **host.env,
        }
        if self._is_first_boot:
            local.unpack(machine.user_data, self.root)
        self.process = local.power_on(self.root, machine.private_address, env, host.python)

        def watch():
            self.process.wait()
            with cloud.lock:
                if self._services:  # it ended by itself, and did not have its power cut
                    cloud.guest_exited(machine)

        threading.Thread(target=watch, daemon=True).start()

    def console(self):
        return (self.root / local.CONSOLE).read_text(errors="replace")

    def copy_disk(self):
        """Without the agent's folder, which a VM that bakes has in memory."""

        def in_memory(folder, names):
            return names if Path(folder) == (self.root / local.STUB).parent else [local.CONSOLE]

        return shutil.copytree(self.root, f"{self.root}-image", symlinks=True, ignore=in_memory)

    def cut_power(self):
        with self._lock:
            services, self._services = self._services, []
        if services and self.process:
            local.cut_power(self.process.pid)
            self.process.wait()
        for service in services:
            service.close()


def publish(cloud, machine, boot):
    """The NAT of a scheduler that has a public address, or None."""
    if not (boot and machine.public_address and machine.group == "scheduler"):
        return None
    return Nat(machine.public_address, machine.private_address, admitted_ports(cloud, machine))


def admitted_ports(cloud, machine):
    boot = boot_settings(machine)
    ports = {8786, 8787, 8788, boot["port"], boot["scheduler_port"]}
    return {port: cloud.admits(machine, port, cloud.client_address) for port in ports}


def reaches_hub(cloud, machine, boot):
    """Loopback has no firewall, so a worker that the rules would cut off is never started."""
    hubs = [m for m in cloud.machines if m.private_address == boot.get("hub")]
    return all(cloud.admits(hub, boot["port"], machine) for hub in hubs)
