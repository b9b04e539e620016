"""Asks rattler, on the client, which conda packages a platform needs."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
import rattler
import yaml
from rattler import exceptions

from dask_vmprovider._support.files import read_text
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.environment.programs import DEADLINE, last_lines
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError

Record = Mapping[str, Any]
"""A conda package, as conda-meta describes it."""

_MICROMAMBA = "micromamba-2.9.0-0.tar.bz2"
_MICROMAMBA_SHA256 = {
    "linux-64": "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd",
    "linux-aarch64": "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
    "win-64": "97a336f4ab794bd96a6a4da5e6ed63e75a1d31830414a182419b23d3b36f3fe0",
}
_SUBDIRS = ("linux-64", "linux-aarch64", "osx-64", "osx-arm64", "win-64")
# The oldest that images have, since unlike wheels these files leave the VM no choice.
_OLDEST_SYSTEM = {"glibc": "2.31", "linux": "5.4", "unix": "0", "cuda": ""}
_BAD_INPUT = (
    exceptions.InvalidChannelError,
    exceptions.InvalidMatchSpecError,
    exceptions.InvalidUrlError,
    exceptions.InvalidVersionError,
)


def micromamba_sources() -> dict[str, dict[str, str]]:
    """Where a VM finds micromamba, which installs the solution, for each platform."""
    channel = _channel("conda-forge", {}).base_url.rstrip("/")
    return {
        subdir: {
            "channel": channel,
            "url": f"{channel}/{subdir}/{_MICROMAMBA}",
            "sha256": _MICROMAMBA_SHA256.get(subdir, ""),
        }
        for subdir in _SUBDIRS
    }


class NoSolution(PackageError):
    def __init__(self, target: Target, said: str) -> None:
        super().__init__(
            f"The conda packages cannot be resolved for {target} with this computer's Python, "
            f"{target.client.pythons[1]}.",
            "Change the one that is named below, or leave it out.",
            log=last_lines(said),
        )
        self.said = said


def allows(spec: str, minor: str) -> bool:
    """Whether a spec takes some release of this minor version. The solver explains a bad one."""
    try:
        wanted = rattler.MatchSpec(spec).version
        releases = (rattler.Version(f"{minor}.{patch}") for patch in range(100))
        return wanted is None or any(map(rattler.VersionSpec(wanted).matches, releases))
    except _BAD_INPUT:
        return True


def solve(target: Target, specs: list[str], channels: list[str]) -> list[Record]:
    """The packages that meet ``specs`` with the client's Python."""
    try:
        # On a thread, since the caller's may have a running loop, as a notebook's does.
        return in_thread(lambda: asyncio.run(_solve(target, specs, channels))).result()
    except (exceptions.SolverError, *_BAD_INPUT) as error:
        raise NoSolution(target, str(error)) from None
    except (exceptions.GatewayError, exceptions.FetchRepoDataError, TimeoutError) as error:
        # Not chained: its URLs may hold a login.
        raise PackageError(
            "The conda channels could not be read.",
            "Check their names and logins, and this computer's connection to them.",
            log=last_lines(str(error) or f"No answer within {DEADLINE} s."),
        ) from None


async def _solve(target: Target, specs: list[str], names: list[str]) -> list[Record]:
    settings = _condarc()
    listed = [*(names or ["conda-forge"]), *(spec.rpartition("::")[0] for spec in specs)]
    channels = [
        each for name in dict.fromkeys(listed) if name for each in _channels(name, settings)
    ]
    gateway = rattler.Gateway(
        platformdirs.user_cache_path("dask-vmprovider") / "conda",
        client=rattler.Client.default_client(),
    )

    async def with_python(version: str) -> list[rattler.RepoDataRecord]:
        return await rattler.solve(
            channels,
            [*(_located(spec, settings) for spec in specs), f"python={version}"],
            gateway=gateway,
            platforms=[rattler.Subdir(target.conda_subdir), rattler.Subdir("noarch")],
            virtual_packages=_system(target),
            channel_priority=rattler.ChannelPriority.Flexible,
            add_pip_as_python_dependency=True,
        )

    patch, minor = target.client.pythons
    async with asyncio.timeout(DEADLINE):
        try:
            found = await with_python(patch)
        except exceptions.SolverError:
            found = await with_python(minor)
    return [json.loads(record.to_json()) for record in found]


def _system(target: Target) -> list[rattler.GenericVirtualPackage]:
    """What the machine provides by itself, which conda calls virtual packages."""
    if target.architecture is None:
        found = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
        return [each.into_generic() for each in found]
    provided = [("archspec", "1", target.architecture)] + [
        (name, os.environ.get(f"CONDA_OVERRIDE_{name.upper()}", oldest), "0")
        for name, oldest in _OLDEST_SYSTEM.items()
    ]
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(f"__{name}"), rattler.Version(version), rattler.BuildString(build)
        )
        for name, version, build in provided
        if version
    ]


def _located(spec: str, settings: Mapping[str, Any]) -> str:
    """With its channel, if it names one, as an address: a bare name would miss a mirror."""
    name, _, rest = spec.rpartition("::")
    return f"{_channels(name, settings)[0].base_url.rstrip('/')}::{rest}" if name else spec


def _channels(name: str, settings: Mapping[str, Any]) -> list[rattler.Channel]:
    defaults = settings.get("default_channels") or ["main", "r"]
    return [_channel(each, settings) for each in (defaults if name == "defaults" else [name])]


def _channel(name: str, settings: Mapping[str, Any]) -> rattler.Channel:
    alias = (
        (settings.get("custom_channels") or {}).get(name)
        or os.environ.get("MAMBA_CHANNEL_ALIAS")
        or os.environ.get("CONDA_CHANNEL_ALIAS")
        or settings.get("channel_alias")
    )
    config = rattler.ChannelConfig(f"{alias.rstrip('/')}/") if alias else rattler.ChannelConfig()
    return rattler.Channel(name, config)


def _condarc() -> dict[str, Any]:
    """The user's conda settings, of which only those that locate channels are used."""
    paths = ["/etc/conda/.condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"]
    paths += filter(None, map(os.environ.get, ("CONDARC", "MAMBARC")))
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, (Path(each).expanduser() for each in paths)):
        try:
            settings |= yaml.safe_load(os.path.expandvars(read_text(path))) or {}
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            # Not chained: the error quotes the file, which may hold a login.
            raise PackageError(f"{path} cannot be read as conda's settings.", "Mend it.") from None
    return settings
