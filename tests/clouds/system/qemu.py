"""A QEMU virtual machine that cloud-init configures from a seed disk."""

import base64
import functools
import json
import queue
import subprocess
import threading

from tests.clouds.system import image, network

_KVM = ("-accel", "kvm", "-cpu", "host")
_EMULATION = ("-accel", "tcg", "-cpu", "Westmere")  # Enough for NumPy, and no AVX to emulate.
_KERNEL_OPTIONS = (
    *("root=/dev/vda", "rw", "quiet", "mitigations=off", "apparmor=0", "selinux=0"),
    *("cryptomgr.notests", "no_timer_check"),
    "norandmaps",  # QEMU can then reuse the code that it translated for an earlier process.
)


class VirtualMachine:
    """Its disk starts as a copy of ``base``, and lies in ``folder`` beside its console's log."""

    def __init__(self, folder, base, hostname, address, user_data):
        self.disk = folder / "disk.qcow2"
        self._folder = folder
        self._process = None
        number = int(address.rpartition(".")[2])
        self._mac, self._tap = f"52:54:00:00:01:{number:02x}", f"tap{number}"
        backing = ["-b", base, "-F", base.suffix.lstrip(".")]
        subprocess.run(["qemu-img", "create", "-qf", "qcow2", *backing, self.disk], check=True)
        _write_seed(folder, hostname, address, self._mac, user_data)
        network.add_tap(self._tap)

    def power_on(self, environ, units, on_exit, nvme=()):
        """Boot with ``environ`` in every unit, and start ``units``, which are texts by name.

        ``on_exit`` gets QEMU's complaint, if it failed. ``nvme`` has the files of more disks, whose
        names become their serial numbers.
        """
        settings = [f"systemd.setenv={name}={value}" for name, value in environ.items()]
        for name, text in units.items():
            unit = f"systemd.extra-unit.{name}:{base64.b64encode(text.encode()).decode()}"
            settings += [f"systemd.set_credential_binary={unit}", f"systemd.wants={name}"]
        command = [
            # However the tests end, the guest ends with them.
            *("setpriv", "--pdeathsig", "KILL"),
            *_command(accelerator(), [*_KERNEL_OPTIONS, *settings]),
            *("-initrd", image.folder() / image.INITRD),
            *("-serial", "file:console.log"),
            *("-drive", f"file={self.disk.name},format=qcow2,if=virtio,cache=unsafe"),
            *("-drive", "file=seed.iso,format=raw,if=virtio,readonly=on"),
            *("-netdev", f"tap,id=net,ifname={self._tap},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=net,mac={self._mac},romfile="),
            *("-device", "virtio-rng-pci"),
        ]
        for disk in nvme:
            command += ["-drive", f"file={disk},format=raw,if=none,id={disk.name},cache=unsafe"]
            command += ["-device", f"nvme,drive={disk.name},serial={disk.name}"]
        started = queue.SimpleQueue()

        def run():
            # The parent whose death counts is the starting thread, so this one outlives QEMU.
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            started.put(process)
            _, errors = process.communicate()
            on_exit(f"QEMU failed: {errors}" if process.returncode > 0 else None)

        threading.Thread(target=run, daemon=True).start()
        self._process = started.get(timeout=60)

    def console(self):
        log = self._folder / "console.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def cut_power(self):
        self._process.kill()
        self._process.wait()


@functools.cache
def accelerator():
    """KVM if a kernel boots under it: a nested machine may have a /dev/kvm that only hangs."""
    command = [*_command(_KVM, ["panic=-1"]), "-no-reboot", "-serial", "stdio"]
    try:
        boot = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except subprocess.TimeoutExpired:
        return _EMULATION
    return _KVM if b"Unable to mount root fs" in boot.stdout else _EMULATION


def _command(acceleration, kernel_options):
    return [
        *("qemu-system-x86_64", *acceleration, "-m", "2048", "-nodefaults", "-display", "none"),
        *("-kernel", image.folder() / image.KERNEL),
        *("-append", " ".join(["console=ttyS0", *kernel_options])),
    ]


def _write_seed(folder, hostname, address, mac, user_data):
    interface = {
        "match": {"macaddress": mac},
        "addresses": [f"{address}/24"],
        "routes": [{"to": "0.0.0.0/0", "via": network.GATEWAY}],
        "link-local": [],
    }
    files = {
        "user-data": user_data,
        "meta-data": json.dumps({"instance-id": hostname, "local-hostname": hostname}),
        "network-config": json.dumps({"version": 2, "ethernets": {"primary": interface}}),
    }
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    options = ["-quiet", "-volid", "cidata", "-joliet", "-rock", "-output", "seed.iso"]
    subprocess.run(["genisoimage", *options, *files], cwd=folder, check=True)
