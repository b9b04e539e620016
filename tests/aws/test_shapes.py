import dataclasses

import pytest

from dask_vmprovider import abilities, errors
from dask_vmprovider.model import Group, Price, Shape
from dask_vmprovider.placement import picking
from dask_vmprovider.placement.gpus import gpu_matches
from tests.aws.conftest import Driver


@pytest.mark.parametrize("name", ["Catalogue", "PriceList", "Pausing", "Helpdesk", "SelfControl"])
def test_the_provider_has_every_ability(name):
    assert isinstance(Driver().provider, getattr(abilities, name))


@pytest.mark.parametrize(
    ("machine_type", "spelling", "gpus", "model", "words"),
    [
        ("g4dn.12xlarge", "nvidia-tesla-t4", 4, "T4", "Learning Base OSS"),
        ("g5g.xlarge", "t4g", 1, "T4g", "ARM64 Base OSS"),
        ("p4de.24xlarge", "nvidia-a100-80gb", 8, "A100 80GB", "Learning Base OSS"),
    ],
)
def test_gpus_get_amazons_driver_image_and_room(cloud, machine_type, spelling, gpus, model, words):
    driver = Driver(worker_instance_type=machine_type, gpu_type=spelling)
    request = driver.request()
    driver.provider.launch(request)

    (machine,) = cloud.vms
    assert (request.offering.gpus, request.offering.gpu_type) == (gpus, model)
    assert words in machine.image["Name"]
    assert machine.image["Name"].endswith("24.04) 20261211")
    assert machine.volumes[0].size == 125
    assert driver.provider.disk_size(request.offering, driver.group.shape) == 125


def test_a_named_type_that_contradicts_the_shape_is_refused(cloud):
    provider = Driver().provider
    for shape, words in [
        (Shape(("m6i.large",), gpus=1), "0 whole NVIDIA GPUs"),
        (Shape(("g6f.large",), gpus=1), "0 whole NVIDIA GPUs"),
        (Shape(("g4dn.xlarge",), gpus=2), "not 2"),
        (Shape(("g6e.xlarge",), gpus=1, gpu_type="L4"), "L40S GPUs, not L4"),
        (Shape(("p4d.24xlarge",), gpus=1, gpu_type="a100-80gb"), "not a100-80gb"),
        (Shape(("m6i.large",), arm=True), "not an ARM"),
        (Shape(("g4dn.xlarge",), disk_size=60), "needs 75 GB"),
        (Shape(("p3dn.24xlarge",), disk_size=200), "no driver for the V100"),
    ]:
        with pytest.raises(errors.ConfigurationError, match=words):
            provider.offerings(shape)


def test_a_group_has_its_own_machine_and_disk(cloud):
    driver = Driver(filesystem_size=70)
    own = driver.options.for_group(
        {"instance_type": "r7g.large", "disk_type": "gp2", "disk_size": 200}
    )
    driver.launch()
    driver.group = Group("big", own.shape("big"))
    driver.launch()
    assert [(m.machine_type, m.volumes[0].size, m.volumes[0].type) for m in cloud.vms] == [
        ("m6i.xlarge", 70, "gp3"),
        ("r7g.large", 200, "gp2"),
    ]


def test_the_whole_catalogue_is_fetched_and_priced_once(cloud):
    cloud.not_sold.add(("us-east-2a", "c6i.large"))
    zones = ["us-east-2b", "us-east-2a"]
    shape = Shape((), cpus=8)
    provider = Driver(availability_zone=zones).provider
    found = provider.catalogue(shape)

    by_type = {each.machine_type: each for each in found}
    assert list(dict.fromkeys(each.zone for each in found)) == zones
    assert [each.zone for each in found if each.machine_type == "c6i.large"] == ["us-east-2b"]
    assert [by_type[n].burstable for n in ("t3.large", "m7i-flex.large", "m7i.large")] == [
        True,
        True,
        False,
    ]
    assert not by_type.keys() & {"mac2.metal", "m6i.metal", "m1.small", "inf2.xlarge", "g6f.large"}
    prices = provider.prices(found, shape)
    assert all(prices[each].machine == cloud.prices[each.machine_type] for each in found)
    assert cloud.count("GetProducts") < 20

    cloud.calls.clear()
    again = Driver(availability_zone=zones, ami=cloud.catalog.add_image("x86")["ImageId"]).provider
    x86 = [each for each in again.catalogue(shape) if "V100" not in each.gpu_type]
    assert x86 == [each for each in found if each.architecture == "x86_64"]
    kept = again.prices(x86, shape)
    assert all(kept[each].machine == prices[each].machine for each in x86)
    assert cloud.count("DescribeInstanceTypes") == cloud.count("GetProducts") == 0


@pytest.mark.parametrize("spot", [False, True])
def test_the_price_is_what_the_cloud_bills(cloud, spot):
    cloud.prices["p5.4xlarge"] = 7.25
    cloud.spot_prices["us-east-2a", "p5.4xlarge"] = 1.5
    cloud.page_size, cloud.empty_pages = 2, True
    driver = Driver(instance_type="p5.4xlarge", disk_type="gp2", filesystem_size=146)
    request = driver.request(spot=spot)
    driver.provider.launch(request)

    (price,) = driver.provider.prices([request.offering], driver.group.shape).values()
    assert (price.machine, price.disk) == (1.5 if spot else 7.25, pytest.approx(0.02))
    assert price.total == pytest.approx(cloud.hourly_price(cloud.vms[0]))


def test_a_price_that_is_denied_or_unlisted_is_unknown_and_denial_is_not_kept(cloud):
    del cloud.prices["c6i.large"]
    driver = Driver(instance_type=["m6i.xlarge", "c6i.large"], availability_zone="us-east-2a")
    shape, offerings = driver.group.shape, driver.prepare()
    offerings += [dataclasses.replace(each, spot=True) for each in offerings]

    cloud.denied |= {"pricing:GetProducts", "ec2:DescribeSpotPriceHistory"}
    assert set(driver.provider.prices(offerings, shape).values()) == {Price()}
    assert cloud.count("GetProducts") == 1
    cloud.denied.clear()
    prices = Driver().provider.prices(offerings, shape)
    assert [prices[each].machine for each in offerings] == [0.192, None, 0.0576, None]


def test_gpus_are_picked_by_model_and_memory_and_never_many_times_over(cloud):
    provider = Driver().provider

    def families(gpus, model):
        found = picking.offerings_for(provider, Shape((), gpus=gpus, gpu_type=model), {})
        return {(each.machine_type.partition(".")[0], each.gpus) for each in found}

    assert families(1, "A10G") == {("g5", 1)}
    assert families(8, "A100 80GB") == {("p4de", 8)}
    assert families(8, "a100-40gb") == {("p4d", 8)}
    assert families(8, "A100") == {("p4d", 8), ("p4de", 8)}
    assert families(1, "nvidia-h100-80gb") == {("p5", 1)}
    assert families(2, "T4") == {("g4dn", 4)}
    assert ("g5", 1) not in families(1, None)
    with pytest.raises(errors.MachineTypeError, match=r"p4d\.24xlarge.*8 GPUs"):
        families(1, "A100")
    assert not Driver(gpu_type="A100").provider.diagnose()[3].passed


@pytest.mark.parametrize(
    ("wanted", "found", "expected"),
    [
        ("A100 80 GB", "nvidia-a100-80gb", True),
        ("A100 40GB", "nvidia-tesla-a100", True),
        ("A100 80GB", "nvidia-tesla-a100", False),
        ("A100 40GB", "nvidia-a100-80gb", False),
        ("H100 80GiB", "nvidia-h100-mega-80gb", True),
        ("zones/z/acceleratorTypes/nvidia-l4", "L4", True),
        ("L4 24GB", "nvidia-l4", True),
        ("L4", "L40S", False),
        ("T4", "T4g", False),
        ("T4", "", False),
        ("X1 16GB", "X1", False),
        (None, "T4", True),
    ],
)
def test_either_clouds_name_for_a_gpu_is_understood(wanted, found, expected):
    assert gpu_matches(wanted, found) == expected
