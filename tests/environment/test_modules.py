"""The user's modules go by every route, with all that they import."""

from dataclasses import replace

import pytest

from dask_vmprovider.environment.plan import make_plan
from tests.environment.kit import HERE, load, make_project, make_wheel, members, planned, write

MODULES = "dask_vm_modules"


@pytest.fixture(params=[{"pip": ["lib"]}, {"package_sync_only": ["lib"]}], ids=["pip", "only"])
def narrow(request, index, laptop):
    """Options under which the VMs get only some of the packages."""
    index.add("lib")
    laptop.install("lib")
    return request.param


def test_a_package_keeps_its_data_and_what_is_left_out_is_named(laptop):
    names = ["pricing/__init__.py", "pricing/rates.json", "pricing/server.pem"]
    write(laptop.work, dict.fromkeys(names, ""))
    environment = laptop.resolve()
    assert members(environment, MODULES) == {"pricing/__init__.py", "pricing/rates.json"}
    assert any("pricing/server.pem" in note and "files=" in note for note in environment.notes)


def test_the_metadata_of_an_old_build_hides_no_package(laptop, narrow):
    info = "Metadata-Version: 2.1\nName: old-name\nVersion: 0.1\n"
    write(laptop.work, {"old_name.egg-info/PKG-INFO": info, "model/__init__.py": ""})
    write(laptop.work, {"old_name.egg-info/top_level.txt": "old_name\n"})
    client = replace(laptop.client, paths=[laptop.work, *laptop.client.paths])
    environment = make_plan(load(**narrow), [HERE], laptop.wheels, client)
    assert members(environment, MODULES) == {"model/__init__.py"}


def test_a_project_that_is_installed_in_place_is_sent_though_it_is_not_listed(laptop, narrow, vm):
    laptop.install("-e", make_project(laptop.work, "model"))
    write(laptop.work, {"job.py": "import model\n"})
    assert vm.install(laptop.resolve(**narrow)).python("import model; print(model.version)")


def test_a_module_that_imports_this_library_gets_its_dependencies(index, laptop, narrow, tmp_path):
    index.add("cryptography")
    laptop.install(make_wheel(tmp_path, "dask-vmprovider", requires=["cryptography"]))
    write(laptop.work, {"pipeline.py": ""})
    assert "cryptography" not in planned(laptop.resolve(**narrow))
    write(laptop.work, {"pipeline.py": "from dask_vmprovider import EC2Cluster\n"})
    assert "cryptography" in planned(laptop.resolve(**narrow))


def test_an_import_that_the_vms_will_lack_is_named(index, laptop, narrow):
    index.add("plotter")
    laptop.install("plotter")
    write(laptop.work, {"charts.py": "import lib, plotter\n"})
    [note] = [note for note in laptop.resolve(**narrow).notes if "will not have" in note]
    assert "have: plotter (in charts.py). " in note


def test_pip_is_there_for_dasks_plugin(index, laptop, narrow):
    index.add("pip", "25.0")
    assert planned(laptop.resolve(**narrow))["pip"] == "25.0"


def test_a_sync_of_code_asks_no_index_and_installs_nothing(index, laptop, narrow, vm):
    write(laptop.work, {"pricing.py": "rate = 1\n", "old.py": ""})
    first = laptop.resolve(**narrow)
    vm.install(first)
    write(laptop.work, {"pricing.py": "rate = 2\n"})
    (laptop.work / "old.py").unlink()
    index.requests.clear()

    second = make_plan(load(**narrow), [HERE], laptop.wheels, laptop.client, earlier=first)
    for program in vm.home.rglob("uv"):
        if program.is_file():
            program.unlink()
    assert vm.refresh(first, second)
    assert index.requests == []
    code = "import pricing, importlib.util as u; print(pricing.rate, u.find_spec('old'))"
    assert vm.python(code) == "2 None"


def test_a_new_package_is_no_mere_change_of_code(index, laptop, vm):
    first = laptop.resolve()
    vm.install(first)
    index.add("lib")
    laptop.install("lib")
    second = make_plan(load(), [HERE], laptop.wheels, laptop.client, earlier=first)
    assert not vm.refresh(first, second)
