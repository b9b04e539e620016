"""What `files=` and `--file` name, and where it lands."""

import os

import pytest

from dask_vmprovider.environment import files
from dask_vmprovider.errors import ConfigurationError, PackageError, VMProviderWarning
from tests.environment.kit import write
from tests.kit import until


@pytest.fixture
def project(tmp_path, monkeypatch):
    names = ["rates.csv", "data/a.csv", "data/.hidden", "data/deep/b.csv", "odd[1].txt"]
    names += ["data/__pycache__/a.pyc", "data/env/pyvenv.cfg", "data/env/x.py", "../far/c.csv"]
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return write(tmp_path / "project", dict.fromkeys(names, "1"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("rates.csv", {"rates.csv"}),
        ("./data/deep/b.csv", {"data/deep/b.csv"}),
        ("data", {"data/a.csv", "data/.hidden", "data/deep/b.csv"}),
        ("**/*.csv", {"rates.csv", "data/a.csv", "data/deep/b.csv"}),
        ("odd[1].txt", {"odd[1].txt"}),
        ("../far", {"far/c.csv"}),
        ("../far/*.csv", {"c.csv"}),
        ("{project}/data/deep/b.csv", {"b.csv"}),
    ],
)
def test_a_path_under_the_working_folder_is_kept_and_others_go_by_name(project, given, expected):
    assert set(files.gather([given.format(project=project)], project)) == expected


def test_what_cannot_be_sent_is_refused_before_any_vm(project, start_cloud, launch, monkeypatch):
    cloud = start_cloud("ec2", guests="none")
    write(project, {"../far/rates.csv": "2"})
    os.truncate(project / "data/a.csv", 2 << 30)
    for named, error, words in (
        ("absent*.csv", ConfigurationError, "no file 'absent"),
        (["rates.csv", "../far/rates.csv"], ConfigurationError, "Two files would be named"),
        ("data", PackageError, r"max_bundle_size.*data/a\.csv"),
    ):
        with pytest.raises(error, match=words):
            launch(cloud, files=named)
    monkeypatch.setattr(files, "MOST_FILES", 2)
    with pytest.raises(ConfigurationError, match="over 2 files"):
        launch(cloud, files="data")
    assert cloud.machines == []


def test_files_reach_every_vm_and_a_change_is_warned_of_once_and_synced(project, launch):
    def read():
        return {name: open(name).read() for name in ("rates.csv", "data/deep/b.csv")}

    cluster = launch("local", n_workers=1, files=["rates.csv", "data/deep"])
    with cluster.get_client() as client:
        first = {"rates.csv": "1", "data/deep/b.csv": "1"}
        assert client.run_on_scheduler(read) == client.submit(read).result() == first

        write(project, {"rates.csv": "22", "data/deep/new.csv": ""})
        with pytest.warns(VMProviderWarning, match=r"rates\.csv.*sync\(\)") as warned:  # noqa: PT031
            for number in range(2):
                client.submit(abs, number).result()
                until(lambda: warned.list)
            cluster.sync()
            cluster.scale(2)
            cluster.wait_for_workers(2)
        assert sum("sync()" in str(each.message) for each in warned) == 1
        assert list(client.run(read).values()) == [first | {"rates.csv": "22"}] * 2
        assert all(client.run(os.path.exists, "data/deep/new.csv").values())

        (project / "data/deep/new.csv").unlink()
        cluster.sync()
        assert not any(client.run(os.path.exists, "data/deep/new.csv").values())
