"""The code that travels in the bundle."""

import contextlib
import json
import os
import subprocess
import sys
import tracemalloc

import pytest

from dask_vmprovider import GCPCluster
from dask_vmprovider.errors import ConfigurationError, CredentialsError, PackageError
from tests.environment.kit import git, make_project, make_wheel, members, planned, write


@pytest.mark.slow
def test_editable_path_git_and_wheel_installs_travel_as_wheels(index, laptop, vm, tmp_path):
    index.add("lib")
    home = tmp_path / "jo@work" / "my code"
    live = make_project(home / "live", "live", ["lib"])
    hooked = make_project(home / "hooked", "hooked", import_hook=True)
    repository = make_project(tmp_path / "repository", "cloned")
    for command in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(repository, *command)
    files = {"boxed.py": "version = 'first'", "boxed-1.0.data/scripts/hi": "#!python\nprint('hi')"}
    wheel = make_wheel(home, "boxed", files=files)
    copied = make_project(home / "copied", "copied")
    laptop.install("-e", live, "-e", hooked, copied, wheel, f"git+{repository.as_uri()}")
    wheel.unlink()
    write(live, {"live/__init__.py": "version = 'second'\n"})

    vm.install(laptop.resolve())
    names = ["live", "hooked", "copied", "boxed", "cloned", "lib"]
    shown = vm.python(f"print(*(__import__(name).version for name in {names}))")
    assert shown == "second first first first first 1.0"
    assert vm.python("import subprocess; subprocess.run('hi')") == "hi"


def test_wheels_change_only_when_their_contents_do(laptop, vm, tmp_path):
    live = make_project(tmp_path / "live", "live")
    laptop.install("-e", live)
    write(laptop.work, {"helpers.py": "answer = 1\n", "old.py": ""})
    first = laptop.resolve()
    vm.install(first)
    os.utime(live / "live/__init__.py", (0, 0))
    assert laptop.resolve().spec == first.spec

    write(laptop.work, {"helpers.py": "answer = 2\n"})
    (laptop.work / "old.py").unlink()
    second = laptop.resolve()
    assert second.spec != first.spec
    code = "import helpers, importlib.util as u; print(helpers.answer, u.find_spec('old'))"
    assert vm.install(second).python(code) == "2 None"


def test_only_code_and_its_packages_data_are_taken_from_beside_the_script(index, laptop):
    index.add("lib")
    laptop.install("lib")
    files = {
        "job.py": "def task():\n    from steps.clean import run\n    import os, db_credentials\n",
        **dict.fromkeys(["helpers.py", "tools/__init__.py", "steps/clean.py"], ""),
        **dict.fromkeys(["db_credentials.py", "api_keys.py", "setup.py", "lib.py"], ""),
        **dict.fromkeys([".env", "key.json", "tools/table.csv", "data/make.py", "skip.py"], ""),
        **dict.fromkeys(["tools/env/pyvenv.cfg", "tools/env/lib/x.py", "tools/.cache/y.py"], ""),
    }
    write(laptop.work, files)
    environment = laptop.resolve(package_sync_ignore="skip")
    expected = {"helpers.py", "tools/__init__.py", "steps/clean.py", "db_credentials.py"}
    assert members(environment, "dask_vm_modules") == {*expected, "tools/table.csv"}
    assert any("lib.py is not sent" in note for note in environment.notes)
    assert not laptop.resolve(package_sync=False).files


def test_an_editable_package_keeps_its_own_data_and_no_more(laptop, tmp_path):
    live = make_project(tmp_path / "live", "live")
    names = ["live/query.sql", "live/out/rows.csv", "live/server.pem", "live/.env", "notes.txt"]
    write(live, {**dict.fromkeys([*names, "tests/__init__.py"], ""), ".gitignore": "out/\n"})
    (live / "live/weights.bin").write_bytes(bytes(11_000_000))
    git(live, "init")
    laptop.install("-e", live)
    environment = laptop.resolve()
    assert members(environment, "live") == {"live/__init__.py", "live/query.sql"}
    assert any(
        "live/out/rows.csv, live/server.pem, live/weights.bin" in n for n in environment.notes
    )


def huge(path):
    with path.open("wb") as file:
        file.truncate(2 * 2**30)  # sparse, so it takes no room
    return path


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_a_huge_module_is_refused_or_left_out_without_being_read(laptop, tmp_path):
    write(laptop.work, {"job.py": "", "helpers.py": "", "data/make.py": ""})
    huge(laptop.work / "big.py")
    with little_memory():
        with pytest.raises(PackageError, match=r"max_bundle_size is 1.00 GiB.*big\.py \(2.00 GiB"):
            laptop.resolve()
        environment = laptop.resolve(package_sync_ignore="big")
    assert members(environment, "dask_vm_modules") == {"helpers.py"}

    live = make_project(tmp_path / "live", "live")
    laptop.install("-e", live)
    huge(live / "live/table.py")
    with little_memory(), pytest.raises(PackageError, match=r"table\.py"):
        laptop.resolve(package_sync_ignore="big")


@pytest.mark.slow
def test_a_huge_file_of_settings_is_refused_without_being_read(laptop):
    with little_memory():
        for option, name in (("pip", "data.txt"), ("conda", "data.yml")):
            with pytest.raises(PackageError, match=f"Larger than 16 MiB.*{name}.*{option}="):
                laptop.resolve(**{option: huge(laptop.work / name)})
        with pytest.raises(ConfigurationError, match="cannot be read"):
            GCPCluster.plan(ssh_keys=str(huge(laptop.work / "data.pub")))
        with pytest.raises(CredentialsError, match="Larger than 16 MiB"):
            GCPCluster.plan(service_account_credentials=huge(laptop.work / "data.json"))


def test_a_local_packages_linux_needs_are_added(index, laptop, tmp_path):
    index.add("epoll")
    laptop.platform = "macos"
    laptop.install(make_wheel(tmp_path, "mine", requires=["epoll; sys_platform == 'linux'"]))
    assert planned(laptop.resolve()) == {"epoll": "1.0", "mine": "1.0"}


def test_this_library_is_never_taken_from_an_index(index, laptop):
    index.add("dask-vmprovider")
    laptop.install("dask-vmprovider")
    assert members(laptop.resolve(package_sync=False), "dask_vmprovider") == {"dask_vmprovider.py"}


def test_pip_takes_projects_repositories_and_wheels(index, laptop, vm, tmp_path):
    repository = make_project(tmp_path / "repository", "cloned")
    for command in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(repository, *command)
    make_project(tmp_path / "copied", "copied")
    linked = index.url + index.add("linked").relative_to(index.folder).as_posix()
    wanted = ["-e ./copied", f"git+{repository.as_uri()}", make_wheel(tmp_path, "boxed"), linked]
    versions = vm.install(laptop.resolve(pip=wanted)).versions
    assert set(versions) == {"copied", "cloned", "boxed", "linked"}


@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"], ["-c", "import job"]])
def test_the_running_program_is_understood(tmp_path, how):
    job = (
        "import json, sys; sys.path.append('../shared'); import common\n"
        "from dask_vmprovider.environment import client, modules\n"
        "print(json.dumps(list(modules.Modules(client.Client.current(), lambda _: False).roots)))"
    )
    names = ["work/helpers.py", "shared/common.py", "shared/unused.py"]
    write(tmp_path, {"work/job.py": job, **dict.fromkeys(names, "")})
    found = json.loads(subprocess.check_output([sys.executable, *how], cwd=tmp_path / "work"))
    assert set(found) - {"job", "dask_vmprovider"} == {"common", "helpers"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["setuptools", "hatchling", "flit_core", "poetry-core"])
@pytest.mark.parametrize("layout", ["", "src/"])
def test_editable_installs_of_the_usual_backends(laptop, vm, tmp_path, backend, layout):
    module = {
        "setuptools": "setuptools.build_meta",
        "hatchling": "hatchling.build",
        "flit_core": "flit_core.buildapi",
        "poetry-core": "poetry.core.masonry.api",
    }[backend]
    settings = f'[build-system]\nrequires = ["{backend}"]\nbuild-backend = "{module}"\n'
    settings += '[project]\nname = "live"\nversion = "1.0"\ndescription = ""\n'
    files = {"pyproject.toml": settings, f"{layout}live/__init__.py": "", "tests/__init__.py": ""}
    project = write(tmp_path / "jo@work" / "my code", files)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UV_DEFAULT_INDEX")  # the backends come from the public index
        laptop.install("--no-config", "-e", project)
    write(project, {f"{layout}live/new.py": "answer = 42"})
    environment = laptop.resolve()
    assert members(environment, "live") == {"live/__init__.py", "live/new.py"}
    assert vm.install(environment).python("import live.new as n; print(n.answer)") == "42"
