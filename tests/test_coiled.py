"""Programs and command lines that were written for Coiled."""

import dask
import pytest
from click.testing import CliRunner

from dask_vmprovider import EC2Cluster, GCPCluster, LocalVMCluster, Manager, function
from dask_vmprovider.cli import flags, main
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, WORKER
from dask_vmprovider.options import coiled
from dask_vmprovider.session.recorded_options import options_of, refuse_unusable
from tests.test_option_traits import started

gcp, ec2 = GCPCluster.options_class.load, EC2Cluster.options_class.load


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"container": "dask/dask"}, {"docker_image": "dask/dask"}),
        ({"environ": {"A": "1"}}, {"env_vars": {"A": "1"}}),
        ({"timeout": 600}, {"start_timeout": 600}),
        ({"cluster_timeout": "2 hours"}, {"max_lifetime": 7200}),
        ({"cluster_timeout": None, "credentials": None}, {}),
        ({"credentials": "local"}, {"forward_credentials": True}),
        ({"show_widget": False}, {"progress": "none"}),
        ({"use_scheduler_public_ip": False}, {"use_private_ip": True}),
        ({"worker_gpu": True, "scheduler_gpu": True}, {"worker_gpu": 1, "scheduler_gpu": 1}),
    ],
)
def test_a_keyword_that_means_the_same_is_taken(theirs, ours):
    assert (gcp(theirs), ec2(theirs)) == (gcp(ours), ec2(ours))


def test_machine_types_tags_and_regions_are_each_clouds_own():
    for load, types in ((ec2, ("m6i.large", "m5.large")), (gcp, ("n2-standard-2", "e2-small"))):
        options = load({"worker_vm_types": list(types), "scheduler_vm_types": [types[1]]})
        assert options.shape(WORKER).machine_types == types
        assert options.shape(SCHEDULER).machine_types == types[1:]
    tags = {"team": "risk"}
    assert ec2({"tags": tags}).instance_tags == gcp({"tags": tags}).instance_labels == tags
    assert gcp({"region": "europe-west4"}).zone == ("europe-west4",)


@pytest.mark.parametrize(
    ("cluster", "arguments", "words"),
    [
        (EC2Cluster, {"vm_type": "m6i.large"}, "worker_instance_type"),
        (GCPCluster, {"vm_type": "e2-small"}, "worker_machine_type"),
        (EC2Cluster, {"worker_machine_type": "a"}, "of GCPCluster. Here, use worker_instance_type"),
        (
            LocalVMCluster,
            {"worker_vm_types": ["a"]},
            "GCPCluster and AzureVMCluster.$",
        ),
        (EC2Cluster, {"cores": 4}, "Use worker_cpu"),
        (EC2Cluster, {"scheduler_disk_size": 60}, "Use filesystem_size"),
        (EC2Cluster, {"worker_cpu": [2, 8]}, "takes no range"),
        (EC2Cluster, {"scheduler_memory": ["2GiB", "4GiB"]}, "takes no range"),
        (EC2Cluster, {"package_sync": ["numpy"]}, "package_sync_only"),
        (EC2Cluster, {"jupyter": True}, "dask-vm notebook"),
        (EC2Cluster, {"workspace": "team"}, "Coiled's service"),
        (EC2Cluster, {"credentials": {"key": "hunter2"}}, "forward_credentials=True.$"),
        (EC2Cluster, {"n_workers": [20, 2]}, "minimum first"),
        (EC2Cluster, {"n_workers": [2]}, "a minimum and a maximum"),
        (EC2Cluster, {"n_workers": "1,500"}, "whole number"),
        (EC2Cluster, {"idel_timeout": 5}, "Did you mean 'idle_timeout'"),
        (EC2Cluster, {"nworkers": 5}, "Did you mean 'n_workers'"),
        (EC2Cluster, {"task_timeout": 5}, r"'task_timeout'\. help"),
        (EC2Cluster, {"worker_type": "a"}, r"'worker_type'\. help"),
    ],
)
def test_any_other_is_refused_with_the_name_of_ours_and_no_false_guess(cluster, arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        cluster(**arguments)


def test_the_advice_is_only_for_keywords_that_are_refused():
    for cluster in (EC2Cluster, GCPCluster):
        assert not coiled.ADVICE.keys() & cluster.options_class.signature().parameters.keys()


def test_a_cloud_may_be_named_as_its_vendor_names_it():
    for name in ("aws", "gcp", "AWS"):
        function(cloud=name, gpu=True, environ={"A": "1"})(abs)
        Manager(name)
    with pytest.raises(ConfigurationError, match="keep_warm"):
        function(cloud="aws", keepalive="30s")


@pytest.mark.parametrize(
    ("written", "first", "bounds"),
    [([2, 20], 2, (2, 20)), ("0:5", 0, (0, 5)), ("[1, 3, 9]", 3, (1, 9)), (4, 4, None)],
)
def test_a_range_of_workers_is_read_and_recorded(written, first, bounds):
    given, cls = {"n_workers": written}, EC2Cluster.options_class
    record = started(cls, **given)
    for options in (ec2(given), options_of(record, cls, {})):
        assert (options.n_workers, options.adapt_range) == (first, bounds)
    refuse_unusable(record, cls, given)
    with pytest.raises(ConfigurationError, match=r"not \[2, 30\]"):
        refuse_unusable(record, cls, {"n_workers": [2, 30]})


def test_a_count_replaces_a_configured_range():
    with dask.config.set({"vmprovider.ec2.n_workers": [2, 20]}):
        assert ec2({"n_workers": 3}).adapt_range is None


def test_coileds_flags_set_our_options():
    line = "--env A=1.10 --env B=x=y --tag team=risk --container img --worker-vm-types m5.large"
    line += " --worker-vm-types m6i.large --n-workers 1:4 --region us-east-2 --disk-size 80GB"
    given = main.get_command(None, "up").make_context("up", line.split()).params
    flagged = {name: given[name] for name in flags.WHERE + flags.WHAT}
    assert ec2(flags.options_from(flagged, [], creates=True)) == ec2(
        {
            "env_vars": {"A": "1.10", "B": "x=y"},
            "instance_tags": {"team": "risk"},
            "docker_image": "img",
            "worker_instance_type": ["m5.large", "m6i.large"],
            "n_workers": [1, 4],
            "region": "us-east-2",
            "filesystem_size": 80,
        }
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run --cloud aws --vm-type m6i.large job.py", "--instance-type"),
        ("up --cloud aws --gpu", "--worker-gpu"),
        ("run --cloud aws --ntasks=4 job.py", "batch --range"),
        ("up --cloud aws --env TOKEN", "KEY=VALUE"),
        ("up --cloud gcp -o worker_disk_size=100", "filesystem_size"),
    ],
)
def test_coileds_other_flags_are_answered_with_ours(line, words):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 2
    assert words in result.output
