"""Logins that change, quota projects, and networks that swallow packets."""

import contextlib
import json
import os
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dask_vmprovider import errors
from dask_vmprovider.gcp import connection
from tests.gcp.conftest import Driver, eventually


@pytest.mark.parametrize("act", ["list", "delete", "token"])
@pytest.mark.parametrize("as_option", [False, True])
def test_a_fresh_login_reaches_a_running_provider(gce, act, as_option):
    driver = Driver(service_account_credentials=str(gce.key_file) if as_option else None)
    vms = driver.launch()
    call = {
        "list": driver.list,
        "delete": lambda: driver.provider.delete(vms),
        "token": driver.provider.task_credentials,
    }[act]
    gce.auth.key_id = "newer"
    gce.auth.expire_tokens()
    with pytest.raises(errors.CredentialsError, match="login"):
        call()
    gce.key_file.write_text(json.dumps({**gce.auth.key(), "project_id": "another-project"}))
    call()
    eventually(lambda: len(driver.list()) == (act != "delete"))


@pytest.mark.parametrize("method", ["regions.get", "tpu:projects.locations.nodes.list"])
@pytest.mark.parametrize(
    ("usable", "error", "remedy"),
    [
        ({}, errors.CredentialsError, "serviceUsageConsumer in old-project"),
        ({"old-project": False}, errors.APIDisabledError, r"enable \S+ --project old-project"),
    ],
)
def test_a_quota_project_is_blamed_for_its_own_faults(gce, method, usable, error, remedy):
    os.environ["GOOGLE_CLOUD_QUOTA_PROJECT"] = "old-project"
    gce.quota_projects |= usable
    where = {"parent": "projects/p/locations/-"} if ":" in method else {"region": "us-east1"}
    with pytest.raises(error, match=remedy) as caught:
        Driver().provider._project.api.call(method, **where)
    assert "set-quota-project test-project" in caught.value.remedy


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=compute.test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_a_silent_address_is_passed_over_and_the_certificate_still_checked(
    gce, monkeypatch, tmp_path
):
    context, resolve = self_signed(tmp_path / "server.pem"), socket.getaddrinfo

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as peer:
            context.wrap_socket(peer, server_side=True).close()

    def both(host, *args, **kwargs):
        if host != "compute.test":
            return resolve(host, *args, **kwargs)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", s.getsockname()) for s in listeners]

    # With its queue full, a listener drops what else comes.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as silent,
        socket.create_connection(silent.getsockname()),
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        listeners = silent, server
        threading.Thread(target=serve, daemon=True).start()
        monkeypatch.setattr(socket, "getaddrinfo", both)
        monkeypatch.setattr(connection, "ADDRESS_SECONDS", 0.2)
        port = silent.getsockname()[1]
        os.environ["CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE"] = f"https://compute.test:{port}/v1/"
        api = Driver().provider._project.api
        with pytest.raises(errors.ConfigurationError, match="certificate was not accepted"):
            api.send(api.request("regions.get", region="us-east1"), seconds=3)
