"""A VM exists, and does not come to run Dask."""

import os
import re

import pytest

from dask_vmprovider import errors
from tests.clouds.guests import GUARD
from tests.faults.kit import pick, real_workers, running
from tests.kit import assert_nothing_left, cluster_class, until


@pytest.fixture
def failed(cloud, launch):
    """Starts a cluster that must fail, naming the VM, its stage and a remedy."""

    def failed(kind, group, stage, words, **options):
        with pytest.raises(errors.BootError) as caught:
            launch(cloud, **options)
        error = caught.value
        assert type(error) is kind, error
        assert re.match(rf"VM dask-\w+-{group}-\d+ \(stage: {stage}\): ", str(error)), error
        assert re.search(words, error.cause), error
        assert error.remedy in str(error)
        assert error.remedy
        assert all(line in str(error) for line in error.log)
        assert_nothing_left(cloud)
        return error

    return failed


def test_the_scheduler_never_boots(cloud, failed):
    cloud.inject("never-boots:scheduler")
    error = failed(errors.BootTimeoutError, "scheduler", "booting", "2 seconds", boot_timeout=2)
    assert "Booting Linux" in error.log
    assert "never answered" in error.remedy


def test_the_scheduler_powers_off_as_it_boots(cloud, failed):
    cloud.inject("powers-off:scheduler")
    failed(errors.BootError, "scheduler", "booting", "before it joined", n_workers=1)


@pytest.mark.slow
def test_a_firewall_blocks_the_client(cloud, failed):
    error = failed(
        errors.UnreachableError,
        "scheduler",
        "booting",
        r"has booted.*cannot reach 127\.[\d.]+:8788.*firewall",
        allow_ingress_from="198.51.100.0/24",
    )
    assert (
        pick(cloud, ec2="198.51.100.0/24", gce="allow_ingress_from", azure="198.51.100.0/24")
        in error.remedy
    )
    assert any("listening for the client" in line for line in error.log)


def test_extra_bootstrap_fails(cloud, failed):
    error = failed(
        errors.BootstrapError,
        "scheduler",
        "installing",
        "status 3",
        extra_bootstrap=['echo "using $TOKEN"', "(exit 3) # swordfish", "echo carried on"],
        env_vars={"TOKEN": "hunter2-hunter2"},
    )
    assert error.log == ("using ***", "extra_bootstrap failed at line 2")


def test_extra_bootstrap_is_no_shell_script(cloud, failed):
    lines = ["true", "echo --password swordfish ("]
    error = failed(errors.BootstrapError, "scheduler", "installing", "2", extra_bootstrap=lines)
    assert "syntax error" in str(error)
    assert "swordfish" not in str(error)


def test_extra_bootstrap_fills_the_disk(cloud, failed):
    lines = ["echo data > /dev/full"]
    error = failed(errors.OutOfDiskError, "scheduler", "installing", "disk", extra_bootstrap=lines)
    assert "filesystem_size" in error.remedy


def test_the_container_image_cannot_be_pulled(cloud, failed, tmp_path):
    docker = tmp_path / "docker"
    docker.write_text('#!/bin/sh\n[ "$1" = version ] || { echo pull access denied; exit 1; }\n')
    docker.chmod(0o700)
    cloud.host.env["PATH"] = str(tmp_path)  # and so none of this computer's programs
    image = "example/missing:1"
    error = failed(errors.InstallError, "scheduler", "installing", image, docker_image=image)
    assert "pull access denied" in error.log
    assert "docker_image" in error.remedy


def test_the_scheduler_crashes_as_it_starts(cloud, failed):
    options = {"scheduler_options": {"dashboard": False, "preload": ["no_such_module"]}}
    error = failed(errors.CrashError, "scheduler", "starting", "as it started", **options)
    assert "no_such_module" in "\n".join(error.log)
    assert "scheduler_options" in error.remedy


@real_workers
def test_workers_crash_as_they_start(cloud, failed):
    options = {"n_workers": 1, "worker_class": "no_such_module.Worker"}
    error = failed(errors.CrashError, "worker", "starting", "keep failing", **options)
    assert "no_such_module" in "\n".join(error.log)
    assert len(cloud.machines) == 1 + 3


@real_workers
@pytest.mark.slow
def test_the_gpus_do_not_show(cloud, failed, tmp_path):
    cloud.host.env["PATH"] = str(tmp_path)
    gpu = pick(
        cloud,
        ec2={"worker_instance_type": "g4dn.xlarge"},
        gce={"worker_gpu": 1},
        azure={"worker_gpu": 1},
    )
    error = failed(errors.GPUError, "worker", "installing", "no driver", n_workers=1, **gpu)
    assert "driver" in error.remedy


def test_the_workers_never_arrive(cloud, launch):
    with launch(cloud, n_workers=2, wait_for_workers=False) as cluster:
        until(lambda: [e.stage for e in cluster.history if "worker" in e.vm].count("booting") == 2)
        with pytest.raises(errors.WaitTimeoutError, match=r"0 of 2.*2 booting.*worker-0"):
            cluster.wait_for_workers(2, timeout=0.5)
    assert_nothing_left(cloud)


def test_the_image_has_another_dask(cloud, launch, tmp_path):
    (tmp_path / "dask-2021.1.0.dist-info").mkdir()
    (tmp_path / "dask-2021.1.0.dist-info/METADATA").write_text("Name: dask\nVersion: 2021.1.0\n")
    cloud.host.env["PYTHONPATH"] = os.pathsep.join([GUARD, str(tmp_path)])
    with pytest.raises(errors.ConfigurationError, match=r"dask 2021\.1\.0 \(here "):
        launch(cloud, n_workers=1)
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_a_failed_vm_is_kept_for_a_while(cloud, launch, caplog):
    with pytest.raises(errors.BootstrapError) as caught:
        launch(cloud, extra_bootstrap=["false"], keep_failed_vms=6, no_client_timeout=4)
    (kept,) = running(cloud)
    assert f"Kept for debugging, until they end themselves: {caught.value.vm}" in caplog.text

    until(lambda: kept.ended)
    assert kept.ended - kept.booted >= 6
    cluster_class(cloud).reap()
    assert_nothing_left(cloud)
