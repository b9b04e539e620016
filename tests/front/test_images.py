"""``dask-vm bake`` and ``dask-vm images``."""

import re
import signal
import subprocess
import sys

import click
import pytest
from distributed import Client

from dask_vmprovider import Manager
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.session import reaper, teardown
from tests.front.kit import plant
from tests.kit import assert_nothing_left, until

SMALL = {"package_sync": False, "scheduler_options": {"dashboard": False}}
CREATE = {"ec2": "CreateImage", "gce": "images.insert"}
clouds_that_bake = pytest.mark.parametrize("cloud", CREATE, indirect=True)


@pytest.fixture(params=CREATE)
def bare(request, start_cloud):
    return start_cloud(request.param, guests="none")


def begin(cloud, name):
    """An image that is under way, as a bake leaves it just after the call."""
    cluster, provider = plant(cloud, f"bake-{name}", workers=0), Account(cloud.kind, {}).provider()
    provider.create_image(cluster, provider.list_vms(cluster.id)[0], name)
    return cluster, provider


def tear_down(cluster, provider):
    teardown.sweep(provider, cluster.id, (), Deadline(30))


def test_images_are_listed_with_their_cost_and_deleted_with_their_snapshots(bare, vm):
    bare.inject(f"lose-reply:{CREATE[bare.kind]}")
    cluster, provider = begin(bare, "team-env")
    cloud = "--cloud", bare.kind
    assert [each["state"] for each in vm.json("images", *cloud)] == ["unfinished"]
    until(lambda: provider.finish_image(cluster))
    tear_down(cluster, provider)
    until(lambda: Manager(bare.kind).reap(dry_run=True) == [], 10)

    row = click.unstyle(vm("images", *cloud).stdout).splitlines()[1].split()
    assert row[:3] + row[4:6] == ["team-env", "ready", "x86_64", "5.0GiB", "$0.250"]
    assert "already" in vm("bake", "team-env", *cloud, status=2).stderr
    assert (
        "Did you mean 'team-env'"
        in vm("images", "--delete", "team-emv", "-y", *cloud, status=2).stderr
    )
    vm("images", "--delete", "team-env", *cloud, status=1, input="n\n")
    vm("images", "--delete", "team-env", "--yes", *cloud)
    assert vm.json("images", *cloud) == []
    assert_nothing_left(bare)


@pytest.mark.parametrize("ending", ["interrupted", "failed", "killed"])
def test_an_image_that_is_never_finished_is_removed(ending, bare, monkeypatch):
    bare.image_failure = "the disk is unreadable" if ending == "failed" else None
    cluster, provider = begin(bare, "half")
    assert bare.other_left()
    if ending == "failed":
        with pytest.raises(VMProviderError, match="the disk is unreadable"):
            until(lambda: provider.finish_image(cluster))
    if ending == "killed":
        monkeypatch.setattr(reaper, "ORPHAN_AGE", 0)
        assert Manager(bare.kind).reap() == [], "its VM still runs"
        bare.guest_exited(bare.scheduler_vm)
        Manager(bare.kind).reap()
    else:
        tear_down(cluster, provider)
    assert_nothing_left(bare)


def test_what_cannot_be_baked_is_refused_before_any_vm(bare, vm):
    cloud = "--cloud", bare.kind
    for words, said in (
        (["My Image"], "lower-case letters"),
        (["--n-workers", "4"], "n_workers has no effect on an image"),
        (["--file", "data.csv"], "files has no effect on an image"),
        (["--spot"], "never a spot VM"),
        (["--docker-image", "dask", "--env", "EXTRA_PIP_PACKAGES=six"], "Build them into"),
    ):
        assert said in vm("bake", *words, *cloud, status=2).stderr
    bare.denied |= {"ec2:CreateImage", "compute.images.create"}
    assert "lack" in vm("bake", *cloud, status=4).stderr
    assert "not possible" in vm("bake", "--cloud", "local", status=2).stderr
    assert bare.machines == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Mismatched versions")
@clouds_that_bake
def test_a_cluster_starts_from_a_baked_image(cloud, launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["echo ran >> $HOME/marker"]
    image = Manager(cloud.kind).bake("small", **SMALL, extra_bootstrap=lines)
    assert (image.name, image.state, image.monthly_cost) == ("small", "ready", 0.25)
    assert_nothing_left(cloud)

    cloud.host.env["https_proxy"] = "http://127.0.0.1:1"
    for options in ({**SMALL, "bootstrap": True}, {"bootstrap": False}):
        cluster = launch(cloud, n_workers=1, extra_bootstrap=lines, **options, **image.option)
        with cluster, Client(cluster) as client:
            prefix = client.submit(lambda: sys.prefix).result()
            assert prefix == str(cloud.worker_vms[0].guest.root / "var/lib/dask-vm/env")
            assert (cloud.worker_vms[0].guest.root / "marker").read_text() == "ran\n"
            assert (
                re.findall("Installing.*|The image lacks.*", "\n".join(cluster.get_logs().values()))
                == []
            )


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, "failure"])
@clouds_that_bake
def test_a_bake_that_does_not_finish_leaves_nothing(ending, cloud):
    cloud.image_seconds, cloud.image_failure = 4, "it broke" if ending == "failure" else None
    # A suite that runs in the background hands on that Ctrl-C is ignored.
    code = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); "
    code += "from dask_vmprovider.cli import main; main()"
    command = [sys.executable, "-c", code, "bake", "--cloud", cloud.kind]
    with subprocess.Popen([*command, "-o", "package_sync=false"]) as process:
        until(lambda: cloud.saved_disks or process.poll() is not None, 200)
        if ending != "failure":
            process.send_signal(ending)
    assert process.returncode
    assert cloud.saved_disks
    assert Manager(cloud.kind).images() == []
    assert_nothing_left(cloud)
