"""Conda environments, and Python from conda-forge. These download from conda-forge."""

import dataclasses
import json

import pytest

from dask_vmprovider.environment.plan import make_plan
from dask_vmprovider.errors import PackageError
from tests.environment.kit import HERE, Machine, load, write

pytestmark = pytest.mark.slow


def conda_of(environment):
    return environment.spec["targets"][HERE]["conda"]


@pytest.fixture
def conda_laptop(laptop, tmp_path):
    """A real conda environment with two conda packages and one from pip."""
    machine = Machine(tmp_path / "conda").install(laptop.resolve(conda=["toolz=0.12", "six"]))
    laptop.prefix = machine.home / "env"
    return laptop


def test_a_conda_environment_is_copied_and_kept_in_step(index, conda_laptop, vm):
    index.add("lib", "1.0", ["toolz"])
    conda_laptop.install("lib")
    environment = conda_laptop.resolve()
    meta = {path.name for path in conda_laptop.prefix.glob("conda-meta/*.json")}
    assert vm.install(environment).versions["lib"] == "1.0"
    assert {path.name for path in vm.home.glob("env/conda-meta/*.json")} == meta
    assert vm.python("import os; print(os.environ['CONDA_PREFIX'])") == str(vm.home / "env")
    assert not environment.files

    trimmed = conda_laptop.resolve(package_sync_only="lib")
    assert {"toolz", "python"} <= conda_of(trimmed).keys()
    assert "six" not in vm.install(trimmed).versions
    assert {"six", "lib"} <= vm.install(environment).versions.keys()


def test_a_mac_environment_is_solved_again_for_linux(conda_laptop, vm):
    for path in conda_laptop.prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if record["subdir"] != "noarch":
            path.write_text(json.dumps({**record, "subdir": "osx-arm64"}))
        if record["name"] == "six":
            mac_only = {**record, "name": "pyobjc-core", "files": [], "subdir": "osx-arm64"}
    write(conda_laptop.prefix, {"conda-meta/pyobjc-core-1-0.json": json.dumps(mac_only)})
    conda_laptop.platform = "macos"
    environment = conda_laptop.resolve()
    assert f"Left out, as they are not for Linux {HERE}: pyobjc-core." in environment.notes
    assert (
        vm.install(environment).versions["toolz"] == conda_laptop.client.packages["toolz"].version
    )


def test_an_environment_file_with_pip_packages(index, laptop, vm):
    index.add("lib")
    index.add("other")
    text = "channels: [conda-forge]\ndependencies: [six, {pip: [lib, -r more.txt]}]\n"
    write(laptop.work, {"environment.yml": text, "more.txt": "other\n"})
    versions = vm.install(laptop.resolve(conda=laptop.work / "environment.yml")).versions
    assert {"six", "lib", "other"} <= versions.keys()
    with pytest.raises(PackageError, match="nonesuch"):
        laptop.resolve(conda=["nonesuch"])


def test_extra_conda_packages_need_no_image(index, laptop, vm):
    index.add("lib")
    laptop.install("lib")
    environment = laptop.resolve(env_vars={"EXTRA_CONDA_PACKAGES": "-y -c conda-forge six"})
    assert {"six", "lib"} <= vm.install(environment).versions.keys()


def test_python_comes_from_conda_forge_when_the_image_and_uv_have_none(
    index, laptop, vm, monkeypatch
):
    index.add("lib")
    laptop.install("lib")
    client = laptop.client
    other = "3.13" if client.python == "3.12" else "3.12"
    markers = {**client.markers, "python_version": other, "python_full_version": f"{other}.0"}
    client = dataclasses.replace(client, markers=markers)
    environment = make_plan(load(), [HERE], laptop.wheels, client)
    monkeypatch.setenv("PATH", str(vm.home))
    vm.install(environment)
    assert vm.python("import lib, sys; print('%d.%d' % sys.version_info[:2])") == other
    assert f"Fetching uv's Python {other}.0." in vm.log
