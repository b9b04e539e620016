"""Launches, terminations and listings that EC2 refuses or cuts short."""

import pytest

from dask_vmprovider import errors, retry
from dask_vmprovider.aws import launch
from dask_vmprovider.aws.errors import death_remedy
from tests.aws.conftest import Driver
from tests.clouds.web import Response

both = pytest.mark.parametrize("binds", [True, False], ids=["binding", "not binding"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "pauses", lambda: iter(lambda: 0, None))


def names(vms):
    return {vm.id: vm.name for vm in vms}


@both
@pytest.mark.parametrize("spot", [False, True])
@pytest.mark.parametrize("part_fills", [False, True])
def test_a_batch_beyond_the_quota_gets_what_fits_and_only_once(cloud, binds, spot, part_fills):
    cloud.refusals_bind_tokens, cloud.part_fills_at_quota = binds, part_fills
    cloud.cpu_quota = 30
    driver = Driver()
    request = driver.request(100, spot=spot)
    launched = driver.provider.launch(request)
    assert [vm.name for vm in launched.vms] == request.names[:7]
    assert part_fills or isinstance(launched.shortfall, errors.QuotaError)
    assert names(Driver().provider.launch(request).vms) == names(launched.vms)

    cloud.calls.clear()
    with pytest.raises(errors.QuotaError):
        driver.launch(100, first=100, spot=spot)
    assert cloud.count("launch") <= 3

    cloud.cpu_quota = 1000
    assert names(driver.provider.launch(request).vms) == names(launched.vms)
    assert len(cloud.vms) == 7


@both
def test_a_quota_that_cannot_be_read_is_filled_by_halving(cloud, binds):
    cloud.refusals_bind_tokens, cloud.part_fills_at_quota = binds, False
    cloud.cpu_quota = 28
    cloud.denied.add("servicequotas:GetServiceQuota")
    driver, shortfall = Driver(), None
    while not isinstance(shortfall, errors.QuotaError):
        shortfall = driver.provider.launch(driver.request(16, first=len(cloud.vms))).shortfall
    assert len(cloud.vms) == 7


@both
def test_a_swept_security_group_is_made_again(cloud, binds):
    cloud.refusals_bind_tokens = binds
    driver = Driver()
    request = driver.request(2)
    (group,) = driver.provider.leftovers(None)
    driver.provider.remove(group)
    assert len(driver.provider.launch(request).vms) == len(cloud.vms) == 2


def test_a_token_that_another_process_used_up_is_given_up_after_a_while(cloud, monkeypatch):
    cloud.inject("stockout")
    driver, other = Driver(), Driver(instance_tags={"other": "arguments"}).provider
    request = driver.request()
    with pytest.raises(errors.CapacityError):
        driver.provider.launch(request)
    with pytest.raises(errors.TransientError, match="does not list it"):
        other.launch(request)
    monkeypatch.setattr(launch, "CONSISTENCY_SECONDS", 0)
    assert len(other.launch(request).vms) == len(cloud.vms) == 1


@pytest.mark.parametrize("distinct", [True, False])
def test_each_vm_of_a_spot_batch_has_its_own_name_everywhere(cloud, distinct):
    cloud.distinct_spot_indexes = distinct
    driver = Driver()
    request = driver.request(4, first=3, spot=True)
    vms = driver.provider.launch(request).vms
    assert [vm.name for vm in vms] == request.names
    assert cloud.count("CreateTags") == (0 if distinct else 3)
    other = Driver().provider
    assert names(other.list_vms(None)) == names(other.launch(request).vms) == names(vms)
    for machine in cloud.vms:  # as while the new tags have not reached the listings
        machine.labels["dask-vm-first"] = "3"
    assert names(driver.list()) == names(vms)


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("Client.InternalError: Client error on launch", "KMS"),
        ("Client.InvalidKMSKey.InvalidState: The key is in an incorrect state", "KMS"),
        ("Client.VolumeLimitExceeded: Volume limit exceeded", "filesystem_size"),
        ("Client.InvalidSnapshot.NotFound: No such snapshot", "ami"),
        ("Client.SomethingNew: Words", "launch"),
        ("Server.SpotInstanceTermination: Spot instance termination", ""),
        ("Server.InsufficientInstanceCapacity: Insufficient capacity", ""),
        ("Client.UserInitiatedShutdown: User initiated shutdown", ""),
        ("Client.InstanceInitiatedShutdown: Instance initiated shutdown", ""),
    ],
)
def test_only_a_lasting_cause_of_death_has_a_remedy(cloud, reason, remedy):
    cloud.launch_failure = reason
    driver = Driver()
    driver.launch(spot=True)
    (vm,) = driver.list()
    assert vm.reason == reason
    assert remedy in vm.remedy if remedy else not vm.remedy


def test_a_launcher_with_no_rights_to_the_disks_key_loses_its_vms(cloud):
    cloud.customer_key = True
    cloud.denied.add("kms:CreateGrant")
    driver = Driver()
    driver.launch(2)
    assert [(vm.alive, "KMS" in vm.remedy) for vm in driver.list()] == [(False, True)] * 2


def test_many_protected_vms_do_not_spare_the_rest(cloud):
    driver = Driver()
    vms = driver.launch(30)
    protected = cloud.vms[:25]
    for machine in protected:
        machine.stop_protected = True
    with pytest.raises(errors.PermissionDeniedError, match="--no-disable-api-stop"):
        driver.provider.delete(vms)
    assert cloud.vms == protected


@pytest.mark.parametrize("fault", ["server-error", "drop", "denied", "expired-credentials"])
def test_a_failure_on_a_later_page_fails_the_listing(cloud, fault):
    driver = Driver()
    driver.launch(3)
    cloud.page_size = 2
    cloud.inject(f"{fault}:list:skip=1:times=always")
    with pytest.raises(errors.VMProviderError):
        driver.list()


@pytest.mark.parametrize("body", [b"", b"<html><body>Sign in to the network</body></html>"])
def test_a_reply_that_is_not_ec2s_is_not_an_empty_listing(cloud, monkeypatch, body):
    monkeypatch.setattr(cloud, "handle", lambda request: Response(200, body))
    with pytest.raises(errors.TransientError):
        Driver().list()


def test_a_sweep_does_not_pass_over_roles_that_iam_failed_to_list(cloud):
    Driver(iam_policies="AmazonS3FullAccess").prepare()
    cloud.inject("server-error:ListRoles:times=always")
    with pytest.raises(errors.TransientError):
        Driver().provider.leftovers(None)


def test_a_vm_that_is_barely_described_is_still_listed_and_deleted(cloud, monkeypatch):
    driver = Driver()
    driver.launch()
    (machine,) = cloud.vms
    bare = {key: machine.describe()[key] for key in ("InstanceId", "Tags")}
    monkeypatch.setattr(machine, "describe", lambda: bare)
    (vm,) = driver.list()
    assert vm.alive
    driver.provider.delete([vm])
    assert cloud.vms == []


def test_the_cause_is_read_from_the_message_when_the_code_hides_it():
    reason = {"Code": "Server.InternalError", "Message": "Client.VolumeLimitExceeded: Exceeded"}
    assert "EBS quota" in death_remedy(reason)
