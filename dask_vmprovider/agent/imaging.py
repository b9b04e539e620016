"""Making this VM's disk fit to become an image.

The agent's folder is in memory meanwhile, so no secret of the user's ever reaches the disk, where
even a deleted file would stay in the image.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from .install import image
from .protocol import Manifest
from .steps import Context

# What names this one machine, or would start the agent before the next VM has its settings.
_OF_THIS_VM = (
    *("etc/systemd/system/dask-vm*", "etc/systemd/system/*.wants/dask-vm*", "var/lib/cloud/*"),
    *("etc/ssh/ssh_host_*", "root/.ssh/authorized_keys", "home/*/.ssh/authorized_keys"),
    *("etc/netplan/50-cloud-init.yaml", "var/lib/systemd/random-seed", "var/lib/dbus/machine-id"),
    *("var/lib/systemd/credential.secret", "var/lib/docker/engine-id", "var/log/cloud-init*"),
    *("var/log/journal/*", "var/log/syslog*", "var/log/messages*"),
)


def keep_in_memory(home: Path) -> None:
    """Before anything of the user's arrives."""
    if home.parents[2] != Path("/"):  # a folder stands in for the disk
        return
    files = {path: path.read_bytes() for path in home.iterdir() if path.is_file()}
    for path in files:
        _erase(path)
    options = "size=85%,nr_inodes=0,mode=0700"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "dask-vm", str(home)], check=True)
    for path, content in files.items():
        path.write_bytes(content)


def seal(manifest: Manifest, context: Context) -> None:
    """Put the environment on the disk, and take this VM's identity off it."""
    secrets = manifest["environment_secrets"]
    image.save(manifest["environment"], manifest["extra_bootstrap"], secrets, context)
    context.log("Clearing the disk of this VM's keys and logs.")
    # Were its files just gone, a reload would make systemd forget to power this VM off.
    for unit in context.root.glob("etc/systemd/system/dask-vm*.*") if context.is_vm else ():
        shutil.copy(unit, "/run/systemd/system")
    for pattern in _OF_THIS_VM:
        for path in sorted(context.root.glob(pattern)):
            _erase(path)
    if (machine_id := context.root / "etc/machine-id").exists():
        machine_id.write_text("")
    if context.is_vm:
        os.sync()
        # cloud-init has rewritten its copies of user-data, and the old ones lie in free blocks.
        with contextlib.suppress(OSError):  # not every disk can discard them
            subprocess.run(["fstrim", "/"], capture_output=True)


def _erase(path: Path) -> None:
    """Overwrite a file, or each in a folder, and remove it."""
    if path.is_dir() and not path.is_symlink():
        for each in list(path.iterdir()):
            _erase(each)
        shutil.rmtree(path, ignore_errors=True)
        return
    # The journal is mapped into a running program's memory, and its lines are masked anyway.
    if path.is_file() and not path.is_symlink() and path.suffix != ".journal":
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
