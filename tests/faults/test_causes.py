"""A request that cannot be met is refused at once, and an error gives the real cause."""

import shutil
import traceback

import pytest

from dask_vmprovider import Manager, errors
from tests.faults.kit import no_guests
from tests.kit import assert_nothing_left, cluster_class, until

MOST_VMS = 10_000
# The nearer one first, so that without a limit the test fails before it fills the memory.
TOO_MANY = (MOST_VMS + 1, 10**9)


def too_many():
    return pytest.raises(errors.ConfigurationError, match=r"10,?000")


@no_guests
def test_a_start_with_an_absurd_size(cloud, launch):
    cloud.cpu_quota = 0
    for size in TOO_MANY:
        with too_many():
            launch(cloud, n_workers=size)
    assert cloud.calls == []


def test_scaling_to_an_absurd_size(cloud, launch):
    cluster, manager = launch(cloud), Manager(cloud.kind)
    cloud.cpu_quota = 0
    requests = [
        lambda n: cluster.scale(n),
        lambda n: cluster.scale(cores=4 * n),
        lambda n: cluster.scale(memory=f"{16 * n} GiB"),
        lambda n: cluster.adapt(minimum=n),
        lambda n: cluster.adapt(maximum=n),
        lambda n: cluster.adapt(minimum_cores=4 * n),
        lambda n: cluster.add_worker_group("more", n),
        lambda n: manager.update(cluster.name, size=n),
        lambda n: manager.update(cluster.name, maximum=n),
    ]
    for request in requests:
        for size in TOO_MANY:
            with too_many():
                request(size)
    groups = manager.details(cluster.name).groups
    assert [(each.name, each.size, each.maximum) for each in groups] == [("worker", 0, None)]
    assert cloud.count("launch") == 1
    assert cluster.adapt(maximum=MOST_VMS).maximum == MOST_VMS


def test_scaling_down_a_worker_that_does_not_exist(cloud, launch):
    cluster = launch(cloud, n_workers=1, wait_for_workers=False)
    (name,) = cluster.workers
    for names in (["nope"], [name, "nope"]):
        with pytest.raises(errors.ConfigurationError, match="nope"):
            cluster.scale_down(names)
    assert cluster.plan == {name}
    cluster.scale_down([name])
    until(lambda: not cluster.workers)


def test_a_wait_with_no_time_to_wait(cloud, launch):
    cluster = launch(cloud, n_workers=1, wait_for_workers=False, start_timeout=30)
    cluster.wait_for_workers(0, timeout=0)
    with pytest.raises(errors.WaitTimeoutError, match=r"\b0 s"):
        cluster.wait_for_workers(1, timeout=0)


def test_the_hub_cannot_use_its_disk(cloud, launch, tmp_path):
    (tmp_path / "job.py").touch()
    cluster = launch(cloud)
    job = cluster.submit_script(tmp_path / "job.py")
    assert job.wait() == 0
    (jobs,) = cloud.scheduler_vm.guest.root.rglob("jobs")
    shutil.rmtree(jobs)
    jobs.touch()

    for request in (job.read, lambda: cluster.submit_script(tmp_path / "job.py")):
        with pytest.raises(errors.VMProviderError, match="Not a directory") as caught:
            request()
        assert not isinstance(caught.value, errors.UnreachableError)
        assert "no such script" not in str(caught.value)
        assert "connection" not in str(caught.value)


def test_a_providers_launch_has_a_bug(cloud, launch, monkeypatch):
    def launch_with_a_bug(provider, request):
        raise TypeError("a slip in the provider")

    cluster = launch(cloud)
    with monkeypatch.context() as patch:
        patch.setattr(cluster_class(cloud).provider_class, "launch", launch_with_a_bug)
        cluster.scale(1)
        with pytest.raises(errors.VMProviderError, match="a slip in the provider") as caught:
            cluster.wait_for_workers(1, timeout=20)
    assert not isinstance(caught.value, errors.WaitTimeoutError | errors.TransientError)
    assert "in launch_with_a_bug" in "".join(traceback.format_exception(caught.value))
    cluster.close()
    assert_nothing_left(cloud)
