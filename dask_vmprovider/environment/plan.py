"""Puts the spec together. ``agent.install`` describes its form."""

from __future__ import annotations

import ipaddress
import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.agent.install.indexes import PYPI
from dask_vmprovider.environment import conda, indexes, selection, sources
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.conda_solver import micromamba_sources
from dask_vmprovider.environment.model import Environment
from dask_vmprovider.environment.pins import Pins, Wanted
from dask_vmprovider.environment.programs import secrets_in
from dask_vmprovider.environment.resolver import Resolver
from dask_vmprovider.environment.target import Target
from dask_vmprovider.environment.wheels import Wheel
from dask_vmprovider.errors import PackageError
from dask_vmprovider.model import Architecture
from dask_vmprovider.options.environment import EXTRA_CONDA, EXTRA_PIP, EnvironmentOptions

CERTIFICATES = "index-certificates.pem"


def make_plan(
    options: EnvironmentOptions,
    architectures: Collection[Architecture] | None,
    folder: Path,
    client: Client | None = None,
) -> Environment:
    notes = [
        f"The value of {name} in env_vars is wrapped in quotes, which the VMs will see as well."
        for name, value in options.env_vars.items()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    ]
    if not options.bootstrap and not options.docker_image:
        return Environment({"kind": "image"}, notes=notes)
    spec: dict[str, Any] = {
        "kind": "docker" if options.docker_image else "packages",
        "extra_pip": options.extra_packages(EXTRA_PIP),
        "extra_conda": options.extra_packages(EXTRA_CONDA),
        "micromamba": micromamba_sources(),
    }
    if options.docker_image:
        spec |= {"image": options.docker_image, "arguments": options.docker_args or ""}
        spec["bootstrap"] = options.bootstrap
    files: dict[str, Path] = {}
    if not options.docker_image or (options.bootstrap and spec["extra_pip"]):
        client = client or Client.current()
        kinds = [None] if architectures is None else sorted(set(architectures))
        folder.mkdir(parents=True, exist_ok=True)
        planner = _Planner(options, client, folder, files, notes)
        spec["python_patch"], spec["python"] = client.pythons
        spec["targets"] = {
            each.key: planner.plan(each) for each in (Target(client, k) for k in kinds)
        }
        spec |= planner.index_settings(on_vms=architectures is not None)
    secrets = secrets_in(json.dumps(spec, ensure_ascii=False))
    return Environment(spec, files, list(dict.fromkeys(notes)), secrets)


class _Planner:
    def __init__(
        self,
        options: EnvironmentOptions,
        client: Client,
        folder: Path,
        files: dict[str, Path],
        notes: list[str],
    ) -> None:
        self.options, self.client, self.folder = options, client, folder
        self.files, self.notes = files, notes
        self.conda = conda.Request.of(options, client)
        self.wanted = Wanted(list(self.conda.pip))
        if isinstance(options.pip, str):
            self.wanted.files.append(options.pip)
        else:
            self.wanted.lines += options.pip
        self.indexes = indexes.discover(client)
        self.indexes.add_requirement_options(self.wanted.text)
        self.resolver = Resolver(self.indexes, folder)
        self.packed: dict[str, Wheel] = {}

    def plan(self, target: Target) -> dict[str, Any]:
        with ThreadPoolExecutor(1) as pool:
            uv = pool.submit(self.resolver.uv_for, target, self.files)
            software = {} if self.options.docker_image else self._software(target)
            return {**software, "uv": uv.result()}

    def _software(self, target: Target) -> dict[str, Any]:
        options, client = self.options, self.client
        names = selection.choose(options, client, self.conda.installed)
        solution = self.conda.solve(target, names, self.notes)
        excluded = solution.provides | set(filter(options.ignores, client.packages))
        excluded |= {name for name in options.package_sync_ignore if not set(name) & set("*?")}
        pins = Pins(target, self.resolver, self.packed, self.notes, options.max_bundle_size)
        packages = pins.resolve(names - solution.provides, self.wanted, excluded)
        packages = [each for each in packages if not options.ignores(each["name"])]
        shipped = list(pins.shipped.values())
        if options.package_sync is not False:
            modules = sources.pack_modules(
                client, options.ignores, self.folder, self.notes, options.max_bundle_size
            )
            if modules:
                shipped.append(modules)
                packages.append(modules.entry)
        self.files.update({wheel.path.name: wheel.path for wheel in shipped})
        return {"packages": packages, "conda": solution.packages}

    def index_settings(self, on_vms: bool) -> dict[str, Any]:
        found = self.indexes
        settings: dict[str, Any] = {"indexes": found.settings(local=False)}
        if indexes.is_remote(found.python_mirror or "") or (found.python_mirror and not on_vms):
            settings["python_mirror"] = found.python_mirror
        private = [urlsplit(u) for u in found.urls if indexes.is_remote(u) and u != PYPI]
        if found.certificate and any(url.scheme == "https" for url in private):
            if not os.path.isfile(found.certificate):
                raise PackageError(
                    f"The certificate file {found.certificate} does not exist.",
                    "Mend pip's `cert` setting, or SSL_CERT_FILE.",
                )
            path = self.files[CERTIFICATES] = Path(found.certificate)
            settings["certificates"] = {"file": CERTIFICATES, "sha256": sha256_of(path)}
        self.notes += [
            f"The index at {url.hostname} is on this computer, where a cloud's VMs cannot reach it."
            for url in private
            if on_vms and _is_loopback(url.hostname or "")
        ]
        return settings


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
