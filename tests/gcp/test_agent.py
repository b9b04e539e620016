import os
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

from dask_vmprovider.agent import clouds
from tests.clouds.gce.auth import DEFAULT_ACCOUNT
from tests.gcp.conftest import Driver


@pytest.fixture
def boot(gce, enter):
    """Launches a VM, and returns the agent's view of the cloud from it."""

    def boot(**options):
        driver = Driver(**options)
        driver.launch()
        enter(gce.vms[-1])
        return clouds.load(driver.provider.site().guest)

    return boot


def test_the_notice_of_preemption_is_read_past_any_proxy(gce, boot):
    guest = boot()
    os.environ.update(http_proxy="http://127.0.0.1:1", no_proxy="")
    assert not guest.preemption_notice()
    gce.preempt(gce.vms[0], notice=60)
    assert guest.preemption_notice()


@pytest.mark.parametrize(
    ("options", "has_role", "goes"),
    [
        ({}, True, False),
        ({"service_account": "default"}, False, False),
        ({"service_account": "default", "instance_scopes": "storage-ro"}, True, False),
        ({"service_account": "default"}, True, True),
    ],
)
def test_a_vm_deletes_itself_only_if_its_account_may(gce, boot, options, has_role, goes):
    gce.auth.accounts[DEFAULT_ACCOUNT] = has_role
    boot(**options).delete_self()
    assert (gce.vms == []) == goes
    assert gce.count("delete") == bool(options)


def test_self_deletion_outlasts_throttling(gce, boot):
    gce.auth.accounts[DEFAULT_ACCOUNT] = True
    gce.inject("throttle:delete")
    boot(service_account="default").delete_self()
    assert gce.vms == []
    assert (gce.calls[-1].caller, gce.calls[-1].machine) == (DEFAULT_ACCOUNT, gce.machines[0])


def test_the_vms_token_goes_only_to_googles_registries(gce, boot):
    assert boot().registry_login("gcr.io") is None
    guest = boot(service_account="default")
    for registry in ("gcr.io", "eu.gcr.io", "us-central1-docker.pkg.dev"):
        user, token = guest.registry_login(registry)
        assert (user, gce.auth.tokens[token].email) == ("oauth2accesstoken", DEFAULT_ACCOUNT)
    for registry in ("docker.io", "notgcr.io", "gcr.io.example.com"):
        assert guest.registry_login(registry) is None


def test_a_dead_metadata_service_raises_nothing():
    os.environ["GCE_METADATA_HOST"] = "127.0.0.1:1"
    guest = clouds.load({"kind": "gce"})
    guest.delete_self()
    assert (guest.preemption_notice(), guest.registry_login("gcr.io")) == (False, None)


TASK = """
from google.auth.compute_engine import Credentials, _metadata
from google.auth.transport.requests import Request

credentials, request = Credentials(), Request()
print(_metadata.ping(request), _metadata.get_project_id(request))
print(_metadata.get(request, "instance/name"))
for _ in range(2):
    credentials.refresh(request)
    print(credentials.valid, credentials.token)
"""


def test_google_auth_gets_and_refreshes_the_forwarded_token(gce, boot):
    guest, provider = boot(), Driver().provider
    forwarded = [provider.task_credentials() for _ in range(2)]
    first, second = (each.secret["token"] for each in forwarded)
    assert first != second
    assert first not in repr(forwarded)
    assert forwarded[0].expires == pytest.approx(gce.auth.tokens[first].expires, abs=30)
    env = {**os.environ, **guest.serve_credentials(lambda: forwarded.pop(0).secret)}
    assert env["GCE_METADATA_MTLS_MODE"] == "none"
    output = subprocess.check_output([sys.executable, "-c", TASK], env=env, text=True)
    assert output.split() == ["True", gce.project, gce.vms[0].name, "True", first, "True", second]


@pytest.mark.parametrize(
    ("headers", "seconds", "status"), [({}, 600, 403), ({"Metadata-Flavor": "Google"}, -1, 404)]
)
def test_no_token_is_served_to_a_stray_request_or_after_it_expires(headers, seconds, status):
    os.environ["GCE_METADATA_HOST"] = "127.0.0.1:1"
    secret = {"token": "hunter2", "expires": time.time() + seconds}
    host = clouds.load({"kind": "gce"}).serve_credentials(lambda: secret)["GCE_METADATA_HOST"]
    url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(urllib.request.Request(url, headers=headers))
    assert caught.value.code == status
    assert b"hunter2" not in caught.value.read()
