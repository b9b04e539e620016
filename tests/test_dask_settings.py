"""Dask's own settings for timeouts, deployment, transport and lifetime."""

import os
import ssl
import time
import warnings

import dask
import pytest
from distributed import Security
from distributed.scheduler import NoWorkerError

from dask_vmprovider import LocalVMCluster
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from tests.kit import CHEAP, until

IDLE = "distributed.scheduler.idle-timeout"
pytestmark = pytest.mark.filterwarnings("error::dask_vmprovider.errors.VMProviderWarning")


def for_start(**arguments):
    return LocalVMCluster.options_class.load(arguments).for_start()


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {"scheduler_options": {"idle_timeout": "3 hours"}}),
        ({}, {"scheduler_options": {"idle_timeout": "3h"}, "idle_timeout": None}),
        ({}, {"dask_config": {IDLE: "3h"}}),
        ({}, {"dask_config": {"distributed": {"scheduler": {"idle_timeout": 10800}}}}),
        ({}, {"env_vars": {"DASK_DISTRIBUTED__SCHEDULER__IDLE_TIMEOUT": "3h"}}),
        ({IDLE: "3h"}, {}),
        ({IDLE: "1h"}, {"scheduler_options": {"idle_timeout": "3h"}}),
    ],
)
def test_the_schedulers_idle_timeout_becomes_the_clusters(config, arguments):
    with dask.config.set(config):
        options = for_start(**arguments)
        assert options.limits["idle"] == options.limits["idle_with_results"] == 3 * 3600
        assert "idle_timeout" not in options.scheduler_options
        with dask.config.set(options.dask_config):
            assert dask.config.get(IDLE) is None


def test_of_two_idle_timeouts_the_shorter_holds():
    for ours, theirs in ((60, 90), (90, 60)):
        with pytest.warns(VMProviderWarning, match="The shorter holds"):
            options = for_start(idle_timeout=ours, scheduler_options={"idle_timeout": theirs})
        assert options.limits["idle"] == 60
    assert for_start().limits["idle"] == 20 * 60


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scheduler_options": {"idle_timeout": "soon"}}, "idle_timeout is 'soon'"),
        ({"scheduler_options": {"worker_ttl": "5 mins"}}, "worker_ttl is '5 mins'"),
        ({"scheduler_options": {"no_workers_timeout": 5}}, "dask_config=.*no-workers-timeout"),
        ({"dask_config": {"distributed.scheduler.no-workers-timeout": [1]}}, "no time"),
        ({"worker_options": {"lifetime": "a while"}}, "lifetime is 'a while'"),
        ({"dask_config": {"distributed.comm.tls.min-version": 1.1}}, "1.2 or 1.3"),
    ],
)
def test_a_setting_that_would_crash_dask_on_the_vm_is_refused_first(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        LocalVMCluster(**arguments)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("distributed.deploy.lost-worker-timeout", "60s"),
        ("distributed.deploy.cluster-repr-interval", "5s"),
        ("distributed.comm.default-scheme", "ucx"),
        ("distributed.comm.tls.ca-file", "ca.pem"),
        ("distributed.comm.tls.ciphers", "ECDHE-RSA-AES128-GCM-SHA256"),
    ],
)
def test_a_setting_that_cannot_apply_is_named(key, value):
    with pytest.raises(ConfigurationError, match=f"{key} has no effect"):
        for_start(dask_config={key: value})
    with dask.config.set({key: value}), pytest.warns(VMProviderWarning, match=key):
        for_start()


@pytest.mark.parametrize(
    ("key", "value"), [("require-encryption", True), ("default-scheme", "tls")]
)
def test_a_wish_for_tls_is_met_or_refused(key, value):
    with dask.config.set({f"distributed.comm.{key}": value}):
        assert for_start().security
        with pytest.raises(ConfigurationError, match=key):
            for_start(security=False)


def test_a_security_objects_tls_version_reaches_the_vms():
    security = Security.temporary(tls_min_version=ssl.TLSVersion.TLSv1_3)
    assert for_start(security=security).dask_config == {"distributed.comm.tls.min-version": 1.3}


def test_a_worker_that_is_meant_to_stay_away_after_its_lifetime_gets_a_warning():
    with pytest.warns(VMProviderWarning, match=r"lifetime\.restart"):
        for_start(worker_options={"lifetime": "1h"})
    for_start(worker_options={"lifetime": "1h", "lifetime_restart": True})


def test_the_scheduler_has_its_settings_and_a_short_idle_timeout_is_the_stated_reason():
    def settings(dask_scheduler):
        tls = dask_scheduler.security.tls_min_version
        return dask_scheduler.worker_ttl, dask_scheduler.idle_timeout, tls

    config = {
        "distributed.scheduler.worker-ttl": "7 minutes",
        "distributed.scheduler.no-workers-timeout": "100ms",
        "distributed.comm.tls.min-version": 1.3,
        IDLE: "4s",
    }
    with dask.config.set(config), LocalVMCluster(**CHEAP) as cluster:
        with cluster.get_client() as client:
            assert client.run_on_scheduler(settings) == (420, None, ssl.TLSVersion.TLSv1_3)
            assert isinstance(client.submit(abs, -1).exception(30), NoWorkerError)
        until(lambda: "closed" in repr(cluster))
        assert "idle for 4 seconds (idle_timeout)" in repr(cluster)


@pytest.mark.slow
@pytest.mark.parametrize("restart", [True, False])
def test_a_worker_is_renewed_on_its_vm_when_its_lifetime_ends(restart):
    warnings.filterwarnings("ignore", "distributed.worker.lifetime")
    keywords = {"lifetime": "6s", "lifetime_restart": restart, "nthreads": 2}
    options = {**CHEAP, "worker_class": "distributed.Nanny", "worker_options": keywords}
    with LocalVMCluster(n_workers=1, **options) as cluster, cluster.get_client() as client:
        # With a result that has nowhere to go, it closes unretired, under a running task.
        held, busy = client.submit(os.getpid, pure=False), client.submit(time.sleep, 8)
        vms, first = set(cluster.workers), held.result(60)
        until(lambda: client.submit(os.getpid, pure=False).result(60) != first)
        assert set(cluster.workers) == vms
        assert (cluster.errors, busy.status) == ([], "pending")
