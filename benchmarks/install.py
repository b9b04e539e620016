"""From a VM's stub to a joined worker, beside venv, pip and ``dask worker``. All caches are cold.

    python -m benchmarks.install [--rounds N]

The VM is a process guest of the EC2 test cloud, so no boot is counted. Both sides download the
same versions from your package index, and join a scheduler that is already running.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from distributed import Client, LocalCluster
from uv import find_uv_bin

from dask_vmprovider import EC2Cluster
from dask_vmprovider.local.guest import STUB

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["pandas", "pyarrow", "scikit-learn"]
FIRST_TASK = "import pandas, pyarrow, sklearn.linear_model"
TASK_STAGE = "first task"
Timings = dict[str, float]


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def run(*command: str | Path, **keywords: Any) -> None:
    subprocess.run(command, check=True, timeout=1800, **keywords)


def await_quiet() -> None:
    """The scheduler's VM compiles for a while, which real VMs do on cores of their own."""
    deadline = time.monotonic() + 300
    while psutil.cpu_percent(1) > 25 and time.monotonic() < deadline:
        continue


def with_package_sync() -> tuple[Timings, list[str]]:
    """Time one worker VM, and return the versions that it installed."""
    with EC2Cluster(package_sync_only=PACKAGES) as cluster, Client(cluster) as client:
        await_quiet()
        cluster.scale(1)
        cluster.wait_for_workers(1)
        task = timed(lambda: client.submit(exec, FIRST_TASK, {}).result())
        client.submit(exec, "import boto3", {}).result()  # which waits for the deferred packages
        home, prefix = client.submit(lambda: (os.environ["HOME"], sys.prefix)).result()
        began = Path(home, STUB).stat().st_mtime  # it is written, then started at once
        infos = [path.stem for path in Path(prefix).glob("lib/*/site-packages/*.dist-info")]
        at = {str(stage): when for when, vm, stage, _ in cluster.history if "-worker-" in vm}
    timings = {
        "stub and bundle": at["installing"] - began,
        "uv and packages": at["starting"] - at["installing"],
        "start and join": at["joined"] - at["starting"],
        TASK_STAGE: task,
    }
    return timings, [info.replace("-", "==") for info in infos if not info.startswith("dask_vm")]


def with_pip(pins: list[str], folder: Path) -> Timings:
    programs = folder / "bin"
    pip = ["install", "-qq", "--no-cache-dir", "--disable-pip-version-check", *pins]
    timings = {
        "python -m venv": timed(lambda: run(sys.executable, "-m", "venv", folder)),
        "pip install": timed(lambda: run(programs / "pip", *pip)),
    }
    cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        command = [str(programs / "dask"), "worker", cluster.scheduler_address, "--no-dashboard"]
        began = time.monotonic()
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as worker:
            try:
                client.wait_for_workers(1, timeout=300)
                timings["dask worker"] = time.monotonic() - began
                timings[TASK_STAGE] = timed(lambda: client.submit(exec, FIRST_TASK, {}).result())
            finally:
                worker.terminate()
    return timings


def measure(result: Path, imports_first: bool) -> None:
    """One round. It runs in an environment that has the packages, as a user's script would."""
    if imports_first:  # as a script does that has them at its top
        exec(FIRST_TASK, {})
    ours, pins = with_package_sync()
    with tempfile.TemporaryDirectory() as folder:
        result.write_text(json.dumps([ours, with_pip(pins, Path(folder))]))


def show(title: str, rounds: list[Timings]) -> tuple[float, float]:
    """Print the medians, and return the times to a joined worker and to a first result."""
    print(title)
    for stage in rounds[0]:
        print(f"  {stage:18}{statistics.median(each[stage] for each in rounds):7.1f} s")
    joined = statistics.median(sum(each.values()) - each[TASK_STAGE] for each in rounds)
    print(f"  {'to a joined worker':18}{joined:7.1f} s")
    return joined, statistics.median(sum(each.values()) for each in rounds)


def main(rounds: int, flags: list[str]) -> None:
    # The measuring process has neither the tests nor moto.
    clouds, isolation = map(import_module, ["tests.clouds", "tests.clouds.isolation"])

    results = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python, result = folder / "client/bin/python", folder / "result.json"
        run(find_uv_bin(), "venv", "--quiet", "--python", sys.executable, folder / "client")
        run(find_uv_bin(), "pip", "install", "--quiet", "--python", python, "-e", ROOT, *PACKAGES)
        os.environ.update(env := isolation.isolated(os.environ, folder))
        isolation.install_guard()
        for _ in range(rounds):
            with clouds.make_cloud("ec2") as cloud:
                cloud.host.env["UV_CACHE_DIR"] = ""  # each guest starts with nothing
                whole = env | cloud.environ() | {"DASK_VM_HOME": str(folder / "state")}
                run(python, __file__, "--measure", result, *flags, env=whole, cwd=folder)
            results.append(json.loads(result.read_text()))
    print(f"\n{', '.join(PACKAGES)}; {os.cpu_count()} cores; median of {rounds}")
    ours = show("package sync", [each[0] for each in results])
    pips = show("venv and pip", [each[1] for each in results])
    print(f"ratio to a joined worker: {pips[0] / ours[0]:.1f}x")
    print(f"ratio to the first result: {pips[1] / ours[1]:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--late", action="store_true", help="only the task imports the packages")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, not arguments.late)
    else:
        main(arguments.rounds, ["--late"] * arguments.late)
