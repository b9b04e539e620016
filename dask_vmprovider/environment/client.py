"""What this computer has installed."""

from __future__ import annotations

import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.markers import default_environment
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

OURS = "dask-vmprovider"
OUR_MODULE = "dask_vmprovider"


def file_path(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


class Package:
    """One installed distribution."""

    def __init__(self, dist: metadata.Distribution, info: Path) -> None:
        self.dist = dist
        self.info = info
        """Its .dist-info or .egg-info."""
        self.metadata = dist.metadata
        self.name: str = canonicalize_name(self.metadata["Name"] or "")
        self.version: str = self.metadata["Version"] or ""

    def read(self, name: str) -> str:
        return self.dist.read_text(name) or ""

    @cached_property
    def origin(self) -> Mapping[str, Any]:
        """Where it came from (PEP 610). Empty for an index."""
        found: dict[str, Any] = json.loads(self.read("direct_url.json") or "{}")
        if not found and self.info.name.endswith(".egg-info") and not _is_site(self.info.parent):
            # setup.py develop leaves its metadata among the sources.
            return {"url": self.info.parent.as_uri(), "dir_info": {"editable": True}}
        return found

    @property
    def editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))

    @cached_property
    def requirements(self) -> list[Requirement]:
        found = []
        for line in self.metadata.get_all("Requires-Dist") or self.dist.requires or ():
            try:
                found.append(Requirement(line))
            except InvalidRequirement:
                continue  # old metadata; the resolver reads the index's copy leniently
        return found

    @cached_property
    def tags(self) -> list[str]:
        lines = self.read("WHEEL").splitlines()
        return [line[4:].strip() for line in lines if line.startswith("Tag:")] or ["py3-none-any"]

    @cached_property
    def modules(self) -> set[str]:
        """The top-level names that it can be imported by."""
        recorded = re.findall(r"(?m)^(\w+)(?:/|\.py,|\.[\w.-]*(?:so|pyd),)", self.read("RECORD"))
        return {*recorded, *self.read("top_level.txt").split(), self.name.replace("-", "_")}

    @property
    def pure(self) -> bool:
        return any(tag.endswith("-any") for tag in self.tags)

    def needs(self, markers: Mapping[str, str], extras: Iterable[str] = ()) -> list[Requirement]:
        """Its requirements on the platform that ``markers`` describe."""
        settings = [{**markers, "extra": extra} for extra in ("", *extras)]
        return [
            r for r in self.requirements if not r.marker or any(map(r.marker.evaluate, settings))
        ]


def _is_site(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages")


@dataclass(frozen=True)
class Client:
    """A Python environment and the program that runs in it."""

    prefix: Path
    paths: Sequence[Path]
    """Where it imports from."""
    script_folder: Path | None = None
    script: Path | None = None
    imported: Mapping[str, Path] = field(default_factory=dict)
    """The top-level modules in use that belong to no environment, each with its file or folder."""
    markers: Mapping[str, str] = field(
        default_factory=lambda: {k: str(v) for k, v in default_environment().items()}
    )
    folders: Sequence[Path] = ()
    """Those of its ``paths`` that belong to no environment."""
    loaded: Collection[str] = ()
    """The names of all modules in use, in the order of their import."""
    sends_script: bool = False
    """Whether ``script`` is to run on a VM, and is not this process."""
    cwd: Path = field(default_factory=Path.cwd)
    """Where relative paths start."""

    @classmethod
    def current(cls, to_run: Path | None = None, cwd: Path | None = None) -> Client:
        """This process, or a script ``to_run`` on a VM with what this process has installed."""
        paths, loose = _import_paths()
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        script = Path(main).resolve() if main and os.path.isfile(main) else None
        # A notebook, -c and -m import from the working folder instead.
        candidates = [script.parent if script else None, Path.cwd().resolve()]
        folder = next((each for each in candidates if each in loose), None)
        return cls(
            Path(sys.prefix),
            paths,
            to_run.parent if to_run else folder,
            to_run or script,
            {} if to_run else _imported_from(loose),
            folders=loose,
            loaded=() if to_run else dict.fromkeys(sys.modules.copy()),
            sends_script=bool(to_run),
            cwd=cwd or Path.cwd(),
        )

    @property
    def python(self) -> str:
        return self.markers["python_version"]

    @property
    def pythons(self) -> list[str]:
        """The versions that will do, best first. Dask warns of another patch release."""
        return [".".join(re.findall(r"\d+", self.markers["python_full_version"])[:3]), self.python]

    @cached_property
    def providers(self) -> dict[str, set[str]]:
        """The installed packages, by the top-level names that they can be imported by."""
        found: dict[str, set[str]] = {}
        for package in self.packages.values():
            for name in package.modules:
                found.setdefault(name, set()).add(package.name)
        return found

    @cached_property
    def packages(self) -> dict[str, Package]:
        found: dict[str, Package] = {}
        for folder in self.paths:
            for info in sorted([*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]):
                if info.is_dir() and not any((info / n).exists() for n in ("METADATA", "PKG-INFO")):
                    continue  # left by an interrupted uninstall
                package = Package(metadata.PathDistribution(info), info)
                known = found.get(package.name)
                # A build leaves an .egg-info in the project, ahead of the real one on the path.
                if known is None or (_is_site(folder) and not _is_site(known.info.parent)):
                    found[package.name] = package
        return {name: found[name] for name in sorted(found) if name and found[name].version}


def local_files(names: Iterable[str]) -> Iterator[Path]:
    """The sources of those of these imported modules that belong to no environment."""
    theirs = _environment_folders()
    for name in names:
        origin = getattr(_spec_of(sys.modules.get(name)), "origin", None) or ""
        if origin.endswith(".py") and os.path.isabs(origin):
            path = Path(origin).resolve()
            if not any(_is_site(each) or each in theirs for each in path.parents):
                yield path


def _environment_folders() -> set[Path]:
    roots = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    roots += [*site.getsitepackages(), site.getusersitepackages()]
    return {Path(root).resolve() for root in (*roots, os.path.join(sys.base_prefix, "DLLs"))}


def _import_paths() -> tuple[list[Path], list[Path]]:
    """All of them, and those that belong to no environment."""
    paths, theirs = [Path(entry).resolve() for entry in sys.path], _environment_folders()
    return paths, [p for p in paths if not _is_site(p) and not any(map(p.is_relative_to, theirs))]


def _spec_of(module: object) -> Any:
    try:
        return object.__getattribute__(module, "__spec__")  # getattr wakes lazy modules
    except AttributeError:
        return None


def _imported_from(folders: Sequence[Path]) -> dict[str, Path]:
    found = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and not name.startswith("__") and (spec := _spec_of(module)):
            places = [*(spec.submodule_search_locations or ()), spec.origin]
            if places[0] and os.path.isabs(places[0]):
                place = Path(places[0])
                if place.parent.resolve() in folders:
                    found[name] = place.parent.resolve() / place.name
    return found
