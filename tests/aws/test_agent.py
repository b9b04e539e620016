import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import botocore.session
import pytest

from dask_vmprovider.agent import clouds
from tests.aws.conftest import Driver
from tests.clouds.web import Server

REGISTRY = "111122223333.dkr.ecr.us-west-2.amazonaws.com"


@pytest.fixture
def on_vm(cloud, monkeypatch):
    """Makes this process look like a VM, behind a proxy that leads nowhere."""
    server = Server(lambda request: cloud.metadata(cloud.machines[0], request))

    def enter(**arguments):
        driver = Driver(**arguments)
        driver.launch()
        os.environ.update(cloud.guest_environ(server.address))
        monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
        monkeypatch.setenv("no_proxy", "")
        return clouds.load(driver.provider.site().guest)

    yield enter
    server.close()


def test_the_spot_notice_is_seen(cloud, on_vm):
    agent = on_vm()
    assert not agent.preemption_notice()
    cloud.preempt(cloud.vms[0], notice=120)
    assert agent.preemption_notice()


def test_a_dead_metadata_service_is_no_notice(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1")
    assert not clouds.load({"kind": "ec2", "region": "us-east-2"}).preemption_notice()


def test_ecr_is_entered_with_the_instance_profile(cloud, on_vm):
    cloud.add_instance_profile("puller")
    agent = on_vm(iam_instance_profile="puller")
    cloud.inject("throttle:GetAuthorizationToken")
    assert agent.registry_login(REGISTRY) == ("AWS", cloud.registry_password)
    assert cloud.identities.keys[cloud.calls[-1].caller].principal == "role/puller-role"
    for other in ("public.ecr.aws", "docker.io", f"{REGISTRY}.example.com"):
        assert agent.registry_login(other) is None


def test_a_vm_with_no_identity_has_no_login(on_vm, caplog):
    assert on_vm().registry_login(REGISTRY) is None
    assert "instance profile" in caplog.text


def test_forwarded_credentials_read_a_private_bucket_and_are_refreshed(cloud, monkeypatch):
    cloud.add_bucket("private", {"a.csv": b"1,2"})
    # So short that botocore asks again before each use.
    cloud.token_seconds = 300
    provider = Driver().provider
    tokens = [provider.task_credentials().secret, provider.task_credentials().secret]
    variables = clouds.load(provider.site().guest).serve_credentials(lambda: tokens[0])
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    os.environ.update(variables)
    s3 = botocore.session.get_session().create_client("s3")

    while tokens:
        assert s3.get_object(Bucket="private", Key="a.csv")["Body"].read() == b"1,2"
        assert cloud.calls[-1].caller == tokens.pop(0)["AccessKeyId"]
        cloud.identities.keys[cloud.calls[-1].caller].expires = time.time()
    assert s3.meta.region_name == cloud.region
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(variables["AWS_CONTAINER_CREDENTIALS_FULL_URI"])


def test_the_token_is_also_in_a_private_file_for_rusts_object_store(tmp_path):
    # As on a VM, the agent is imported from an archive in its own folder.
    archive = tmp_path / "agent.zip"
    with zipfile.ZipFile(archive, "w") as packed:
        for name in ("__init__.py", "ec2.py"):
            packed.write(Path(clouds.__file__).with_name(name), f"clouds/{name}")
    code = """
import clouds, json, urllib.request
env = clouds.load({"kind": "ec2", "region": "r"}).serve_credentials(lambda: {"Token": "t"})
path = env["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]
headers = {"Authorization": open(path).read()}
request = urllib.request.Request(env["AWS_CONTAINER_CREDENTIALS_FULL_URI"], headers=headers)
print(json.dumps([path, json.load(urllib.request.urlopen(request))]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": archive})
    path, keys = json.loads(output)
    assert keys == {"Token": "t"}
    assert (Path(path).parent, Path(path).stat().st_mode & 0o777) == (tmp_path, 0o600)
