"""The examples, and the code of the README and the first pages, run as a user would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.kit import blocks

ROOT = Path(__file__).parents[1]
SUM = "sum: 49999995000000"
FROM_THE_IMAGE = {
    f"DASK_VMPROVIDER__{each}__BOOTSTRAP": "false" for each in ("GCP", "EC2", "AZURE", "LOCAL")
}
slow = pytest.mark.slow


def run_on(cloud, script, **env):
    result = subprocess.run(
        [sys.executable, "-m", "tests.clouds", cloud, "--", "env"]
        + [f"{name}={value}" for name, value in env.items()]
        + ["python", str(script)],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"api_calls=\d+ vms_left=0 other_left=0", result.stderr.splitlines()[-1])
    return result.stdout


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("cloud", "name"), [("gce", "gcp"), ("ec2", "ec2"), ("azure", "azure_vms")]
)
def test_four_workers_with_every_default(cloud, name):
    assert run_on(cloud, f"examples/{name}.py").splitlines() == [SUM, "VMs that did the work: 4"]


@pytest.mark.slow
def test_the_dataframe_example_with_the_example_yaml():
    config = {"DASK_CONFIG": ROOT / "examples/vmprovider.yaml"}
    printed = run_on("gce", "examples/dataframe.py", **FROM_THE_IMAGE, **config)
    assert "records: 43200" in printed
    assert re.search(r"cost: \$[\d.]+ so far, \$[\d.]+ an hour", printed)


@pytest.mark.slow
def test_the_adaptive_spot_example():
    assert run_on("ec2", "examples/adaptive_spot.py", **FROM_THE_IMAGE) == "pi: 3.14\n"


@pytest.mark.slow
def test_the_gpu_example(stand_in_gpus):
    os.environ["PATH"] = stand_in_gpus(2)
    printed = run_on("gce", "examples/gpu.py", **FROM_THE_IMAGE)
    assert "devices: ['0', '1']" in printed


def readme_blocks():
    return blocks(ROOT / "README.md", "python")


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(n, marks=slow) for n in range(1, len(readme_blocks())))]
)
def test_the_readmes_code_prints_what_it_says(number, tmp_path):
    code = readme_blocks()[number]
    (tmp_path / "readme.py").write_text(code)
    printed = run_on("gce" if "GCP" in code else "ec2", tmp_path / "readme.py", **FROM_THE_IMAGE)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", code) != []


@slow
@pytest.mark.parametrize(
    ("cloud", "name"), [("gce", "GCPCluster"), ("ec2", "EC2Cluster"), ("azure", "AzureVMCluster")]
)
def test_the_readmes_cloud_example_on_a_new_account(cloud, name):
    (code,) = (block for block in readme_blocks() if "GCPCluster" in block)
    command = [cloud, "--account", "new", "--", "python", "-c", code.replace("GCPCluster", name)]
    result = subprocess.run(
        [sys.executable, "-m", "tests.clouds", *command], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "6\n"), result.stderr
    assert re.findall(r"\w+Warning: \w+ \w+", result.stderr) == ["VMProviderWarning: To fit"]
    assert result.stderr.endswith("vms_left=0 other_left=0\n")


@slow
@pytest.mark.parametrize(
    ("cloud", "page"), [("gce", "first-gcp"), ("ec2", "first-ec2"), ("azure", "first-azure")]
)
def test_a_first_cluster_prints_what_its_page_says(cloud, page, tmp_path):
    (code,) = blocks(ROOT / "docs" / f"{page}.md", "python")
    (tmp_path / "first.py").write_text(code)
    printed = run_on(cloud, tmp_path / "first.py", **FROM_THE_IMAGE)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", code) != []


@pytest.mark.slow
def test_the_runner_returns_the_commands_status_and_injects_faults():
    command = "from dask_vmprovider import EC2Cluster; EC2Cluster(bootstrap=False)"
    flags = ["--fault", "denied:launch", "--guest", "none"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.clouds", "ec2", *flags, "--", "python", "-c", command],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "PermissionDeniedError" in result.stderr
    assert result.stderr.endswith("vms_left=0 other_left=0\n")


def test_the_guard_fails_a_connection_that_would_leave_this_computer(tmp_path):
    # Only the audit event is raised, so nothing is sent even if the guard is broken.
    script = "import socket, sys; sys.audit('socket.connect', socket.socket(), ('192.0.2.99', 80))"
    env = {**os.environ, "TEST_GUARD_LOG": str(tmp_path / "log")}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "tests may not reach 192.0.2.99" in result.stderr
    assert "192.0.2.99" in (tmp_path / "log").read_text()
