"""Puts the spec together. ``agent.install`` describes its form."""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.agent.install.indexes import PYPI
from dask_vmprovider.environment import bytecode, conda, indexes, selection, sources
from dask_vmprovider.environment.client import OURS, Client
from dask_vmprovider.environment.conda_solver import micromamba_sources
from dask_vmprovider.environment.files import gather
from dask_vmprovider.environment.model import Environment
from dask_vmprovider.environment.modules import Modules, with_imports
from dask_vmprovider.environment.pins import Pins, Wanted
from dask_vmprovider.environment.programs import secrets_in
from dask_vmprovider.environment.resolver import Resolver
from dask_vmprovider.environment.target import Target
from dask_vmprovider.environment.wheels import Wheel
from dask_vmprovider.errors import PackageError
from dask_vmprovider.model import Architecture
from dask_vmprovider.options.environment import EXTRA_CONDA, EXTRA_PIP, EnvironmentOptions

CERTIFICATES = "index-certificates.pem"
_INCLUDES = re.compile(r"(?m)^\s*(-[rc]|--requirement|--constraint)")


def make_plan(
    options: EnvironmentOptions,
    architectures: Collection[Architecture] | None,
    folder: Path,
    client: Client | None = None,
    earlier: Environment | None = None,
) -> Environment:
    client = client or Client.current()
    notes = [
        f"The value of {name} in env_vars is wrapped in quotes, which the VMs will see as well."
        for name, value in options.env_vars.items()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    ]
    working_files = gather(options.files, client.cwd)
    if options.docker_image or not options.bootstrap:  # no wheel of modules goes there
        working_files = with_imports(
            working_files, replace(client, sends_script=False), options, notes
        )
    if not options.bootstrap and not options.docker_image:
        return Environment({"kind": "image"}, notes=notes, working_files=working_files)
    spec: dict[str, Any] = {
        "kind": "docker" if options.docker_image else "packages",
        "extra_pip": options.extra_packages(EXTRA_PIP),
        "extra_conda": options.extra_packages(EXTRA_CONDA),
        "micromamba": micromamba_sources(),
    }
    if options.docker_image:
        spec |= {"image": options.docker_image, "arguments": options.docker_args or ""}
        spec["bootstrap"] = options.bootstrap
    planner = None
    if not options.docker_image or (options.bootstrap and spec["extra_pip"]):
        kinds = [None] if architectures is None else sorted(set(architectures))
        folder.mkdir(parents=True, exist_ok=True)
        planner = _Planner(options, client, folder, notes, working_files.values(), earlier)
        spec["python_patch"], spec["python"] = client.pythons
        spec["targets"] = {
            each.key: planner.plan(each) for each in (Target(client, k) for k in kinds)
        }
        spec |= planner.index_settings(on_vms=architectures is not None)
    secrets = secrets_in(json.dumps(spec, ensure_ascii=False))
    plan = Environment(spec, {}, list(dict.fromkeys(notes)), secrets, working_files)
    if planner is None:
        return plan
    return replace(
        plan,
        files=planner.files,
        sources=planner.sources,
        imported=planner.imported,
        resolutions=planner.resolutions,
    )


@dataclass(frozen=True, repr=False)
class _Resolution:
    """One platform's packages, without the loose modules."""

    packages: list[dict[str, Any]]
    shipped: list[Wheel]
    conda: conda.Solution
    uv: dict[str, str]
    uv_files: dict[str, Path]


class _Planner:
    def __init__(
        self,
        options: EnvironmentOptions,
        client: Client,
        folder: Path,
        notes: list[str],
        working_files: Iterable[Path],
        earlier: Environment | None,
    ) -> None:
        self.options, self.client, self.folder = options, client, folder
        self.notes = notes
        self.files: dict[str, Path] = {}
        self.sources: dict[str, Path] = {}
        self.imported: list[str] = []
        self.resolutions: dict[str, _Resolution] = {}
        self._earlier = earlier.resolutions if earlier else {}
        self._scripts = [path for path in working_files if path.suffix == ".py"]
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
        options, client = self.options, self.client
        if options.docker_image:
            return {"uv": self.resolver.uv_for(target, self.files)}
        modules = Modules(
            client, options.ignores, self._scripts, only_imported=options.package_sync is False
        )
        runs_library = options.runs_library or modules.import_library
        names = selection.choose(options, client, self.conda.installed, runs_library)
        key = self._key(target, names)
        found = self._repacked(target, key) or self._resolve(target, names, runs_library)
        self.resolutions[key] = found
        shipped = list(found.shipped)
        own = [each for each in shipped if each.name != OURS and self._is_editable(each)]
        planned = {each["name"] for each in found.packages} | found.conda.provides
        ignored = set(filter(options.ignores, client.packages))
        if loose := modules.files(planned | ignored, self.notes):
            own.append(sources.pack_modules(loose, self.folder, options.max_bundle_size))
            shipped.append(own[-1])
        self.notes += modules.missing(planned | self._extras())
        self.sources |= {name: path for wheel in own for name, path in wheel.sources.items()}
        self.files |= found.uv_files | {wheel.path.name: wheel.path for wheel in shipped}
        entries = {each["name"]: each for each in found.packages}
        entries |= {wheel.name: wheel.entry for wheel in shipped if not options.ignores(wheel.name)}
        plan = {"packages": list(entries.values()), "conda": found.conda.packages, "uv": found.uv}
        if target.key == "local":
            return plan
        # Both clouds' SDKs and two installers weigh more than Dask, NumPy and pandas together.
        later = selection.only_for_library(client, names) & entries.keys()
        if options.runs_library or self.wanted:  # which may need them at once
            later = set()
        self.imported = bytecode.imported(client, planned - later)
        return {**plan, "deferred": {n: sorted(client.packages[n].modules) for n in sorted(later)}}

    def _resolve(self, target: Target, names: set[str], runs_library: bool) -> _Resolution:
        options, client, wanted = self.options, self.client, self.wanted
        if wanted and runs_library and OURS in names:
            # Beside the user's requirements, the versions of this computer are only preferred.
            needs = client.packages[OURS].needs(target.markers)
            lines = [str(need) for need in needs if selection.name_of(need) not in selection.CORE]
            wanted = replace(wanted, lines=[*wanted.lines, *lines])
        uv_files: dict[str, Path] = {}
        with ThreadPoolExecutor(2) as pool:
            uv = pool.submit(self.resolver.uv_for, target, uv_files)
            pip = pool.submit(self._pip_for, target, names)
            solution = self.conda.solve(target, names, self.notes)
            excluded = solution.provides | set(filter(options.ignores, client.packages))
            excluded |= {name for name in options.package_sync_ignore if not set(name) & set("*?")}
            pins = Pins(target, self.resolver, self.packed, self.notes, options.max_bundle_size)
            packages = pins.resolve(names - solution.provides, wanted, excluded)
            if "pip" not in {*solution.packages, *(each["name"] for each in packages)}:
                packages += pip.result()
        packages = [each for each in packages if not options.ignores(each["name"])]
        return _Resolution(packages, list(pins.shipped.values()), solution, uv.result(), uv_files)

    def _pip_for(self, target: Target, names: set[str]) -> list[dict[str, Any]]:
        """Dask's PipInstall runs pip, which uv leaves out. An index need not have it."""
        if "pip" in names and not self.wanted:
            return []
        try:
            [pip] = self.resolver.lock(target, ["--only-binary :all:", "pip"], dependencies=False)
        except PackageError:
            return []
        url, hashes = pip["wheels"][0]["url"], pip["wheels"][0].get("hashes", {})
        wheel = {"url": url, **{name: hashes[name] for name in hashes.keys() & {"sha256"}}}
        entry = {"name": "pip", "version": pip["version"], "wheels": [wheel]}
        return [entry] if indexes.is_remote(url) else []

    def _key(self, target: Target, names: set[str]) -> str:
        """A reinstall gives a package's metadata a new time, whatever its version."""
        installed = [
            (str(p.info), p.info.stat().st_mtime_ns) for p in self.client.packages.values()
        ]
        conda_request = self.conda.specs, self.conda.channels, self.conda.installed
        settings = self.indexes.settings(local=True)
        basis = [target.key, sorted(names), installed, self.wanted.text, conda_request, settings]
        return hashlib.sha256(json.dumps(basis).encode()).hexdigest()

    def _repacked(self, target: Target, key: str) -> _Resolution | None:
        """The earlier resolution with today's code, unless there is more that may have changed."""
        earlier: _Resolution | None = self._earlier.get(key)
        if earlier is None or _INCLUDES.search(self.wanted.text):
            return None
        shipped = []
        for wheel in earlier.shipped:
            if self.wanted and wheel.name != OURS:  # built from a project or a file that pip= names
                return None
            if self._is_editable(wheel) and wheel.name not in self.packed:
                package, limit = self.client.packages[wheel.name], self.options.max_bundle_size
                if not (roots := sources.editable_roots(package)):
                    return None
                packed = sources.pack_editable(package, roots, self.folder, self.notes, limit)
                self.packed[wheel.name] = packed
            shipped.append(self.packed.get(wheel.name, wheel))
        return (
            replace(earlier, shipped=shipped)
            if all(target.runs([w.tag]) for w in shipped)
            else None
        )

    def _is_editable(self, wheel: Wheel) -> bool:
        return wheel.name in self.client.packages and self.client.packages[wheel.name].editable

    def _extras(self) -> set[str]:
        """As far as this computer's packages tell what the VMs add by themselves."""
        words = " ".join(
            w for name in (EXTRA_PIP, EXTRA_CONDA) for w in self.options.extra_packages(name)
        )
        names = map(canonicalize_name, re.findall(r"[\w.-]+", words))
        return selection.closure(self.client, names, self.client.markers)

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
