"""What shortens the way to the first result: deferred packages, and the client's bytecode."""

import importlib
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile

import pytest

from dask_vmprovider.agent.install import bytecode as on_vm
from dask_vmprovider.agent.install import deferred
from dask_vmprovider.environment import bytecode, selection
from dask_vmprovider.environment.client import Client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only cloud VMs do this")


@pytest.fixture
def prefix(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


def site_of(prefix):
    return next(prefix.glob("lib/*/site-packages"))


def python(prefix, code):
    return subprocess.Popen([prefix / "bin/python", "-uc", code], stdout=subprocess.PIPE, text=True)


def test_only_what_nothing_else_needs_is_deferred():
    client = Client.current()
    names = selection.closure(client, ["dask-vmprovider", "pandas"], client.markers)
    later = selection.only_for_library(client, names)
    assert {"boto3", "botocore", "uv", "py-rattler", "google-api-python-client"} <= later
    assert not later & {"dask", "numpy", "jinja2", "python-dateutil", "dask-vmprovider"}
    assert not later & {"rich", "charset-normalizer"}, "importing scikit-learn would wait for them"
    assert "botocore" not in selection.only_for_library(client, names | {"moto"})


@pytest.mark.parametrize(
    "use", ["import late_one; print(late_one.V)", "print(metadata.version('Late_One'))"]
)
def test_the_use_of_a_deferred_package_waits_until_it_is_whole(prefix, use, monkeypatch):
    monkeypatch.setattr(deferred, "_DELAY", 3600)  # so it is the use that starts the install
    site, may_finish = site_of(prefix), threading.Event()

    def install():
        (site / "late_one.py").write_text("V = 'half'")
        may_finish.wait(60)
        (site / "late_one.py").write_text("V = '1.0'")
        (site / "late_one-1.0.dist-info").mkdir()
        (site / "late_one-1.0.dist-info/METADATA").write_text("Name: late-one\nVersion: 1.0\n")

    deferred.start(prefix, {"late-one": ["late_one"]}, install)
    code = f"from importlib import metadata; list(metadata.distributions()); print('up'); {use}"
    with python(prefix, code) as task:
        try:
            assert task.stdout.readline() == "up\n"
            with pytest.raises(subprocess.TimeoutExpired):
                task.wait(0.3)
        finally:
            may_finish.set()
        assert task.stdout.read() == "1.0\n"
    deferred.finish(prefix)


@pytest.mark.parametrize("has_cache", [False, True])
def test_the_clients_bytecode_is_used_only_for_the_very_same_source(
    prefix, tmp_path, monkeypatch, has_cache
):
    here, there = tmp_path / "client" / "shipped", site_of(prefix) / "shipped"
    for folder, word in ((here, "old"), (there, "new")):
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text("SAME = 'same'")
        (folder / "edited.py").write_text(f"WORD = {word!r}")
    (here / "absent.py").touch()
    monkeypatch.syspath_prepend(here.parent)
    names = ["shipped", "shipped.edited", "shipped.absent"]
    for name in names:
        importlib.import_module(name)
    monkeypatch.setitem(sys.modules, "shipped.alias", sys.modules["shipped.edited"])
    bytecode.pack([*names, "shipped.alias", "shipped.gone"], tmp_path / "bytecode.zip")
    for name in names:
        del sys.modules[name]
    assert len(zipfile.ZipFile(tmp_path / "bytecode.zip").namelist()) == 3

    if has_cache:
        (there / "__pycache__").mkdir()
    on_vm.unpack(tmp_path / "bytecode.zip", tmp_path / "unpacked", sysconfig.get_python_version())
    (tmp_path / "unpacked/uninstalled/__pycache__").mkdir(parents=True)
    on_vm.move_in(tmp_path / "unpacked", prefix)
    assert not (site_of(prefix) / "uninstalled").exists()
    code = (
        "import sys; sys.addaudithook(lambda e, a: e == 'compile' and print(a[1].split('/')[-1]))\n"
        "import shipped.edited; print(shipped.SAME, shipped.edited.WORD)"
    )
    with python(prefix, code) as task:
        assert task.stdout.read().splitlines() == ["edited.py", "same new"]


@pytest.mark.slow
def test_a_vm_with_cold_caches_gets_bytecode_and_the_deferred_packages(start_cloud, launch):
    def look():
        import boto3
        import distributed

        with open(distributed.__cached__, "rb") as compiled:
            return boto3.__version__, compiled.read(5)[4]

    cloud = start_cloud("ec2")
    cloud.host.env["UV_CACHE_DIR"] = ""
    options = {"bootstrap": True, "package_sync_only": ["dask-vmprovider"]}
    # No VM waits for the bytecode, and this one has no boot to give the client a head start.
    wait = """until grep -q '"bytecode": "' manifest.json; do sleep 0.2; done; sleep 3"""
    cluster = launch(cloud, worker_on_scheduler=True, extra_bootstrap=wait, **options)
    with cluster.get_client() as client:
        assert client.submit(look).result() == (importlib.metadata.version("boto3"), 0b11)
    assert cluster.get_logs(source="system")["Scheduler"].count("Installing ") == 2
    stages = [(each.group, each.stage) for each in cluster.report().stage_times]
    assert stages[:3] == [("scheduler", name) for name in ("requested", "booting", "installing")]
    assert "<h2>Start</h2>" in cluster.report().to_html()
