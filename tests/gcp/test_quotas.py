import shlex
from dataclasses import replace

import pytest

from dask_vmprovider import errors
from dask_vmprovider.abilities import Quotas
from dask_vmprovider.model import WORKER
from tests.gcp.conftest import Driver


@pytest.fixture
def new(start_cloud):
    cloud = start_cloud("gce", guests="none", account="new")
    cloud.operation_seconds = 0.01
    return cloud


def quotas(driver):
    return {quota.id: quota for quota in driver.provider.allowance().quotas}


@pytest.mark.parametrize(
    ("options", "fitting", "quota", "prefix"),
    [
        ({}, 3, "CPUS_ALL_REGIONS", ""),
        ({"machine_type": "e2-standard-2"}, 4, "IN_USE_ADDRESSES", "us-central1-"),
        ({"machine_type": "e2-standard-2", "public_ip": False}, 5, "SSD_TOTAL_GB", "us-central1-"),
        ({"machine_type": "n2-standard-4"}, 2, "N2_CPUS", "us-central1-"),
        ({"disk_type": "pd-standard", "filesystem_size": 2000}, 1, "DISKS_TOTAL", "us-central1-"),
    ],
)
def test_what_is_said_to_fit_a_new_project_is_what_launches(new, options, fitting, quota, prefix):
    driver = Driver(**options)
    before, request = quotas(driver), driver.request(6)
    use = driver.provider.quota_use(request.offering, request.group.shape)
    assert min(before[key].limit // amount for key, amount in use.items()) == fitting
    launched = driver.provider.launch(request)
    assert len(launched.vms) == fitting
    used = {key: each.used for key, each in quotas(driver).items() if each.used}
    assert used == {key: amount * fitting for key, amount in use.items()}
    with pytest.raises(errors.QuotaError, match=quota) as caught:
        driver.launch()
    assert caught.value.zone_prefix == prefix


def test_a_new_project_has_no_gpus(new):
    driver = Driver(machine_type="g2-standard-4", ngpus=1)
    use = driver.provider.quota_use(driver.prepare()[0], driver.options.shape(WORKER))
    empty = {key for key, each in quotas(driver).items() if key in use and not each.limit}
    assert empty == {"global/GPUS_ALL_REGIONS", "us-central1/NVIDIA_L4_GPUS"}
    with pytest.raises(errors.QuotaError, match="GPUS"):
        driver.launch()


@pytest.mark.parametrize(("granted", "metric"), [(0, "CPUS"), (8, "PREEMPTIBLE_CPUS")])
def test_spot_vms_have_their_own_quota_once_it_is_granted(gce, granted, metric):
    gce.quotas["PREEMPTIBLE_CPUS"] = granted
    driver = Driver(spot=True)
    driver.launch(spot=True)
    used = {key: each.used for key, each in quotas(driver).items() if each.used}
    offering = replace(driver.prepare()[0], spot=True)
    assert driver.provider.quota_use(offering, driver.options.shape(WORKER)) == used
    assert used[f"us-central1/{metric}"] == 4


@pytest.mark.parametrize(("pooled", "metric"), [({"e2"}, "CPUS"), (set(), "E2_CPUS")])
def test_e2_counts_against_the_quota_that_the_project_meters(gce, pooled, metric):
    gce.quota_checks.pooled, gce.quotas["E2_CPUS"] = pooled, 8
    driver = Driver()
    driver.launch()
    used = {key: each.used for key, each in quotas(driver).items() if each.used}
    assert driver.provider.quota_use(driver.prepare()[0], driver.options.shape(WORKER)) == used
    assert used[f"us-central1/{metric}"] == 4


def test_quotas_take_one_call_and_what_cannot_be_read_is_left_out(new):
    driver = Driver(zone=["us-central1-a", "us-east1-b"])
    assert isinstance(driver.provider, Quotas)
    assert {key.split("/")[0] for key in quotas(driver)} == {"global", "us-central1", "us-east1"}
    assert len(new.calls) == 1
    new.denied = {"compute.projects.get"}
    assert {key.split("/")[0] for key in quotas(driver)} == {"us-central1", "us-east1"}
    new.inject("server-error")
    assert quotas(driver) == {}


def test_no_credentials_mean_no_quotas():
    assert quotas(Driver()) == {}


@pytest.mark.parametrize("options", [{}, {"on_host_maintenance": "TERMINATE"}])
def test_the_smaller_defaults_launch(new, options):
    allowance = Driver(**options).provider.allowance()
    smallest = {"machine_type": allowance.smaller_types[-1]}
    assert Driver(**options, **smallest, filesystem_size=allowance.smaller_disks[-1]).launch()


def test_the_request_for_more_names_the_quota_as_cloud_quotas_does(new):
    driver = Driver()
    found = quotas(driver)
    regional = driver.provider.quota_request(found["us-central1/IN_USE_ADDRESSES"], 8)
    assert "IN-USE-ADDRESSES-per-project-region --dimensions region=us-central1" in regional
    everywhere = shlex.split(driver.provider.quota_request(found["global/CPUS_ALL_REGIONS"], 20))
    assert everywhere[-5:-2] == ["CPUS-ALL-REGIONS-per-project", "--preferred-value", "20"]
