"""What is sent, and what is left when Azure gives only part of it."""

import dataclasses

import pytest

from dask_vmprovider import errors
from dask_vmprovider.azure import AzureVMCluster
from dask_vmprovider.model import SCHEDULER, VMState
from tests.azure.kit import Start, sent
from tests.clouds.azure import catalog, wire
from tests.kit import CHEAP, assert_nothing_left, until

PARTS = wire.DISKS, wire.CARDS, wire.ADDRESSES


def parts(cloud):
    cloud.settle()
    return [len(cloud.resources.of_kind(kind)) for kind in PARTS]


def test_only_the_scheduler_has_an_address_and_only_its_ports_are_open(cloud):
    start = Start()
    start.launch(role=SCHEDULER)
    start.launch(2)
    Start().launch()
    scheduler, worker, _, stranger = cloud.machines
    assert [bool(each.public_address) for each in cloud.machines] == [True, False, False, False]
    ports = [port for port in (22, 8786, 8787, 8788) if cloud.admits(scheduler, port, "192.0.2.7")]
    assert ports == [8786, 8788]
    assert cloud.admits(scheduler, 40000, worker)
    assert not cloud.admits(scheduler, 40000, stranger)
    (network, _) = cloud.resources.of_kind(wire.NETWORKS)
    assert network["properties"]["subnets"][0]["properties"]["defaultOutboundAccess"]


def test_parts_go_with_their_vm_after_a_deletion_an_eviction_and_a_failed_allocation(cloud):
    cloud.deletion_seconds = 0
    start = Start(spot=True, worker_public_ip=True)
    deleted, evicted = start.launch(2).vms
    assert parts(cloud) == [2, 2, 2]
    start.provider.delete([deleted])
    assert parts(cloud) == [1, 1, 1]

    cloud.preempt(cloud.vms[0])
    assert parts(cloud) == [0, 1, 1]
    start.provider.delete([evicted])
    assert parts(cloud) == [0, 0, 0]

    cloud.capacity[()] = 1
    request = start.request(3)
    for _ in range(2):
        launched = start.provider.launch(request)
        assert (len(launched.vms), type(launched.shortfall)) == (1, errors.CapacityError)
        assert (parts(cloud), len(cloud.compute.vms)) == ([1, 1, 1], 1)


def test_a_repeat_after_the_vms_were_deleted_makes_no_new_ones(cloud):
    start = Start()
    request = start.request(2)
    start.provider.delete(start.provider.launch(request).vms)
    start.provider.launch(dataclasses.replace(request))
    assert (len(cloud.machines), cloud.vms) == (2, [])


def test_a_quota_that_holds_some_of_a_batch_gives_those(cloud):
    cloud.cpu_quota = 9
    launched = Start().launch(5)
    assert (len(launched.vms), type(launched.shortfall)) == (2, errors.QuotaError)


@pytest.mark.slow
def test_more_vms_than_a_template_holds_under_the_throttles(cloud):
    start = Start()
    vms = start.launch(401).vms
    assert (len(vms), cloud.count("launch")) == (401, 2)
    assert cloud.count("virtualMachines.instanceView") == 0
    cloud.rate_limits = True
    start.provider.delete(vms)
    assert cloud.vms == []
    assert any(call.status == 429 for call in cloud.calls)


def test_a_user_who_may_not_list_the_subscription_still_gets_every_state(cloud):
    cloud.auth.set_user("Owner", cloud.add_group("team"))
    start = Start(resource_group="team")
    start.launch(10)
    cloud.stop(cloud.machines[3])
    states = [vm.state for vm in start.provider.list_vms(None)]
    assert states == [VMState.RUNNING] * 3 + [VMState.STOPPED] + [VMState.RUNNING] * 6


def test_text_that_looks_like_a_template_expression_stays_text(cloud):
    tags = {"a": "[parameters('customData')]", "[b]": "[[c]", "d": "[e"}
    Start(tags=tags).launch()
    assert cloud.machines[0].labels.items() >= tags.items()


@pytest.mark.parametrize(
    ("options", "image", "disk"),
    [
        ({}, "Canonical:ubuntu-26_04-lts:server", (64, "Premium_LRS")),
        ({"arm": True}, "Canonical:ubuntu-26_04-lts:server-arm64", (64, "Premium_LRS")),
        ({"worker_gpu": 1, "disk_size": 99}, "microsoft-dsvm:ubuntu-hpc:2404", (99, "Premium_LRS")),
        (
            {"vm_size": "d4_V5", "vm_image": {"offer": "ubuntu-24_04-lts"}},
            "Canonical:ubuntu-24_04-lts:server",
            (None, "StandardSSD_LRS"),
        ),
        ({"marketplace_plan": catalog.PAID}, "nvidia:ngc_azure:ngc-base", (None, "Premium_LRS")),
    ],
)
def test_the_image_and_the_disk_suit_the_machine(cloud, options, image, disk):
    Start(**options).launch()
    storage = sent(cloud.machines[0])["storageProfile"]
    assert ":".join(storage["imageReference"].values()) == f"{image}:latest"
    made = storage["osDisk"]
    assert (made.get("diskSizeGB"), made["managedDisk"]["storageAccountType"]) == disk


def test_a_region_without_the_newest_ubuntu_gets_the_one_before(cloud):
    del cloud.images["canonical:ubuntu-26_04-lts:server"]
    Start().launch()
    assert (
        sent(cloud.machines[0])["storageProfile"]["imageReference"]["offer"] == "ubuntu-24_04-lts"
    )


def test_picking_leaves_out_what_the_default_image_cannot_run(cloud):
    def picked(**options):
        return AzureVMCluster.plan(**options).groups[1].offering

    assert picked(worker_cpu=4).machine_type == "Standard_D4s_v5"  # not the confidential one
    assert picked(worker_gpu=1).gpu_type == "T4"  # not the A10
    assert picked(gpu_type="A100").machine_type == "Standard_NC24ads_A100_v4"
    assert picked(local_ssd=True).local_ssd == 220
    assert picked(zone=2).zone == picked(zone="EastUS-2").zone == "eastus-2"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vm_size": "Standard_DS1_v2"}, "may not use Standard_DS1_v2"),
        ({"vm_size": "Standard_D4s_v55"}, "Did you mean 'Standard_D4s_v5'"),
        ({"vm_size": "Standard_B2as_v2", "spot": True}, "not sold as a spot VM"),
        ({"vm_size": "Standard_D4s_v5", "arm": True}, "no ARM machine"),
        ({"vm_size": "Standard_D4s_v5", "worker_gpu": 1}, "too few GPUs"),
        ({"vm_size": "Standard_NC4as_T4_v3", "zone": 3}, "only in zones 1, 2"),
        ({"vm_size": "Standard_NV6ads_A10_v5"}, "No default image suits"),
        ({"location": "westus", "multizone": True}, "in no zone of westus"),
        ({"location": "atlantis"}, "sells no VMs in the location"),
        ({"filesystem_size": 20}, "the image needs 30"),
        ({"vm_image": {"offer": "UbuntuServer", "sku": "18.04-LTS"}}, "no Python 3.8"),
        ({"vm_image": "Canonical:ubuntu-26_04-lts:server:latest", "arm": True}, "is for x64"),
        ({"resource_group": "absent"}, "no resource group 'absent'"),
        ({"resource_group": "team", "vnet": "closed"}, "no way to the internet"),
        ({"resource_group": "team", "vnet": "closed", "subnet": "b"}, "GatewaySubnet, default"),
        ({"resource_group": "team", "vnet": "closed", "location": "westus"}, "location='eastus'"),
        ({"resource_group": "team", "managed_identity": "nobody"}, "no managed identity"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(cloud, options, words):
    cloud.account = "new"
    cloud.add_network("closed", defaultOutboundAccess=False)
    before = len(cloud.resources.things)
    with pytest.raises(errors.ConfigurationError, match=words):
        Start(**options).request()
    assert len(cloud.resources.things) == before


def test_a_stock_out_at_a_resume_is_raised(cloud):
    start = Start()
    vms = start.launch().vms
    start.provider.stop(vms)
    cloud.inject("stockout:start")
    with pytest.raises(errors.CapacityError, match="AllocationFailed"):
        start.provider.start(vms)


def test_reap_spares_a_group_that_only_has_our_tag(cloud):
    cloud.add_group("production", tags={"dask-vm-cluster": "0123456789"})
    assert AzureVMCluster.reap() == []


@pytest.mark.slow
def test_a_contributor_of_one_group_runs_dask_cloudproviders_example(cloud):
    cloud.host.kind, cloud.operation_seconds = "process", 0.3
    cloud.add_network("office")
    rule = {"priority": 500, "access": "Allow", "direction": "Inbound", "protocol": "Tcp"}
    rule |= {"sourceAddressPrefix": "*", "destinationPortRange": "8786-8787"}
    cloud.add(
        wire.SECURITY_GROUPS,
        "dask",
        properties={"securityRules": [{"name": "a", "properties": rule}]},
    )
    cloud.auth.set_user("Contributor", f"{wire.ROOT}/resourceGroups/team")
    theirs = set(cloud.resources.things)

    place = {"resource_group": "team", "vnet": "office", "security_group": "dask"}
    with pytest.warns(errors.VMProviderWarning, match="deallocates"):
        cluster = AzureVMCluster("eastus", **place, n_workers=1, auto_shutdown=True, **CHEAP)
    with cluster, cluster.get_client() as client:
        assert client.submit(sum, [1, 2]).result() == 3
    assert_nothing_left(cloud)
    until(lambda: cloud.settle() or set(cloud.resources.things) == theirs)


@pytest.mark.parametrize("busy", ["vnet", "security_group"])
def test_a_start_waits_for_what_the_user_is_still_changing(cloud, busy):
    rule = {"priority": 500, "access": "Allow", "direction": "Inbound", "protocol": "Tcp"}
    rule |= {"sourceAddressPrefix": "*", "destinationPortRange": "8786-8788"}
    rules = {"securityRules": [{"name": "a", "properties": rule}]}
    cloud.operation_seconds = 2 * (busy == "vnet")
    cloud.add_network("office")
    cloud.operation_seconds = 2 * (busy == "security_group")
    cloud.add(wire.SECURITY_GROUPS, "dask", properties=rules)
    cloud.operation_seconds = 0

    start = Start(resource_group="team", vnet="office", security_group="dask")
    assert len(start.launch(role=SCHEDULER).vms) == 1
