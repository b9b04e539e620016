import contextlib
import dataclasses
import time
from types import SimpleNamespace

import botocore.exceptions
import pytest

from dask_vmprovider import errors
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.model import SCHEDULER, Group
from dask_vmprovider.session import reaper, teardown
from tests.aws.conftest import Driver
from tests.clouds.ec2 import access
from tests.clouds.ec2.access import document
from tests.clouds.web import Server

READ = "AmazonS3ReadOnlyAccess"
IAM_LISTS = ("ListRoles", "ListInstanceProfiles")


@pytest.fixture
def a_day_later(monkeypatch):
    """For reap(), which spares what is young."""
    monkeypatch.setattr(reaper, "time", SimpleNamespace(time=lambda: time.time() + 86400))


@pytest.fixture
def detach(cloud, monkeypatch):
    """Starts a scheduler's VM, and gives the client's driver and the one on that VM."""
    with contextlib.ExitStack() as stack:

        def start(**arguments):
            client = Driver(detached=True, **arguments)
            scheduler = Group(SCHEDULER, client.options.shape(SCHEDULER))
            client.provider.launch(dataclasses.replace(client.request(), group=scheduler))
            machine = cloud.vms[-1]
            server = Server(lambda request: cloud.metadata(machine, request))
            stack.callback(server.close)
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
            controller = Driver(detached=True, profile="only-on-the-laptop", **arguments)
            controller.cluster = client.cluster
            controller.provider.use_vm_identity()
            return client, controller

        yield start


def test_policies_become_a_role_that_is_waited_for_and_goes_with_the_cluster(cloud):
    own = cloud.iam.add_policy("ours", document("sqs:*"))
    cloud.inject("lose-reply:CreateRole")
    cloud.inject("lose-reply:AddRoleToInstanceProfile")
    cloud.listing_lag = 0.3
    driver = Driver(iam_policies=[READ, "ours"])
    vms = driver.launch()

    role = cloud.iam.profiles[cloud.vms[0].profile].role
    assert role.attached == [f"arn:aws:iam::aws:policy/{READ}", own]
    assert role.trusts_ec2
    assert f"delete-role --role-name {role.name}" in driver.provider.removal_command(
        driver.leftovers()
    )
    teardown.sweep(driver.provider, driver.cluster.id, vms, Deadline(10))
    assert cloud.vms == cloud.other_left() == []


def test_an_unknown_policy_is_refused_before_anything_is_made(cloud):
    with pytest.raises(errors.ConfigurationError, match="no IAM policy S3Read"):
        Driver(iam_policies="S3Read").prepare()
    assert cloud.count("CreateRole") == cloud.count("CreateSecurityGroup") == 0


def test_a_plain_cluster_never_calls_iam_and_a_reap_does_without_it(cloud, a_day_later):
    driver = Driver()
    teardown.sweep(driver.provider, driver.cluster.id, driver.launch(), Deadline(10))
    assert not any(map(cloud.count, IAM_LISTS))

    cloud.denied.add("iam:ListRoles")
    disk = cloud.add_volume(driver.cluster.labels())
    assert [each.id for each in reaper.reap(driver.provider, False, False)] == [disk.id]


def test_a_role_that_may_not_be_deleted_fails_its_makers_close_but_no_reap(
    cloud, caplog, a_day_later
):
    maker = Driver(iam_policies=READ)
    maker.prepare()
    cloud.denied.add("iam:DeleteRole")
    reaper.reap(Driver().provider, False, False)
    assert "Leaving the IAM role" in caplog.text
    with pytest.raises(errors.PermissionDeniedError, match="iam:DeleteRole"):
        maker.provider.remove(*maker.leftovers())


def test_a_reap_takes_the_roles_of_ended_clusters_in_its_own_region_only(cloud, sdk, a_day_later):
    cloud.page_size = 1
    elsewhere = "dask-vm-0123456789-tasks"
    sdk("iam").create_instance_profile(InstanceProfileName=elsewhere, Path="/dask-vm/eu-west-1/")
    live = Driver(iam_policies=READ)
    live.group = Group(SCHEDULER, live.group.shape)
    live.launch()
    Driver(iam_policies=READ, detached=True).prepare()

    assert len(reaper.reap(Driver().provider, False, False)) == 2
    assert set(cloud.iam.profiles) == {elsewhere, cloud.vms[0].profile}
    # Whoever deletes it by name does not know its options.
    teardown.sweep(Driver().provider, live.cluster.id, (), Deadline(10))
    assert cloud.other_left() == [f"instance profile {elsewhere}"]


def test_the_controller_runs_its_cluster_under_its_own_role(cloud, detach, monkeypatch):
    client, controller = detach(iam_policies=READ, security=False)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    cloud.calls.clear()
    provider, request = controller.provider, controller.request(2, spot=True)
    provider.check_control(controller.cluster, controller.group, request.offering)
    assert len(cloud.vms) == 1

    vms = provider.launch(request).vms
    assert {m.profile for m in cloud.worker_vms} == {f"dask-vm-{client.cluster.id}-tasks"}
    assert cloud.scheduler_vm.profile == f"dask-vm-{client.cluster.id}-controller"
    assert provider.prices([request.offering], controller.group.shape)[request.offering].total
    provider.relabel(vms, {"a": "b", "c": None})
    provider.delete(vms)
    assert controller.leftovers() == []
    provider.delete(controller.list())
    assert cloud.vms == []
    assert all(map(cloud.made_by_vm, cloud.calls))
    assert {call.status for call in cloud.calls} == {200, 412}

    monkeypatch.delenv("AWS_PROFILE")
    teardown.sweep(client.provider, client.cluster.id, (), Deadline(10))
    assert not cloud.made_by_vm(cloud.calls[-1])
    assert cloud.other_left() == []


def test_the_controller_may_use_the_accounts_disk_key_through_ec2_only(cloud, detach):
    cloud.customer_key = True
    client, controller = detach()
    controller.launch()
    assert len(cloud.worker_vms) == 1
    documents = cloud.iam.documents(cloud.iam.roles[f"dask-vm-{client.cluster.id}-controller"])
    assert not access.allows(documents, access.Need("kms:Decrypt"))


def test_the_controllers_role_reaches_no_other_cluster_and_cannot_be_passed_on(cloud, detach, sdk):
    others = Driver().launch()
    client, controller = detach()
    provider, request = controller.provider, controller.request()
    provider.launch(request)
    assert cloud.vms[-1].profile is None

    stranger = dataclasses.replace(controller.request(), cluster=Driver().cluster)
    heir = dataclasses.replace(controller.request(), group=Group(SCHEDULER, request.group.shape))
    for permission, call in {
        "TerminateInstances": lambda: provider.delete(others),
        "StopInstances": lambda: provider.stop(others),
        "CreateTags": lambda: provider.relabel(others, client.cluster.labels()),
        "RunInstances": lambda: provider.launch(stranger),
        "PassRole": lambda: provider.launch(heir),
    }.items():
        with pytest.raises(errors.PermissionDeniedError, match=permission):
            call()
    key = cloud.identities.keys[cloud.calls[-1].caller]
    with pytest.raises(botocore.exceptions.ClientError, match="AccessDenied"):
        sdk("iam", key).list_roles()
    assert len(cloud.vms) == 3


def test_all_that_a_users_profile_lacks_is_named(cloud, detach):
    client, controller = detach(**cloud.controller_options(missing=("launch", "list", "delete")))
    names = "ec2:DescribeInstances, ec2:RunInstances, ec2:TerminateInstances"
    with pytest.raises(errors.PermissionDeniedError, match=names):
        controller.provider.check_control(client.cluster, client.group, client.prepare()[0])
    client.launch()
    assert cloud.worker_vms[0].profile is None
    assert cloud.count("CreateRole") == 0


def test_a_vm_with_no_role_does_not_fall_back_on_keys_in_its_environment(cloud, detach):
    _, controller = detach()
    cloud.scheduler_vm.profile = None
    with pytest.raises(errors.CredentialsError, match="no identity"):
        controller.list()


def test_a_group_with_no_creation_time_is_reaped_unless_a_young_role_vouches_for_it(cloud):
    plain, with_role = Driver(security=False), Driver(security=False, iam_policies=READ)
    plain.prepare()
    with_role.prepare()
    for group in cloud.network.groups.values():
        group.tags.pop("dask-vm-created", None)
    taken = reaper.reap(Driver().provider, False, False)
    assert [(each.kind, each.cluster_id) for each in taken] == [
        ("security group", plain.cluster.id)
    ]
