"""``@function``."""

import os
import sys
import time
from pathlib import Path

import pytest

import dask_vmprovider
from dask_vmprovider.errors import ConfigurationError
from tests import kit
from tests.kit import assert_nothing_left, until


@pytest.mark.slow
def test_a_function_starts_grows_stays_warm_and_goes(cloud, launch):
    @dask_vmprovider.function(
        cloud=cloud.kind, memory="30 GiB", max_workers=2, keep_warm=4, **kit.CHEAP
    )
    def where(seconds, key=None):
        time.sleep(seconds)
        return os.environ["DASK_VM_ADDRESS"], key

    assert cloud.calls == []
    try:
        first, key = where(0, key="mine")
        (only,) = cloud.vms
        assert (first, key) == (only.private_address, "mine")
        assert where.cluster.scheduler.shape.memory == 30 * 2**30
        assert where.submit(0).result()[0] == first
        assert len({address for address, _ in where.map([1] * 30)}) == 2
        with pytest.raises(TypeError, match="str"):
            where("long")
        until(lambda: cloud.vms == [] and where.cluster is None)
        assert where(0)[0] != first
    finally:
        where.close()
    assert_nothing_left(cloud)


def test_a_functions_bad_options_are_refused_where_it_is_defined():
    with pytest.raises(ConfigurationError, match="must have a unit"):
        dask_vmprovider.function(cloud="ec2", memory=256)
    with pytest.raises(ConfigurationError, match="'ec2', 'gce'"):
        dask_vmprovider.function(cloud="hetzner")


def test_functions_share_a_vm_print_here_retry_and_return_exceptions(tmp_path, capsys):
    options = {"cloud": "local", **kit.CHEAP, "worker_class": "distributed.Nanny"}

    @dask_vmprovider.function(**options, keep_warm=300, retries=1)
    def flaky(path):
        is_first = not Path(path).exists()
        Path(path).touch()
        return 1 / (not is_first)

    @dask_vmprovider.function(**options, keep_warm="5 minutes")
    def inverse(number):
        print("inverting", number)
        print("no line end", end="", file=sys.stderr)
        return 1 / number, os.environ.get("OMP_NUM_THREADS")

    try:
        assert flaky(tmp_path / "tried") == 1
        assert inverse(2) == (0.5, None)
        printed = capsys.readouterr()
        assert (printed.out, printed.err) == ("inverting 2\n", "no line end")
        cluster = inverse.cluster
        assert flaky.cluster is cluster
        assert {event.vm for event in cluster.history} == {cluster.scheduler.name}

        flaky.close()
        assert (flaky.cluster, cluster.status.name) == (None, "running")
        error, result = inverse.map([0, 4], return_exceptions=True)
        assert (type(error), result[0]) == (ZeroDivisionError, 0.25)
        with pytest.raises(ZeroDivisionError):
            list(inverse.map([0]))
    finally:
        flaky.close()
        inverse.close()
    assert cluster.status.name == "closed"


@pytest.mark.slow
def test_a_function_on_spot_vms_keeps_its_calls_off_the_scheduler(cloud, launch):
    @dask_vmprovider.function(cloud=cloud.kind, spot=True, **kit.CHEAP)
    def where(_, **keywords):
        return os.environ["DASK_VM_ADDRESS"], keywords["return_exceptions"]

    try:
        (result,) = where.map([0], return_exceptions="its own")
        assert result == (cloud.worker_vms[0].private_address, "its own")
    finally:
        where.close()
