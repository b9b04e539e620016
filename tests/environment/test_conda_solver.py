"""Solving conda environments, against a channel on loopback."""

import json
import shutil
import sys

import pytest

from dask_vmprovider.environment import conda
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.conda_solver import solve
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError
from tests.environment.kit import write

PACKAGES = {
    ("python", "{}.{}.0".format(*sys.version_info)): [],
    ("pip", "1.0"): [],
    ("lib", "1.0"): ["__glibc >=2.17"],
    ("lib", "2.0"): ["__glibc >=2.99"],
    ("gpu", "1.0"): ["__cuda"],
    ("cocoa", "1.0"): ["__osx"],
}


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS", "CONDARC", "MAMBARC"):
        monkeypatch.delenv(name, raising=False)
    return Target(Client(tmp_path, []), "aarch64")


@pytest.fixture
def mirror(start_index):
    """The address of a server with the channel "team", with its login."""
    server = start_index("mirror", login="jo:hunter2")
    records = {
        f"{name}-{version}-0.conda": {
            **{"name": name, "version": version, "build": "0", "build_number": 0},
            **{"depends": needs, "subdir": "linux-aarch64", "sha256": "ab" * 32},
        }
        for (name, version), needs in PACKAGES.items()
    }
    for subdir, packages in (("linux-aarch64", records), ("noarch", {})):
        repodata = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": packages}
        write(server.folder, {f"team/{subdir}/repodata.json": json.dumps(repodata)})
    return f"http://jo:hunter2@{server.host}"


async def test_a_solution_suits_the_vms_and_keeps_the_channels_login(target, mirror, monkeypatch):
    urls = {each["name"]: each["url"] for each in solve(target, ["lib"], [f"{mirror}/team"])}
    assert urls["lib"] == f"{mirror}/team/linux-aarch64/lib-1.0-0.conda"
    assert urls.keys() == {"lib", "python", "pip"}
    with pytest.raises(PackageError, match="__cuda"):
        solve(target, ["gpu"], [f"{mirror}/team"])
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "12")
    assert "gpu" in {each["name"] for each in solve(target, ["gpu"], [f"{mirror}/team"])}


@pytest.mark.parametrize(
    ("condarc", "spec", "channel"),
    [
        ("channel_alias: MIRROR", "team::lib", "team"),
        ("custom_channels: {team: 'MIRROR'}", "lib", "team"),
        ("default_channels: ['MIRROR/team']", "defaults::lib", "defaults"),
    ],
)
def test_condarc_says_where_channels_are(target, mirror, tmp_path, condarc, spec, channel):
    write(tmp_path, {".condarc": condarc.replace("MIRROR", mirror)})
    assert {each["url"].split("/team/")[0] for each in solve(target, [spec], [channel])} == {mirror}


def test_a_channels_token_stays_in_the_addresses(target, mirror, tmp_path):
    shutil.copytree(tmp_path / "mirror/team", tmp_path / "mirror/t/tk-12345678/team")
    channel = f"{mirror}/t/tk-12345678/team"
    assert {each["url"].rsplit("/", 2)[0] for each in solve(target, ["lib"], [channel])} == {
        channel
    }


def test_failures_say_why_and_show_no_login(target, mirror):
    for specs, channel, words in (
        (["nonesuch"], f"{mirror}/team", "nonesuch"),
        (["lib >>> 1"], f"{mirror}/team", "cannot be resolved"),
        (["lib"], f"{mirror}/taem", "could not be read"),
        (["lib"], f"{mirror.replace('jo:', 'al:')}/team", "could not be read"),
    ):
        with pytest.raises(PackageError, match=words) as caught:
            solve(target, specs, [channel])
        assert "hunter2" not in str(caught.value)


def test_what_linux_lacks_is_dropped_or_changes_version(target, mirror):
    specs = {"lib": "lib==1.5", "cocoa": "cocoa==1.0", "appkit": "appkit==1.0"}
    notes = []
    conda._solve_dropping(target, specs, [f"{mirror}/team"], notes)
    assert [note.rpartition(": ")[2] for note in notes] == [
        "appkit, cocoa.",
        "Linux aarch64 lacks this computer's version, so it gets lib 1.0.",
    ]
    with pytest.raises(PackageError, match="__cuda"):
        conda._solve_dropping(target, {"gpu": "gpu==1.0"}, [f"{mirror}/team"], [])
