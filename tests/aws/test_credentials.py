import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dask_vmprovider import errors
from tests.aws.conftest import Driver
from tests.clouds.ec2.wire import timestamp


@pytest.fixture
def configure(cloud, monkeypatch):
    """Replaces the variables with the AWS CLI's configuration file."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    return Path(os.environ["AWS_CONFIG_FILE"]).write_text


def section(name, key):
    token = f"aws_session_token={key.token}\n" if key.token else ""
    keys = f"aws_access_key_id={key.id}\naws_secret_access_key={key.secret}\n{token}"
    return f"[profile {name}]\nregion=us-east-2\n{keys}"


def role(cloud):
    return (
        section("base", cloud.key) + "[profile work]\nregion=us-east-2\nsource_profile=base\n"
        f"role_arn=arn:aws:iam::{cloud.account}:role/work\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[profile work]\nregion=us-east-2\n",
        "[profile work]\ncredential_process=false\n",
        "[profile work]\nsso_start_url=http://127.0.0.1:1/start\nsso_region=us-east-2\n"
        "sso_account_id=111122223333\nsso_role_name=work\n",
    ],
    ids=["no profile", "no keys", "failing process", "no SSO login"],
)
def test_missing_credentials_give_the_login_command(cloud, configure, text):
    configure(text)
    with pytest.raises(errors.CredentialsError, match="aws sso login --profile work"):
        Driver(profile="work").provider.site()
    assert cloud.calls == []


def test_the_region_comes_from_where_the_cli_finds_it(cloud, configure, monkeypatch):
    def region(**arguments):
        return Driver(profile="work", **arguments).provider.site().location["region"]

    configure(section("work", cloud.key))
    assert region() == "us-east-2"
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert region() == "eu-west-1"
    assert region(availability_zone="us-west-2-lax-1a") == "us-west-2"


def test_the_site_remembers_the_profile_that_gave_the_keys(cloud, configure, monkeypatch):
    configure(section("work", cloud.key))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert Driver().provider.site().location == {"region": "us-east-2", "profile": "work"}
    os.environ.update(cloud.environ())
    assert Driver().provider.site().location == {"region": "us-east-2"}


def test_a_role_is_assumed_again_when_its_credentials_expire(cloud, configure):
    configure(role(cloud))
    driver = Driver(profile="work")
    driver.launch()
    first = cloud.identities.keys[cloud.calls[-1].caller]
    first.expires = 0

    assert len(driver.list()) == 1
    second = cloud.identities.keys[cloud.calls[-1].caller]
    assert first is not second
    assert first.principal == second.principal == "role/work"


def test_a_new_login_is_picked_up_mid_run(cloud, configure):
    old = cloud.identities.issue(seconds=60)
    configure(section("work", old))
    driver = Driver(profile="work")
    vms = driver.launch()
    old.expires = 0
    with pytest.raises(errors.CredentialsError, match="expired") as caught:
        driver.provider.delete(vms)
    assert old.token not in str(caught.value)

    configure(section("work", cloud.identities.issue(seconds=60)))
    driver.provider.delete(vms)
    assert cloud.vms == []


def test_aws_login_works_and_can_be_repeated_mid_run(cloud, configure, monkeypatch, tmp_path):
    session = f"arn:aws:iam::{cloud.account}:user/tester"
    configure(f"[profile work]\nregion=us-east-2\nlogin_session={session}\n")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))

    def log_in():
        key = cloud.identities.issue(seconds=3600)
        proof = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        token = {
            "accessKeyId": key.id,
            "secretAccessKey": key.secret,
            "sessionToken": key.token,
            "accountId": cloud.account,
            "expiresAt": timestamp(key.expires),
        }
        saved = {"accessToken": token, "refreshToken": "r", "clientId": "c"}
        path = tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json"
        path.write_text(json.dumps(saved | {"dpopKey": proof.decode()}))
        return key

    driver = Driver(profile="work")
    with pytest.raises(errors.CredentialsError, match="`aws login --profile work`"):
        driver.provider.site()
    first = log_in()
    driver.launch()
    first.expires = 0
    log_in()
    assert len(driver.list()) == 1


def test_a_new_login_reaches_tasks_though_no_call_has_failed(cloud, configure):
    provider = Driver(profile="work").provider
    for _ in range(2):
        key = cloud.identities.issue(seconds=60)
        configure(section("work", key))
        assert provider.task_credentials().secret["AccessKeyId"] == key.id


def test_a_login_to_another_account_is_not_taken_to_show_the_vms_gone(cloud, configure):
    old, account = cloud.identities.issue(seconds=60), cloud.account
    configure(section("work", old))
    driver = Driver(profile="work")
    driver.launch()
    old.expires, cloud.account = 0, "111122223333"
    configure(section("work", cloud.identities.issue(seconds=60)))
    for _ in range(2):
        with pytest.raises(errors.CredentialsError, match="another account"):
            driver.list()
    cloud.account = account
    assert len(driver.list()) == 1


def test_tasks_never_get_a_long_lived_key(cloud):
    forwarded = Driver().provider.task_credentials()
    key = cloud.identities.keys[forwarded.secret["AccessKeyId"]]
    assert forwarded.expires == pytest.approx(key.expires, abs=1)
    assert key.expires <= time.time() + 3600
    assert cloud.key.secret not in str(forwarded.secret)
    assert key.secret not in repr(forwarded)


def test_a_roles_credentials_are_forwarded_with_their_own_expiry(cloud, configure):
    configure(role(cloud))
    cloud.token_seconds = 2000
    forwarded = Driver(profile="work").provider.task_credentials()
    assert forwarded.expires == pytest.approx(time.time() + 2000, abs=30)
    assert cloud.count("GetSessionToken") == 0


def test_building_a_provider_does_not_load_the_sdk():
    code = (
        "import sys; from dask_vmprovider.aws import options, provider;"
        "provider.EC2Provider(options.EC2Options()); print('botocore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
