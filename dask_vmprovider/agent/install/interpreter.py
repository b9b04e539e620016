"""Makes the empty environment, with the client's minor version of Python."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Callable, Mapping

from ..steps import Failure
from .throttling import Throttled
from .tools import Tools

_Run = Callable[..., object]


def create(tools: Tools, prefix: Path) -> None:
    """Use the image's Python, or else uv's build, or else conda-forge's."""
    version = tools.spec["python"]
    venv = [tools.uv, "venv", "--no-project", str(prefix), "--python"]
    own = _on_image(version)
    if own:
        tools.run([*venv, own], f"Making an environment with {own}", tools.uv_env)
        return
    env = {**tools.uv_env, "UV_PYTHON_DOWNLOADS": "automatic", "UV_HTTP_RETRIES": "0"}
    if "python_mirror" in tools.spec:
        env["UV_PYTHON_INSTALL_MIRROR"] = tools.spec["python_mirror"]

    def from_uv(run: _Run) -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        doing = "Fetching uv's Python"
        _closest(tools, run, doing, lambda each: [*venv, each, "--managed-python"], env)

    try:
        from_uv(tools.run_once)  # it is waited for only if the other source fails too
    except Failure as first:
        if first.kind == "disk":
            raise
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            from_conda_forge(tools, prefix)
        except Failure as second:
            if not isinstance(first, Throttled) or second.kind == "disk":
                raise
            from_uv(tools.run)


def from_conda_forge(tools: Tools, prefix: Path) -> None:
    def command(version: str) -> list[str]:
        return tools.micromamba("create", prefix, f"python={version}")

    _closest(tools, tools.run, "Fetching conda-forge's Python", command, {})


def _closest(
    tools: Tools, run: _Run, doing: str, command: Callable[[str], list[str]], env: Mapping[str, str]
) -> None:
    """Dask warns of another patch release, so the client's own is tried first."""
    patch, minor = tools.spec["python_patch"], tools.spec["python"]
    try:
        run(command(patch), f"{doing} {patch}", env)
    except Failure as failure:
        if failure.kind != "install":
            raise
        run(command(minor), f"{doing} {minor}", env)


def _on_image(version: str) -> str | None:
    if "{}.{}".format(*sys.version_info) == version:
        return sys.executable
    for folder in os.get_exec_path():
        found = shutil.which(f"python{version}", path=folder)
        # A version manager's shim is there whether or not it works.
        if found and not subprocess.run([found, "-V"], capture_output=True, timeout=60).returncode:
            return found
    return None
