import contextlib
import os
import zlib
from unittest import mock

import dask
import pytest

from tests import kit
from tests.clouds import KINDS, isolation, make_cloud
from tests.clouds.base import OFFLINE

# google-auth reads NO_GCE_CHECK once, on import, which collection does before any fixture runs.
USERS_ENVIRON = dict(os.environ)
os.environ.update(OFFLINE)
isolation.share_package_cache(os.environ)


def pytest_configure(config):
    # Nothing but this very selection may leave the computer.
    if config.option.markexpr != "live":
        isolation.install_guard()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test that starts clusters runs on one cloud by default, and on each in the full suite."""
    if config.option.markexpr != "live":
        items[:] = [item for item in items if not item.get_closest_marker("live")]
    for item in items:
        kind = getattr(item, "callspec", None) and item.callspec.params.get("cloud")
        if kind in KINDS and "launch" in item.fixturenames:
            case = item.name.replace(kind, "")
            if kind != KINDS[zlib.crc32(case.encode()) % len(KINDS)]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory):
    """Dummy credentials, loopback endpoints, no settings of the user's, and no way out."""
    if request.node.get_closest_marker("live"):
        with mock.patch.dict(os.environ, USERS_ENVIRON, clear=True):
            yield
        return
    folder = tmp_path_factory.mktemp("isolated")
    environ = isolation.isolated(os.environ, folder) | {"DASK_VM_HOME": str(folder / "state")}
    with mock.patch.dict(os.environ, environ, clear=True), dask.config.set(vmprovider={}):
        yield
    assert isolation.breaches(folder) == []


@pytest.fixture
def start_cloud():
    """Starts a test cloud, and points this process's SDKs at it."""
    with contextlib.ExitStack() as stack:

        def start(kind, **settings):
            cloud = stack.enter_context(make_cloud(kind, **settings))
            cloud.kind = kind
            os.environ.update(cloud.environ())
            return cloud

        yield start


@pytest.fixture(params=KINDS)
def cloud(request, start_cloud):
    """Each cloud in turn, with process guests."""
    return start_cloud(request.param)


@pytest.fixture
def launch(start_cloud):
    """``launch(cloud, **options)`` starts a cheap cluster, and deletes it after the test."""
    clusters = []

    def launch(cloud, **options):
        clusters.append(kit.cluster_class(cloud)(**{**kit.CHEAP, **options}))
        return clusters[-1]

    yield launch
    for cluster in clusters:
        if cluster.status.name != "closed":
            cluster.shutdown()


@pytest.fixture
def stand_in_gpus(tmp_path):
    """``stand_in_gpus(n)`` writes an nvidia-smi that shows so many, and returns a PATH with it."""

    def install(count):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        lines = "".join(f"echo 'GPU {n}: Tesla T4 (UUID: GPU-{n})'\n" for n in range(count))
        program.write_text(f"#!/bin/sh\n{lines}")
        program.chmod(0o755)
        return f"{program.parent}{os.pathsep}{os.environ['PATH']}"

    return install
