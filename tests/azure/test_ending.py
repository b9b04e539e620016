"""A VM that is merely off is billed, so each must be deleted or deallocated with no client."""

import contextlib
import time
import warnings

import pytest

from dask_vmprovider.agent.clouds import azure_release
from dask_vmprovider.azure import AzureVMCluster
from dask_vmprovider.errors import ConfigurationError, PermissionDeniedError, VMProviderWarning
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.session import auto_shutdown
from tests.azure.kit import Start
from tests.clouds.azure import wire
from tests.clouds.web import Server
from tests.faults.kit import expect, running, script
from tests.kit import assert_nothing_left, until

MINUTE = 60
allow_schedule = pytest.mark.filterwarnings("ignore:The VMs cannot be given")


def kill_a_client(cloud, **options):
    cloud.host.kind = "process"
    body = f"Cluster(n_workers=1, no_client_timeout=5, **{options!r}); print('up'); input()"
    with script(cloud, body) as client:
        expect(client, "up")
        assert len(cloud.billed) == 2


@pytest.fixture
def release(cloud, monkeypatch):
    """Runs a VM's last step, against its metadata service."""

    def release(machine, patience=0):
        with contextlib.closing(
            Server(lambda request: cloud.metadata(machine, request))
        ) as service:
            monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", service.url)
            azure_release.release(patience)

    return release


def may(cloud, machine, action, resource_id):
    (identity,) = machine.record.body["identity"]["userAssignedIdentities"]
    cloud.settle()
    principal = cloud.resources.get(identity)["properties"]["principalId"]
    return cloud.auth.allows(principal, action, resource_id)


def test_an_owners_killed_client_leaves_nothing_even_before_the_role_works(cloud):
    cloud.auth.role_seconds = 15
    kill_a_client(cloud)
    until(lambda: not (cloud.vms or cloud.other_left()))


@pytest.mark.slow
def test_in_the_users_group_a_killed_client_leaves_only_a_free_identity(cloud):
    cloud.auth.set_user("Owner", cloud.add_group("team"))
    kill_a_client(cloud, resource_group="team")
    until(lambda: not cloud.vms)
    assert [each.split()[0] for each in cloud.other_left()] == [wire.IDENTITIES]
    AzureVMCluster.reap(resource_group="team")
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_contributors_killed_client_is_billed_until_azure_deallocates(cloud):
    cloud.auth.set_user("Contributor")
    kill_a_client(cloud)
    until(lambda: not running(cloud))
    assert len(cloud.billed) == 2
    cloud.pass_time(51 * MINUTE)
    assert (len(cloud.vms), cloud.billed) == (2, [])
    AzureVMCluster.reap()
    assert_nothing_left(cloud)


def test_a_client_that_lives_keeps_putting_the_shutdown_off(cloud, launch, monkeypatch):
    monkeypatch.setattr(auto_shutdown, "PAUSE", 0.2)
    cloud.host.kind = "scheduler"
    cloud.auth.set_user("Contributor")
    with pytest.warns(VMProviderWarning, match="deallocates them at most 1 hour after"):
        cluster = launch(cloud, name="kept")
    (schedule,) = until(lambda: cloud.resources.of_kind(wire.SCHEDULES))

    def minutes_left():
        with cloud.lock:
            found = cloud.resources.things.get(schedule["id"].lower(), {"_due": 0})
            return (found["_due"] - time.time()) / MINUTE

    # As after a sleep, and then after one so long that Azure would ignore a mere change.
    for minutes in (40, 10):
        with cloud.lock:
            at = time.time() + minutes * MINUTE
            schedule = cloud.resources.get(schedule["id"])
            schedule["_due"] = at
            schedule["properties"]["dailyRecurrence"]["time"] = time.strftime(
                "%H%M", time.gmtime(at)
            )
        until(lambda: 58 < minutes_left() <= 60)

    with pytest.warns(VMProviderWarning, match="shuts down the VMs of 'kept' at"):
        cluster.detach()
    AzureVMCluster.from_name("kept", progress="none").shutdown()
    assert_nothing_left(cloud)


@pytest.mark.parametrize("obstacle", ["no right", "not registered"])
def test_with_no_way_to_end_the_billing_the_risk_must_be_accepted(cloud, obstacle):
    cloud.auth.set_user("Contributor", cloud.add_group("team"))
    if obstacle == "no right":
        cloud.denied.add(f"{wire.SCHEDULES}/write")
    else:
        cloud.unregistered.add("Microsoft.DevTestLab")
    with pytest.raises(PermissionDeniedError, match="accept_billing_risk=True"):
        Start(resource_group="team").launch()
    assert cloud.machines == []

    with pytest.warns(VMProviderWarning, match="billed until you delete them"):
        assert Start(resource_group="team", accept_billing_risk=True).launch().vms


def test_a_contributor_can_use_an_identity_that_an_administrator_made(cloud, release):
    cloud.auth.set_user("Contributor")
    able = cloud.add_identity([f"{wire.VMS}/delete"])
    with warnings.catch_warnings(action="error", category=VMProviderWarning):
        Start(managed_identity=able).launch()
    release(cloud.machines[0])
    assert cloud.vms == []

    with pytest.warns(VMProviderWarning, match="Azure deallocates them"):
        Start(managed_identity=cloud.add_identity(["*/read"], "reader")).launch()
    release(cloud.machines[1])
    assert cloud.count("guest:virtualMachines.delete") == 1


@pytest.mark.parametrize("options", [{}, {"resource_group": "team"}])
def test_tasks_can_end_their_own_cluster_and_do_nothing_else(cloud, options):
    team = cloud.add_group("team")
    Start(**options).launch(2)
    Start(**options).launch()
    ours, sibling, theirs = cloud.machines
    assert may(cloud, ours, f"{wire.VMS}/delete", sibling.record.id)
    assert not may(cloud, ours, f"{wire.VMS}/delete", theirs.record.id)
    assert not may(cloud, ours, f"{wire.GROUPS}/delete", team)
    for verb in ("write", "read", "runCommand/action"):
        assert not may(cloud, ours, f"{wire.VMS}/{verb}", ours.record.id)


def test_the_schedulers_vm_takes_a_hung_worker_with_it_and_a_worker_takes_only_itself(
    cloud, release
):
    start = Start()
    start.launch(role=SCHEDULER)
    start.launch(2)
    scheduler, worker, hung = cloud.machines
    release(worker)
    assert cloud.vms == [scheduler, hung]
    release(scheduler)
    assert_nothing_left(cloud)


def test_a_vm_that_may_not_delete_its_disk_deallocates_itself(cloud, release):
    cloud.checks_linked_deletes = True
    cloud.add_group("team")
    Start(resource_group="team").launch()
    release(cloud.machines[0])
    assert (len(cloud.vms), cloud.billed) == (1, [])


@allow_schedule
def test_a_paused_vm_is_not_billed_and_is_not_shut_down_as_it_resumes(cloud):
    cloud.auth.set_user("Contributor")
    start = Start()
    vms = start.launch(2).vms
    start.provider.stop(vms)
    assert cloud.billed == []
    for schedule in cloud.resources.of_kind(wire.SCHEDULES):
        schedule["_due"] = at = time.time() + 5 * MINUTE
        schedule["properties"]["dailyRecurrence"]["time"] = time.strftime("%H%M", time.gmtime(at))
    start.provider.start(vms)
    cloud.pass_time(45 * MINUTE)
    assert len(running(cloud)) == 2


def test_detached_needs_rights_that_reach_no_further_than_the_cluster(cloud):
    with pytest.raises(ConfigurationError, match="pass it as managed_identity"):
        AzureVMCluster(detached=True, resource_group="team")
    cloud.auth.set_user("Contributor")
    with pytest.raises(PermissionDeniedError, match="detached=True needs an identity"):
        Start(detached=True).launch()
    assert cloud.machines == []
