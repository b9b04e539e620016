"""Options as dask-cloudprovider's programs and YAML give them, and those that are refused."""

import os
import re
from pathlib import Path

import dask
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

import dask_vmprovider
from dask_vmprovider import Manager
from dask_vmprovider.azure import AzureVMCluster, iam
from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER
from tests.azure.kit import Start, sent
from tests.clouds.azure import wire

THEIR_YAML = """
cloudprovider:
  azure:
    location: "West Europe"
    resource_group: team
    subscription_id: null
    azurevm:
      vnet: office
      security_group: dask
      vm_size: Standard_E8s_v5
      scheduler_vm_size: null
      disk_size: 100
      vm_image: {offer: ubuntu-24_04-lts, sku: 22.10}
      marketplace_plan: null
      extra_options: {}
"""
IDENTITY = f"{wire.ROOT}/resourceGroups/team/providers/{wire.IDENTITIES}/my_id"


def test_their_yaml_and_variables_are_read_and_their_defaults_are_not(tmp_path, monkeypatch):
    import dask_cloudprovider  # noqa: F401  which adds its defaults to Dask's configuration

    (tmp_path / "dask.yaml").write_text(THEIR_YAML)
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path)])
    os.environ["DASK_CLOUDPROVIDER__AZURE__AZUREVM__VNET"] = "annex"
    with dask.config.set(dask.config.merge(*dask.config.defaults, yaml.safe_load(THEIR_YAML))):
        options = AzureOptions.load({})
    assert (options.location, options.vnet, options.filesystem_size) == ("westeurope", "annex", 100)
    assert options.machine_types(SCHEDULER) == ("Standard_E8s_v5",)
    assert (options.vm_image["sku"], options.docker_image) == ("22.10", None)


def test_a_slip_under_azurevm_is_named_with_its_place():
    with (
        dask.config.set({"cloudprovider.azure.azurevm.vm_sise": "a"}),
        pytest.raises(ConfigurationError, match=r"under cloudprovider\.azure\.azurevm.*'vm_size'"),
    ):
        AzureOptions.load({})


def test_raw_fields_are_sent_and_those_that_are_options_become_them(cloud):
    cloud.add_identity([f"{wire.VMS}/delete"], "my_id")
    raw = {
        "priority": "Spot",
        "eviction_policy": "Delete",
        "billing_profile": {"max_price": 0.5},
        "zones": ["2"],
        "identity": {"type": "UserAssigned", "user_assigned_identities": {IDENTITY: {}}},
        "additional_capabilities": {"ultra_ssd_enabled": True},
    }
    start = Start(extra_vm_options=raw)
    start.launch(role=SCHEDULER)
    start.launch()
    scheduler, worker = cloud.machines
    assert (scheduler.spot, worker.spot, worker.zone) == (False, True, "eastus-2")
    assert sent(worker)["billingProfile"] == {"maxPrice": 0.5}
    assert sent(worker)["additionalCapabilities"] == {"ultraSSDEnabled": True}
    assert [*worker.record.body["identity"]["userAssignedIdentities"]] == [IDENTITY]
    assert AzureOptions.from_arguments(start.options.as_arguments()) == start.options


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra_vm_options": {"os_profile": {}}}, "Use ssh_keys"),
        ({"extra_vm_options": {"eviction_policy": "Deallocate"}}, "evicted disks are billed"),
        ({"extra_vm_options": {"identity": {"type": "SystemAssigned"}}}, "user-assigned"),
        ({"extra_vm_options": {"zones": [1]}, "zone": 2}, "disagree"),
        ({"location": "eastus' or 1"}, "must look like 'eastus'"),
        ({"location": "westus", "zone": "eastus-1"}, "one region"),
        ({"resource_group": "../other"}, "must look like"),
        ({"vnet": "office"}, "Add resource_group"),
        ({"resource_group": "a", "vnet": "a/../b"}, "must be a name"),
        ({"resource_group": "a", "subnet": "b"}, "Add vnet"),
        ({"resource_group": "a", "security_group": "b", "extra_ports": 22}, "no effect"),
        ({"public_ingress": False}, "Name your network"),
        ({"marketplace_plan": {"name": "a"}}, "a name, a publisher and a product"),
        ({"tags": {"Team": "a", "team": "b"}}, "letter case"),
        ({"disk_size": 5000}, "4095 at most"),
        ({"ssh_keys": "-----BEGIN PRIVATE KEY----- hunter2"}, "public keys"),
        ({"disk_throughput": 500}, "an option of EC2Cluster and GCPCluster"),
        ({"tunnel": "iap"}, "an option of GCPCluster"),
    ],
)
def test_what_makes_no_sense_is_refused_with_no_call(options, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        AzureVMCluster(**options)
    assert "hunter2" not in str(caught.value)


def test_a_signature_in_near_is_dropped():
    options = AzureOptions.load({"near": "https://Trips.blob.core.windows.net/data?sig=hunter2"})
    assert options.near == "https://trips.blob.core.windows.net"


def test_baking_is_refused_by_name(cloud):
    with pytest.raises(ConfigurationError, match="not possible with AzureProvider"):
        Manager("azure").bake("analytics")
    assert cloud.machines == []


def test_a_saved_key_opens_a_shell_on_a_worker_through_the_scheduler(cloud, tmp_path):
    public = ed25519.Ed25519PrivateKey.generate().public_key()
    key = public.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    (tmp_path / "id.pub").write_bytes(b"\xef\xbb\xbf" + key + b" jo@laptop\r\n\r\n")
    start = Start(ssh_keys=tmp_path / "id.pub", extra_ports=22)
    (scheduler,), (worker,) = start.launch(role=SCHEDULER).vms, start.launch().vms
    (given,) = sent(cloud.machines[1])["osProfile"]["linuxConfiguration"]["ssh"]["publicKeys"]
    assert given["keyData"] == key.decode()
    jump, target = f"dask@{scheduler.public_address}", f"dask@{worker.private_address}"
    assert start.provider.ssh_command(worker) == ["ssh", "-J", jump, target]


def test_only_its_own_folders_and_the_registry_name_azure():
    package = Path(dask_vmprovider.__file__).parent
    files = [*package.rglob("*.*"), *(package.parent / "cloud-init").iterdir()]
    naming = {
        path.relative_to(package.parent).as_posix()
        for path in files
        if path.suffix != ".pyc" and path.is_file() and re.search(b"(?i)azure", path.read_bytes())
    }
    outside = {each for each in naming if not re.search("/(azure|agent/clouds)/", each)}
    assert outside == {"dask_vmprovider/clouds.py"}


def test_the_manual_lists_what_every_cluster_needs():
    def expand(text):
        found = re.search(r"{(.*?)}", text)
        if not found:
            return {text}
        return {e for part in found[1].split(",") for e in expand(text.replace(found[0], part, 1))}

    page = (Path(__file__).parents[2] / "docs/permissions.md").read_text().partition("## Azure")[2]
    row = re.search(r"\| every cluster .*", page)[0]
    assert set().union(*map(expand, re.findall("`(.*?)`", row))) == set(iam.RUN_VMS)
