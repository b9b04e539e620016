"""Asks micromamba, on the client, which conda packages a platform needs."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
import yaml
from rattler import Channel, ChannelConfig

from dask_vmprovider.agent.install import download
from dask_vmprovider.agent.steps import Failure
from dask_vmprovider.environment.programs import last_lines, run
from dask_vmprovider.environment.target import Target, conda_subdir
from dask_vmprovider.errors import PackageError

Record = Mapping[str, Any]
"""A conda package, as conda-meta and micromamba describe it."""

_MICROMAMBA = "micromamba-2.9.0-0.tar.bz2"
_MICROMAMBA_SHA256 = {
    "linux-64": "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd",
    "linux-aarch64": "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f",
    "win-64": "97a336f4ab794bd96a6a4da5e6ed63e75a1d31830414a182419b23d3b36f3fe0",
}
OLDEST_GLIBC = "2.31"
_SUBDIRS = ("linux-64", "linux-aarch64", "osx-64", "osx-arm64", "win-64")


def micromamba_sources() -> dict[str, dict[str, str]]:
    """Where micromamba is, for each platform."""
    alias = os.environ.get("MAMBA_CHANNEL_ALIAS") or os.environ.get("CONDA_CHANNEL_ALIAS")
    config = ChannelConfig(f"{alias.rstrip('/')}/") if alias else ChannelConfig()
    channel = Channel("conda-forge", config).base_url.rstrip("/")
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
            f"The conda packages cannot be resolved for {target}.",
            "Change the one that micromamba names below, or leave it out.",
            log=last_lines(said),
        )
        self.said = said


def solve(target: Target, specs: list[str], channels: list[str]) -> list[Record]:
    """The packages that meet ``specs`` with the client's Python."""
    patch, minor = target.client.pythons
    try:
        return _solve(target, [*specs, f"python={patch}"], channels)
    except NoSolution:
        return _solve(target, [*specs, f"python={minor}"], channels)


def _solve(target: Target, specs: list[str], channels: list[str]) -> list[Record]:
    with tempfile.TemporaryDirectory(prefix="dask-vm-") as scratch:
        file = Path(scratch, "environment.yml")
        wanted = {"channels": [*(channels or ["conda-forge"]), "nodefaults"], "dependencies": specs}
        file.write_text(yaml.safe_dump(wanted), encoding="utf-8")
        command = [micromamba(), "create", "--dry-run", "--json", "--yes", "--file", str(file)]
        command += ["--prefix", str(Path(scratch, "env")), "--platform", target.conda_subdir]
        env = {"MAMBA_ROOT_PREFIX": str(_cache()), **os.environ, "NO_COLOR": "1"}
        if target.architecture:
            # The oldest that images have, since unlike wheels these files leave the VM no choice.
            env = {"CONDA_OVERRIDE_GLIBC": OLDEST_GLIBC, "CONDA_OVERRIDE_LINUX": "5.4", **env}
            env = {"CONDA_OVERRIDE_CUDA": "", "CONDA_OVERRIDE_ARCHSPEC": target.architecture, **env}
        reply = run(command, env=env)
    try:
        answer = json.loads(reply.stdout)
    except ValueError:
        answer = {}
    if reply.returncode or "actions" not in answer:
        logged = [each["message"] for each in answer.get("log_history", [])]
        said = logged or answer.get("solver_problems", [])
        raise NoSolution(target, "\n".join([*said, reply.stderr]))
    return list(answer["actions"]["LINK"])


def _cache() -> Path:
    return platformdirs.user_cache_path("dask-vmprovider") / "micromamba"


def micromamba() -> str:
    if found := shutil.which("micromamba"):
        return found
    source = micromamba_sources().get(conda_subdir())
    if source is None:
        raise PackageError("Solving a conda environment needs micromamba.", "Put it on the PATH.")
    try:
        return str(download.program("micromamba", source, _cache()))
    except Failure as failure:
        raise PackageError(failure.cause, "Put micromamba on the PATH.") from failure
