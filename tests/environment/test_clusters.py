"""Package sync from end to end, on guests that are processes."""

import os
import subprocess
import sys
import time

import pytest
from distributed import Client, PipInstall

from dask_vmprovider import EC2Cluster, LocalVMCluster
from dask_vmprovider.agent.install import download
from dask_vmprovider.environment.conda_solver import micromamba_sources
from dask_vmprovider.errors import IndexUnreachableError, InstallError, VMProviderWarning
from tests.environment.kit import HERE, make_wheel, write
from tests.kit import until

pytestmark = [
    pytest.mark.slow,
    # These clusters are kept small by leaving pandas out, which Dask remarks on.
    pytest.mark.filterwarnings("ignore:Mismatched versions"),
]


def evaluate(client, expression):
    """What a worker makes of an expression, in which ``use`` imports a module."""
    return client.submit(eval, expression.replace("use(", "__import__("), {}, pure=False).result()


@pytest.fixture
def ec2(start_cloud):
    return start_cloud("ec2")


@pytest.fixture
def oldest_python(tmp_path):
    """The oldest Python that an image may have."""
    prefix = tmp_path / "image"
    source = micromamba_sources()["linux-64" if HERE == "x86_64" else "linux-aarch64"]
    micromamba = download.program("micromamba", source, tmp_path)
    create = [micromamba, "create", "--yes", "--no-rc", "--prefix", prefix]
    create += ["--root-prefix", tmp_path / "mamba", "--channel", "conda-forge", "python=3.8"]
    subprocess.run(create, check=True, capture_output=True)
    return str(prefix / "bin" / "python")


def test_a_small_conda_environment(ec2):
    with EC2Cluster(n_workers=1, conda=["six"]) as cluster, Client(cluster) as client:
        prefix = evaluate(client, "use('os').environ['CONDA_PREFIX']")
        assert evaluate(client, "use('six').__file__").startswith(prefix)
        assert any(name.startswith("six-") for name in os.listdir(f"{prefix}/conda-meta"))
        client.get_versions(check=True)


def test_dasks_plugin_installs_into_an_environment_that_pip_made():
    with LocalVMCluster(n_workers=1, pip=["toolz"]) as cluster, Client(cluster) as client:
        client.register_plugin(PipInstall(["iniconfig"]))
        assert evaluate(client, "use('iniconfig').__name__") == "iniconfig"


def test_a_guest_whose_python_differs(ec2, oldest_python, tmp_path):
    ec2.host.python = oldest_python
    ec2.host.env |= {"PATH": str(tmp_path), "UV_PYTHON_INSTALL_MIRROR": "http://127.0.0.1:1"}
    with EC2Cluster(n_workers=1, package_sync=False) as cluster, Client(cluster) as client:
        assert evaluate(client, "use('sys').version_info[:2]") == sys.version_info[:2]
        assert "conda-forge's Python" in cluster.get_logs()["Scheduler"]
        client.get_versions(check=True)


def test_a_private_index_with_credentials(ec2, start_index, monkeypatch):
    private = start_index("private", login="jo:hunter2-long")
    private.add("corp-models", "3.1")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://jo:hunter2-long@{private.host}/")
    with EC2Cluster(n_workers=1, pip=["corp-models"]) as cluster, Client(cluster) as client:
        assert evaluate(client, "use('corp_models').version") == "3.1"
        assert not any("hunter2" in machine.user_data for machine in ec2.machines)
        assert "hunter2" not in str(cluster.get_logs())
        assert "hunter2" not in evaluate(client, "str(use('os').environ)")


def test_a_failing_install_is_raised_within_five_seconds(ec2, start_index, monkeypatch):
    private = start_index("private")
    wheel = private.add("corp-models")
    make_wheel(wheel.parent, "corp-models", files={"corp_models.py": "changed = True"})
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.url)
    downloads = []

    def note_downloads(path):
        if ec2.machines and path.endswith(".whl"):
            downloads.append(time.monotonic())

    private.before_request = note_downloads
    with pytest.raises(InstallError, match="Hash mismatch for `corp-models"):
        EC2Cluster(n_workers=1, pip=["corp-models"])
    assert time.monotonic() - downloads[0] < 5
    assert ec2.vms == []


def test_no_route_to_the_index(ec2, tmp_path):
    ec2.host.env |= {"https_proxy": "http://127.0.0.1:1", "UV_CACHE_DIR": str(tmp_path)}
    began = time.monotonic()
    with pytest.raises(IndexUnreachableError, match="NAT"):
        EC2Cluster(n_workers=1, package_sync=False)
    assert time.monotonic() - began < 45
    assert ec2.vms == []


def test_sync_sends_a_changed_module_to_running_and_later_vms(tmp_path, monkeypatch):
    write(tmp_path, {"pricing.py": "rate = 1\n"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with (
        LocalVMCluster(n_workers=1, package_sync_only="dask") as cluster,
        Client(cluster) as client,
    ):
        assert evaluate(client, "use('pricing').rate") == 1
        write(tmp_path, {"pricing.py": "rate = 2\n"})
        with pytest.warns(VMProviderWarning, match=r"pricing\.py.*sync\(\)") as warned:  # noqa: PT031
            assert evaluate(client, "use('pricing').rate") == 1
            until(lambda: any("sync()" in str(each.message) for each in warned))
        cluster.sync()
        assert evaluate(client, "use('pricing').rate") == 2
        assert len({event.vm for event in cluster.history}) == 2

        cluster.scale(2)
        cluster.wait_for_workers(2)
        assert list(client.run(eval, "__import__('pricing').rate", {}).values()) == [2, 2]
