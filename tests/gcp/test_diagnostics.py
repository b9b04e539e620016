import ast
import re
from pathlib import Path

import pytest

from dask_vmprovider import errors, gcp
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.gcp import iam
from dask_vmprovider.session import teardown
from tests.gcp.conftest import Driver, eventually

DOCS = Path(__file__).parents[2] / "docs" / "permissions.md"


def failures(**options):
    findings = Driver(**options).provider.diagnose()
    return {each.check: f"{each.detail} {each.fix}" for each in findings if not each.passed}


def documented():
    rows = re.findall(
        r"^\| `?([\w ]+)`? \| (`(?:compute|tpu|storage)\..*) \|$", DOCS.read_text(), re.M
    )
    return {
        purpose: {
            f"{stem}.{verb}"
            for stem, verbs in re.findall(r"`([\w.]+)\.\{?([\w,]+)\}?`", cell)
            for verb in verbs.split(",")
        }
        for purpose, cell in rows
    }


def test_a_sound_project_passes_and_nothing_is_made(gce):
    assert failures(worker_gpu=1, n_workers=2, **gce.controller_options()) == {}
    assert (gce.machines, gce.networks.made_by_api) == ([], set())


def test_each_fault_is_found_with_its_fix(gce):
    gce.denied = {"compute.firewalls.create", "compute.instances.setTags"}
    gce.cpu_quota, gce.quotas, gce.disabled_apis = 8, {"NVIDIA_T4_GPUS": 0}, {"cloudbilling"}
    gce.remove_default_network()
    found = failures(worker_machine_type="n1-standard-4", worker_gpu=1, n_workers=2, max_cost=5)
    assert "lack compute.firewalls.create, compute.instances.setTags." in found["permissions"]
    assert "networks create default" in found["network"]
    assert re.search(
        "CPUS in us-central1 has 8 free of 12.*T4_GPUS in .* has 0 free of 2", found["quota"]
    )
    assert "services enable cloudbilling" in found["prices"]
    gce.disabled_apis = {"tpu"}
    assert "enable tpu" in failures(tpu_type="v2-8", service_account="default")["machines"]
    gce.disabled_apis = {"compute"}
    assert list(failures()) == ["Compute Engine API"]


def test_global_and_disk_quotas_are_checked_and_unknown_ones_named(start_cloud):
    cloud = start_cloud("gce", guests="none", account="new")
    found = failures(n_workers=5)["quota"]
    assert "CPUS_ALL_REGIONS has 12 free of 24" in found
    assert "SSD_TOTAL_GB in us-central1 has 250 free of 300" in found
    assert "--quota-id CPUS-ALL-REGIONS-per-project --preferred-value 24" in found
    cloud.denied = {"compute.projects.get"}
    findings = Driver(machine_type="n4-standard-2").provider.diagnose()
    (quota,) = (each for each in findings if each.check == "quota")
    assert quota.passed
    assert re.search("Not checked.*N4_CPUS in us-central1, CPUS_ALL_REGIONS", quota.detail)


def test_missing_credentials_are_a_finding():
    assert "application-default login" in failures()["credentials"]


def test_ssh_says_how_to_get_past_our_rules(gce):
    closed, opened = Driver(), Driver(extra_ports=22, public_ip=False)
    (vm,), (private,) = closed.launch(), opened.launch()
    assert opened.provider.ssh_command(private)[-1] == "--tunnel-through-iap"
    with pytest.raises(errors.ConfigurationError, match=r"extra_ports=\[22\]") as caught:
        closed.provider.ssh_command(vm)
    tag = re.search(r"--target-tags (\S+)", caught.value.remedy)[1]
    ssh = [{"IPProtocol": "tcp", "ports": ["22"]}]
    gce.networks.add_rule("ssh", priority=990, targetTags=[tag], allowed=ssh)
    assert closed.provider.ssh_command(vm)[:4] == ["gcloud", "compute", "ssh", vm.name]
    assert closed.cluster.id in closed.provider.console_url(closed.cluster.id)


def test_the_documented_role_is_exactly_what_the_calls_in_the_code_need(gce):
    assert documented() == {each: iam.needed_for(each) for each in iam.CALLS}
    texts = {
        node.value
        for path in Path(gcp.__file__).parent.rglob("*.py")
        for statement in ast.parse(path.read_text()).body
        if not ast.unparse(statement).startswith("CALLS")
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    kinds = {name.rpartition(".")[0] for name in gce.handlers}
    made = {text for text in texts if text.rpartition(".")[0] in kinds and text != "disks.0"}
    # An operation is looked up in the scope that it names.
    listed = {method for calls in iam.CALLS.values() for method in calls}
    assert made | {"zoneOperations.get"} == listed


def test_a_cluster_lives_on_the_documented_role_alone(gce):
    role = documented()
    gce.iam.role = role["every cluster"] | role["firewall rules"]
    gce.capacity[("n1-standard-4",)] = 2
    driver = Driver(machine_type="n1-standard-4", ngpus=1, security=False)
    vms = driver.launch(3)
    gce.iam.role |= role["pause"]
    driver.provider.stop(vms)
    driver.provider.start(vms)
    teardown.sweep(driver.provider, driver.cluster.id, vms, Deadline(10))
    eventually(lambda: gce.vms == gce.other_left() == [])
    assert gce.iam.used - gce.iam.role == set()
