import pytest

from dask_vmprovider.model import Price
from tests.gcp.conftest import Driver


def price(driver, request):
    return driver.provider.prices([request.offering], request.group.shape)[request.offering]


@pytest.mark.parametrize(
    "options",
    [
        {"machine_type": "e2-small", "disk_type": "pd-standard", "filesystem_size": 200},
        {"machine_type": "n2-custom-4-32768", "zone": "europe-west4-a"},
        {"machine_type": "custom-4-16384", "ngpus": 2, "disk_type": "pd-ssd"},
        {"machine_type": "c4a-standard-4"},
        {"machine_type": "g2-standard-24"},
        {"machine_type": "a3-highgpu-8g"},
        {"machine_type": "a3-highgpu-8g", "zone": "us-central1-a", "disk_type": "pd-ssd"},
        {"machine_type": "g4-standard-48"},
        {"machine_type": "c4n-standard-4"},
        {"machine_type": "h4d-standard-192"},
        {"machine_type": "m4n-hypermem-16"},
        {"machine_type": "m4-ultramem-112"},
        {"machine_type": "m4-ultramem-224"},
        {"tpu_type": "ct6e-standard-4t"},
        {"tpu_type": "v5p-16", "tpu_accept_leak_risk": True},
    ],
)
def test_a_price_is_what_the_cloud_charges(gce, options):
    gce.page_size = 100
    driver = Driver(**options)
    for spot in (False, True):
        request = driver.request(spot=spot)
        driver.provider.launch(request)
        charged = sum(gce.hourly_price(m) for m in gce.vms if m.spot == spot)
        assert price(driver, request).total == pytest.approx(charged)


def test_a_whole_catalogue_is_priced_in_a_few_calls_and_then_from_disk(gce):
    for expected in (2, 0):
        driver = Driver(worker_cpu=2)
        shape = driver.options.shape("worker")
        offerings = driver.provider.catalogue(shape)
        gce.calls.clear()
        prices = driver.provider.prices(offerings, shape)
        assert len(offerings) > 400
        assert all(each.total for each in prices.values())
        assert (gce.count("cloudbilling:services.skus.list"), len(gce.calls)) == (
            expected,
            2 + expected,
        )


def test_a_price_with_a_missing_part_is_unknown(gce):
    gce.billing.unlisted = {"T4"}
    driver = Driver(machine_type="n1-standard-4", ngpus=1)
    assert price(driver, driver.request()) == Price(None, pytest.approx(5 / 730))


def test_prices_are_unknown_with_the_api_off_and_that_is_not_kept_on_disk(gce):
    gce.disabled_apis = {"cloudbilling"}
    driver = Driver()
    request = driver.request()
    assert price(driver, request) == price(driver, request) == Price()
    assert gce.count("cloudbilling:services.skus.list") == 1
    gce.disabled_apis = set()
    assert price(Driver(), request).total
