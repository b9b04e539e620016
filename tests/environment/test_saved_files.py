"""Requirements files and environment files, as people and their editors save them."""

import sys
from importlib import metadata

import pytest

from dask_vmprovider import EC2Cluster
from dask_vmprovider.environment import conda
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.model import Environment
from dask_vmprovider.environment.target import Target
from dask_vmprovider.environment.versions import refuse_other_dask
from dask_vmprovider.errors import ConfigurationError, PackageError, VMProviderWarning
from tests.environment.kit import HERE, load, planned, write

ENVIRONMENT = "channels: [conda-forge]\ndependencies:\n  - six\n"


@pytest.fixture
def with_dask(index, laptop):
    """A computer with Dask 2.0, and an index that also has 1.0."""
    for version in ("1.0", "2.0"):
        index.add("dask", version)
        index.add("distributed", version, [f"dask=={version}"])
    index.add("six")
    laptop.install("distributed")
    return laptop


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return str(path)


def test_another_dask_is_obeyed_however_it_is_named(with_dask, tmp_path):
    pins = "dask==1.0\ndistributed==1.0\n"
    project = '[project]\nname = "a"\nversion = "1"\ndependencies = ["dask==1.0"]\n'
    for pip in (
        saved(tmp_path / "bom.txt", pins, "utf-8-sig"),
        saved(tmp_path / "frozen.txt", pins, "utf-16"),
        saved(tmp_path / "nested.txt", "-r frozen.txt\n"),
        saved(tmp_path / "constrained.txt", "-c frozen.txt\n"),
        saved(tmp_path / "pyproject.toml", project),
        ["dask==1.0"],
    ):
        assert planned(with_dask.resolve(pip=pip)) == {"dask": "1.0", "distributed": "1.0"}


def test_a_folder_of_wheels_does_not_hide_the_other_dask(with_dask, start_index, monkeypatch):
    folder = start_index("folder")
    folder.add("dask", "2.0")
    monkeypatch.setenv("UV_INDEX", folder.folder.as_uri())
    assert planned(with_dask.resolve(pip=["dask==1.0"]))["distributed"] == "1.0"


def test_a_package_that_needs_another_dask_does_not_move_it(index, with_dask):
    index.add("plugin", requires=["dask<2"])
    with pytest.raises(PackageError, match="plugin"):
        with_dask.resolve(pip=["plugin"])


def test_another_dask_is_refused_before_a_vm_is_paid_for():
    def environment(**target):
        return Environment({"targets": {HERE: target}})

    ours = metadata.version("dask")
    refuse_other_dask(environment(packages=[{"name": "dask", "version": ours}]))
    for target in (
        {"packages": [{"name": "dask", "version": "2025.5.1"}]},
        {"conda": {"dask-core": "https://channel.invalid/dask-core-2025.5.1-py_0.conda#ab"}},
    ):
        with pytest.raises(
            ConfigurationError, match=f"dask 2025.5.1, and this computer has {ours}"
        ):
            refuse_other_dask(environment(**target))


@pytest.mark.slow
def test_a_start_with_another_dask_launches_nothing(start_cloud):
    cloud = start_cloud("ec2", guests="none")
    with pytest.raises(ConfigurationError, match=r"asks for dask 2025\.5\.1"):
        EC2Cluster(pip=["dask==2025.5.1"], boot_timeout=2)
    assert cloud.machines == []


def test_a_files_name_is_never_taken_for_a_packages(index, laptop, tmp_path):
    index.add("six"), index.add("toolz")
    write(tmp_path, {"requirements.txt": "six\n", "my deps/A,B.TXT": "six\n"})
    for pip in (["requirements.txt"], "my deps/A,B.TXT", ["-r requirements.txt"]):
        assert planned(laptop.resolve(pip=pip)) == {"six": "1.0"}
    assert planned(laptop.resolve(pip=["my deps/A,B.TXT", "toolz"])).keys() == {"six", "toolz"}
    assert not [path for path in index.requests if "txt" in path.lower()]
    path = saved(tmp_path / "environment.YML", ENVIRONMENT)
    assert load(conda=["environment.YML"]).conda == path


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pip": ["absent.txt", "six"]}, "absent.txt, which does not exist"),
        ({"pip": "environment.yml"}, "as conda="),
        ({"pip": ["uv.lock"]}, "uv export"),
        ({"pip": "Pipfile"}, "no list of requirements"),
        ({"pip": ["pyproject.toml", "six"]}, "only by itself"),
        ({"conda": ["requirements.txt"]}, "as pip="),
        ({"conda": ["environment.yml", "six"]}, "only by itself"),
    ],
)
def test_a_file_of_the_wrong_kind_is_refused_as_a_file(options, words):
    with pytest.raises(ConfigurationError, match=words):
        load(**options)


def test_a_requirements_file_that_uv_cannot_read_is_named(laptop, tmp_path):
    for text, encoding in (("# für\nsix\n", "cp1252"), ("six 1.0\n", "utf-8")):
        with pytest.raises(PackageError, match=r"r\.txt cannot be read as requirements.*UTF-8"):
            laptop.resolve(pip=saved(tmp_path / "r.txt", text, encoding))


def request_of(path):
    request = conda.Request.of(load(conda=path), Client.current())
    return request.specs, request.channels, request.pip


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ENVIRONMENT, "utf-16"),
        ("# für\n" + ENVIRONMENT, "utf-8-sig"),
        (ENVIRONMENT + "  - pip:\n    # - toolz\n", "utf-8"),
        (ENVIRONMENT + "  - # toolz\nvariables:\n", "utf-8"),
        (ENVIRONMENT.replace("[conda-forge]", "conda-forge"), "utf-8"),
    ],
)
def test_an_environment_file_reads_as_the_clean_one(tmp_path, text, encoding):
    assert request_of(saved(tmp_path / "e.yml", text, encoding)) == (["six"], ["conda-forge"], [])


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ("# für\n" + ENVIRONMENT, "cp1252", "not UTF-8 text"),
        (ENVIRONMENT + "\t- toolz\n", "utf-8", r"not valid YAML.*line 4"),
        (ENVIRONMENT + "pip:\n  - toolz\n", "utf-8", "one of the dependencies"),
        (ENVIRONMENT + "dependencies: [toolz]\n", "utf-8", "'dependencies' twice"),
        (ENVIRONMENT.replace("channels", "Channel"), "utf-8", "'Channel' for 'channels'"),
        ("six\ntoolz\n", "utf-8", "needs a list of dependencies"),
    ],
)
def test_an_environment_file_that_is_unclear_is_named(tmp_path, text, encoding, words):
    with pytest.raises(PackageError, match=rf"e\.yml cannot be read.*{words}"):
        request_of(saved(tmp_path / "e.yml", text, encoding))


def test_an_environment_files_variables_are_set_under_env_vars(tmp_path):
    variables = "variables:\n  RELEASE: 3.10\n  MODE: fast\n"
    path = saved(tmp_path / "e.yml", ENVIRONMENT + variables)
    options = load(conda=path, env_vars={"MODE": "slow", "TOKEN": None}).for_start()
    assert options.env_vars == {"RELEASE": "3.10", "MODE": "slow"}


@pytest.mark.parametrize("python", ["python=3.9", "python <3.10", "conda-forge::python=3.9.1=h0"])
def test_another_python_is_refused_with_this_computers(tmp_path, python):
    client = Client.current()
    path = saved(tmp_path / "e.yml", f"dependencies: ['{python}']")
    ours = "this computer's Python, {}.{}".format(*sys.version_info)
    with pytest.raises(PackageError, match=rf"e\.yml asks for {python}, .*{ours}"):
        conda.Request.of(load(conda=path), client).solve(Target(client, HERE), [], [])


def test_this_computers_python_may_be_named_in_any_way():
    minor = "{}.{}".format(*sys.version_info)
    for spec in ("python", "python>=3.9", f"python={minor}", f"python={minor}.2=h0_cpython"):
        assert conda.allows(spec, minor)


def test_docker_args_without_an_image_get_a_warning_and_the_start_goes_on():
    options = EC2Cluster.options_class.load({"docker_args": "--shm-size 8g"})
    with pytest.warns(VMProviderWarning, match="docker_args has no effect"):
        assert options.for_start().secret_sources == []
