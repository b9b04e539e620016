"""The test cloud refuses what Azure would."""

import pytest

from dask_vmprovider.azure.api import Api
from dask_vmprovider.errors import VMProviderError
from tests.azure.kit import Start
from tests.clouds.azure import wire

GROUP = f"{wire.ROOT}/resourceGroups/team"
NETWORK = wire.child(GROUP, wire.NETWORKS, "a")


@pytest.mark.parametrize(
    ("path", "body", "query", "words"),
    [
        (NETWORK, {"properties": {"adressSpace": {}}}, {}, "no writable member 'adressSpace'"),
        (NETWORK, {"etag": "a"}, {}, "no writable member 'etag'"),
        (NETWORK, {"properties": {"enableVmProtection": "true"}}, {}, "must be a bool"),
        (NETWORK, {}, {"api-version": "2019-01-01"}, "InvalidApiVersionParameter"),
        (f"{NETWORK}s/of/mine", {}, {}, "InvalidResourceType"),
        (NETWORK.replace("team", "other"), {}, {}, "ResourceGroupNotFound"),
    ],
)
def test_requests_are_held_to_microsofts_models(cloud, path, body, query, words):
    cloud.add_group("team")
    with pytest.raises(VMProviderError, match=words):
        Api(None).attempt("PUT", path, {"location": "eastus", **body}, **query)


def test_a_vm_in_a_template_is_held_to_them_too(cloud):
    with pytest.raises(VMProviderError, match="no writable member 'licenceType'"):
        Start(extra_vm_options={"licence_type": "a"}).launch()


def test_a_vm_that_powers_off_is_billed_and_left(cloud):
    Start().launch()
    cloud.guest_exited(cloud.machines[0])
    assert cloud.vms == cloud.billed == cloud.machines
