import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_vmprovider import errors
from dask_vmprovider.model import VMState
from tests.gcp.conftest import Driver, eventually


def test_a_fresh_project_needs_no_options_and_few_calls(gce, caplog):
    driver = Driver()
    request = driver.request(3)
    assert len(gce.calls) <= 11
    gce.calls.clear()

    launched = driver.provider.launch(request)

    assert len(gce.calls) == 3
    assert {call.caller for call in gce.calls} == {gce.auth.user}
    assert launched.shortfall is None
    assert [(vm.name, vm.private_address, vm.public_address) for vm in launched.vms] == [
        (m.name, m.private_address, m.public_address) for m in gce.vms
    ]
    assert all(abs(vm.created - time.time()) < 30 for vm in launched.vms)
    wanted = gce.vms[0].properties
    assert (wanted.machine_type["name"], wanted.account) == ("e2-standard-4", None)
    assert (wanted.disk["sizeGb"], wanted.disk["labels"]) == ("50", request.labels)
    assert wanted.user_data == request.user_data
    assert caplog.text == ""


def test_each_family_gets_an_ssd_and_an_image_that_suit_it(gce):
    expected = {
        "e2-standard-4": ("pd-balanced", "amd64"),
        "custom-4-16384": ("pd-balanced", "amd64"),
        "n2-custom-4-32768": ("pd-balanced", "amd64"),
        "c3-standard-4": ("pd-balanced", "amd64"),
        "n4-standard-4": ("hyperdisk-balanced", "amd64"),
        "t2a-standard-4": ("pd-balanced", "arm64"),
        "c4a-standard-4": ("hyperdisk-balanced", "arm64"),
    }
    driver = Driver(machine_type=list(expected), zone="us-central1-a")
    for choice, (disk_type, architecture) in enumerate(expected.values()):
        driver.launch(choice=choice)
        disk = gce.vms[-1].properties.disk
        assert disk["type"] == disk_type
        assert f"ubuntu-2604-lts-{architecture}-v" in disk["sourceImage"]


def test_offerings_rank_by_type_then_zone_and_skip_where_a_type_is_not_sold(gce):
    zones = ["us-central1-f", "us-east1-b"]
    found = Driver(machine_type=["t2a-standard-2", "n2-custom-4-32768"], zone=zones).prepare()
    assert [(o.zone, o.architecture, o.cpus, o.memory >> 30) for o in found] == [
        ("us-central1-f", "aarch64", 2, 8),
        ("us-central1-f", "x86_64", 4, 32),
        ("us-east1-b", "x86_64", 4, 32),
    ]


def test_the_previous_lts_stands_in_for_a_missing_one(gce):
    gce.catalog.images = {k: v for k, v in gce.catalog.images.items() if "2604" not in k}
    Driver().launch()
    assert "ubuntu-2404-lts" in gce.vms[0].properties.disk["sourceImage"]


@pytest.mark.parametrize(
    "spelling",
    [
        "mine",
        "family/ours",
        "global/images/mine",
        "projects/test-project/global/images/family/ours",
        "https://www.googleapis.com/compute/v1/projects/test-project/global/images/mine",
    ],
)
def test_an_image_is_found_however_it_is_written(gce, spelling):
    path = gce.catalog.add_image("mine", family="ours", size=80)
    Driver(source_image=spelling).launch()
    disk = gce.vms[0].properties.disk
    assert (disk["sourceImage"].endswith(path), disk["sizeGb"]) == (True, "80")


def test_options_reach_the_vm(gce):
    (vm,) = Driver(
        machine_type="n2-standard-2",
        on_host_maintenance="terminate",
        disk_type="pd-ssd",
        filesystem_size=200,
        instance_labels={"team": "data"},
        network_tags=["mine"],
        service_account="default",
        instance_scopes=["storage-ro"],
        public_ip=False,
    ).launch()
    (machine,) = gce.vms
    wanted = machine.properties
    assert (wanted.disk["type"], wanted.disk["sizeGb"]) == ("pd-ssd", "200")
    assert vm.labels["team"] == wanted.disk["labels"]["team"] == "data"
    assert wanted.account["scopes"] == ["https://www.googleapis.com/auth/devstorage.read_only"]
    assert machine.scheduling == {"onHostMaintenance": "TERMINATE"}
    assert "mine" in machine.tags
    assert vm.public_address is None


def test_a_preempted_vm_gets_the_long_notice_and_leaves_no_disk(gce):
    gce.deletion_seconds = 0
    driver = Driver(spot=True)
    (vm,) = driver.launch(spot=True, max_lifetime=3600)
    assert vm.spot
    assert gce.vms[0].scheduling["preemptionNoticeDuration"] == {"seconds": 120}
    gce.preempt(gce.vms[0])
    assert (driver.list(), gce.instances.existing_disks()) == ([], [])


def test_the_lifetime_is_kept_within_the_clouds_bounds(gce):
    driver = Driver()
    for lifetime in (5, 90.5, 121 * 86400, None):
        driver.launch(max_lifetime=lifetime)
    limits = [m.scheduling.get("maxRunDuration") for m in gce.vms]
    assert limits == [{"seconds": 30}, {"seconds": 91}, None, None]


def test_the_cloud_ends_a_vm_at_its_lifetime_unless_it_has_powered_off(gce):
    gce.run_duration_scale = 0.02
    driver = Driver()
    driver.launch(2, max_lifetime=30)
    stopped = gce.vms[0]
    gce.powered_off(stopped)
    eventually(lambda: len(driver.list()) == 1)
    assert gce.vms == [stopped]
    assert driver.states() == [VMState.STOPPED]


@pytest.mark.parametrize("lag", [0, 60])
def test_a_partial_fill_names_its_vms_and_its_cause(gce, lag):
    gce.capacity[("us-central1-a",)], gce.listing_lag = 3, lag
    driver = Driver()
    request = driver.request(8)
    for _ in range(2):
        launched = driver.provider.launch(request)
        assert [vm.name for vm in launched.vms] == [m.name for m in gce.vms]
        assert len(launched.vms) == 3
        assert isinstance(launched.shortfall, errors.CapacityError)


def test_a_quota_that_cuts_a_batch_short_is_named(gce):
    gce.cpu_quota = 8
    driver = Driver()
    launched = driver.provider.launch(driver.request(5))
    assert len(launched.vms) == 2
    assert isinstance(launched.shortfall, errors.QuotaError)
    assert "'CPUS' exceeded. Limit: 8.0" in str(launched.shortfall)


@pytest.mark.parametrize(
    "fault",
    [
        "lose-reply:launch:times=3",
        "throttle:launch",
        "server-error:zoneOperations.wait",
        "dies-at-birth",
        "denied:list:times=always",
    ],
)
def test_a_launch_makes_its_vm_once_whatever_goes_wrong(gce, fault):
    driver = Driver()
    request = driver.request()
    injected = gce.inject(fault)
    for _ in range(2):
        assert [vm.name for vm in driver.provider.launch(request).vms] == request.names
    assert injected.fired
    assert len(gce.machines) == 1


def test_a_launch_that_cannot_be_followed_does_not_claim_to_have_failed(gce):
    driver = Driver()
    request = driver.request()
    gce.inject("denied:zoneOperations.wait")
    with pytest.raises(errors.TransientError, match=r"unknown.*compute\.zoneOperations\.get"):
        driver.provider.launch(request)
    assert len(driver.provider.launch(request).vms) == len(gce.vms) == 1


def test_a_refusal_after_a_lost_reply_does_not_claim_that_nothing_was_made(gce):
    driver = Driver()
    request = driver.request()
    gce.inject("lose-reply:launch:times=2")  # httplib2 itself resends once
    gce.inject("denied:launch")
    with pytest.raises(errors.TransientError, match="unknown"):
        driver.provider.launch(request)
    assert len(gce.vms) == 1


def test_a_wait_that_returns_early_is_repeated_without_spinning(gce):
    driver = Driver()
    request = driver.request()
    gce.operation_seconds, gce.wait_seconds = 0.4, 0
    (vm,) = driver.provider.launch(request).vms
    assert vm.state is VMState.RUNNING
    assert gce.count("zoneOperations.wait") <= 6


def test_threads_launch_side_by_side(gce):
    driver = Driver()
    requests = [driver.request(count) for count in (1, 2, 3, 90, 150)]
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(driver.provider.launch, requests))
    for request, launched in zip(requests, results, strict=True):
        assert [vm.name for vm in launched.vms if vm.private_address] == request.names


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        ((403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded."), errors.QuotaError),
        ((400, "INVALID_USAGE", "No such setting."), errors.ConfigurationError),
        ((503, "ZONE_RESOURCE_POOL_EXHAUSTED", "None is left."), errors.CapacityError),
    ],
)
def test_a_launch_that_only_says_it_fell_short_is_asked_why_once(gce, failure, error):
    gce.hides_launch_causes, gce.launch_failures = True, [failure, failure]
    driver = Driver()
    with pytest.raises(error, match=failure[1]):
        driver.launch(3)
    gce.inject("throttle:zoneOperations.list:times=always")
    with pytest.raises(errors.CapacityError, match="did not say why"):
        driver.launch(3)
    assert [call.operation for call in gce.calls].count("zoneOperations.list") == 2
