"""``adapt()``'s keywords, and Dask's settings for them. No cluster here is ever started."""

import dataclasses
import math

import dask
import distributed
import pytest

from dask_vmprovider import LocalVMCluster
from dask_vmprovider.cluster import adaptive
from dask_vmprovider.controller.demand import Policy
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import Offering


@pytest.fixture
async def unstarted():
    clusters = []

    def make(**options):
        clusters.append(LocalVMCluster(asynchronous=True, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        await cluster.close()


def policy(cluster):
    return cluster._session.snapshot().groups["worker"].policy


def settings(**values):
    return dask.config.set({f"distributed.adaptive.{key}": each for key, each in values.items()})


async def test_dasks_settings_are_the_defaults_of_the_keywords(unstarted):
    cluster = unstarted()
    cluster.adapt()
    assert policy(cluster) == Policy()  # Dask's own defaults would throw booting VMs away

    with settings(minimum=2, maximum=7, interval="2s", wait_count=8, target_duration="1m"):
        cluster.adapt()
        assert policy(cluster) == Policy(2, 7, 2, 16, 60)
        cluster.adapt(minimum=None, maximum=9, interval=5, wait_count=0)
        assert policy(cluster) == Policy(2, 9, 5, 5, 60)
        assert cluster.adapt(maximum=1).minimum == 1
        with pytest.raises(ConfigurationError, match=r"7 \(distributed\.adaptive\.maximum\)"):
            cluster.adapt(minimum=8)


@pytest.mark.parametrize(
    "given", [{"distributed.adaptive.maximum": 3}, {"distributed": {"adaptive": {"maximum": 3}}}]
)
async def test_the_dask_config_option_goes_before_this_computers_settings(unstarted, given):
    with settings(maximum=7):
        assert unstarted(dask_config=given).adapt().maximum == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [("minimum", -1), ("maximum", "many"), ("interval", 0), ("wait-count", 1.5)],
)
async def test_a_bad_setting_is_refused_by_name(unstarted, key, value):
    cluster = unstarted()
    with settings(**{key: value}), pytest.raises(ConfigurationError, match=f"adaptive.{key} must"):
        cluster.adapt()
    assert policy(cluster) is None


async def test_a_worker_key_is_taken_if_its_groups_lie_within_vms(unstarted):
    cluster = unstarted()
    for key in (None, lambda w: w.host, lambda w: w.name.partition(".")[0], lambda w: w.address):
        assert cluster.adapt(maximum=2, worker_key=key).maximum == 2
    for key in (lambda w: w.name.split("-")[0], lambda w: w.extra["rack"], "host"):
        with pytest.raises(ConfigurationError, match="worker_key"):
            cluster.adapt(worker_key=key)


async def test_dasks_adaptive_class_stands_for_the_built_in_policy(unstarted):
    cluster = unstarted(processes=2)
    cluster.adapt(Adaptive=distributed.Adaptive, maximum=2)
    assert policy(cluster) == Policy(maximum=2)
    with pytest.raises(ConfigurationError, match="'Adaptive' must be a subclass"):
        cluster.adapt(Adaptive=dict)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"processes": 2}, "counts processes"),
        ({"worker_class": "dask_cuda.CUDAWorker"}, "counts processes"),
        ({"worker_on_scheduler": True}, "scheduler's VM"),
        ({"detached": True}, "detached"),
        ({}, "has started"),
    ],
)
async def test_a_subclass_is_refused_by_name_where_it_would_go_wrong(unstarted, options, why):
    class Cautious(distributed.Adaptive):
        pass

    with pytest.raises(ConfigurationError, match=f"Adaptive=Cautious.*{why}"):
        unstarted(**options).adapt(Adaptive=Cautious)


async def test_a_handle_that_was_replaced_is_stopped_and_cannot_stop_its_successor(unstarted):
    cluster = unstarted()
    first, second = cluster.adapt(minimum=4, maximum=5), cluster.adapt(maximum=2)
    assert (first.state, second.state, len(cluster.plan)) == ("stopped", "running", 2)
    assert (first.periodic_callback, second.periodic_callback) == (False, True)
    first.stop()
    assert policy(cluster).maximum == 2

    for _ in range(2):
        second.stop()
    assert (second.state, policy(cluster), len(cluster.plan)) == ("stopped", None, 2)

    third = cluster.adapt()
    await cluster.scale(1)
    last = cluster.adapt()
    assert (third.state, last.state) == ("stopped", "running")
    await cluster.close()
    assert last.state == "stopped"


@pytest.mark.parametrize(
    ("limit", "vms"),
    [(None, 4), ("auto", 4), (0, 4), ("2 GiB", 16), (2**31, 16), (0.25, 8), ("1 TiB", 4)],
)
async def test_memory_is_counted_as_the_workers_may_use_it(unstarted, limit, vms):
    cluster = unstarted(processes=2, worker_options={"memory_limit": limit, "nthreads": 3})
    group = cluster.options.worker_group()
    spec = GroupSpec(group, [Offering("here", "box", "x86_64", cpus=4, memory=16 * 2**30)])
    assert adaptive.vms_for(spec, 0, 64 * 2**30, math.ceil) == vms

    bounds = {"minimum_cores": 7, "maximum_cores": 23, "maximum_memory": "1 TiB"}
    found = adaptive.policy_from(bounds, spec, cluster.options)
    assert dataclasses.astuple(found)[:2] == (2, 3)
