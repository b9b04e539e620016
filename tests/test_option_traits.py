"""What declarations say of their options, and what attaching does with each kind."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from dask_vmprovider import clouds, store
from dask_vmprovider.cli import flags
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.firewall import Firewall
from dask_vmprovider.model import WORKER, ClusterIdentity
from dask_vmprovider.options import parse
from dask_vmprovider.options.cloud import CloudOptions
from dask_vmprovider.options.declare import option
from dask_vmprovider.session import recorded_options
from dask_vmprovider.session.recorded_options import options_of, refuse_unusable, where_to_look
from tests.kit import cluster_class

EC2, GCP, AZURE, LOCAL = (cloud.options_class for cloud in clouds.CLOUDS)
LOCATIONS = {EC2: {"region": "us-east-2"}, GCP: {"projectid": "my-project", "zone": "us-east1"}}


@dataclass(frozen=True, kw_only=True)
class Unsaid(CloudOptions):
    """A cloud from another package, whose declarations name no trait."""

    section = "unsaid"

    instance_type: tuple[str, ...] = option("small", parse.names, "", per_group=True)
    worker_instance_type: tuple[str, ...] = option((), parse.names, "", per_group=True)
    disk_type: str | None = option(None, parse.text, "", per_group=True)
    iam_policies: tuple[str, ...] = option((), parse.names, "")
    profile: str | None = option(None, parse.text, "")
    credentials_file: str | None = option(None, parse.text, "")
    progress: str = option("plain", parse.text, "")

    def machine_types(self, group):
        return self.worker_instance_type or self.instance_type


def started(options_class, **arguments):
    options = options_class.load(arguments)
    record = store.Record(
        ClusterIdentity.new("nightly"),
        options.section,
        location=LOCATIONS.get(options_class, {}),
        provider="",
        options_class=f"{options_class.__module__}:{options_class.__qualname__}",
        options={**options.as_arguments(), "security": bool(options.security)},
        withheld=options.secret_sources,
    )
    return store.loads(record.dumps(), "The record")


def test_only_the_registry_names_a_clouds_option_outside_its_folder():
    own = {name for each in (EC2, GCP, AZURE) for name in each.declarations()}
    own -= {*CloudOptions.declarations()}
    # Also words of the model, which every cloud shares.
    own -= {"zone", "machine_type", "network"}
    own -= {"tags"}  # Coiled's word, which every cloud takes
    quoted = re.compile(f'"({"|".join(own)})"')
    package = Path(clouds.__file__).parent
    naming = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if "agent/clouds" not in path.as_posix() and quoted.search(path.read_text("utf-8"))
    }
    assert naming == {"aws", "azure", "gcp", "clouds.py"}


def test_a_cloud_may_call_its_machine_option_anything():
    @dataclass(frozen=True, kw_only=True)
    class Sized(CloudOptions):
        section = "sized"
        vm_size: tuple[str, ...] = option("D4", parse.names, "", per_group=True)

        def machine_types(self, group):
            return self.vm_size

    @dataclass(frozen=True, kw_only=True)
    class Said(Sized):
        vm_size: tuple[str, ...] = option(
            "D4", parse.names, "", per_group=True, chooses_machine=True, lists_machine_types=True
        )

    assert Sized.load({}).shape(WORKER).machine_types == ("D4",)
    assert Said.load({"worker_gpu": 1}).shape(WORKER).machine_types == ()  # picked by size
    group = Said.load({"worker_cpu": 64}).for_group({"vm_size": "D8"})
    assert group.shape(WORKER).machine_types == ("D8",)
    assert recorded_options.export(started(Said, vm_size="D8")).startswith("dask-vm-secret:")


def test_declarations_that_name_no_trait_go_by_the_usual_names():
    assert Unsaid.load({"arm": True}).shape(WORKER).machine_types == ()
    with pytest.raises(ConfigurationError, match="worker_cpu and worker_instance_type"):
        Unsaid.load({"worker_cpu": 4, "worker_instance_type": "big"})
    group = Unsaid.load({"worker_instance_type": "big", "disk_type": "ssd"})
    group = group.for_group({"worker_cpu": 4})
    assert (group.worker_instance_type, group.disk_type) == ((), "ssd")
    assert Unsaid.load({"iam_policies": "read"}).owns_extras
    assert not Unsaid.load({}).owns_extras

    record = started(Unsaid, profile="mine", credentials_file="a", progress="none")
    attached = options_of(record, Unsaid, {"credentials_file": "b"})
    assert (attached.profile, attached.credentials_file) == ("mine", "b")
    assert attached.progress == "plain"
    assert recorded_options.options_on_vm(record).profile is None
    assert "profile" not in recorded_options.adopt(recorded_options.export(record)).options


def test_commands_that_create_nothing_take_only_what_finds_a_cluster():
    pairs = ["project-id=p", "zone=z", "profile=x", "service_account_credentials=key.json"]
    assert len(flags.options_from({}, pairs, creates=False)) == 4
    for pair in ("n_workers=1", "forward_credentials=true"):
        with pytest.raises(ConfigurationError, match="no effect"):
            flags.options_from({}, [pair], creates=False)


@pytest.mark.parametrize("options_class", [EC2, GCP])
def test_attaching_applies_what_is_this_processs_to_choose(options_class):
    record = started(options_class, close_timeout=99, start_timeout=88, debug=True, max_cost=5)
    given = {"close_timeout": 7, "use_private_ip": True, "quiet": True, "max_bundle_size": "2 GiB"}
    refuse_unusable(record, options_class, given)
    options = options_of(record, options_class, given)
    assert (options.close_timeout, options.start_timeout, options.max_cost) == (7, 88, 5)
    assert (options.progress, options.debug, options.max_bundle_size) == ("none", False, 2**31)
    assert options.connects_privately
    founders = Firewall.of(options_class.load({}), record.cluster)
    assert Firewall.of(options, record.cluster) == founders


@pytest.mark.parametrize(
    ("first", "given", "words"),
    [
        ({}, {"max_cost": 5}, "max_cost=None, not 5.0.*start a new cluster"),
        ({"n_workers": 2}, {"n_workers": 3}, r"n_workers=2, not 3.*scale\(\)"),
        ({"spot": True}, {"spot": False}, "spot_policy='spot', not 'on-demand'"),
        ({}, {"idle_timeout": None}, "idle_timeout='auto', not None"),
        ({}, {"forward_credentials": True}, "forward_credentials=False"),
        ({"docker_image": "dask"}, {"pip": "hunter2"}, "another value of pip"),
        ({}, {"pip": "hunter2"}, "another value of pip"),
        ({}, {"security": False}, "another value of security"),
        ({}, {"scheduler_options": {"port": 9000}}, "another value of scheduler_options"),
        ({"public_ip": False}, {"use_private_ip": False}, "needs a public address"),
        ({"use_private_ip": True}, {"use_private_ip": False}, "not started for use_private_ip"),
    ],
)
@pytest.mark.parametrize("options_class", [EC2, GCP])
def test_attaching_refuses_what_it_cannot_change(options_class, first, given, words):
    record = started(options_class, **first)
    with pytest.raises(ConfigurationError, match=words) as caught:
        refuse_unusable(record, options_class, given)
    assert "hunter2" not in str(caught.value)
    # As a Manager's defaults for new clusters, they leave this one alone.
    assert options_of(record, options_class, given) == options_of(record, options_class, {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options_class", "own"),
    [
        (EC2, {"instance_type": "c6i.large", "spot": True, "availability_zone": "us-east-2a"}),
        (GCP, {"instance_scopes": "devstorage.read_only", "instance_labels": {"a": "b"}}),
        (LOCAL, {"hub_port": 0, "security": False}),
    ],
)
def test_the_options_that_started_a_cluster_also_attach_to_it(options_class, own):
    given = {"n_workers": "2", "max_lifetime": None, "idle_timeout": "1h", "processes": 1, **own}
    record = started(options_class, **given)
    refuse_unusable(record, options_class, given)
    assert options_of(record, options_class, given).idle_timeout == 3600


def test_a_secret_that_the_record_cannot_vouch_for_gets_a_warning():
    given = {"env_vars": {"TOKEN": "hunter2"}, "pip": "numpy"}
    with pytest.warns(VMProviderWarning, match="keeps the env_vars, pip that") as caught:
        refuse_unusable(started(EC2, **given), EC2, given)
    assert "hunter2" not in str(caught[0].message)


def test_an_option_that_locates_is_used_to_look():
    store.create(started(EC2, profile="work", availability_zone="us-east-2a"))
    for same in ({}, {"availability_zone": "us-east-2a"}):
        found = where_to_look(EC2, "nightly", same)
        assert (found.region, found.profile) == ("us-east-2", "work")
    found = where_to_look(EC2, "nightly", {"availability_zone": "eu-west-1a"})
    assert (found.region, found.availability_zone) == (None, ("eu-west-1a",))


def test_a_process_that_attaches_by_private_address_adds_workers_that_join(cloud, launch):
    founder = launch(cloud, name="nightly")
    founder.detach()
    attached = cluster_class(cloud).from_name("nightly", use_private_ip=True, progress="none")
    try:
        assert cloud.vms[0].private_address in attached.scheduler_address
        attached.scale(1)
        attached.wait_for_workers(1)
    finally:
        attached.shutdown()
