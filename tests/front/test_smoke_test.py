"""``doctor --live``."""

import json
import re

import pytest

from dask_vmprovider.manage.redaction import redact
from tests.clouds import KINDS
from tests.front.kit import CHEAP_FLAGS
from tests.kit import LARGE_TYPE, MACHINE_OPTION, ZONE_OPTION, ZONES, assert_nothing_left

STEPS = ["plan", "start", "task", "replace a worker", "close", "nothing is left"]


@pytest.fixture(params=KINDS)
def cloud(request, start_cloud):
    cloud = start_cloud(request.param, account="new")
    cloud.hold_seconds = 0
    return cloud


@pytest.fixture
def live(cloud, vm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags, **how: vm(
        "doctor", "--cloud", cloud.kind, "--live", *CHEAP_FLAGS, *flags, **how
    )


def saved(folder):
    return (folder / "dask-vm-doctor.json").read_text()


@pytest.mark.usefixtures("launch")
def test_a_whole_life_on_a_new_account(cloud, live, tmp_path):
    result = live(input="y\n")
    assert 0 < float(re.search(r"costs \$([\d.]+) at most", result.stderr)[1]) < 0.10
    steps = json.loads(saved(tmp_path))["steps"]
    assert [(step["name"], step["error"]) for step in steps] == [(name, None) for name in STEPS]
    assert [machine.group for machine in cloud.machines] == ["scheduler", "worker", "worker"]
    assert_nothing_left(cloud)


def test_nothing_starts_without_a_yes_or_above_the_price(cloud, live, tmp_path):
    assert "Nothing was started" in live(input="n\n", status=1).stderr
    assert list(tmp_path.iterdir()) == []

    large = LARGE_TYPE[cloud.kind]
    result = live("--yes", "-o", f"{MACHINE_OPTION[cloud.kind]}={large}", status=1)
    assert "keeps under $0.1" in result.stdout
    assert cloud.count("launch") == 0


@pytest.mark.usefixtures("launch")
def test_the_file_of_a_failure_names_its_cause_and_nothing_private(cloud, live, tmp_path):
    account = getattr(
        cloud, {"ec2": "account", "gce": "project", "azure": "subscription"}[cloud.kind]
    )
    zone = ZONES[cloud.kind][0]
    said = f"echo $PASS at $DASK_VM_ADDRESS of {account} in {zone}; echo broken; false"
    (script := tmp_path / "boot.sh").write_text(said)
    flags = "-o", "env_vars.PASS=hunter2", "-o", f"extra_bootstrap=sh {script}"
    live("--yes", *flags, "-o", f"{ZONE_OPTION[cloud.kind]}={zone}", status=1)

    text = saved(tmp_path)
    assert [step["name"] for step in json.loads(text)["steps"]] == STEPS[:2]
    assert "BootstrapError" in text
    assert "broken" in text
    assert f" in {zone}" in text
    for private in ("hunter2", account, cloud.machines[0].private_address):
        assert private not in text
    assert_nothing_left(cloud)


def test_plain_doctor_passes_an_account_that_the_defaults_give_way_to(cloud, vm):
    findings = vm.json("doctor", "--cloud", cloud.kind, "--no-write", "--n-workers", 1)
    assert all(finding["passed"] for finding in findings)
    vm("doctor", "--cloud", cloud.kind, "--no-write", "--n-workers", 4, status=1)


@pytest.mark.parametrize(
    "private",
    [
        "198.51.100.7",
        "2001:db8::1",
        "123456789012",
        "ip-10-0-0-7.us-east-2.compute.internal",
        "arn:aws:iam::123456789012:user/jo",
        "jo@example.com",
        "https://jo:pass@index.example.com/simple",
        "AKIAIOSFODNN7EXAMPLE",
        "ya29.a0-token",
        "-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----",
        "my-project",
        "01234567-89AB-cdef-0123-456789abcdef",
    ],
)
def test_what_is_private_is_taken_out_and_the_rest_stays(private):
    text = redact(f"At 12:30:01 dask 2026.11.0 saw ({private} ).", ["my-project"])
    assert re.fullmatch(r"At 12:30:01 dask 2026\.11\.0 saw \(<\w+> \)\.", text)
