"""The cloud-config that bakes an environment into a machine image."""

from __future__ import annotations

import ast
import base64
import dataclasses
import json
import lzma
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from dask_vmprovider.agent.bootstrap import runs_docker
from dask_vmprovider.agent.install import BAKED
from dask_vmprovider.agent.install.indexes import with_login
from dask_vmprovider.environment import sources
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.plan import make_plan
from dask_vmprovider.environment.programs import masked
from dask_vmprovider.errors import PackageError
from dask_vmprovider.model import Architecture
from dask_vmprovider.options.environment import EnvironmentOptions

_MODULES = ("bake", "download", "indexes", "throttling", "tools")
_FOR_TEXT = [{"id": lzma.FILTER_LZMA2, "pb": 0, "lc": 2}]
_UNPACK = """\
import base64, json, lzma, pathlib, subprocess, sys
home = pathlib.Path(__file__).resolve().parent
packed = base64.b85decode((home / "bake.b85").read_text())
for name, text in json.loads(lzma.decompress(packed)).items():
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / name).write_text(text, encoding="utf-8")
bake = [sys.executable, "-m", "agent.install.bake", "spec.json", str(home), *sys.argv[1:]]
sys.exit(subprocess.call(bake, cwd=home))
"""


def render(
    options: EnvironmentOptions,
    architecture: Architecture,
    extra_bootstrap: Sequence[str],
    client: Client | None = None,
) -> str:
    options = dataclasses.replace(options, bootstrap=True, docker_args=None)
    if options.docker_image:  # only the pull is baked
        options = dataclasses.replace(options, env_vars={})
    with tempfile.TemporaryDirectory(prefix="dask-vm-") as folder:
        spec = dict(make_plan(options, [architecture], Path(folder), client).spec)
        if "targets" in spec:
            spec, left_out = _public(spec, architecture)
        else:
            spec, left_out = {**spec, "micromamba": {}}, []
    files = {**_agent(docker=bool(options.docker_image)), "spec.json": json.dumps(spec)}
    # EC2 takes 16 KB of user-data.
    packed = base64.b85encode(lzma.compress(json.dumps(files).encode(), filters=_FOR_TEXT)).decode()
    home = BAKED.as_posix()
    bake = f"python3 {home}/bake.py"
    first = [f"{bake} docker-only"] if options.docker_image and runs_docker(extra_bootstrap) else []
    config = {
        "write_files": [
            _file(f"{home}/bake.py", _UNPACK),
            _file(f"{home}/bake.b85", packed),
        ],
        # cloud-init joins these into one script, whose status is that of its last line.
        "runcmd": ["set -e", *first, *extra_bootstrap, bake],
    }
    comment = f"Bakes a Dask environment for {architecture} VMs that start with bootstrap=False."
    if left_out:
        comment += f" Left out, as local or behind a login: {sources.listed(left_out, 40)}."
    lines = textwrap.wrap(comment, 98, break_on_hyphens=False)
    header = "#cloud-config\n" + "".join(f"# {line}\n" for line in lines)
    return header + yaml.safe_dump(config, sort_keys=False, width=100)


def _file(path: str, content: str) -> dict[str, str]:
    return {"path": path, "permissions": "0644", "content": content}


def _agent(docker: bool) -> dict[str, str]:
    names = ["__init__", "steps", "clouds/__init__"]
    installers = ["docker"] if docker else ["interpreter", "lock", "packages"]
    names += [f"install/{name}" for name in (*_MODULES, *installers)]
    root = resources.files("dask_vmprovider.agent")
    return {f"agent/{n}.py": _bare((root / f"{n}.py").read_text(encoding="utf-8")) for n in names}


def _bare(source: str) -> str:
    """The code without its docstrings and whole-line comments."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            lines[first:last] = [" " * node.col_offset + '""', *[""] * (last - first - 1)]
    return "".join(f"{line}\n" for line in lines if line.strip()[:1] not in ("", "#"))


def _public(
    spec: Mapping[str, Any], architecture: Architecture
) -> tuple[dict[str, Any], list[str]]:
    """The spec without local files and credentials, and the packages that went with them."""
    settings, target = spec["indexes"], spec["targets"][architecture]
    open_settings = {
        **settings,
        "indexes": [url for url in settings["indexes"] if _is_open(url)],
        "links": [url for url in settings["links"] if _is_open(url)],
    }
    hosts = {urlsplit(url).netloc for url in (*open_settings["indexes"], *open_settings["links"])}

    def reachable(file: Mapping[str, str]) -> bool:
        return "url" in file and _is_open(with_login(file["url"], settings))

    if not reachable(target["uv"]) or not hosts:
        raise PackageError(
            "An image cannot be baked from an index that is local or needs a login: "
            "user-data is no place for credentials.",
            "Name an open index in PIP_INDEX_URL for this call.",
        )
    packages, left_out = [], []
    for package in target["packages"]:
        if not all(map(reachable, package["wheels"] or [package["sdist"]])):
            modules = package["name"] == sources.MODULES
            left_out.append("the modules beside the script" if modules else package["name"])
        elif package.get("direct"):
            packages.append({"name": package["name"], "url": package["wheels"][0]["url"]})
        else:  # each file's URL and hash would not fit
            packages.append({"name": package["name"], "version": package["version"]})
    urls = target["conda"].items()
    conda = {name: url.partition("#")[0] for name, url in urls if _is_open(url)}
    left_out += target["conda"].keys() - conda.keys()
    subdir = "linux-64" if architecture == "x86_64" else "linux-aarch64"
    public = {
        **{key: value for key, value in spec.items() if key != "certificates"},
        "indexes": open_settings,
        "micromamba": {subdir: spec["micromamba"][subdir]},
        "targets": {architecture: {"uv": target["uv"], "packages": packages, "conda": conda}},
    }
    if not _is_open(json.dumps(public)):
        raise PackageError(
            "EXTRA_PIP_PACKAGES, EXTRA_CONDA_PACKAGES or a mirror's address holds a login, "
            "and user-data is no place for one.",
            "Leave it out of this call.",
        )
    return public, sorted(left_out)


def _is_open(text: str) -> bool:
    return masked(text) == text
