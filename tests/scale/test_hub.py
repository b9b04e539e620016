import pytest

from benchmarks.hub.rig import Rig


@pytest.fixture
def start_hub(start_cloud, launch):
    def start(workers):
        cloud = start_cloud("gce", guests="scheduler")
        cluster = launch(cloud, n_workers=workers, wait_for_workers=False)
        return Rig(cloud, cluster), set(cluster.workers)

    return start


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_hub_serves_agents_that_pull_and_report_at_once(start_hub, count):
    hub, names = start_hub(count)
    outcomes = hub.boot(count, hub.send_blob(megabytes=1))
    assert len(names) == count
    assert {outcome.name for outcome in outcomes} == names
    assert hub.heard() == names


@pytest.mark.slow
def test_the_hub_streams_a_large_file_in_and_out(start_hub):
    hub, _ = start_hub(4)
    before = hub.peak_megabytes
    hub.boot(4, hub.send_blob(megabytes=200))
    assert hub.peak_megabytes - before < 10
