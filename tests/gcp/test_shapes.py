from dataclasses import replace
from types import SimpleNamespace

import pytest

from dask_vmprovider import abilities, errors
from dask_vmprovider.gcp import images
from dask_vmprovider.model import SCHEDULER, WORKER, Shape
from dask_vmprovider.placement.picking import offerings_for
from tests.gcp.conftest import Driver


def test_the_provider_has_every_ability():
    provider = Driver().provider
    for name in ("Catalogue", "PriceList", "Pausing", "Helpdesk", "SelfControl"):
        assert isinstance(provider, getattr(abilities, name))


@pytest.mark.parametrize(
    ("machine_type", "asked", "gpus"),
    [
        ("n1-standard-8", {"ngpus": 2, "gpu_type": "nvidia-tesla-t4"}, ("nvidia-tesla-t4", 2)),
        ("n1-custom-4-16384", {"worker_gpu": 1}, ("nvidia-tesla-t4", 1)),
        ("n1-standard-4", {"ngpus": 1}, ("nvidia-tesla-t4", 1)),
        ("g2-standard-24", {}, ("nvidia-l4", 2)),
        ("a2-highgpu-1g", {"gpu_type": "a100"}, ("nvidia-tesla-a100", 1)),
    ],
)
def test_a_gpu_vm_gets_its_cards_a_driver_and_no_migration(gce, machine_type, asked, gpus):
    driver = Driver(worker_machine_type=machine_type, **asked)
    request = driver.request()
    driver.provider.launch(request)
    wanted = gce.vms[0].properties
    assert wanted.gpus == (request.offering.gpu_type, request.offering.gpus) == gpus
    assert wanted.driver_fits
    assert wanted.disk["type"] == "pd-balanced"
    assert wanted.scheduling["onHostMaintenance"] == "TERMINATE"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"worker_machine_type": "n2-standard-4", "worker_gpu": 1}, "only N1"),
        ({"worker_machine_type": "n1-standard-4", "worker_gpu": 3}, "cannot take 3"),
        ({"worker_machine_type": "n1-standard-64", "gpu_type": "T4"}, "suits their cores"),
        ({"worker_machine_type": "n1-standard-4", "gpu_type": "L4"}, "cannot take 1 x L4"),
        ({"worker_machine_type": "n1-standard-4", "gpu_type": "P100"}, "retired the P100"),
        ({"gpu_type": "nvidia-tesla-p100"}, "retired the P100"),
        ({"worker_machine_type": "n1-standard-4", "gpu_type": "Tesla V100"}, "proprietary"),
        ({"gpu_type": "H100"}, "1 x H100 are not sold on demand.*spot=True"),
        ({"gpu_type": "P4"}, "proprietary"),
        ({"worker_machine_type": "g4-standard-12"}, "vGPU driver"),
        ({"worker_machine_type": "a3-highgpu-1g"}, "not sold on demand.*spot=True"),
        (
            {"machine_type": "n1-standard-4", "ngpus": 1, "zone": "us-central1-f"},
            "no nvidia-tesla-t4",
        ),
        ({"worker_machine_type": "g2-standard-4", "gpu_type": "T4"}, "comes with 1 x nvidia-l4"),
        ({"worker_machine_type": "g2-standard-4", "worker_gpu": 2}, "not 2 x GPU"),
        ({"worker_machine_type": "n2-standard-4", "arm": True}, "is x86"),
        ({"worker_cpu": 4, "filesystem_size": 5}, "10 GB"),
    ],
)
def test_a_shape_that_cannot_be_had_is_refused_before_anything_is_made(gce, options, words):
    with pytest.raises(errors.ConfigurationError, match=words):
        Driver(**options).prepare()
    assert not gce.networks.made_by_api


@pytest.mark.parametrize("is_counted", [True, False])
@pytest.mark.parametrize("options", [{"gpu_type": "V100"}, {"machine_type": "g4-standard-12"}])
def test_gpus_that_need_another_driver_work_with_an_image_of_ones_own(gce, options, is_counted):
    gce.catalog.counts_parts_of_cards = is_counted
    driver = Driver(worker_gpu=1, source_image=gce.catalog.add_image("mine"), **options)
    offering = picked(driver)[0]
    assert offering.gpus == 1
    driver.provider.launch(replace(driver.request(), offering=offering))
    assert gce.vms[0].properties.driver_fits


def picked(driver):
    return offerings_for(driver.provider, driver.options.shape(WORKER), {})


@pytest.mark.parametrize("is_priced", [True, False])
@pytest.mark.parametrize(
    ("options", "machine_type"),
    [
        ({"worker_gpu": 1}, "g2-standard-4"),
        ({"worker_gpu": 2}, "g2-standard-24"),
        ({"worker_gpu": 1, "disk_type": "pd-standard"}, "n1-standard-4"),
        ({"worker_gpu": 1, "worker_cpu": 24}, "n1-highcpu-32"),
        ({"gpu_type": "T4"}, "n1-standard-4"),
        ({"gpu_type": "RTX PRO 6000"}, "g4-standard-48"),
        ({"gpu_type": "H100", "spot": True}, "a3-highgpu-1g"),
        ({"gpu_type": "H100", "worker_gpu": 8}, "a3-highgpu-8g"),
    ],
)
def test_the_gpu_is_an_l4_where_one_will_do(gce, options, machine_type, is_priced):
    gce.disabled_apis = set() if is_priced else {"cloudbilling"}
    assert picked(Driver(**options))[0].machine_type == machine_type


def test_a_spot_only_type_is_never_asked_for_on_demand(gce):
    on_demand = Driver().provider.catalogue(Shape((), gpus=1))
    assert {o.machine_type for o in on_demand if "h100" in o.gpu_type} == {"a3-highgpu-8g"}
    driver = Driver(worker_machine_type="a3-highgpu-1g", spot_policy="spot_with_fallback")
    with pytest.raises(errors.CapacityError, match="not sold on demand"):
        driver.launch()
    assert gce.count("launch") == 0
    assert driver.launch(spot=True)


@pytest.mark.parametrize(
    ("machine_type", "known", "newer"),
    [
        ("e2-standard-4", "ubuntu-2604-lts-amd64", "ubuntu-2804-lts-amd64"),
        ("g2-standard-4", "accelerator-2404", "ubuntu-accelerator-2604-amd64-with-nvidia-595"),
        ("ct6e-standard-4t", "accel-2204", "ubuntu-accel-2404-amd64-tpu-v5e-v5p-v6e"),
    ],
)
def test_a_newer_image_is_used_only_once_the_known_ones_are_deprecated(
    gce, monkeypatch, machine_type, known, newer
):
    in_2029 = SimpleNamespace(gmtime=lambda: SimpleNamespace(tm_year=2029))
    monkeypatch.setattr(images, "time", in_2029)
    old = list(gce.catalog.images.values())
    project = "ubuntu-os-accelerator-images" if "accel" in newer else "ubuntu-os-cloud"
    gce.catalog.add_image(f"{newer}-v1", project, newer)
    for expected in (known, newer):
        Driver(worker_machine_type=machine_type).launch()
        assert expected in gce.vms[-1].properties.disk["sourceImage"]
        for image in old:
            image["deprecated"] = {"state": "DEPRECATED"}


def test_the_catalogue_is_read_by_the_page_and_kept_on_disk(gce):
    gce.page_size = 40
    shape = Shape((), gpus=3, gpu_type="t4")
    found = Driver(zone=["us-central1-b", "us-central1-f"]).provider.catalogue(shape)
    assert gce.count("machineTypes.list") > 4
    assert [found[0].zone, found[-1].zone] == ["us-central1-b", "us-central1-f"]
    assert {o.machine_type for o in found if o.burstable} == {"e2-micro", "e2-small", "e2-medium"}
    assert {(o.zone, o.gpus) for o in found if "t4" in o.gpu_type} == {("us-central1-b", 4)}
    assert {"t2a-standard-4", "g2-standard-48"} <= {o.machine_type for o in found}
    assert not any(o.machine_type.startswith("ct6e") for o in found)
    gce.calls.clear()
    assert set(Driver(zone="us-central1-f").provider.catalogue(shape)) < set(found)
    assert gce.count("machineTypes.list") == gce.count("acceleratorTypes.list") == 0


def test_every_family_in_the_catalogue_can_be_launched_with_the_groups_disk(gce):
    driver = Driver(zone="us-central1-a", worker_cpu=2, disk_type="pd-ssd")
    choices = {o.machine_type.split("-")[0]: n for n, o in enumerate(driver.prepare())}
    assert {"e2", "t2a", "a2"} <= choices.keys()
    assert "n4" not in choices
    for choice in choices.values():
        driver.launch(choice=choice)
    assert [m.properties.disk["type"] for m in gce.vms] == ["pd-ssd"] * len(choices)


def test_a_group_has_its_own_machine_disk_and_image(gce):
    gce.catalog.add_image("mine")
    driver = Driver(filesystem_size=20)
    driver.launch(group=SCHEDULER)
    own = {"machine_type": "n2-standard-2", "disk_type": "pd-ssd", "source_image": "mine"}
    driver.options = driver.options.for_group({**own, "disk_size": 300})
    driver.launch(group=WORKER)
    disks = [(m.machine_type, *map(m.properties.disk.get, ("type", "sizeGb"))) for m in gce.vms]
    assert disks == [("e2-standard-4", "pd-balanced", "20"), ("n2-standard-2", "pd-ssd", "300")]
    assert gce.vms[1].properties.disk["sourceImage"].endswith("/mine")
