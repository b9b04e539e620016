"""A start on an account with a new one's quotas, plan and hold for verification."""

import warnings

import pytest

from dask_vmprovider.errors import AccountHoldError, QuotaError, VMProviderWarning
from tests.clouds import KINDS
from tests.kit import (
    CHEAP,
    MACHINE_OPTION,
    USUAL_TYPE,
    assert_nothing_left,
    cluster_class,
)

ROOM = {"ec2": 1, "gce": 3, "azure": 1}
"""EC2's 5 vCPUs and Azure's 4 hold two small VMs, and Compute Engine's 4 addresses hold four."""
HUGE = {"ec2": "m6i.8xlarge", "gce": "e2-standard-32", "azure": "Standard_D32as_v5"}
QUOTA = {"ec2": "L-1216C47A", "gce": "CPUS_ALL_REGIONS", "azure": "Total Regional"}
REQUEST = {
    "ec2": "aws service-quotas request-service-quota-increase",
    "gce": "gcloud ",
    "azure": "az quota update",
}


@pytest.fixture(params=KINDS)
def cloud(request, start_cloud):
    cloud = start_cloud(request.param, account="new")
    cloud.hold_seconds = 0
    return cloud


def plan(cloud, **options):
    with warnings.catch_warnings(record=True, action="always") as said:
        planned = cluster_class(cloud).plan(**options)
    notes = [str(each.message) for each in said if each.category is VMProviderWarning]
    return [(group.count, group.offering.machine_type) for group in planned.groups], notes


def test_the_defaults_give_way_with_one_warning(cloud, launch):
    with pytest.warns(VMProviderWarning) as said:
        cluster = launch(cloud, n_workers=4)
    with cluster, cluster.get_client() as client:
        assert client.submit(sum, [1, 2, 3]).result() == 6
        assert len(cloud.worker_vms) == len(client.nthreads()) == ROOM[cloud.kind]
        assert cluster.errors == []
        with pytest.raises(QuotaError, match=QUOTA[cloud.kind]):
            client.wait_for_workers(4)
        cluster.scale(4)
        with pytest.raises(QuotaError):
            cluster.wait_for_workers(4)
    (note,) = (str(each.message) for each in said if each.category is VMProviderWarning)
    assert f"{ROOM[cloud.kind]} of the 4 workers" in note
    assert f"in place of {USUAL_TYPE[cloud.kind]}" in note
    assert QUOTA[cloud.kind] in note
    assert REQUEST[cloud.kind] in note
    assert_nothing_left(cloud)


def test_a_named_machine_that_cannot_fit_is_refused_with_a_call_that_works(cloud):
    named = {f"worker_{MACHINE_OPTION[cloud.kind]}": HUGE[cloud.kind]}
    with pytest.raises(QuotaError, match=QUOTA[cloud.kind]) as caught:
        cluster_class(cloud)(n_workers=4, **named, **CHEAP)
    assert cloud.count("launch") == 0
    assert_nothing_left(cloud)

    call = caught.value.remedy.partition(" would fit")[0]
    groups, notes = plan(cloud, **eval(call, {cluster_class(cloud).__name__: dict}))
    assert (groups[1][0], notes) == (ROOM[cloud.kind], [])


def test_a_machine_or_a_disk_that_is_named_is_never_swapped_even_if_it_is_the_default(start_cloud):
    cloud = start_cloud("gce", account="new", guests="none")
    groups, (note,) = plan(cloud, n_workers=4, machine_type="e2-standard-4")
    assert groups == [(1, "e2-standard-4"), (2, "e2-standard-4")]
    assert "in place of" not in note

    groups, (note,) = plan(cloud, n_workers=4, worker_machine_type="e2-standard-4")
    assert groups == [(1, "e2-standard-4"), (2, "e2-standard-4")]

    groups, (note,) = plan(cloud, n_workers=4, filesystem_size=100)
    assert groups == [(1, "e2-standard-4"), (1, "e2-standard-4")]
    assert "SSD_TOTAL_GB" in note


def test_the_default_disk_gives_way_where_it_is_what_is_short(start_cloud):
    cloud = start_cloud("gce", account="new", guests="none")
    groups, (note,) = plan(cloud, n_workers=5, public_ip=False, machine_type="e2-standard-2")
    assert groups[1] == (5, "e2-standard-2")
    assert "30 GB of disk for its workers" in note


def test_gpus_are_refused_before_any_vm(cloud):
    with pytest.raises(QuotaError, match="is 0"):
        cluster_class(cloud)(n_workers=1, worker_gpu=1, **CHEAP)
    assert cloud.machines == []


def test_a_roomy_account_changes_nothing(start_cloud):
    cloud = start_cloud("ec2", guests="none")
    assert plan(cloud, n_workers=4) == ([(1, "m6i.xlarge"), (4, "m6i.xlarge")], [])


def test_the_start_goes_on_if_the_quotas_cannot_be_read_and_then_waits_for_nothing(
    start_cloud, launch
):
    cloud = start_cloud("gce", account="new")
    cloud.denied.add("compute.projects.get")
    with pytest.warns(VMProviderWarning) as said:
        cluster = launch(cloud, n_workers=3)
    assert any("starts with 2 of 3 workers" in str(each.message) for each in said)
    assert len(cluster.observed) == 2


def test_a_hold_for_verification_that_lasts_is_named_and_leaves_nothing(
    start_cloud, launch, capsys
):
    cloud = start_cloud("ec2", account="new", guests="scheduler")
    cloud.hold_seconds = 600
    small = {"instance_type": "t3.small", "progress": "plain"}
    with pytest.raises(AccountHoldError, match="checking this account"):
        launch(cloud, start_timeout=3, **small)
    assert capsys.readouterr().err.count("checking this account") == 1
    assert cloud.count("launch") == 1
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_hold_for_verification_is_waited_out_by_the_scheduler_and_by_workers(start_cloud, launch):
    cloud = start_cloud("ec2", account="new")
    cluster = launch(cloud, instance_type="t3.small")
    assert cloud.count("launch") == 2

    cloud.hold_seconds = 3
    cluster.scale(1)
    cluster.wait_for_workers(1)
    assert cloud.count("launch") == 4
    assert [type(error) for error in cluster.errors] == [AccountHoldError]
