"""Turns a conda or pixi environment, or the ``conda`` option, into a list of files for a VM."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.utils import canonicalize_name

from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.conda_solver import NoSolution, Record, allows, solve
from dask_vmprovider.environment.indexes import is_remote
from dask_vmprovider.environment.selection import DASK
from dask_vmprovider.environment.sources import listed
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError
from dask_vmprovider.options.environment import EnvironmentOptions
from dask_vmprovider.options.environment_file import EnvironmentFile

# Conda's names for Python packages, where they differ from PyPI's.
_PYPI_NAMES = {
    "dask-core": "dask",
    "msgpack-python": "msgpack",
    "pytorch": "torch",
    "matplotlib-base": "matplotlib",
    "python-tzdata": "tzdata",
    "pytables": "tables",
}


@dataclass(frozen=True, repr=False)
class Solution:
    packages: dict[str, str] = field(default_factory=dict)
    """The URL of each, with its hash. Empty where conda has no part."""
    provides: set[str] = field(default_factory=set)
    """The Python packages that need not come from an index."""


@dataclass(frozen=True, repr=False)
class Request:
    options: EnvironmentOptions
    installed: Mapping[str, Record] = field(default_factory=dict)
    specs: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, options: EnvironmentOptions, client: Client) -> Request:
        if isinstance(options.conda, str):
            return cls._from_file(options, Path(options.conda))
        if options.syncs_packages:
            paths = sorted(client.prefix.glob("conda-meta/*.json"))
            records = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
            return cls(options, {record["name"]: record for record in records})
        return cls(options, specs=list(options.conda))

    @classmethod
    def _from_file(cls, options: EnvironmentOptions, path: Path) -> Request:
        file = EnvironmentFile.read(str(path))
        # Its paths are relative to the file.
        near = path.parent.as_uri()
        relative = r"^(?:(-[rce]|--(?:requirement|constraint|editable))[ =]+(?![\w+]+:|/)|(?=\.))"
        pip = [re.sub(relative, rf"\1 {near}/", line) for line in file.pip]
        channels = [each for each in file.channels if each != "nodefaults"]
        return cls(options, specs=file.specs or ["pip"], channels=channels, pip=pip)

    def solve(self, target: Target, names: Collection[str], notes: list[str]) -> Solution:
        """The conda packages for a platform, given the client's Python packages that it needs."""
        if self.installed:
            return self._copy(target, names, notes)
        if not self.specs:
            return Solution()
        client = target.client
        self._refuse_other_python(client)
        records = solve(target, self.specs, self.channels)
        versions = {_pypi_name(each["name"]): each["version"] for each in records}
        asked = {_name_in(spec) for spec in self.specs if re.search(r"[<>=\s]", spec)}
        pins = [
            f"{name}=={client.packages[_pypi_name(name)].version}"
            for name in ("dask-core", "distributed")
            if not asked & {"dask", "dask-core", "distributed"}
            and name in {each["name"] for each in records}
            and _pypi_name(name) in client.packages
            and versions[_pypi_name(name)] != client.packages[_pypi_name(name)].version
        ]
        if pins:  # something brought in Dask, which must be the client's
            records = solve(target, [*self.specs, *pins], self.channels)
        python = [r for r in records if any(_name_in(d) == "python" for d in r["depends"])]
        return Solution(_urls(records), {_pypi_name(each["name"]) for each in python})

    def _refuse_other_python(self, client: Client) -> None:
        _, minor = client.pythons
        where = self.options.conda if isinstance(self.options.conda, str) else "conda="
        for spec in self.specs:
            if _name_in(spec).lower() == "python" and not allows(spec, minor):
                raise PackageError(
                    f"{where} asks for {spec}, but the VMs must run this computer's Python, "
                    f"{minor}: tasks cannot be sent from one version to another.",
                    "Take the version out, or start the cluster from an environment that has it.",
                )

    def _copy(self, target: Target, names: Collection[str], notes: list[str]) -> Solution:
        client, options = target.client, self.options
        # pip may have replaced what conda installed, in which case the metadata has moved on.
        infos = {package.info.name: package.name for package in client.packages.values()}
        owns = {
            name: {infos[each] for each in _infos(record) if each in infos}
            for name, record in self.installed.items()
        }
        unwanted = {n for n in owns if options.ignores(n) or any(map(options.ignores, owns[n]))}
        # A channel in a folder is out of a VM's sight, so its Python packages go another way.
        unseen = {n for n, r in self.installed.items() if not is_remote(r.get("url") or "")}
        if lost := sorted(name for name in unseen - unwanted if not owns[name]):
            raise PackageError(
                f"These conda packages came from a folder on this computer: {listed(lost)}.",
                "Install them from a channel, or list them in package_sync_ignore.",
            )
        chosen = set(self.installed)
        if only := options.package_sync_only:
            roots = {n for n in owns if owns[n] & set(names) or _matches(n, only)}
            chosen = self._closure(roots | {"python"})
        chosen -= unwanted | unseen
        provides = {each for name in chosen for each in owns[name]}
        if {self.installed[n].get("subdir") for n in chosen} <= {target.conda_subdir, "noarch"}:
            return Solution(_urls(self.installed[name] for name in chosen), provides)

        # Native libraries differ between platforms, so only the Python packages and the leaves of
        # the dependency tree keep their versions.
        needed = {_name_in(d) for r in self.installed.values() for d in r.get("depends", [])}
        kept = sorted(n for n in chosen if (owns[n] or n not in needed) and n != "python")
        specs = {name: f"{name}=={self.installed[name]['version']}" for name in kept}
        urls = [self.installed[name]["url"] for name in sorted(chosen)]
        channels = list(dict.fromkeys(url.rsplit("/", 2)[0] for url in urls))
        records = _solve_dropping(target, specs, channels, notes)
        return Solution(_urls(r for r in records if r["name"] not in unwanted), provides)

    def _closure(self, roots: set[str]) -> set[str]:
        found: set[str] = set()
        while fresh := (roots & self.installed.keys()) - found:
            found |= fresh
            roots = {_name_in(d) for name in fresh for d in self.installed[name].get("depends", [])}
        return found


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(canonicalize_name(name), pattern) for pattern in patterns)


def _infos(record: Record) -> set[str]:
    text = "\n".join(record.get("files", [])).replace("\\", "/")
    return set(re.findall(r"site-packages/([^/\n]+\.(?:dist|egg)-info)", text))


def _name_in(spec: str) -> str:
    return re.split(r"[\s<>=!~\[]", spec.rpartition("::")[2].strip())[0]


def _pypi_name(name: str) -> str:
    return _PYPI_NAMES.get(name, canonicalize_name(name))


def _urls(records: Iterable[Record]) -> dict[str, str]:
    return {
        each["name"]: "#".join(filter(None, [each["url"], each.get("sha256") or each.get("md5")]))
        for each in sorted(records, key=lambda each: each["name"])
    }


def _solve_dropping(
    target: Target, specs: dict[str, str], channels: list[str], notes: list[str]
) -> list[Record]:
    """Solve, without the packages that the platform does not have in any version."""
    dropped: list[str] = []
    while True:
        try:
            records = solve(target, list(specs.values()), channels)
            break
        except NoSolution as error:
            blamed = specs.keys() & set(re.findall(r"[\w.-]+", error.said))
            absent = [
                name
                for name in sorted(blamed)
                if _pypi_name(name) not in DASK and _is_absent(target, specs[name], channels)
            ]
            if not absent:
                raise
            for name in absent:
                if specs[name] == name:
                    dropped.append(specs.pop(name))
                else:
                    specs[name] = name
    if dropped:
        notes.append(f"Left out, as they are not for {target}: {listed(sorted(dropped))}.")
    if moved := [
        f"{r['name']} {r['version']}" for r in records if specs.get(r["name"]) == r["name"]
    ]:
        notes.append(f"{target} lacks this computer's version, so it gets {listed(sorted(moved))}.")
    return records


def _is_absent(target: Target, spec: str, channels: list[str]) -> bool:
    """Whether the platform has no such package, whatever else is asked for."""
    try:
        solve(target, [spec], channels)
    except NoSolution as error:
        missing = f"No candidates were found for {_name_in(spec)} " in error.said
        return missing or bool(re.search(r"\b__(osx|win)\b", error.said))
    return False
