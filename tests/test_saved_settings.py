"""Dask's YAML and variables, as people and their editors write them."""

import functools
import os
import subprocess
import sys

import dask
import pytest

from dask_vmprovider import EC2Cluster, GCPCluster
from dask_vmprovider.cli import flags
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.options import yaml_files

gcp, ec2 = GCPCluster.options_class.load, EC2Cluster.options_class.load


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """``saved(text)`` writes Dask's file, and has Dask read it."""
    monkeypatch.setattr(dask.config, "paths", [str(tmp_path)])
    before = dict(dask.config.config)

    def save(text, name="vm.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        dask.config.config.update(dask.config.collect([tmp_path], env={}))

    yield save
    dask.config.config.clear()
    dask.config.config.update(before)


def test_unquoted_text_arrives_as_it_was_written(saved):
    saved("""
vmprovider:
  ec2:
    name: 007
    env_vars: {RELEASE: 3.10, COUNTRY: NO, FLAG: true, AT: 12:30, UNSET: }
    instance_tags: {centre: 0420, version: 1.10, day: 2026-01-02}
    n_workers: 2:20
    multizone: yes
    progress: off
    max_lifetime: .inf
    no_client_timeout: no
    max_cost: 1.50
    filesystem_size: 1_000
    worker_options: {memory_limit: 0.50, validate: no}
  gcp:
    instance_labels: {centre: 0420, audited: True}
""")
    options = ec2({})
    assert options.name == "007"
    assert options.env_vars == {"RELEASE": "3.10", "COUNTRY": "NO", "FLAG": "true", "AT": "12:30"}
    assert options.instance_tags == {"centre": "0420", "version": "1.10", "day": "2026-01-02"}
    assert (options.adapt_range, options.multizone, options.progress) == ((2, 20), True, "none")
    assert (options.max_lifetime, options.no_client_timeout) == (None, None)
    assert (options.max_cost, options.filesystem_size) == (1.5, 1000)
    assert options.worker_options == {"memory_limit": 0.5, "validate": False}
    assert gcp({}).instance_labels == {"centre": "0420", "audited": "true"}


def test_utf_8_is_read_as_such_where_dask_reads_it_as_windows_does(saved, monkeypatch):
    as_windows = functools.partial(open, encoding="cp1252")
    monkeypatch.setattr(dask.config, "open", as_windows, raising=False)
    saved("vmprovider: {ec2: {env_vars: {CITY: Zürich}}}")
    assert dask.config.get("vmprovider.ec2.env_vars.CITY") == "ZÃ¼rich"
    assert ec2({}).env_vars == {"CITY": "Zürich"}


def test_the_later_file_wins_and_so_does_a_change_in_python(saved):
    saved("vmprovider: {ec2: {env_vars: {A: 1.10, B: 2.10, C: 3.10}}}", "a.yaml")
    saved("vmprovider: {ec2: {env_vars: {B: 2.100}}}", "b.yaml")
    with dask.config.set({"vmprovider.ec2.env_vars.C": 4}):
        assert ec2({}).env_vars == {"A": "1.10", "B": "2.100", "C": "4"}


def test_variables_and_flags_arrive_as_they_were_written_too(monkeypatch):
    pairs = ["instance_tags={centre: 0420, version: 1.10}"]
    given = flags.options_from({}, pairs, creates=True)
    monkeypatch.setenv("DASK_VMPROVIDER__EC2__NAME", "1.10")
    monkeypatch.setenv("DASK_VMPROVIDER__EC2__ENV_VARS__RELEASE", "3.10")
    options = ec2(given)
    assert (options.name, options.env_vars) == ("1.10", {"RELEASE": "3.10"})
    assert options.instance_tags == {"centre": "0420", "version": "1.10"}


def test_a_file_is_written_back_as_it_was():
    text = "a: 1.10\nb: 0420\nc: NO\nd: '1.10'\n"
    assert yaml_files.dump(yaml_files.load(text)) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vmprovider: {ec2: {idle_timeout: 1:30}}", "needs a unit.*'1:30'"),
        ("vmprovider: {ec2: {scheduler_options: {worker_ttl: 1:30}}}", "YAML reads as 90"),
        ("vmprovider: {ec2: {max_cots: 5}}", "Did you mean 'max_cost'"),
        ("vmprovider:\n  ec2: {max_cost: 5}\n  ec2: {spot: true}", r"twice \(lines 2 and 3"),
        ("vmprovider: {ecs: {max_cost: 5}}", r"vmprovider\.ecs"),
        ("vmprovider: {gpc: {max_cost: 5}}", r"vmprovider\.gpc"),
        ("VMProvider: {ec2: {max_cost: 5}}", "VMProvider"),
        ("dask_vmprovider: {ec2: {max_cost: 5}}", "dask_vmprovider"),
        ("vm-providers: {ec2: {max_cost: 5}}", "vm-providers"),
        ("vmprovider.ec2.max_cost: 5", r"vmprovider\.ec2\.max_cost"),
        ("labextension: {vmprovider: {ec2: {max_cost: 5}}}", r"labextension\.vmprovider"),
        ("cloudprovider: {aws: {max_cost: 5}}", r"cloudprovider\.aws"),
    ],
)
def test_what_is_ambiguous_or_would_be_lost_is_refused_with_its_file(saved, text, words):
    saved(text)
    with pytest.raises(ConfigurationError, match=words) as caught:
        ec2({})
    assert "vm.yaml" in str(caught.value)


def test_a_heading_that_may_be_another_packages_gets_a_warning(saved):
    saved("vmprovider: {defaults: {max_cost: 5}}\ncloudprovider: {ecs: {image: a}}\nec2: {a: 1}")
    with pytest.warns(VMProviderWarning) as caught:
        ec2({})
    headings = {str(each.message).split(" has ")[1].split(",")[0] for each in caught}
    assert headings == {"vmprovider.defaults", "ec2 at its top level"}


def test_a_variable_that_lacks_an_underscore_is_refused(monkeypatch):
    monkeypatch.setenv("DASK_VMPROVIDER_EC2_MAX_COST", "5")
    with pytest.raises(ConfigurationError, match="vmprovider_ec2_max_cost"):
        ec2({})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("vmprovider: {}".encode("utf-16"), "vm.yaml: it is not UTF-8 text. Save it as UTF-8."),
        ("# für\nvmprovider: {}".encode("cp1252"), "vm.yaml: it is not UTF-8 text."),
        (b"vmprovider:\n\ttoken: hunter2", "(line 2). Mend that line."),
        (b"vmprovider: {ec2: {instance_tags: {2024: a}}}", "Put that key in quotes."),
    ],
)
def test_a_file_that_stops_dask_from_loading_is_explained(tmp_path, content, words):
    (tmp_path / "vm.yaml").write_bytes(content)
    command = [sys.executable, "-c", "from dask_vmprovider import EC2Cluster"]
    environ = {**os.environ, "DASK_CONFIG": str(tmp_path), "PYTHONUTF8": "1"}
    said = subprocess.run(command, env=environ, capture_output=True, text=True).stderr
    assert "ConfigurationError" in said.splitlines()[-1]
    assert words in said.splitlines()[-1]
    assert "hunter2" not in said
