import json
import os
import subprocess
import sys

import pytest

from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.model import SCHEDULER, WORKER

SUBNET = "projects/host/regions/us-east1/subnetworks/s"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"instance_labels": {"owner": "Jo.Doe"}}, "lowercase"),
        ({"instance_labels": {"dask-vm-cluster": "x"}}, "reserved"),
        ({"instance_labels": {f"k{n}": "" for n in range(60)}}, "at most 59"),
        ({"network_tags": ["Web_1"]}, "lowercase"),
        ({"projectid": "My Project"}, "display name"),
        ({"zone": "us-east-1a"}, "a zone such as"),
        ({"zone": ["us-east1", "us-east1-b"]}, "a zone such as"),
        ({"machine_type": "m6i.xlarge"}, "machine type such as"),
        ({"machine_type": []}, "empty"),
        ({"source_image": "ubuntu-os-cloud/ubuntu"}, "projects/P/global/images"),
        ({"spot": True, "max_spot_price": 0.1}, "max_spot_price"),
        ({"on_host_maintenance": "TERMINATE", "machine_type": "e2-small"}, "On-demand e2-small"),
        ({"on_host_maintenance": "MIGRATE", "preemptible": True}, "Spot e2-standard-4"),
        ({"worker_machine_type": "n4-standard-4", "disk_type": "pd-ssd"}, "cannot boot"),
        ({"subnetwork": SUBNET, "zone": "us-central1-a"}, "is in us-east1"),
        ({"subnetwork": SUBNET, "network_projectid": "other"}, "different projects"),
        ({"detached": True}, "gcloud iam service-accounts create"),
        ({"detached": True, "service_account": "a@b", "instance_scopes": "storage-ro"}, "scope"),
        ({"tpu_type": "v5p-16"}, "tpu_accept_leak_risk"),
        ({"tpu_type": "v5p-12"}, "no TPU type"),
        ({"tpu_type": "v5p-16", "filesystem_size": 200}, "100 GB"),
        ({"tpu_type": "v5p-16", "worker_cpu": 4}, "both choose"),
        ({"tpu_type": "ct5lp-hightpu-4t"}, "v5litepod"),
        ({"tpu_type": "ct6e-standard-4t", "worker_gpu": 1}, "neither GPUs"),
        ({"placement_policy": "close"}, "e2-standard-4 VMs take no"),
        ({"extra_ports": 22, "manage_firewall": False}, "no effect"),
        ({"extra_ports": 8786, "security": False}, "no TLS"),
        ({"ssh_keys": "absent.pub"}, "cannot be read"),
        ({"instance_overrides": {"count": 9}}, "counts and names"),
        ({"instance_overrides": {"labels": None}}, "mapping at labels"),
        ({"instance_overrides": {"labels": {"dask-vm-cluster": "x"}}}, "reserved"),
        ({"instance_overrides": {"metadata": {"items": [{"key": "user-data"}]}}}, "none of"),
        ({"instance_overrides": {"disks": [{"autoDelete": False}]}}, "left behind"),
        ({"instance_overrides": {"scheduling": {"preemptible": True}}}, "spot_policy"),
    ],
)
def test_what_cannot_work_is_refused(options, words):
    with pytest.raises(ConfigurationError, match=words):
        GCPOptions.load(options)


def test_a_role_overrides_the_machine_type_but_not_from_a_weaker_source():
    os.environ["DASK_VMPROVIDER__GCP__WORKER_MACHINE_TYPE"] = "n2-standard-8,n2d-standard-8"
    options = GCPOptions.load({})
    assert options.machine_types(WORKER) == ("n2-standard-8", "n2d-standard-8")
    assert options.machine_types(SCHEDULER) == ("e2-standard-4",)
    assert GCPOptions.load({"machine_type": "e2-small"}).machine_types(WORKER) == ("e2-small",)


def test_every_option_of_ours_survives_json():
    here = "https://www.googleapis.com/compute/v1/projects/host/"
    arguments = {
        "projectid": "mine",
        "zone": [here + "zones/us-east1-b", "us-east1-c"],
        "network": here + "global/networks/vpc",
        "subnetwork": SUBNET,
        "network_projectid": "host",
        "network_tags": "a,b",
        "tunnel": "IAP",
        "machine_type": here + "zones/us-east1-b/machineTypes/n2-standard-2",
        "scheduler_machine_type": "n1-custom-4-32768",
        "on_host_maintenance": "terminate",
        "source_image": here + "global/images/family/f",
        "disk_type": here + "zones/us-east1-b/diskTypes/pd-ssd",
        "startup_script": "no",
        "instance_template": here + "global/instanceTemplates/t",
        "instance_overrides": {"disks": ({"interface": "NVME"},)},
        "ssh_keys": "ssh-rsa AAAA a,b",
        "extra_ports": "9100,22",
        "tpu_runtime": "v2-alpha-tpuv5",
        "tpu_queue_timeout": "1 hour",
        "tpu_accept_leak_risk": "yes",
        "instance_labels": {"year": 2026},
        "service_account": "projects/mine/serviceAccounts/a@b",
        "instance_scopes": ["storage-ro"],
    }
    machines = [
        {"tpu_type": "v5p-8"},
        {"worker_machine_type": "c3-standard-4", "placement_policy": "p"},
        {"worker_machine_type": "g2-standard-4", "flex_start": "1 hour"},
        {"reservation": "projects/host/reservations/r"},
        {"machine_type": "c3-standard-4", "disk_type": None, "disk_throughput": "400 MiB/s"},
    ]
    for more in machines:
        options = GCPOptions.load(arguments | more)
        again = GCPOptions.from_arguments(json.loads(json.dumps(options.as_arguments())))
        assert again == options
        assert json.loads(json.dumps(again.shape(WORKER).extras)) == options.shape(WORKER).extras
    given = {*arguments, "service_account_credentials"}.union(*machines)
    assert given == GCPOptions.__annotations__.keys() - {"section", "aliases"}


def test_dask_cloudproviders_arguments_keep_their_meaning():
    options = GCPOptions.load(
        {
            "scheduler_machine_type": "n1-standard-4",
            "worker_machine_type": "n1-custom-4-32768",
            "on_host_maintenance": "TERMINATE",
            **{"ngpus": "", "gpu_type": "", "scheduler_ngpus": 0, "scheduler_gpu_type": None},
            **{"worker_ngpus": 2, "worker_gpu_type": "nvidia-tesla-t4", "preemptible": True},
            **{"disk_type": "pd-standard", "public_ingress": False, "network": "default"},
            "instance_scopes": ["https://www.googleapis.com/auth/devstorage.read_write"],
            "service_account_credentials": {},
        }
    )
    assert options.service_account == "default"
    shapes = map(options.shape, (SCHEDULER, WORKER))
    assert [(each.gpus, each.spot_policy) for each in shapes] == [(0, "on-demand"), (2, "spot")]


def test_a_group_is_refused_a_setting_that_its_machines_would_ignore():
    common = {"disk_type": "pd-ssd", "machine_type": "n2-standard-2", "placement_policy": "p"}
    options = GCPOptions.load({"service_account": "default", **common})
    assert options.for_group({"tpu_type": "v5p-8"}).shape(WORKER).machine_types == ("v5p-8",)
    for arguments in ({"tpu_type": "v5p-8", "disk_type": "pd-ssd"}, {"tpu_runtime": "x"}):
        with pytest.raises(ConfigurationError, match="has no effect"):
            options.for_group(arguments)


def test_a_private_key_in_ssh_keys_is_not_shown():
    with pytest.raises(ConfigurationError, match="public keys") as caught:
        GCPOptions.load({"ssh_keys": "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2"})
    assert "hunter2" not in str(caught.value)


def test_a_region_names_no_zones():
    assert GCPOptions.load({"zone": "us-east1"}).named_zones == ()
    assert GCPOptions.load({"zone": "us-east1-b"}).named_zones == ("us-east1-b",)


def test_labels_from_yaml_become_text():
    options = GCPOptions.load({"instance_labels": {"year": 2026, "test": True}})
    assert options.instance_labels == {"year": "2026", "test": "true"}


def test_importing_the_provider_loads_no_sdk():
    code = "import sys, dask_vmprovider.gcp.provider; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"googleapiclient", "google.auth", "httplib2", "botocore"} & {*loaded}
