"""The cloud's API takes calls, and never answers them."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_vmprovider import errors
from tests.faults.kit import running
from tests.kit import assert_nothing_left, cluster_class, until

pytestmark = pytest.mark.slow

PATIENCE = 20
"""Seconds. Far more than the timeouts here, and far less than an SDK's own."""


@contextlib.contextmanager
def hanging(cloud, verb=None):
    """Yields the calls that hang. They take effect when the block ends."""
    released, held = threading.Event(), []

    def hold(call):
        if verb in (None, cloud.verbs.get(call.operation)) and not released.is_set():
            held.append(call)
            released.wait()

    cloud.before_call = hold
    try:
        yield held
    finally:
        released.set()
        until(lambda: all(call.answered for call in held))


def test_the_api_hangs_under_a_client_that_is_awake(cloud, launch):
    cluster = launch(cloud, no_client_timeout=6)
    with hanging(cloud) as held:
        until(lambda: held)
        time.sleep(6 + 8)
        assert running(cloud)
    cluster.scale(1)
    until(lambda: cloud.worker_vms)
    cluster.close()
    assert_nothing_left(cloud)


def test_the_api_hangs_during_close(cloud, launch):
    cluster = launch(cloud)
    with ThreadPoolExecutor() as pool, hanging(cloud):
        error = pool.submit(cluster.close, timeout="3s").exception(PATIENCE)
    assert isinstance(error, errors.LeakError)
    assert cluster.scheduler.name in str(error)
    cluster.close()
    assert_nothing_left(cloud)


@pytest.mark.parametrize("verb", [None, "launch"], ids=["every call", "launch"])
def test_the_api_hangs_during_the_start(cloud, launch, verb):
    with ThreadPoolExecutor() as pool, hanging(cloud, verb) as held:
        start = pool.submit(launch, cloud, start_timeout="3s", close_timeout="3s")
        error = start.exception(PATIENCE)
    assert held
    assert isinstance(error, errors.LeakError if verb else errors.VMProviderError)
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)
