import json
import os
import time
import traceback
from pathlib import Path

import pytest

from dask_vmprovider import errors
from dask_vmprovider.gcp.errors import from_operation, from_reply
from tests.gcp.conftest import Driver

X86 = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts"


@pytest.mark.parametrize(
    ("cause", "error", "words"),
    [
        ("api-disabled:times=always", errors.APIDisabledError, "accessNotConfigured.*services en"),
        ("expired-credentials:times=always", errors.CredentialsError, "application-default login"),
        ("denied:launch", errors.PermissionDeniedError, "'compute.instances.create'"),
        ("stockout", errors.CapacityError, "ZONE_RESOURCE_POOL_EXHAUSTED.*us-central1-a.*zone="),
        ("quota", errors.QuotaError, "QUOTA_EXCEEDED: Quota 'CPUS' exceeded. Limit: 0.0"),
        ({"service_account": "no@body"}, errors.PermissionDeniedError, "serviceAccounts.actAs"),
        ({"projectid": "absent"}, errors.ConfigurationError, "project does not exist"),
        ({"zone": "us-central1-z"}, errors.ConfigurationError, "no zone.*us-central1-a"),
        ({"zone": "mars-north1"}, errors.ConfigurationError, "no region 'mars-north1'"),
        ({"machine_type": "e2-standard-5"}, errors.MachineTypeError, "'e2-standard-5'.*notFound"),
        ({"disk_type": "pd-gold"}, errors.MachineTypeError, "pd-gold.*disk_type"),
        ({"source_image": "absent"}, errors.ImageError, "no image 'absent'.*notFound"),
        ({"source_image": X86, "machine_type": "c4a-standard-4"}, errors.ImageError, "aarch64"),
        ({"filesystem_size": 5}, errors.ImageError, "10 GB"),
    ],
)
def test_each_cause_is_told_apart_at_once(gce, cause, error, words):
    if isinstance(cause, str):
        gce.inject(cause)
    with pytest.raises(error, match=words) as caught:
        Driver(**(cause if isinstance(cause, dict) else {})).launch(2)
    assert time.time() - gce.calls[-1].answered < 3
    assert caught.value.remedy
    assert gce.machines == []


def test_an_operation_that_keeps_failing_is_not_left_in_doubt(gce):
    gce.launch_failures = [(403, "RESOURCE_OPERATION_RATE_EXCEEDED", "Too frequent")] * 3
    with pytest.raises(errors.CapacityError, match="RESOURCE_OPERATION_RATE_EXCEEDED"):
        Driver().launch()
    assert (gce.count("launch"), gce.machines) == (3, [])


@pytest.mark.parametrize(
    ("status", "code", "message", "error"),
    [
        (503, "insufficientCapacity", "", errors.CapacityError),
        (503, "backendError", "", errors.TransientError),
        (403, "rateLimitExceeded", "Quota exceeded for quota metric", errors.TransientError),
        (403, "quotaExceeded", "", errors.QuotaError),
        (403, "forbidden", "This method requires billing to be enabled", errors.APIDisabledError),
        (412, "CONDITION_NOT_MET", "constraints/compute.vmExternalIpAccess", errors.NetworkError),
        (400, "UNSUPPORTED_OPERATION", "failed due to preemption", errors.CapacityError),
        (400, "IP_SPACE_EXHAUSTED", "", errors.QuotaError),
        (503, "VM_MIN_COUNT_NOT_REACHED", "", errors.CapacityError),
        (400, "somethingNew", "{braces}", errors.ConfigurationError),
    ],
)
def test_a_code_means_the_same_in_a_reply_and_in_an_operation(status, code, message, error):
    reply = json.dumps({"error": {"message": message, "errors": [{"reason": code}]}}).encode()
    entries = [{"code": code, "message": message}]
    operation = {"httpErrorStatusCode": status, "error": {"errors": entries}}
    for found in (from_reply(status, reply, "p"), from_operation(operation, "p")):
        assert type(found) is error
        assert code in found.cause


def test_a_proxys_error_page_is_a_passing_fault():
    assert type(from_reply(502, b"<html>Bad Gateway</html>", "p")) is errors.TransientError


def test_a_token_that_expires_is_refreshed_in_calls_and_in_batches(gce):
    driver = Driver()
    driver.launch()
    gce.auth.expire_tokens()
    vms = driver.list()
    gce.auth.expire_tokens()
    driver.provider.delete(vms)
    assert (gce.vms, len(gce.auth.tokens)) == ([], 3)


def test_a_revoked_key_asks_for_a_login(gce):
    driver = Driver()
    vms = driver.launch()
    gce.auth.revoked = True
    gce.auth.expire_tokens()
    for action in (driver.list, lambda: driver.provider.delete(vms)):
        with pytest.raises(errors.CredentialsError, match=r"invalid_grant.*default login"):
            action()


def test_no_credentials_asks_for_a_login():
    with pytest.raises(errors.CredentialsError, match="gcloud auth application-default login"):
        Driver().provider.site()


def test_a_key_is_taken_as_a_mapping_as_text_or_as_a_path(gce):
    del os.environ["GOOGLE_APPLICATION_CREDENTIALS"]
    for key in (gce.auth.key(), gce.key_file.read_text(), gce.key_file):
        driver = Driver(service_account_credentials=key)
        assert driver.list() == []
        assert "PRIVATE KEY" not in repr((driver.options, driver.provider.site()))


@pytest.mark.parametrize("key", ["hunter2", '{"hunter2', {"private_key": "hunter2"}])
def test_a_bad_key_is_refused_without_being_shown(key):
    with pytest.raises(errors.VMProviderError, match="service_account_credentials") as caught:
        Driver(service_account_credentials=key).provider.site()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_project_and_zone_come_from_gclouds_active_configuration(gce):
    key = {**gce.auth.key(), "project_id": None}
    with pytest.raises(errors.ConfigurationError, match="gcloud config set project"):
        Driver(service_account_credentials=key).provider.site()
    folder = Path(os.environ["CLOUDSDK_CONFIG"])
    (folder / "configurations").mkdir(parents=True)
    (folder / "active_config").write_text("work\n")
    (folder / "configurations/config_work").write_text(
        "[core]\nproject = at-work\n[compute]\nzone = us-east1-c\nregion = us-east1\n"
    )
    site = Driver(service_account_credentials=key).provider.site()
    assert site.location == {"projectid": "at-work", "zone": "us-east1-c"}
    os.environ["CLOUDSDK_COMPUTE_ZONE"] = "us-east1-d"
    site = Driver(project="chosen").provider.site()
    assert site.location == {"projectid": "chosen", "zone": "us-east1-d"}
