import os
import subprocess

import pytest
import yaml

from dask_vmprovider import errors
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.agent import clouds
from dask_vmprovider.gcp.tpu.release import release
from dask_vmprovider.model import SCHEDULER, VMState
from dask_vmprovider.session import reaper, teardown
from tests.gcp.conftest import Driver, eventually

FILES = [{"path": "/var/lib/dask-vm/a b", "permissions": "0600", "content": "'$x'\nEOF\n"}]


@pytest.fixture
def tpu(gce):
    return lambda **more: Driver(**{"tpu_type": "v5litepod-16", **gce.controller_options(), **more})


def tpu_calls(gce):
    return sum(call.operation.startswith("tpu:") for call in gce.calls)


def test_a_slice_is_one_vm_with_all_its_hosts(gce, tpu):
    driver = tpu(instance_labels={"team": "ml"})
    driver.launch(group=SCHEDULER)
    request = driver.request(spot=True)
    gce.inject("lose-reply:launch:times=2")
    for _ in range(2):
        assert [vm.name for vm in driver.provider.launch(request).vms] == request.names
    vm = driver.list()[1]
    assert vm.hosts == tuple(host.private_address for host in gce.worker_vms)
    assert (request.offering.hosts, len(vm.hosts), vm.private_address) == (4, 4, vm.hosts[0])
    assert (vm.state, vm.spot, vm.labels["team"]) == (VMState.RUNNING, True, "ml")
    assert gce.admits(gce.scheduler_vm, 8788, gce.worker_vms[3])
    assert "tpus tpu-vm delete" in driver.provider.removal_command([vm])
    with pytest.raises(errors.ConfigurationError, match="cannot be paused"):
        driver.provider.stop([vm])
    gce.tpus.preempt(gce.tpus.nodes[0])
    assert (driver.list()[1].state, driver.list()[1].reason) == (VMState.STOPPED, "PREEMPTED")


def test_a_single_host_type_goes_through_compute_engine(gce):
    driver = Driver(tpu_type="ct6e-standard-4t")
    request = driver.request()
    driver.provider.launch(request)
    assert "-tpu-" in gce.vms[0].properties.disk["sourceImage"]
    assert (request.offering.gpus, tpu_calls(gce)) == (0, 0)


@pytest.mark.parametrize(
    ("cause", "error", "words"),
    [
        ("stockout", errors.CapacityError, "no more capacity"),
        ("quota", errors.QuotaError, "TPUPerProjectPerZone"),
        ("denied:launch", errors.PermissionDeniedError, "tpu.nodes.create"),
        ("api-disabled:launch", errors.APIDisabledError, "services enable tpu"),
        ({"zone": "us-east1"}, errors.MachineTypeError, "no TPU type"),
        ({"tpu_runtime": "absent"}, errors.ImageError, "tpu_runtime"),
    ],
)
def test_a_slice_that_cannot_be_had_says_why(gce, tpu, cause, error, words):
    if isinstance(cause, str):
        gce.inject(cause)
    with pytest.raises(error, match=words):
        tpu(**(cause if isinstance(cause, dict) else {})).launch()
    assert gce.tpus.nodes == []


def test_a_partial_fill_keeps_its_slices(gce, tpu):
    gce.capacity[("v5litepod-16",)] = 8
    driver = tpu()
    launched = driver.provider.launch(driver.request(3))
    assert (len(launched.vms), type(launched.shortfall)) == (2, errors.CapacityError)


def test_a_queued_request_waits_and_then_is_the_same_vm(gce, tpu):
    gce.capacity[("v5litepod-16",)] = 0
    driver = tpu(tpu_queue_timeout="2 hours")
    (waiting,) = driver.launch(spot=True)
    assert (waiting.queued, waiting.state, waiting.spot) == (True, VMState.PENDING, True)
    gce.capacity.clear()
    eventually(lambda: driver.states() == [VMState.RUNNING])
    (vm,) = driver.list()
    assert (vm.id, vm.queued, len(vm.hosts)) == (waiting.id, False, 4)
    for _ in range(2):
        driver.provider.delete([waiting])
    assert (gce.tpus.nodes, gce.vms) == ([], [])


def test_a_request_expires_with_its_cluster(gce, tpu):
    gce.capacity[("v5litepod-16",)], gce.run_duration_scale = 0, 0.01
    driver = tpu(tpu_queue_timeout="2 hours")
    driver.launch(max_lifetime=30)
    eventually(lambda: driver.states() == [VMState.STOPPED])
    assert "expired" in driver.list()[0].reason


def test_a_reap_finds_nodes_and_requests_in_any_zone_and_on_any_page(gce, tpu, monkeypatch):
    monkeypatch.setattr(reaper, "ORPHAN_AGE", 0)
    gce.page_size, gce.capacity[("spot",)] = 1, 0
    tpu(zone="europe-west4-b").launch(2)
    tpu(tpu_queue_timeout=600).launch(2, spot=True)
    found = reaper.reap(Driver(zone="us-east1-b").provider, dry_run=False, firewalls=True)
    assert (len(found), gce.tpus.nodes, gce.other_left()) == (4, [], [])


def test_without_the_wildcard_the_permitted_zones_are_searched(gce, tpu):
    gce.tpus.has_wildcard = False
    (vm,) = tpu().launch()
    assert Driver().provider.list_vms(None) == [vm]


def test_a_teardown_finds_slices_that_another_process_added(gce, tpu):
    first, second = Driver(), tpu()
    second.cluster = first.cluster
    known = first.launch(group=SCHEDULER)
    second.launch()
    teardown.sweep(first.provider, first.cluster.id, known, Deadline(10))
    assert gce.vms == []


def test_a_project_with_the_api_off_is_asked_once(gce):
    gce.disabled_apis = {"tpu"}
    driver = Driver()
    known = driver.launch(group=SCHEDULER)
    assert (len(driver.list()), tpu_calls(gce)) == (1, 0)
    teardown.sweep(driver.provider, driver.cluster.id, known, Deadline(10))
    reaper.reap(driver.provider, dry_run=False, firewalls=True)
    assert (gce.vms, tpu_calls(gce)) == ([], 1)


@pytest.mark.parametrize("queue", [None, 600])
def test_any_host_deletes_its_node_with_the_agent_or_without(gce, tpu, enter, queue):
    driver = tpu(tpu_queue_timeout=queue)
    for end in (lambda: clouds.load({"kind": "gce"}).delete_self(), lambda: release(os.environ)):
        driver.launch()
        eventually(lambda: VMState.RUNNING in driver.states())
        enter(gce.vms[2])
        end()
        assert (gce.tpus.nodes, gce.made_by_vm(gce.calls[-1])) == ([], True)


def test_with_the_risk_accepted_a_node_has_no_rights_and_stays(gce, enter):
    gce.auth.accounts = dict.fromkeys(gce.auth.accounts, True)
    Driver(tpu_type="v2-8", tpu_accept_leak_risk=True).launch()
    enter(gce.vms[0])
    assert (release(os.environ), len(gce.tpus.nodes)) == (False, 1)


@pytest.mark.parametrize(
    ("options", "releases"),
    [
        ({"tpu_type": "v2-8", "service_account": "default"}, True),
        ({"source_image": "projects/debian-cloud/global/images/family/debian-12"}, False),
        ({"startup_script": True}, False),
    ],
)
def test_a_startup_script_carries_the_same_files(gce, options, releases):
    driver = Driver(**options)
    command = ["systemctl", "enable", "dask-vm.service"]
    driver.user_data = yaml.safe_dump({"write_files": FILES, "runcmd": [command]})
    driver.launch()
    config = yaml.safe_load(gce.vms[0].user_data)
    assert (config["write_files"][:1], config["runcmd"][-1]) == (FILES, command)
    assert ("ExecStopPost" in gce.vms[0].user_data) == releases
    metadata = {i["key"]: i["value"] for i in gce.vms[0].properties.body["metadata"]["items"]}
    assert "user-data" not in metadata
    # With -n, bash only parses.
    subprocess.run(["bash", "-n"], input=metadata["startup-script"], text=True, check=True)


@pytest.mark.parametrize(
    ("code", "message", "error"),
    [
        (7, "User does not have permission to submit requests into this queue", errors.QuotaError),
        (9, "Insufficient reserved capacity. Contact customer support.", errors.CapacityError),
    ],
)
def test_one_zones_refusal_leaves_the_others_open(gce, code, message, error):
    gce.tpus.refusals["us-central1-a"] = code, message
    driver = Driver(tpu_type="v2-8", service_account="default")
    with pytest.raises(error) as caught:
        driver.launch()
    assert getattr(caught.value, "zone_prefix", None) is None
    assert [vm.zone for vm in driver.launch(choice=1)] == ["us-central1-b"]


def test_a_retired_runtime_gives_way_to_its_successor(gce):
    gce.tpus.runtimes = {"tpu-ubuntu2404-base"}
    Driver(tpu_type="v2-8", service_account="default").launch()
    assert gce.tpus.nodes[0].body["runtimeVersion"] == "tpu-ubuntu2404-base"
