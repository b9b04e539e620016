import ast
import json
import re
from pathlib import Path

import botocore.session
import pytest
from botocore import xform_name

from dask_vmprovider import aws, errors
from dask_vmprovider.aws import iam
from tests.aws.conftest import Driver

IMPLIED = {"iam:PassRole", "iam:TagRole", "iam:TagInstanceProfile", "iam:CreateServiceLinkedRole"}
IMPLIED |= {"kms:CreateGrant", "kms:Decrypt", "kms:DescribeKey", "kms:ReEncrypt*"}
IMPLIED |= {"kms:GenerateDataKeyWithoutPlaintext"}
"""Permissions that AWS checks in the course of other calls."""


def failures(**arguments):
    findings = Driver(**arguments).provider.diagnose()
    assert all(each.fix for each in findings if not each.passed)
    return {each.check: each.detail for each in findings if not each.passed}


def test_a_sound_account_passes_and_nothing_is_made(cloud):
    groups = set(cloud.network.groups)
    findings = Driver(iam_policies="AmazonS3FullAccess").provider.diagnose()
    checks = ["credentials", "API", "network", "machines", "permissions", "quota"]
    assert [each.check for each in findings if each.passed] == checks
    assert (cloud.machines, cloud.other_left(), set(cloud.network.groups)) == ([], [], groups)


def test_each_fault_of_an_account_is_found(cloud, monkeypatch):
    cloud.denied |= {"ec2:RunInstances", "ec2:CreateSecurityGroup"}
    cloud.cpu_quota = 8
    found = failures(n_workers=4)
    assert found.keys() == {"permissions", "quota"}
    assert "ec2:RunInstances, ec2:CreateSecurityGroup" in found["permissions"]
    assert re.search("limit is 8 .* needs 20", found["quota"])

    cloud.remove_default_vpc()
    assert "no default VPC" in failures()["network"]
    cloud.inject("api-disabled:DescribeInstances")
    assert failures().keys() == {"API"}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert failures().keys() == {"credentials"}


def test_a_spot_quota_error_gives_the_limit_if_it_can_be_read(cloud):
    cloud.cpu_quota = 2
    driver = Driver(instance_type="g5.xlarge")
    with pytest.raises(errors.QuotaError, match="limit is 2 vCPUs"):
        driver.launch(spot=True)
    cloud.denied.add("servicequotas:GetServiceQuota")
    with pytest.raises(errors.QuotaError, match="spot vCPUs"):
        driver.launch(spot=True)


def test_ssh_needs_a_key_and_an_open_port(cloud):
    cloud.key_pairs.add("mine")
    provider = Driver().provider
    for arguments in ({}, {"key_name": "mine"}, {"key_name": "mine", "extra_ports": 22}):
        Driver(**arguments).launch()
    keyless, closed, ready = provider.list_vms(None)
    with pytest.raises(errors.ConfigurationError, match="no key pair"):
        provider.ssh_command(keyless)
    with pytest.raises(errors.ConfigurationError, match="opens port 22"):
        provider.ssh_command(closed)
    assert provider.ssh_command(ready) == ["ssh", f"ubuntu@{ready.public_address}"]
    assert provider.console_url("ab12").endswith("us-east-2#Instances:tag:dask-vm-cluster=ab12")


@pytest.fixture(scope="module")
def called():
    """The permissions of the SDK's methods that the source names. STS's two need none."""
    texts = {
        node.value
        for path in Path(aws.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant)
    }
    session = botocore.session.get_session()
    return {
        f"{service.replace('-', '')}:{operation}"
        for service in ("ec2", "freetier", "iam", "pricing", "service-quotas")
        for operation in session.get_service_model(service).operation_names
        if xform_name(operation) in texts
    }


def actions(policy):
    return {action for statement in policy["Statement"] for action in statement["Action"]}


def test_the_documented_policy_is_exactly_what_the_code_calls(called):
    manual = (Path(__file__).parents[2] / "docs/permissions.md").read_text()
    policy = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    assert actions(policy) == called | IMPLIED


def test_the_controllers_role_has_all_but_what_the_client_makes(called):
    clients = {
        each for each in called if re.search("^iam:|^freetier:|SecurityGroup(Ingress)?$", each)
    }
    clients |= {"ec2:GetSpotPlacementScores", "ec2:DescribeVpcEndpoints"}
    clients |= {each for each in called if re.search("Image$|Snapshots?$", each)}
    granted = actions(iam.controller_policy("us-east-2", "ab12", "role", raw=False))
    assert granted - IMPLIED == called - clients
