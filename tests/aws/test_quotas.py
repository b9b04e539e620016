import dataclasses
import threading

import pytest

from dask_vmprovider import errors
from dask_vmprovider.abilities import Quotas
from dask_vmprovider.aws import quotas
from tests.aws.conftest import Driver
from tests.clouds.ec2 import limits
from tests.clouds.ec2.catalog import TYPES


@pytest.fixture
def cloud(start_cloud, monkeypatch):
    monkeypatch.setattr(quotas, "READ_SECONDS", 30)
    cloud = start_cloud("ec2", guests="none", account="new")
    cloud.pending_seconds = 0
    return cloud


def figures(allowance):
    return {each.id: (each.limit, each.used) for each in allowance.quotas}


def test_a_launch_is_held_for_verification_first_or_later(cloud):
    driver = Driver(instance_type="m7i-flex.large")
    for launched in (0, 1):
        with pytest.raises(errors.AccountHoldError, match="checking this account"):
            driver.launch()
        assert len(cloud.vms) == launched
        cloud.limits.end_hold()
        driver.launch()
        cloud.hold_seconds = 60


@pytest.mark.parametrize("plan", ["free", "paid", "unreadable"])
def test_the_first_smaller_type_runs_a_scheduler_and_a_worker(cloud, plan):
    cloud.hold_seconds, cloud.free_plan = 0, plan != "paid"
    if plan == "unreadable":
        cloud.denied.add("freetier:GetAccountPlanState")
    provider = Driver().provider
    assert isinstance(provider, Quotas)
    allowance = provider.allowance()
    assert len(cloud.calls) == (4 if plan == "free" else 3)
    assert figures(allowance) == {"us-east-2/L-1216C47A": (5, 0)}
    assert (allowance.machine_types is not None) == bool(allowance.restriction) == (plan == "free")

    driver = Driver(instance_type=allowance.smaller_types[0])
    assert len(driver.launch(2)) == 2
    assert figures(provider.allowance()) == {"us-east-2/L-1216C47A": (5, 4)}
    with pytest.raises(errors.QuotaError) as caught:
        driver.launch()
    assert caught.value.zone_prefix == "us-east-2"


def test_each_class_and_market_has_its_own_quota(cloud):
    cloud.hold_seconds, cloud.free_plan = 0, False
    Driver().launch(spot=True)
    driver = Driver(worker_instance_type="g6.xlarge", spot_policy="spot_with_fallback")
    allowance = driver.provider.allowance()
    assert figures(allowance) == {
        "us-east-2/L-1216C47A": (5, 0),
        "us-east-2/L-DB2E81BA": (0, 0),
        "us-east-2/L-3819A6DF": (0, 0),
    }
    assert figures(Driver(spot=True).provider.allowance())["us-east-2/L-34B43A08"] == (5, 4)
    spot = dataclasses.replace(driver.prepare()[0], spot=True)
    assert driver.provider.quota_use(spot, driver.group.shape) == {"us-east-2/L-3819A6DF": 4}
    (quota,) = (each for each in allowance.quotas if each.id.endswith("L-3819A6DF"))
    assert driver.provider.quota_request(quota, 16.0) == (
        "aws service-quotas request-service-quota-increase --region us-east-2 "
        "--service-code ec2 --quota-code L-3819A6DF --desired-value 16"
    )
    with pytest.raises(errors.QuotaError, match="limit is 0") as caught:
        driver.launch(spot=True)
    assert caught.value.zone_prefix == "us-east-2"


def test_every_machine_type_is_counted_against_its_own_quota():
    for name in TYPES:
        pool = limits.pool_of(name, spot=False)
        expected = pool if pool in limits.NEW_ACCOUNT else None
        assert limits.QUOTAS.get(quotas.quota_code(name, spot=False)) == expected, name


@pytest.mark.parametrize("fault", ["denied", "server-error", "drop", "expired-credentials"])
def test_what_cannot_be_read_is_left_out(cloud, fault):
    cloud.inject(f"{fault}:times=always")
    allowance = Driver().provider.allowance()
    assert (list(allowance.quotas), allowance.machine_types) == ([], None)


def test_a_service_that_hangs_is_not_waited_for(cloud, monkeypatch):
    monkeypatch.setattr(quotas, "READ_SECONDS", 0.2)
    over = threading.Event()
    cloud.before_call = lambda call: call.operation == "GetServiceQuota" and over.wait(20)
    assert Driver().provider.allowance().quotas == []
    over.set()


def test_the_free_plans_refusal_names_types_that_work(cloud):
    with pytest.raises(errors.MachineTypeError, match=r"free plan.*from .*m7i-flex\.large"):
        Driver().launch()


def test_doctor_gives_the_quota_the_plan_and_the_command(cloud):
    finding = Driver(n_workers=4).provider.diagnose()[-1]
    assert not finding.passed
    assert "limit is 5" in finding.detail
    assert "free plan" in finding.detail
    assert "--quota-code L-1216C47A --desired-value 20" in finding.fix
    assert Driver(n_workers=1, instance_type="m7i-flex.large").provider.diagnose()[-1].passed
