"""Options as people write them, and as programs for dask-cloudprovider do."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import dask
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_vmprovider import EC2Cluster, GCPCluster, function
from dask_vmprovider.boot import cloudinit
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import WORKER
from dask_vmprovider.options import parse
from dask_vmprovider.transport import tls
from tests.kit import cluster_class

ROOT = Path(__file__).parents[1]
gcp, ec2 = GCPCluster.options_class.load, EC2Cluster.options_class.load


def test_arguments_beat_variables_beat_yaml_and_ours_beat_dask_cloudproviders(monkeypatch):
    def size(**arguments):
        return gcp(arguments).filesystem_size

    with dask.config.set({"cloudprovider.gcp.filesystem-size": 11}):
        assert size() == 11
        monkeypatch.setenv("DASK_CLOUDPROVIDER__GCP__FILESYSTEM_SIZE", "12")
        assert size() == 12
        with dask.config.set({"vmprovider.gcp.filesystem-size": 13}):
            assert size() == 13
            monkeypatch.setenv("DASK_VMPROVIDER__GCP__FILESYSTEM_SIZE", "14GB")
            assert size() == size(filesystem_size=None) == size(filesystem_size="") == 14
            assert size(filesystem_size=15) == 15
    assert ec2({}).filesystem_size is None


def test_a_general_argument_beats_a_narrower_setting():
    with dask.config.set({"vmprovider.ec2.worker_instance_type": "c6i.large"}):
        assert ec2({}).shape(WORKER).machine_types == ("c6i.large",)
        assert ec2({"instance_type": "r6i.large"}).shape(WORKER).machine_types == ("r6i.large",)


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ({"n_workers": 4}, {"n-workers": "4"}),
        ({"n_workers": 4}, {"n_workers": 4.0}),
        ({}, {"n_workers": None, "ngpus": "", "docker_image": " ", "spot": "false"}),
        ({"spot_policy": "spot"}, {"preemptible": "yes"}),
        ({"spot_policy": "spot_with_fallback"}, {"spot_policy": "Spot-With-Fallback"}),
        ({"filesystem_size": 50}, {"filesystem_size": "50GB"}),
        ({"filesystem_size": 1024}, {"filesystem_size": "1 TiB"}),
        ({"boot_timeout": 600}, {"boot_timeout": "10 min"}),
        ({"boot_timeout": 7200}, {"boot_timeout": "2 hrs"}),
        ({"max_lifetime": None}, {"max_lifetime": "none"}),
        ({"extra_bootstrap": ["a, b"]}, {"extra_bootstrap": "a, b"}),
        (
            {"env_vars": {"A": "True", "B": "3"}},
            {"env_vars": types.MappingProxyType({"A": True, "B": 3})},
        ),
        ({"docker_image": "dask/dask:1"}, {"docker_image": "dask/dask:1\n"}),
        (
            {"worker_class": "dask_cuda.CUDAWorker"},
            {"worker_module": "dask_cuda.cli.dask_cuda_worker"},
        ),
        ({"scheduler_port": 9000}, {"scheduler_options": {"port": "9000"}}),
        ({"keep_failed_vms": "1 hour"}, {"auto_shutdown": False}),
        ({"max_cost": 5}, {"max_cost": "$5.00"}),
        ({"worker_gpu": 2}, {"worker_ngpus": "2"}),
    ],
)
@pytest.mark.parametrize("load", [gcp, ec2])
def test_other_spellings_give_the_same_cluster(load, clean, written):
    assert load(written) == load(clean)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"n_worker": 4}, "Did you mean 'n_workers'"),
        ({"n_workers": "four"}, "'n_workers' must be a whole number.*'four'"),
        ({"n_workers": True}, "whole number"),
        ({"n_workers": 1, "wait_for_workers": 2}, "more than n_workers"),
        ({"boot_timeout": "soon"}, "must be a time"),
        ({"boot_timeout": -1}, "must be a time"),
        ({"spot": "maybe"}, "true or false"),
        ({"spot": True, "spot_policy": "on-demand"}, "disagree"),
        ({"protocol": "tcp"}, "contradicts security"),
        ({"worker_options": {"name": "mine"}}, "named after their VMs"),
        ({"worker_options": {"plugins": [object()]}}, "'plugins'"),
        ({"allow_ingress_from": "the office"}, "IPv4"),
        ({"public_ip": False, "use_private_ip": False}, "public address"),
        ({"env_vars": {"TOKEN": "hunter2", "A=B": ""}}, "'A=B'"),
    ],
)
def test_bad_options_are_refused_before_any_call(cloud, arguments, words):
    with pytest.raises(ConfigurationError, match=words) as caught:
        cluster_class(cloud)(**arguments)
    assert "hunter2" not in str(caught.value)
    assert cloud.calls == []


def holds_itself():
    loop = {}
    loop["again"] = loop
    return loop


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"processes": 10**6}, "'processes' must be a whole number, from 1 to 2048"),
        ({"worker_gpu": 10**6}, "from 0 to 256"),
        ({"ngpus": 257}, "from 0 to 256"),
        ({"scheduler_gpu": 257}, "from 0 to 256"),
        ({"filesystem_size": 100 * 2**30}, "in GB, 65536 at most"),
        ({"filesystem_size": "9" * 400}, "size in GB"),
        ({"worker_options": {"nthreads": 10**9}}, "from 1 to 100000"),
        ({"n_workers": 10**5000}, "from 0 to 10000"),
        ({"max_bundle_size": "1e999 GB"}, "must be a size"),
        ({"extra_ports": range(1, 10**12)}, "at most 100000 entries"),
        ({"dask_config": {"a": itertools.count()}}, "at most 100000 entries"),
        ({"dask_config": holds_itself()}, "nested more than 32"),
    ],
)
@pytest.mark.parametrize("cluster", [GCPCluster, EC2Cluster])
def test_a_size_past_its_limit_is_refused(cluster, arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        cluster.plan(**arguments)


def test_a_functions_sizes_have_limits_too():
    for name, most in (("max_workers", 10_000), ("calls_per_worker", 100_000)):
        function(cloud="local", **{name: most})
        with pytest.raises(ConfigurationError, match=f"'{name}'.* from 1 to {most}"):
            function(cloud="local", **{name: most + 1})


def test_a_time_that_stands_for_never_fits_in_a_timer():
    assert 50 * 365 * 86400 < ec2({"boot_timeout": 1e300}).boot_timeout < threading.TIMEOUT_MAX


def test_dask_cloudproviders_maintenance_policy_gets_a_machine_that_allows_it():
    assert gcp({"on_host_maintenance": "TERMINATE"}).shape(WORKER).machine_types == (
        "n2-standard-4",
    )


def test_an_empty_yaml_value_never_lifts_a_limit():
    refusal = pytest.raises(ConfigurationError, match=r"'idle_timeout'.*has no value")
    with dask.config.set(yaml.safe_load("vmprovider: {gcp: {idle_timeout: }}")), refusal:
        gcp({})
    with dask.config.set({"vmprovider.gcp.idle_timeout": "never"}):
        assert gcp({}).idle_timeout is None


def test_a_bad_setting_is_named_with_where_it_stands():
    refusal = pytest.raises(ConfigurationError, match=r"'zoen' under vmprovider\.gcp.*'zone'")
    with dask.config.set({"vmprovider.gcp.zoen": "x"}), refusal:
        gcp({})
    for stray in ("vmprovider.n_workers", "vmprovider.aws.region", "vmprovider.GCP.zone"):
        with dask.config.set({stray: 1}), pytest.raises(ConfigurationError, match="no cloud's"):
            ec2({})


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=8),
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
        ),
        max_leaves=3,
    )
)
def test_any_value_is_either_taken_or_refused_in_words(value):
    taken = []
    for cls in (GCPCluster.options_class, EC2Cluster.options_class):
        for name in (*cls.declarations(), *cls.aliases):
            with contextlib.suppress(ConfigurationError):
                taken.append(cls.from_arguments({name: value}))
    for options in taken:
        stored = json.loads(json.dumps(options.as_arguments()))
        assert options.from_arguments(stored).as_arguments() == options.as_arguments()


def test_secrets_stay_out_of_the_repr_and_nothing_global_changes():
    before = json.dumps(dask.config.config, default=str, sort_keys=True)
    secret = {"env_vars": {"A": "hunter2"}, "extra_bootstrap": "login hunter2"}
    assert "hunter2" not in repr(gcp({**secret, "instance_labels": {"team": "a"}}))
    assert json.dumps(dask.config.config, default=str, sort_keys=True) == before


def test_a_file_with_crlf_and_a_byte_order_mark_reads_as_the_clean_one(tmp_path):
    text = (ROOT / "examples/vmprovider.yaml").read_text()
    (tmp_path / "windows.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = []
    for path in (ROOT / "examples/vmprovider.yaml", tmp_path / "windows.yaml"):
        with dask.config.set(dask.config.collect([path], env={})):
            loaded.append((gcp({}), ec2({})))
    assert loaded[0] == loaded[1]
    assert loaded[0][0].idle_timeout == 45 * 60


def test_user_data_stays_under_8_kb_at_its_longest():
    boot = cloudinit.Boot(tls.boot_keys("0123456789", 1e9), 65535, 65534, 123456.789012345)
    assert len(boot.user_data("255.255.255.255", 999_999_999).encode()) < 8000


def test_durations_and_sizes_need_a_number():
    assert (parse.duration("90"), parse.duration("1.5h"), parse.size("2 GiB")) == (90, 5400, 2**31)
    for parser, word in ((parse.duration, "minutes"), (parse.size, "GB")):
        with pytest.raises(ValueError, match="must be"):
            parser(word)


def their_arguments(module, name):
    """Read from their source, since importing it needs SDKs that we do not."""
    folder = Path(importlib.util.find_spec("dask_cloudprovider").origin).parent
    tree = ast.parse((folder / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))
    (cls,) = (node for node in tree.body if getattr(node, "name", "") == name)
    (init,) = (node for node in cls.body if getattr(node, "name", "") == "__init__")
    return [argument.arg for argument in (*init.args.args[1:], *init.args.kwonlyargs)]


@pytest.mark.parametrize(
    ("module", "name"), [("gcp.instances", "GCPCluster"), ("aws.ec2", "EC2Cluster")]
)
def test_no_argument_of_dask_cloudproviders_is_missing(module, name):
    ours = getattr(importlib.import_module(f"dask_vmprovider.{module}"), name)
    assert ours is getattr(importlib.import_module(f"dask_vmprovider.{module.split('.')[0]}"), name)
    theirs = their_arguments(module, name)
    inherited = their_arguments("generic.vmcluster", "VMCluster")
    inherited += ["name", "asynchronous", "loop", "silence_logs", "shutdown_on_close"]
    assert len(theirs) > 15
    assert {*theirs, *inherited} - set(inspect.signature(ours).parameters) == set()
    assert list(ours.positional) == theirs[:2]


def test_importing_dask_cloudprovider_changes_no_default_and_its_own_file_is_accepted():
    script = """
import dask, dask_cloudprovider.config as theirs
from dask_vmprovider import EC2Cluster, GCPCluster
for cls in (EC2Cluster.options_class, GCPCluster.options_class):
    assert cls.load({}) == cls()
    assert cls.from_arguments(theirs.defaults["cloudprovider"][cls.section]).docker_image
with dask.config.set({"cloudprovider.gcp.zone": "europe-west4-a"}):
    assert GCPCluster.options_class.load({}).zone == ("europe-west4-a",)
"""
    assert os.environ["DASK_CONFIG"]  # where importing it writes its sample file
    subprocess.run([sys.executable, "-c", script], check=True)
