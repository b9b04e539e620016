"""What the agent does about the ways of a stock Ubuntu."""

import fcntl
import resource
import sys
import threading

import pytest
from distributed import Client

from dask_vmprovider import EC2Cluster
from dask_vmprovider.agent import bootstrap, trouble
from dask_vmprovider.agent.clouds import Cloud
from dask_vmprovider.agent.steps import Context
from tests.environment.kit import write


def test_dask_gets_every_open_file_and_a_temporary_folder_on_disk(start_cloud, tmp_path):
    def look():
        import resource
        import tempfile

        return resource.getrlimit(resource.RLIMIT_NOFILE)[0], tempfile.gettempdir()

    cloud = start_cloud("ec2")
    limited = f'#!/bin/sh\nulimit -Sn 1024\nexec {sys.executable} "$@"\n'
    cloud.host.python = write(tmp_path, {"python": limited}) / "python"
    cloud.host.python.chmod(0o755)
    cluster = EC2Cluster(n_workers=1, bootstrap=False)
    with cluster, Client(cluster) as client:
        seen = client.submit(look).result()
        folder = cloud.worker_vms[0].guest.root / "var/lib/dask-vm/tmp"
    assert seen == (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20), str(folder))


@pytest.mark.parametrize("lock", ["var/lib/apt/lists/lock", "var/lib/dpkg/lock-frontend"])
def test_extra_bootstrap_waits_for_apts_locks(tmp_path, lock):
    write(tmp_path, {lock: "", "etc/apt/apt.conf.d/other": "", "var/lib/dask-vm/boot.json": ""})
    take = (
        f"import fcntl; fcntl.lockf(open('{tmp_path / lock}', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )

    def log(line):
        if line.startswith("Waiting for apt"):
            threading.Timer(0.3, held.close).start()

    with (tmp_path / lock).open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        context = Context(tmp_path / "var/lib/dask-vm", Cloud(), log, None)
        bootstrap.run_once([f'{sys.executable} -c "{take}"'], {}, context)
    assert "DPkg::Lock::Timeout" in (tmp_path / "etc/apt/apt.conf.d/90dask-vm").read_text()


@pytest.mark.parametrize(
    ("path", "advice"), [("/tmp/part", "TMPDIR"), ("/var/lib/dask-vm/tmp/part", "filesystem_size")]
)
def test_a_larger_disk_is_not_the_advice_for_a_full_tmp(path, advice):
    found = trouble.in_line(f"OSError: [Errno 28] No space left on device: '{path}'")
    assert advice in found.remedy
