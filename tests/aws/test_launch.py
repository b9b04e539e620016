import dataclasses
import os
import shlex
import time
from types import SimpleNamespace

import pytest

from dask_vmprovider import errors
from dask_vmprovider.aws import launch
from dask_vmprovider.model import SCHEDULER, VMState
from tests.aws.conftest import Driver
from tests.clouds.ec2.catalog import CANONICAL


def test_a_fresh_account_gets_closed_ubuntu_vms_that_end_on_power_off(cloud):
    Driver().launch()

    (machine,) = cloud.vms
    assert machine.image["Name"].endswith("resolute-26.04-amd64-server-20261201")
    assert (machine.machine_type, machine.zone) == ("m6i.xlarge", "us-east-2a")
    assert [(v.size, v.type, v.goes_with_instance) for v in machine.volumes] == [(50, "gp3", True)]
    assert machine.arguments["MetadataOptions"]["HttpTokens"] == "required"
    assert [p for p in (22, 8786, 8787, 8788) if cloud.admits(machine, p, "203.0.113.7")] == [
        8786,
        8788,
    ]
    cloud.guest_exited(machine)
    assert cloud.vms == cloud.other_left() == []


def test_an_arm_machine_gets_canonicals_arm_image(cloud):
    Driver(instance_type="m7g.large").launch()
    image = cloud.vms[0].image
    assert (image["Architecture"], image["OwnerId"]) == ("arm64", "099720109477")


def test_a_thousand_vms_start_and_end_in_a_handful_of_calls(cloud):
    cloud.rate_limits = True
    driver = Driver(scheduler_instance_type="m6i.large")
    driver.provider.offerings(driver.options.shape(SCHEDULER))
    request = driver.request(1000, first=7)
    assert len(cloud.calls) <= 9

    launched = driver.provider.launch(request)
    assert [vm.name for vm in launched.vms] == request.names
    assert cloud.count("launch") == 1

    cloud.calls.clear()
    listed = driver.list()
    assert {vm.id: vm.name for vm in listed} == {vm.id: vm.name for vm in launched.vms}
    driver.provider.delete(listed)
    assert {vm.state for vm in driver.list()} == {VMState.DELETING}
    assert driver.leftovers() == []
    assert len(cloud.calls) == 6


def test_every_page_is_followed_past_empty_ones(cloud):
    cloud.page_size, cloud.empty_pages = 2, True
    driver = Driver(instance_type=["c6i.large", "m6i.large", "r6i.large"])
    assert len(driver.prepare()) == 9
    driver.launch(5)
    assert len(driver.list()) == 5
    assert "26.04" in cloud.vms[0].image["Name"]


def test_the_users_settings_reach_the_vm(cloud):
    cloud.key_pairs.add("mine")
    Driver(
        key_name="mine",
        iam_instance_profile={"Arn": cloud.add_instance_profile("reader")},
        instance_tags={"Name": "Müller & <co>", **{f"k{n}": "" for n in range(42)}},
        volume_tags={"team": "data"},
        enable_detailed_monitoring=True,
        disk_type="gp2",
        filesystem_size="100GB",
        public_ip=False,
    ).launch()

    (machine,) = cloud.vms
    (disk,) = machine.volumes
    assert (machine.profile, machine.arguments["KeyName"]) == ("reader", "mine")
    assert machine.labels["Name"] == "Müller & <co>"
    assert machine.arguments["Monitoring"] == {"Enabled": True}
    assert (disk.size, disk.type, disk.tags["team"]) == (100, "gp2", "data")
    assert machine.public_address is None


def test_the_most_tags_that_the_options_allow_fit(cloud):
    Driver(instance_tags={f"k{n}": "v" for n in range(43)}).launch()
    assert len(cloud.vms[0].labels) == 50


def test_an_image_of_the_users_sets_the_root_device_and_keeps_no_disk(cloud):
    image = cloud.catalog.add_image("big", root="/dev/xvda", size=120)
    kept = {"VolumeSize": 10, "DeleteOnTermination": False}
    image["BlockDeviceMappings"].append({"DeviceName": "/dev/sdf", "Ebs": kept})
    Driver(ami=image["ImageId"]).launch()

    assert {v.device: v.size for v in cloud.vms[0].volumes} == {"/dev/xvda": 120, "/dev/sdf": 10}
    assert cloud.other_left() == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"filesystem_size": 20}, "needs 120 GB"), ({"instance_type": "m7g.large"}, "aarch64")],
)
def test_an_unsuitable_image_is_refused_before_anything_is_made(cloud, arguments, words):
    image = cloud.catalog.add_image("big", size=120)
    with pytest.raises(errors.ImageError, match=words):
        Driver(ami=image["ImageId"], **arguments).prepare()
    assert cloud.count("CreateSecurityGroup") == 0


def test_long_user_data_is_compressed_and_refused_only_if_that_fails(cloud):
    driver, text = Driver(), "#cloud-config\n" + "# é\n" * 9000
    driver.launch(user_data=text)
    assert cloud.vms[0].user_data == text
    with pytest.raises(errors.ConfigurationError, match="16384"):
        driver.launch(user_data=os.urandom(20000).hex())


def test_a_partial_fill_keeps_the_first_names(cloud):
    cloud.capacity[("us-east-2a",)] = 2
    driver = Driver()
    request = driver.request(5)
    launched = driver.provider.launch(request)
    assert [vm.name for vm in launched.vms] == request.names[:2]
    assert isinstance(launched.shortfall, errors.CapacityError)


def test_a_lost_reply_does_not_double_the_batch(cloud):
    cloud.inject("lose-reply:launch")
    assert len(Driver().launch(3)) == len(cloud.vms) == 3


def test_a_refusal_after_a_lost_reply_leaves_the_outcome_unknown(cloud):
    cloud.inject("lose-reply:launch")
    cloud.inject("denied:launch")
    with pytest.raises(errors.TransientError, match="may exist"):
        Driver().launch()
    assert len(cloud.vms) == 1


def test_a_repeat_finds_a_batch_of_which_one_has_died(cloud):
    cloud.deletion_seconds = 0
    cloud.inject("dies-at-birth")
    driver = Driver()
    request = driver.request(3)
    first, again = driver.provider.launch(request), driver.provider.launch(request)
    assert [vm.id for vm in again.vms] == [vm.id for vm in first.vms]
    assert "Server.InternalError" in again.vms[-1].reason


def test_spot_is_one_time_and_bounded_by_the_price(cloud):
    (vm,) = Driver(spot=True, max_spot_price=0.06).launch(spot=True)
    (request,) = cloud.spot_requests.values()
    assert (vm.spot, request.persistent) == (True, False)
    assert request.tags["dask-vm-cluster"] == vm.cluster_id
    with pytest.raises(errors.CapacityError, match="max_spot_price"):
        Driver(spot=True, max_spot_price=0.01).launch(spot=True)


def test_a_new_group_and_a_new_instance_profile_are_waited_for(cloud):
    driver = Driver(iam_instance_profile="fresh")
    cloud.listing_lag = 0.3
    driver.prepare()
    cloud.add_instance_profile("fresh")
    driver.launch()
    assert cloud.vms[0].profile == "fresh"
    assert cloud.count("CreateSecurityGroup") == 1


def test_an_instance_profile_that_never_appears_is_named(cloud, monkeypatch):
    monkeypatch.setattr(launch, "NEW_PROFILE_SECONDS", 0.1)
    with pytest.raises(errors.ConfigurationError, match=r"profile does not exist.*typo"):
        Driver(iam_instance_profile="typo").launch()


def test_deleting_waits_for_a_vm_that_ec2_does_not_know_yet(cloud):
    driver = Driver()
    driver.prepare()
    time.sleep(0.4)
    cloud.listing_lag = 0.4
    vms = driver.launch(2)
    assert driver.list() == []
    driver.provider.delete(vms)
    assert cloud.vms == []


def test_a_stale_or_protected_vm_does_not_spare_the_rest(cloud):
    driver = Driver()
    vms = driver.launch(4)
    stale = dataclasses.replace(vms[0], id="i-0123456789abcdef0", created=time.time() - 7200)
    protected = cloud.vms[1]
    protected.protected = True
    with pytest.raises(errors.PermissionDeniedError, match=protected.id):
        driver.provider.delete([stale, *vms])
    assert cloud.vms == [protected]


def test_detached_disks_and_open_spot_requests_are_leftovers(cloud):
    driver = Driver()
    (vm,) = driver.launch(spot=True)
    disk = cloud.add_volume(driver.cluster.labels())
    request = cloud.add_spot_request(driver.cluster.labels())
    users = cloud.add_volume({"team": "data"})

    found = driver.leftovers()
    assert {each.id for each in found} == {disk.id, request.id}
    lines = [
        shlex.split(line) for line in driver.provider.removal_command([vm, *found]).split("\n")
    ]
    assert lines[0][:5] == ["aws", "--region", "us-east-2", "ec2", "terminate-instances"]
    assert [line[-1] for line in lines] == [vm.id, vm.id, request.id, disk.id]

    for each in found * 2:
        driver.provider.remove(each)
    assert driver.leftovers() == cloud.other_left() == []
    assert users.id in cloud.volumes


@pytest.mark.parametrize("machine_type", ["m6i.large", "m4.large"])
def test_the_console_is_read_on_new_and_old_machines(start_cloud, machine_type):
    cloud = start_cloud("ec2", guests="process")
    cloud.inject("powers-off")
    driver = Driver(instance_type=machine_type)
    (vm,) = driver.launch()
    while cloud.vms:
        time.sleep(0.01)
    assert "Booting Linux" in driver.provider.console(vm)
    cloud.denied.add("ec2:GetConsoleOutput")
    assert driver.provider.console(vm) == ""


def test_a_later_ubuntu_is_used_only_once_no_tested_one_is_offered(cloud, monkeypatch):
    in_2029 = time.gmtime(1_870_000_000)
    monkeypatch.setattr("dask_vmprovider.aws.images.time", SimpleNamespace(gmtime=lambda: in_2029))
    name = "ubuntu/images/hvm-ssd-gp3/ubuntu-later-28.04-amd64-server-20280501"
    later = cloud.catalog.add_image(name, owner=CANONICAL, day="2028-05-01")
    Driver().launch()
    assert "26.04" in cloud.vms[-1].image["Name"]

    for image in cloud.catalog.images.values():
        image["State"] = "available" if image is later else "deregistered"
    Driver().launch()
    assert cloud.vms[-1].image is later
