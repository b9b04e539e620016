"""The cloud stumbles, and the user need not notice."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dask_vmprovider import errors
from tests.faults.kit import (
    firewalls,
    no_guests,
    pick,
    placed,
    real_workers,
    share_firewalls,
    zones,
)
from tests.kit import assert_nothing_left, until


def test_throttling_server_errors_drops_and_lost_replies(cloud, launch):
    def stumble(*specs):
        return [cloud.inject(spec) for spec in specs]

    faults = stumble("throttle:launch", "lose-reply:launch", "server-error:list")
    with launch(cloud) as cluster:
        faults += stumble("drop:launch", "server-error:launch", "lose-reply:launch")
        cluster.scale(3)
        until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
        faults += stumble("lose-reply:delete", "throttle:delete", "drop:list", "throttle:list")
        assert cluster.errors == []
    assert all(fault.fired for fault in faults)
    assert len(cloud.machines) == 1 + 3
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_an_outage_outlasts_the_retries(cloud, launch):
    with launch(cloud) as cluster:
        # Azure's launch is sent once, and then looked for.
        call = pick(cloud, ec2="launch", gce="launch", azure="list")
        outage = cloud.inject(f"lose-reply:{call}:times=always")
        cluster.scale(2)
        until(lambda: cluster.errors)
        assert type(cluster.errors[0]) is errors.TransientError
        outage.times = 0
        until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
        cloud.inject(
            pick(
                cloud,
                ec2="drop:DescribeVolumes",
                gce="drop:disks.aggregatedList",
                azure="drop:resourceGroups.list",
            )
        )
        cloud.faults[-1].times = 14 if cloud.kind == "gce" else 8  # httplib2 resends
    assert len(cloud.machines) == 1 + 2
    assert_nothing_left(cloud)


@pytest.mark.slow
def test_new_vms_are_missing_from_listings(cloud, launch):
    with launch(cloud) as cluster:
        cloud.listing_lag = 4
        cluster.adapt(minimum=3, maximum=3)
        until(lambda: cloud.worker_vms)
        listings = cloud.count("list")
        until(lambda: cloud.count("list") > listings)
        cluster.scale(4)
        until(lambda: len(cloud.worker_vms) >= 4)
    assert len(cloud.machines) == 1 + 4
    assert_nothing_left(cloud)


def test_a_hundred_vms_on_many_pages_under_rate_limits(cloud, launch):
    cloud.rate_limits, cloud.page_size = True, 30
    big = {"dask_config": {f"custom.key{n}": "x" * 100 for n in range(1000)}}
    with launch(cloud, name="My_Run", n_workers=100, wait_for_workers=False, **big) as cluster:
        until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
        assert cluster.errors == []
    assert (len(cloud.machines), cloud.count("launch")) == (1 + 100, 2)
    assert cloud.count("list") < 100
    most = pick(cloud, ec2=8192, gce=8192, azure=16384)
    assert max(len(machine.user_data) for machine in cloud.machines) < most
    assert_nothing_left(cloud)


def test_a_zone_runs_out(cloud, launch):
    first, second = zones(cloud)
    cloud.capacity[(first,)] = 2
    options = placed(cloud, [first, second])
    with launch(cloud, n_workers=3, wait_for_workers=False, **options) as cluster:
        until(lambda: len(cloud.worker_vms) == 3)
        assert [machine.zone for machine in cloud.machines] == [first, first, second, second]
        assert "Trying the next choice" in str(cluster.errors[0])
    assert len(cloud.machines) == 4
    assert_nothing_left(cloud)


def test_a_step_fails_after_a_change_of_zone(cloud, launch):
    cloud.capacity[(zones(cloud)[0],)] = 0
    with pytest.raises(errors.BootstrapError):
        launch(cloud, extra_bootstrap=["false"], **placed(cloud, zones(cloud)))
    assert [machine.zone for machine in cloud.machines] == zones(cloud)[1:]
    assert_nothing_left(cloud)


@real_workers
def test_one_vm_of_a_batch_fails(cloud, launch):
    fault = cloud.inject("dies-at-birth:launch:skip=1")
    with launch(cloud, n_workers=2) as cluster:
        assert (fault.fired, len(cluster.workers), len(cloud.worker_vms)) == (1, 2, 2)
    assert_nothing_left(cloud)


@no_guests
def test_starts_race_to_create_the_firewall(cloud, launch):
    def start(_):
        with pytest.raises(errors.BootTimeoutError):
            launch(cloud, boot_timeout=3)

    share_firewalls(cloud)
    cloud.latency = 0.05
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, range(2)))
    made = firewalls(cloud)
    assert len(cloud.machines) == 2
    assert len({re.match(r"dask-vm-shared-\w+", name)[0] for name in made}) == 1, made
    assert_nothing_left(cloud)


def test_credentials_expire_mid_run(cloud, launch):
    if cloud.kind == "ec2":
        Path(os.environ["AWS_CONFIG_FILE"]).write_text(
            f"[profile base]\naws_access_key_id={cloud.key.id}\n"
            f"aws_secret_access_key={cloud.key.secret}\n"
            f"[profile work]\nsource_profile=base\nrole_arn=arn:aws:iam::{cloud.account}:role/w\n"
        )

    def expire():
        held = cloud.identities.keys if cloud.kind == "ec2" else cloud.auth.tokens
        temporary = [each for each in held.values() if each is not getattr(cloud, "key", None)]
        assert any(each.expires for each in temporary)
        for each in temporary:
            each.expires = 0

    with launch(cloud, **pick(cloud, ec2={"profile": "work"}, gce={}, azure={})) as cluster:
        expire()
        cluster.scale(1)
        until(lambda: all(vm.internal_ip for vm in cluster.workers.values()))
        expire()
    assert cluster.errors == []
    assert_nothing_left(cloud)
