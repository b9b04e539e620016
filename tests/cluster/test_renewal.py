"""Forwarded credentials are renewed by whoever holds the cluster, or the user is told."""

import io
import time
import warnings
from types import SimpleNamespace

import pytest

from dask_vmprovider import EC2Cluster, Manager
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.errors import CredentialsError, VMProviderWarning, WaitTimeoutError
from dask_vmprovider.provider import TaskCredentials
from dask_vmprovider.session.forwarding import Forwarder
from tests.kit import CHEAP, until

LAPSES = r"no longer renews the forwarded credentials .* they expire in \d+ seconds, at \d{4}-"
READ_KEY = """
import json, os, urllib.request
url = os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"]
headers = {"Authorization": os.environ["AWS_CONTAINER_AUTHORIZATION_TOKEN"]}
def key():
    request = urllib.request.Request(url, None, headers)
    return json.load(urllib.request.urlopen(request))["AccessKeyId"]
"""


def key_on_vm(client):
    def read():
        exec(READ_KEY, scope := {})
        return scope["key"]()

    return client.run_on_scheduler(read)


def await_renewals(client, count=3):
    """More keys than letting go and attaching send by themselves."""
    seen = set()
    until(lambda: seen.add(key_on_vm(client)) or len(seen) > count)


@pytest.fixture
def ec2(start_cloud):
    cloud = start_cloud("ec2")
    cloud.token_seconds = 3
    return cloud


def test_whoever_attaches_renews_them_and_whoever_lets_go_is_told(ec2, launch):
    founder = launch(ec2, name="nightly", forward_credentials=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", VMProviderWarning)
        Manager("ec2").update("nightly", size=0)  # the founder goes on renewing them
    with pytest.warns(VMProviderWarning, match=LAPSES):
        founder.detach()
    try:
        cluster = EC2Cluster.from_name("nightly")
        with cluster.get_client() as client:
            await_renewals(client, 2)
        with pytest.warns(VMProviderWarning, match=LAPSES):
            cluster.close()
    finally:
        Manager("ec2").delete("nightly")


@pytest.mark.slow
def test_a_resumed_cluster_has_them_at_once(ec2):
    ec2.token_seconds = 100
    manager = Manager("ec2", **CHEAP)
    with pytest.warns(VMProviderWarning, match=LAPSES):
        manager.create("nap", forward_credentials=True)
    with pytest.warns(VMProviderWarning) as caught:
        manager.pause("nap")
    assert not any("credentials" in str(each.message) for each in caught)
    cluster = EC2Cluster.from_name("nap")
    try:
        cluster.resume()
        with cluster.get_client() as client:
            assert key_on_vm(client) in ec2.identities.keys
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_waiting_for_a_detached_script_renews_them(ec2, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        f"{READ_KEY}import time\nseen = set()\n"
        "while len(seen) < 7: seen.add(key()); time.sleep(0.2)\n"
    )
    manager = Manager("ec2", **CHEAP, **ec2.controller_options())
    with pytest.warns(VMProviderWarning, match=LAPSES):
        manager.start_script(script, name="etl", forward_credentials=True)
    try:
        with pytest.warns(VMProviderWarning, match=LAPSES), pytest.raises(WaitTimeoutError):
            manager.script_output("etl", follow=True, timeout=0.1)
        waiting = in_thread(manager.script_output, "etl", follow=True, out=io.StringIO())
        assert waiting.result(90) == 0
    finally:
        manager.delete("etl")


@pytest.mark.parametrize("later", [None, CredentialsError("The login has expired.", "Log in.")])
def test_a_login_that_gives_no_later_token_is_warned_of_once_while_there_is_time(
    later, caplog, monkeypatch
):
    now, sent = [time.time()], []
    token = TaskCredentials({"key": "hunter2"}, now[0] + 3600)

    def task_credentials():
        if later and sent:
            raise later
        return token

    forwarder = Forwarder(SimpleNamespace(task_credentials=task_credentials))
    hub = SimpleNamespace(call=lambda path, secret: sent.append(now[0]))
    monkeypatch.setattr(time, "time", lambda: now[0])
    for _ in range(300):
        forwarder.refresh(hub)
        now[0] += 15
    (warning,) = caplog.records
    assert "could not be renewed. They expire in" in warning.message
    assert "hunter2" not in warning.message
    assert warning.created < token.expires - 60
    assert max(sent) < token.expires
