"""Inputs and results in S3, with s3fs in an environment of its own: it pins botocore."""

import json
import os
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
from uv import find_uv_bin

from tests.kit import assert_nothing_left, until

JOB = """
import os, sys, fsspec
with fsspec.open(sys.argv[1]) as file:
    number = int(file.read())
with open("out", "wb") as file:
    file.write(bytes(60_000_000 // number))
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_detached_batch_reads_and_writes_a_bucket(start_cloud, tmp_path):
    uv, programs, project = find_uv_bin(), tmp_path / "venv" / "bin", Path(__file__).parents[2]
    subprocess.run([uv, "venv", "--python", sys.executable, programs.parent], check=True)
    install = [uv, "pip", "install", "--python", programs / "python", "s3fs>=2025", project]
    subprocess.run([*install, "--quiet", "--compile-bytecode"], check=True)
    cloud = start_cloud("ec2")
    cloud.add_bucket("data", {"in/a b.txt": b"1", "in/zero.txt": b"0", "in/other.csv": b""})
    s3 = boto3.client("s3")
    Path("job.py").write_text(JOB)

    def vm(*words, status, **env):
        command = [programs / "dask-vm", "--cloud", "ec2", *words]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    results, elsewhere = ("--results", "s3://data/out"), {"DASK_VM_HOME": str(tmp_path / "other")}
    flags = ["--name", "tiles", "--inputs", "s3://data/in/*.txt", *results, "--pull", "out"]
    command = ["--", "python", "job.py", "{}"]
    flags.append("--forward-credentials")
    no_keys = 'worker_options={"env": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": ""}}'
    vm("batch", "--detach", *flags, "-o", no_keys, *command, status=0)
    assert "the workers cannot write to the results" in vm("wait", "tiles", status=1)
    until(lambda: not cloud.vms)

    vm("batch", "--detach", *flags, *command, status=0)
    assert "ZeroDivisionError" in vm("wait", "tiles", *results, status=1, **elsewhere)
    until(lambda: not cloud.vms)
    assert "zero.txt' failed" in vm("logs", "tiles", *results, status=0, **elsewhere)
    vm("reap", "--yes", status=0)

    s3.put_object(Bucket="data", Key="in/zero.txt", Body=b"1000")
    again = vm("batch", *flags, "--json", *command, status=0, **elsewhere)
    assert (json.loads(again)["skipped"], json.loads(again)["succeeded"]) == (1, 2)
    objects = s3.list_objects_v2(Bucket="data", Prefix="out/")["Contents"]
    pulled = sorted(each["Size"] for each in objects if each["Key"].endswith("/files/out"))
    assert pulled == [60_000, 60_000_000]
    assert_nothing_left(cloud)
