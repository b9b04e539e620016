"""A real Prefect flow, in an environment of its own: every test's VMs would install Prefect."""

import contextlib
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from uv import find_uv_bin

from dask_vmprovider.agent.ports import free_port
from tests.kit import assert_nothing_left, until

QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
FLOW = """
import dask.array
from distributed import get_worker
from prefect import flow, task
from prefect_dask import DaskTaskRunner, get_dask_client

runner = DaskTaskRunner(
    cluster_class="dask_vmprovider.EC2Cluster",
    cluster_kwargs={{"env_vars": {quiet!r}, "scheduler_options": {{"dashboard": False}}}},
    adapt_kwargs={{"maximum": 1}},
)

@task
def total(size):
    with get_dask_client() as client:
        return int(client.compute(dask.array.arange(size).sum()).result())

@task
def describe(number):
    return f"{{number}} on {{get_worker().name.split('-', 2)[2]}}"

@flow(task_runner=runner)
def report():
    said = describe.submit(total.submit(10)).result()
    with get_dask_client() as client:
        return said, client.submit(abs, -7).result()

print(report())
"""


@contextlib.contextmanager
def prefect_server(programs, environ):
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    command = [programs / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]

    def answers():
        assert server.poll() is None
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    with subprocess.Popen([*command, "--no-ui", "--no-services"], env=environ) as server:
        try:
            until(answers, 240)
            yield url
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_flow_starts_a_cluster_runs_its_tasks_there_and_deletes_it(start_cloud, tmp_path):
    uv, programs, project = find_uv_bin(), tmp_path / "venv" / "bin", Path(__file__).parents[2]
    subprocess.run([uv, "venv", "--python", sys.executable, programs.parent], check=True)
    install = [uv, "pip", "install", "--python", programs / "python", "prefect-dask", project]
    subprocess.run(install, check=True)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "report.py").write_text(FLOW.format(quiet=QUIET))

    cloud = start_cloud("ec2")
    environ = {name: value for name, value in os.environ.items() if "PREFECT" not in name}
    environ |= {**QUIET, "PREFECT_HOME": str(tmp_path / "prefect")}
    with prefect_server(programs, environ) as url:
        flow = subprocess.run(
            [programs / "python", "report.py"],
            cwd=tmp_path / "work",
            env={**environ, "PREFECT_API_URL": url},
            stdout=subprocess.PIPE,
            text=True,
            timeout=600,
        )
    assert (flow.returncode, flow.stdout.splitlines()[-1:]) == (0, ["('45 on worker-0', 7)"])
    assert len(cloud.machines) == 2
    assert_nothing_left(cloud)
