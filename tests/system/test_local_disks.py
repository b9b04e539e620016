"""Spill on emulated NVMe disks."""

import re

import pytest

from tests.system.test_boot import PATIENT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

SIZE = 256 << 20
MARK = "spilled-by-dask"
# QEMU cannot give a disk EC2's model, so this makes the links that udev would make from it.
LINKS = """[Unit]
Before=dask-vm.service
[Service]
Type=oneshot
ExecStart=sh -c 'cd /dev/disk/by-id; for n in 0 1 2; do for end in "" _1; do \\
ln -s $(readlink nvme-QEMU_NVMe_Ctrl_local$n) nvme-Amazon_EC2_NVMe_Instance_Storage_AWS$n$end; \\
done; done'
"""
# The user's own, made before the agent looks. It is not mounted, so only its content protects it.
FILE_SYSTEM = "[ ! -e {disk} ] || (mkfs.ext4 -q -L precious {disk} && sha256sum < {disk} > /before)"
LOOK = "stat --format %m $TMPDIR; cat /proc/mdstat /before; sha256sum < {disk}; sync"
TAKEN = "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_local2"


@pytest.mark.parametrize("cloud", ["ec2"], indirect=True)
def test_spill_is_striped_over_the_blank_local_disks_and_no_other_is_touched(cloud, user, tmp_path):
    disks = [tmp_path / name for name in ("network", "local0", "local1", "local2")]
    for disk in disks:
        with disk.open("wb") as file:
            file.truncate(SIZE if disk is not disks[-1] else SIZE // 16)
    cloud.host.nvme["scheduler"], cloud.host.units["links.service"] = disks, LINKS
    options = {
        **PATIENT,
        "package_sync_only": ["dask"],
        "instance_type": "m6id.xlarge",
        "local_ssd": True,
        "worker_on_scheduler": True,
        "worker_class": "distributed.Worker",
        "extra_bootstrap": [FILE_SYSTEM.format(disk=TAKEN)],
    }
    tasks = {
        "spill": ("worker", "spill", MARK),
        "look": ("worker", "shell", LOOK.format(disk=TAKEN)),
    }
    seen = user.run_and_die(cloud, options, tasks)

    assert seen["spill"].startswith("/var/lib/dask-vm/local/")
    mount, *_, before, after = seen["look"].splitlines()
    assert mount == "/var/lib/dask-vm/local"
    assert re.search(r"active raid0 nvme\dn1\[\d\] nvme\dn1\[\d\]$", seen["look"], re.M)
    assert before == after
    assert [MARK.encode() in disk.read_bytes() for disk in disks] == [False, True, True, False]
    assert disks[0].read_bytes() == bytes(SIZE)
