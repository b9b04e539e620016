"""What a script takes along to its cluster, and what is refused before there is one."""

import os
from pathlib import Path

import pytest

from dask_vmprovider import LocalVMCluster
from tests.environment.kit import write
from tests.front.kit import CHEAP_FLAGS

JOB = """
import cleaning, named
from distributed import Client

def task():
    return cleaning.tidy(open("data/rates.csv").read()), named.value

print(task(), Client().submit(task).result())
open("result.csv", "w").close()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "environment",
    ["bootstrap=false", pytest.param("package_sync_only=dask", marks=pytest.mark.slow)],
)
def test_modules_and_files_reach_the_script_and_its_tasks(folder, local, vm, environment):
    modules = {"cleaning.py": "from steps import tidy", "steps/__init__.py": "tidy = str.strip"}
    write(folder / "code", {"job.py": JOB, **modules})
    write(folder, {"named.py": "value = 42", "data/rates.csv": " 7 "})
    flags = [flag for flag in CHEAP_FLAGS if "bootstrap" not in flag]
    run = ("run", "--cloud", "local", "--n-workers", 1, *flags, "-o", environment)
    done = vm(*run, "--file", "named.py", "--file", "data/*.csv", "code/job.py")
    assert done.stdout == "('7', 42) ('7', 42)\n"
    assert "wrote result.csv" in done.stderr


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("job.py", "print('answer'\n", "is not valid Python"),
        ("report.ipynb", '{"cells": []}', "is a notebook"),
        ("query.sql", "select 42\n", "not clear how to run"),
    ],
)
def test_what_cannot_be_run_is_refused_before_any_vm(start_cloud, vm, name, text, cause):
    cloud = start_cloud("ec2", guests="none")
    Path(name).write_text(text)
    assert cause in vm("run", "--cloud", "ec2", *CHEAP_FLAGS, name, status=125).stderr
    assert cloud.machines == []


def test_up_takes_files(local, vm):
    Path("rates.csv").write_text("7")
    vm("up", "--cloud", "local", "--name", "etl", "--file", "rates.csv", *CHEAP_FLAGS)
    with LocalVMCluster.from_name("etl") as cluster, cluster.get_client() as client:
        assert client.run_on_scheduler(Path("rates.csv").read_text) == "7"


@pytest.mark.slow
def test_a_computer_with_no_record_waits_for_the_stored_output(folder, local, vm):
    Path("job.py").write_text("import time; time.sleep(8); print('answer'); raise SystemExit(7)")
    stored = ("--output", folder / "out")
    vm("run", "--cloud", "local", "--detach", "--name", "etl", *stored, *CHEAP_FLAGS, "job.py")
    # It sees the same cloud, and has no keys.
    Path("other").mkdir()
    Path("other/local").symlink_to(Path(os.environ["DASK_VM_HOME"], "local"))
    elsewhere = {"DASK_VM_HOME": str(folder / "other")}
    done = vm("wait", "--cloud", "local", "etl", *stored, env=elsewhere, status=7)
    assert done.stdout == "answer\n"
