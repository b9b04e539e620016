"""The cloud says no, and the user hears which no it was."""

import os
import time

import pytest

from dask_vmprovider import errors
from tests.faults.kit import no_guests, pick, placed, zones
from tests.kit import MACHINE_OPTION, assert_nothing_left, until


@pytest.fixture
def refused(cloud, launch):
    """Starts a cluster that must fail soon after the cloud's refusal, and leave nothing."""

    def refused(kind, words, **options):
        with pytest.raises(kind, match=words) as caught:
            launch(cloud, n_workers=2, **options)
        raised = time.time()
        assert type(caught.value) is kind
        assert caught.value.remedy
        # GCE's refusal of a launch is inside a reply of 200, the last that it gave.
        replies = [call for call in cloud.calls if call.answered]
        refusals = [call for call in replies if call.status >= 400] or replies
        assert not refusals or raised - refusals[-1].answered < 3
        assert_nothing_left(cloud)
        return caught.value

    return refused


def login(cloud):
    return pick(
        cloud, ec2="aws sso login", gce="gcloud auth application-default login", azure="az login"
    )


@no_guests
def test_no_credentials(cloud, refused):
    keys = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    for name in (*keys, "GOOGLE_APPLICATION_CREDENTIALS", "TEST_AZ_LOGIN"):
        os.environ.pop(name, None)
    refused(errors.CredentialsError, login(cloud))
    assert cloud.calls == []


@no_guests
def test_expired_credentials(cloud, refused):
    cloud.inject("expired-credentials:times=always")
    refused(errors.CredentialsError, login(cloud))


@no_guests
def test_the_api_is_not_enabled(cloud, refused):
    cloud.inject("api-disabled:times=always")
    refused(
        errors.APIDisabledError,
        pick(
            cloud, ec2="OptInRequired", gce="gcloud services enable", azure="az provider register"
        ),
    )


@no_guests
def test_a_missing_permission(cloud, refused):
    permission = pick(
        cloud,
        ec2="ec2:RunInstances",
        gce="compute.instances.create",
        azure="Microsoft.Compute/virtualMachines/write",
    )
    cloud.denied.add(permission)
    refused(errors.PermissionDeniedError, permission)


@no_guests
def test_the_firewall_may_not_be_created(cloud, refused):
    permission = pick(
        cloud,
        ec2="ec2:CreateSecurityGroup",
        gce="compute.firewalls.create",
        azure="Microsoft.Network/networkSecurityGroups/write",
    )
    cloud.denied.add(permission)
    refused(errors.PermissionDeniedError, permission)
    assert cloud.machines == []


@no_guests
def test_no_quota(cloud, refused):
    cloud.cpu_quota = 1
    refused(errors.QuotaError, r"CPU.* is 1, with 0 in use")
    assert cloud.count("launch") == 0

    read = pick(cloud, ec2="GetServiceQuota", gce="batch.projects.get", azure="compute.usages")
    cloud.inject(f"denied:{read}")
    refused(
        errors.QuotaError,
        pick(
            cloud, ec2="vCPUs.*limit of 1", gce="'CPUS'.*Limit: 1", azure="Regional Cores.*Limit: 1"
        ),
    )


@no_guests
def test_no_capacity_in_any_zone(cloud, refused):
    cloud.capacity[()] = 0
    error = refused(errors.CapacityError, "All choices were tried", **placed(cloud, zones(cloud)))
    assert all(zone in error.cause for zone in zones(cloud))


@no_guests
def test_an_unknown_image(cloud, refused):
    option, image = pick(
        cloud,
        ec2=("ami", "ami-01234567"),
        gce=("source_image", "absent"),
        azure=("vm_image", "a:b:c:latest"),
    )
    refused(errors.ImageError, image, **{option: image})


@no_guests
def test_an_unknown_machine_type(cloud, refused):
    name = pick(cloud, ec2="m6i.huge", gce="e2-standard-5", azure="Standard_D5s_v5")
    refused(errors.MachineTypeError, name, **{MACHINE_OPTION[cloud.kind]: name})


@no_guests
def test_no_default_network(cloud, refused):
    getattr(
        cloud,
        pick(cloud, ec2="remove_default_vpc", gce="remove_default_network", azure="add_group"),
    )()
    # Azure never has one, and so it can only be missed by name.
    options = pick(cloud, ec2={}, gce={}, azure={"resource_group": "team", "vnet": "default"})
    refused(errors.NetworkError, "default", **options)


@no_guests
def test_a_label_that_the_cloud_would_refuse(cloud, launch):
    labels = pick(
        cloud,
        ec2={"instance_tags": {"aws:x": "y"}},
        gce={"instance_labels": {"A B": ""}},
        azure={"tags": {"A B?": ""}},
    )
    with pytest.raises(errors.ConfigurationError, match=r"aws:|A B"):
        launch(cloud, **labels)
    assert cloud.calls == []


@no_guests
def test_workers_are_refused_while_the_scheduler_boots(cloud, refused):
    cloud.inject("denied:launch:skip=1:times=always")
    refused(errors.PermissionDeniedError, r"RunInstances|instances\.create|deployments/write")
    assert [machine.group for machine in cloud.machines] == ["scheduler"]


def test_a_quota_cuts_a_scale_up_short(cloud, launch, caplog):
    with launch(cloud) as cluster:
        cloud.cpu_quota = 0
        cluster.scale(2)
        with pytest.raises(errors.QuotaError):
            cluster.wait_for_workers(2)
        last_launch = [call for call in cloud.calls if cloud.verbs.get(call.operation) == "launch"]
        assert time.time() - last_launch[-1].answered < 3

        cloud.cpu_quota = 24
        cluster.scale(100)
        kept = until(lambda: cloud.worker_vms)
        with pytest.raises(errors.WaitTimeoutError, match=r"0 of 100.*requested"):
            cluster.wait_for_workers(100, timeout=1)
        assert set(kept) <= set(cloud.worker_vms)
        assert len(cloud.worker_vms) <= 5
        assert 1 <= sum("imit" in record.message for record in caplog.records) <= 2
    assert_nothing_left(cloud)
