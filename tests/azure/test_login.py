"""Finding the login, the subscription and the region, and giving tasks a token."""

import asyncio
import contextlib
import os
import sys

import pytest
from distributed import Client, Scheduler, Worker

from dask_vmprovider import Manager, errors
from dask_vmprovider.azure import AzurePreemptibleWorkerPlugin, AzureVMCluster
from tests.azure.kit import Start
from tests.clouds.azure import access, wire
from tests.clouds.web import Server
from tests.kit import CHEAP, assert_nothing_left, until


def test_without_the_extra_the_error_gives_the_install_command(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    with pytest.raises(errors.ConfigurationError, match=r'pip install "dask-vmprovider\[azure\]"'):
        AzureVMCluster(**CHEAP)


def test_a_login_without_a_second_factor_is_told_so(cloud):
    cloud.auth.has_mfa = False
    with pytest.raises(errors.CredentialsError, match="second factor"):
        AzureVMCluster(**CHEAP)
    assert_nothing_left(cloud)


def test_a_user_with_one_group_is_told_to_name_it(cloud):
    cloud.auth.set_user("Contributor", cloud.add_group("team"))
    with pytest.raises(errors.PermissionDeniedError, match="Pass resource_group="):
        AzureVMCluster(**CHEAP)


def test_the_subscription_and_the_region_are_found(cloud):
    def found(**options):
        return Start(**options).provider.site().location

    assert found() == {"subscription_id": wire.SUBSCRIPTION, "location": "eastus"}
    (cloud.config / "config").write_bytes(b"\xef\xbb\xbf[defaults]\r\nlocation = WestUS\r\n")
    assert found()["location"] == "westus"
    cloud.add_group("team", "westeurope")
    assert found(resource_group="team")["location"] == "westeurope"

    (cloud.config / "azureProfile.json").unlink()
    assert found()["subscription_id"] == wire.SUBSCRIPTION
    cloud.subscriptions.append(wire.TENANT)
    with pytest.raises(errors.ConfigurationError, match="2 subscriptions"):
        found()
    os.environ["AZURE_SUBSCRIPTION_ID"] = wire.TENANT
    assert found()["subscription_id"] == wire.TENANT
    with pytest.raises(errors.ConfigurationError, match="SubscriptionNotFound"):
        AzureVMCluster.reap()


def test_the_cli_runs_once_for_many_calls(cloud):
    Start().launch(3)
    assert len(cloud.auth.tokens) == 1


@pytest.mark.parametrize(
    ("role", "denied", "passed", "words"),
    [
        ("Owner", (), True, "delete themselves"),
        ("Contributor", (), True, "only deallocates"),
        ("Contributor", (f"{wire.SCHEDULES}/write",), False, "nothing would end"),
    ],
)
def test_doctor_says_how_the_billing_would_end(cloud, role, denied, passed, words):
    cloud.auth.set_user(role)
    cloud.denied.update(denied)
    (found,) = (each for each in Manager("azure").diagnose() if each.check == "ending")
    assert (found.passed, words in found.detail) == (passed, True)
    assert cloud.resources.things == {}


@pytest.mark.slow
def test_a_forwarded_token_is_the_users_and_opens_only_storage(cloud, launch):
    def token(scope):
        from azure.identity import DefaultAzureCredential

        try:
            return DefaultAzureCredential().get_token(scope).token
        except Exception as error:
            return str(error)

    cloud.host.kind = "process"
    with launch(cloud, n_workers=1, forward_credentials=True) as cluster, Client(cluster) as client:
        given = cloud.auth.tokens[
            client.submit(token, "https://storage.azure.com/.default").result()
        ]
        assert (given.principal, given.resource) == (access.USER, "https://storage.azure.com")
        refusal = client.submit(token, f"{access.MANAGEMENT}/.default").result()
        assert "only for Azure Storage" in refusal


async def test_their_plugin_retires_a_worker_at_the_notice(cloud):
    Start(spot=True).launch()
    (machine,) = cloud.machines
    with contextlib.closing(Server(lambda request: cloud.metadata(machine, request))) as service:
        url = f"{service.url}/metadata/scheduledevents?api-version=2020-07-01"
        plugin = AzurePreemptibleWorkerPlugin(0.01, url, termination_offset_minutes=-1)
        async with (
            Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
            Worker(scheduler.address, dashboard_address="127.0.0.1:0", plugins=[plugin]) as worker,
        ):
            await asyncio.sleep(0.2)
            assert worker.status.name == "running"
            machine.noticed = True
            await asyncio.to_thread(until, lambda: not scheduler.workers)
