"""A company's network: a laptop that reaches no VM, and the real gateways that it may use."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil

from tests.clouds.system import network
from tests.kit import until

GATEWAY, LAPTOP = "10.78.0.1", "10.78.0.2"
PASSWORD = "hunter2-p@ss"
IDLE_SECONDS = 25
"""After which Squid drops a tunnel that has carried nothing."""
_SQUID = """\
http_port {address}:3128
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
acl https port 443
acl connect method CONNECT
acl staff proxy_auth REQUIRED
http_access deny !staff
http_access allow connect https
http_access deny all
read_timeout {idle} seconds
cache deny all
access_log none
cache_log {folder}/squid.log
pid_filename none
netdb_filename none
pinger_enable off
dns_nameservers 127.0.0.1
visible_hostname proxy
"""


@contextlib.contextmanager
def laptop():
    """Moves this thread to a network of its own, and gives what runs a command on the laptop.

    The VMs' addresses are on this side's loopback, to which the laptop can have no route.
    """
    with network.namespace(), _running(["unshare", "--net", "sleep", "infinity"]) as holder:
        own = os.readlink("/proc/thread-self/ns/net")
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own)
        there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        for prefix, command in (
            ([], f"link add office type veth peer name wifi netns {holder.pid}"),
            ([], f"address add {GATEWAY}/24 dev office"),
            ([], "link set office up"),
            (there, f"address add {LAPTOP}/24 dev wifi"),
            (there, "link set wifi up"),
            (there, "link set lo up"),
        ):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
        yield there


def bytes_to_laptop():
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if "office:" in line)


class _Gateway:
    """A server that runs until ``close``."""

    def __init__(self, address):
        self.address = address
        self.folder = Path(tempfile.mkdtemp())
        self._stack = contextlib.ExitStack()

    def start(self):
        self._stack.enter_context(_running(self.command))
        until(lambda: _listens(self.address, self.port), 30)

    def cut(self):
        self._stack.close()
        self.start()

    def close(self):
        self._stack.close()
        shutil.rmtree(self.folder)


class Squid(_Gateway):
    port = 3128

    def __init__(self, address=GATEWAY):
        super().__init__(address)
        self.folder.chmod(0o777)  # Squid gives up root
        digest = subprocess.check_output(["openssl", "passwd", "-apr1", PASSWORD], text=True)
        (self.folder / "passwords").write_text(f"jo:{digest}")
        config = self.folder / "squid.conf"
        config.write_text(_SQUID.format(address=address, folder=self.folder, idle=IDLE_SECONDS))
        self.command = ["/usr/sbin/squid", "-N", "-n", f"test{os.getpid()}", "-f", config]
        self.options = {"proxy": f"http://jo:{quote(PASSWORD)}@{address}:{self.port}"}
        self.start()


class Bastion(_Gateway):
    port = 22

    def __init__(self):
        super().__init__(GATEWAY)
        host, user = self.folder / "host", self.folder / "user"
        for key in (host, user):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (self.folder / "known").write_text(f"{GATEWAY} {host.with_suffix('.pub').read_text()}")
        os.makedirs("/run/sshd", exist_ok=True)
        settings = [f"ListenAddress={GATEWAY}", f"AuthorizedKeysFile={user}.pub", "PidFile=none"]
        settings += ["StrictModes=no", "UsePAM=no", "PasswordAuthentication=no"]
        self.command = ["/usr/sbin/sshd", "-D", "-f", os.devnull, "-h", host]
        self.command += [f"-o{each}" for each in settings]
        ssh = [
            "ssh",
            "-F",
            os.devnull,
            "-i",
            str(user),
            f"-oUserKnownHostsFile={self.folder}/known",
        ]
        command = f"{shlex.join(ssh)} -W %h:%p root@{GATEWAY}"
        self.options = {"proxy_command": command, "public_ip": False}
        self.start()


@contextlib.contextmanager
def _running(command):
    """It is killed afterwards, with all that it has started."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            parent = psutil.Process(process.pid)
            for each in (*parent.children(recursive=True), parent):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
