import pytest

from benchmarks.imports import CLASSES, SDKS, foreign, measure, statements


@pytest.mark.parametrize("cloud", SDKS)
def test_importing_one_cloud_loads_nothing_of_the_others(cloud):
    modules = measure("; ".join(statements(cloud)))["modules"]
    assert f"dask_vmprovider.{cloud}.provider" in modules
    assert foreign(cloud, modules) == []


@pytest.mark.parametrize(("cloud", "kind"), [("aws", "ec2"), ("gcp", "gce"), ("azure", "azure")])
def test_using_one_cloud_loads_only_its_own_sdk(start_cloud, cloud, kind):
    start_cloud(kind, guests="none")
    modules = measure(f"{statements(cloud)[1]}; {CLASSES[cloud]}.reap(dry_run=True)")["modules"]
    assert SDKS[cloud] & set(modules)
    assert foreign(cloud, modules) == []
