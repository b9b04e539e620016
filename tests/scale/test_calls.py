"""Calls to start and to delete many workers, under the clouds' rate limits."""

import pytest

from benchmarks.scaling.case import Case, run


def start_and_delete(kind, workers):
    result = run(Case("ours", kind, workers, latency=0, boot_seconds=0, start_deadline=150))
    start, teardown = result.start, result.teardown
    assert (start.error, start.vms) == (None, workers + 1)
    assert (teardown.error, teardown.vms) == (None, 0)
    assert teardown.returned is not None
    return start, teardown


@pytest.mark.parametrize("kind", ["ec2", "gce"])
def test_a_hundred_workers_start_in_forty_calls(kind):
    start, _ = start_and_delete(kind, 100)
    assert start.requests.total() + start.batched <= 40, start.requests


@pytest.mark.slow
def test_a_thousand_workers_on_ec2_come_in_eighty_calls_and_go_in_ten():
    start, teardown = start_and_delete("ec2", 1000)
    assert start.requests.total() <= 80, start.requests
    assert teardown.requests.total() <= 10, teardown.requests


@pytest.mark.slow
def test_a_thousand_workers_on_gce_come_in_eighty_calls_and_go_in_batches():
    start, teardown = start_and_delete("gce", 1000)
    assert start.requests.total() + start.batched <= 80, start.requests
    assert teardown.requests["instances.delete"] == 0
    assert 1 <= teardown.requests["batch.instances.delete"] <= 11
