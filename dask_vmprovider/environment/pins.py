"""Decides where each Python package comes from: an index, or a wheel in the bundle."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.utils import canonicalize_name

from dask_vmprovider._support.files import read_text
from dask_vmprovider.environment import selection, sources, wheels
from dask_vmprovider.environment.client import OURS, Package, file_path
from dask_vmprovider.environment.indexes import is_remote
from dask_vmprovider.environment.resolver import Locked, Resolver, Unresolvable
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError


@dataclass(repr=False)
class Wanted:
    """Requirements that the user wrote."""

    lines: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    listing: str = ""
    """What uv finds in the files, whatever their encoding, and in those that they include."""

    @classmethod
    def of(cls, pip: tuple[str, ...] | str, more: Iterable[str], resolver: Resolver) -> Wanted:
        """From the ``pip`` option, and the lines of an environment file."""
        wanted = cls([*more], [pip]) if isinstance(pip, str) else cls([*more, *pip])
        if wanted.has_files and wanted.text:  # which refuses a huge file before uv reads it
            wanted.listing = resolver.listing(wanted.lines, wanted.files)
        return wanted

    def __bool__(self) -> bool:
        return bool(self.lines or self.files)

    @property
    def has_files(self) -> bool:
        """If so, ``text`` may lack something that bears on the result, such as constraints."""
        includes = ("-r", "-c", "--requirement", "--constraint")
        return bool(self.files) or any(line.lstrip().startswith(includes) for line in self.lines)

    @property
    def text(self) -> str:
        try:
            read = [read_text(file, errors="replace") for file in self.files]
        except OSError as error:
            raise PackageError(
                f"The requirements file cannot be read: {error}.", "Check what pip= names."
            ) from error
        return "\n".join([*self.lines, *read, self.listing])

    @property
    def names(self) -> set[str]:
        """The packages that it asks for in a particular version or from a particular place."""
        found = re.findall(r"(?m)^\s*(\w[\w.-]*)\s*(?:\[[^\]]*\])?\s*[<>=!~@]", self.text)
        return set(map(canonicalize_name, found))


class Pins:
    """The Python packages of one platform."""

    def __init__(
        self,
        target: Target,
        resolver: Resolver,
        packed: dict[str, wheels.Wheel],
        notes: list[str],
        limit: int,
    ) -> None:
        self.target = target
        self.client = target.client
        self.resolver = resolver
        self.notes = notes
        self._limit = limit
        self.shipped: dict[str, wheels.Wheel] = {}
        self._packed = packed
        """Shared between platforms, so that each package is packed once."""
        self._versions: dict[str, str] = {}
        self._from_folders: dict[str, str] = {}
        self._dropped: set[str] = set()
        self._refused: list[str] = []

    def resolve(
        self,
        names: Collection[str],
        wanted: Wanted,
        excluded: Collection[str],
    ) -> list[dict[str, Any]]:
        """The spec's entries for these installed packages, what the user wrote, and their needs."""
        self._dropped = selection.only_for_client(names, self.target)
        for name in sorted(set(names) - self._dropped - wanted.names):
            package = self.client.packages[name]
            if package.origin or name == OURS:
                self._ship(package)
            elif not wanted or name in selection.CORE:
                self._versions[name] = package.version
        missing, forbidden = selection.broken_requirements(set(names) - {OURS}, self.client)
        locked = self._lock(wanted, {*excluded, *(() if wanted else missing)}, forbidden)
        entries = [self._entry(package, wanted) for package in locked]
        if self._refused:
            raise PackageError(
                f"These packages cannot be installed on {self.target}: {'; '.join(self._refused)}.",
                "Leave them out with package_sync_ignore=[...], or publish wheels for the VMs.",
            )
        if self._dropped:
            dropped = sources.listed(sorted(self._dropped))
            self.notes.append(f"Left out, as they are not for {self.target}: {dropped}.")
        found = {each["name"]: each for each in entries}
        found |= {name: wheel.entry for name, wheel in self.shipped.items()}
        return [found[name] for name in sorted(found)]

    def _lock(self, wanted: Wanted, excluded: set[str], forbidden: set[str]) -> list[Locked]:
        """Resolve, settling the packages that no index has one by one."""
        prefer = {name: each.version for name, each in self.client.packages.items()}
        folders, holds_dask = False, True
        while True:
            pins = {name: f"{name}=={version}" for name, version in self._versions.items()}
            if wanted:  # the user's requirements may need another NumPy
                pins = {
                    n: pin if n in selection.DASK and holds_dask else n for n, pin in pins.items()
                }
            pins |= self._from_folders
            left_out = {*excluded, *self._dropped, *self.shipped}
            lines = [*pins.values(), *self._needs_of_shipped(left_out), *wanted.lines]
            try:
                return self.resolver.lock(
                    self.target,
                    lines,
                    files=wanted.files,
                    overrides=[pins[name] for name in sorted(forbidden & pins.keys())],
                    excludes=sorted(left_out),
                    prefer=prefer,
                    folders=folders,
                )
            except Unresolvable as error:
                if wanted and holds_dask and self._names_other_dask(wanted, prefer):
                    holds_dask = False
                elif error.package in self._versions:
                    self._settle(self.client.packages[error.package], error)
                    forbidden.add(error.package)
                elif error.package and self.resolver.has_folders and not folders:
                    folders = True
                else:
                    raise

    def _names_other_dask(self, wanted: Wanted, ours: Mapping[str, str]) -> bool:
        """Whether the user's own lines rule out this computer's Dask, by a constraint too."""
        pinned = [name for name in selection.DASK if name in ours and name not in self.shipped]
        for folders in (False, True) if self.resolver.has_folders else (False,):
            try:
                direct = self.resolver.lock(
                    self.target,
                    [*pinned, *wanted.lines],
                    files=wanted.files,
                    excludes=sorted(self.shipped),
                    prefer=ours,
                    dependencies=False,
                    folders=folders,
                )
            except Unresolvable:
                continue
            return any(p.get("version") != ours[p["name"]] for p in direct if p["name"] in pinned)
        return False

    def _needs_of_shipped(self, left_out: Collection[str]) -> Iterable[str]:
        """The resolver never sees the local wheels, so it is told what else they need there."""
        for name in sorted(self.shipped.keys() - {OURS}):
            package = self.client.packages[name]
            here = package.needs(self.client.markers)
            for need in package.needs(self.target.markers):
                other = selection.name_of(need)
                if other in left_out or other in self._versions:
                    continue
                if other in self.client.packages:
                    yield other
                elif need not in here:
                    yield str(need)

    def _settle(self, package: Package, error: Unresolvable) -> None:
        """Find another source for a package that the indexes lack, or drop it, or refuse it."""
        name, version = package.name, self._versions.pop(package.name)
        platforms = re.search(r"on the following platforms?: ((?:`[^`]+`,? ?)+)", error.said)
        usable = bool(wheels.recorded(package)) and self.target.runs(package.tags)
        if self.target.foreign and platforms and "linux" not in platforms[1]:
            self._dropped.add(name)
        elif found := self._in_folders(name, version):
            self._from_folders[name] = f"{name} @ {found}"
        elif "+" in version and not (package.pure and usable):
            self._versions[name] = version.partition("+")[0]
            self.notes.append(f"No index has {name} {version}; the VMs get {self._versions[name]}.")
        elif usable:
            self._ship(package)
            self.notes.append(f"No index has {name} {version}; this computer's copy is sent.")
        else:
            why = f"has wheels only for {platforms[1].strip()}" if platforms else "is on no index"
            self._refuse(name, f"{version} {why}")

    def _in_folders(self, name: str, version: str) -> str | None:
        if not self.resolver.has_folders:
            return None
        try:
            [found] = self.resolver.lock(
                self.target, [f"{name}=={version}"], dependencies=False, folders=True
            )
        except Unresolvable:
            return None
        return str(found["wheels"][0]["url"]) if found.get("wheels") else None

    def _refuse(self, name: str, why: str) -> None:
        self._refused.append(f"{name} {why}")
        self._dropped.add(name)

    def _ship(self, package: Package) -> None:
        name, folder = package.name, self.resolver.folder
        if name not in self._packed:
            if not package.editable:
                self._packed[name] = wheels.repack(package, self.client.prefix.resolve(), folder)
            elif roots := sources.editable_roots(package):
                self._packed[name] = sources.pack_editable(
                    package, roots, folder, self.notes, self._limit
                )
            elif file_path(package.origin["url"]).exists():
                self._packed[name] = self.resolver.build(name, package.origin["url"])
            else:
                self._dropped.add(name)
                return
        self._take(self._packed[name])

    def _take(self, wheel: wheels.Wheel) -> None:
        if self.target.runs([wheel.tag]):
            self.shipped[wheel.name] = wheel
        else:
            self._refuse(wheel.name, f"is a local package, compiled for {wheel.tag.split('-')[2]}")

    def _entry(self, package: Locked, wanted: Wanted) -> dict[str, Any]:
        name = package["name"]
        archive = package.get("archive")
        built = package.get("wheels") or ([archive] if _is_wheel(archive) else [])
        source = package.get("sdist") or archive or package.get("directory")
        if built and not is_remote(built[0]["url"]):
            self._take(wheels.Wheel(name, package["version"], file_path(built[0]["url"])))
        elif built or ("sdist" in package and is_remote(package["sdist"]["url"])):
            entry = {"name": name, "version": package["version"]}
            entry["wheels"] = [_file(each, wanted) for each in built]
            if archive:
                entry["direct"] = True
            if not built:
                entry["sdist"] = _file(package["sdist"], wanted)
                self.notes.append(f"{name} has no wheel for {self.target}, so each VM builds it.")
            return entry
        else:
            if name not in self._packed:
                url = source["url"] if source else _repository(package["vcs"])
                self._packed[name] = self.resolver.build(name, _as_written(url, wanted))
            self._take(self._packed[name])
        return {"name": name}


def _is_wheel(archive: Mapping[str, Any] | None) -> bool:
    return bool(archive and archive["url"].partition("?")[0].endswith(".whl"))


def _repository(vcs: Mapping[str, str]) -> str:
    inside = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
    return f"git+{vcs['url']}@{vcs['commit-id']}{inside}"


def _as_written(url: str, wanted: Wanted) -> str:
    """Put back the credentials that the user gave a URL and uv left out of the lock."""
    for login, host in re.findall(r"://([^/\s]+@)([^/\s]+/[^@#\s]*)", wanted.text):
        url = url.replace(f"://{host}", f"://{login}{host}")
    return url


def _file(place: Mapping[str, Any], wanted: Wanted) -> dict[str, str]:
    digest = place.get("hashes", {}).get("sha256")
    return {"url": _as_written(place["url"], wanted), **({"sha256": digest} if digest else {})}
