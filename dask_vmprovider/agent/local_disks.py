"""Makes one file system of the machine's local NVMe disks, for spill and temporary files.

A stop empties such disks, and nothing on them must outlast a boot, so each boot starts afresh.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Sequence

from .steps import Context, Failure

LABEL = "dask-vm-local"
_ARRAY = "md_dask_vm"
_CHUNK_BYTES = 512 << 10
_NOTHING_FOUND = 2  # blkid's status


def prepare(context: Context, wanted: bool | None) -> Path | None:
    """Mount them and return the folder, or return None to use the boot disk.

    With None for ``wanted``, they are used unless the boot disk has more room.
    """
    folder = context.home / "local"
    if os.path.ismount(folder):  # only the agent was started again
        return folder
    try:
        disks = [] if wanted is False else _free_disks(context)
        if not disks:
            if wanted:
                context.log("Error: no local disk is free, so the boot disk takes the spill.")
            return None
        if not wanted and sum(map(_size, disks)) < shutil.disk_usage(context.home).free:
            context.log("The boot disk takes the spill, as it has more room than the local disks.")
            return None
        device = str(_striped(disks, context) if disks[1:] else disks[0])
        # A journal and a discard would only cost time, since nothing here is kept.
        mkfs = ["mkfs.ext4", "-qF", "-m0", "-L", LABEL, "-O", "^has_journal", "-E", "nodiscard"]
        context.run([*mkfs, device], kind="disk", doing="Formatting the local disks")
        folder.mkdir(exist_ok=True)
        mount = ["mount", "-o", "noatime,noinit_itable", device, str(folder)]
        context.run(mount, kind="disk", doing="Mounting the local disks")
    except (OSError, subprocess.SubprocessError, Failure) as error:
        context.log(f"Error: the local disks cannot be used, so the boot disk is. {error}")
        return None
    context.log(f"Spill and temporary files go to {', '.join(map(str, disks))}.")
    return folder


def _free_disks(context: Context) -> list[Path]:
    """Network disks are NVMe too, so only the names that the cloud gives its local ones count."""
    pattern = context.cloud.local_disk_links
    links = (context.root / "dev/disk/by-id").glob(pattern) if pattern else ()
    disks = sorted({link.resolve() for link in links if "-part" not in link.name})
    free = [disk for disk in disks if _is_free(disk)]
    for disk in sorted({*disks} - {*free}):
        context.log(f"The local disk {disk} is left alone, as it holds something or is in use.")
    return free


def _is_free(disk: Path) -> bool:
    """Whether it is a whole disk that nothing uses, and is blank or ours from an earlier boot."""
    described = Path("/sys/block", disk.name)
    if not (disk.is_block_device() and described.exists()) or any(described.glob("*/partition")):
        return False
    try:
        os.close(os.open(disk, os.O_RDONLY | os.O_EXCL))
    except OSError:
        return False
    command = ["blkid", "--probe", "--output", "export", str(disk)]
    probe = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)
    is_blank = probe.returncode == _NOTHING_FOUND and not (probe.stdout or probe.stderr)
    return is_blank or f"LABEL={LABEL}" in probe.stdout.splitlines()


def _size(disk: Path) -> int:
    return int(Path("/sys/block", disk.name, "size").read_text()) * 512


def _striped(disks: Sequence[Path], context: Context) -> Path:
    """RAID 0 through the kernel's own files, since minimal images have no mdadm.

    It has no superblock, so no later boot assembles it.
    """
    context.run(["modprobe", "raid0"], kind="disk", doing="Loading the RAID driver")
    Path("/sys/module/md_mod/parameters/new_array").write_text(_ARRAY)
    settings = [("level", "raid0"), ("chunk_size", _CHUNK_BYTES), ("raid_disks", len(disks))]
    for slot, disk in enumerate(disks):
        settings += [
            ("new_dev", Path("/sys/block", disk.name, "dev").read_text().strip()),
            (f"dev-{disk.name}/size", min(map(_size, disks)) // 1024),
            (f"dev-{disk.name}/slot", slot),
        ]
    for name, value in (*settings, ("array_state", "active")):
        Path("/sys/block", _ARRAY, "md", name).write_text(str(value))
    return Path("/dev", _ARRAY)
