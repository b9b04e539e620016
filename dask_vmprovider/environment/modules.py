"""The user's modules that belong to no package that the VMs get, and what they import."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from dask_vmprovider.environment import sources
from dask_vmprovider.environment.client import OUR_MODULE, OURS, Client
from dask_vmprovider.options.environment import EnvironmentOptions

_TOTAL_DATA_LIMIT = 100_000_000
"""A package with more data than this holds a data set."""


class Modules:
    """Those in use, all that they import, and unless ``only_imported`` all beside the script.

    A folder with no ``__init__.py``, the script itself and a name like ``credentials.py`` count
    only if something imports them. ``others`` are more Python files that the VMs get.
    """

    def __init__(
        self,
        client: Client,
        unwanted: Callable[[str], bool],
        others: Iterable[Path] = (),
        only_imported: bool = False,
    ) -> None:
        self._client = client
        beside = sources.importable(client.script_folder) if client.script_folder else {}
        self._editables = {
            each.name: sources.editable_roots(each)
            for each in client.packages.values()
            if each.editable
        }
        self._known = {
            name: path
            for places in (
                *self._editables.values(),
                *map(sources.importable, reversed(client.folders)),
                beside,
            )
            for name, path in places.items()
        }
        wanted = {} if only_imported else self._in_use(beside)
        self.roots: dict[str, Path] = {}
        """Each module's file or folder, by name."""
        self._imports = {path: _imports(path) for path in others}
        if client.script and (client.sends_script or not only_imported):
            self._imports[client.script] = _imports(client.script)
        queue = [*wanted, *(name for names in self._imports.values() for name in names)]
        # The script of this process stays here, so what it imports is not missed on a VM.
        if client.script and not client.sends_script:
            self._imports.pop(client.script, None)
        places = {**self._known, **wanted}
        while queue:
            top = queue.pop()
            is_library = top == OUR_MODULE and OURS in client.packages
            if top in sys.stdlib_module_names or is_library or unwanted(top):
                continue
            for name in [each for each in places if each.partition(".")[0] == top]:
                root = self.roots[name] = places.pop(name)
                self._imports[root] = _imports(root)
                queue += self._imports[root]

    @property
    def import_library(self) -> bool:
        return any(OUR_MODULE in names for names in self._imports.values())

    def files(self, packages: Collection[str], notes: list[str]) -> dict[str, Path]:
        """What to send beside these packages, by its path under ``site-packages``."""
        installed = self._client.packages.values()
        sites = {each.info.parent for each in installed if not each.editable}
        files: dict[str, Path] = {}
        for name, root in self._loose(packages).items():
            places = [site / each for site in sites for each in (name, f"{name}.py")]
            if any(map(sources.is_regular, places)):
                notes.append(f"{root} is not sent: an installed package has the same name.")
            elif root.suffix in sources.COMPILED:
                notes.append(f"{root} is not sent: install compiled code as a package.")
            else:
                files |= _files_of(name, root, notes)
        return files

    def missing(self, packages: Collection[str]) -> list[str]:
        """A note of what the code imports that is on this computer, and would not be on a VM."""
        theirs = self.roots.keys() - self._loose(packages).keys()
        declared = {self.roots[name] for name in theirs}
        sent = {name.partition(".")[0] for name in self.roots} | sys.stdlib_module_names
        sent |= {path.stem for path in self._imports}
        lacking: dict[str, str] = {}
        for path in sorted(self._imports.keys() - declared):
            for name in sorted(self._imports[path] - sent):
                providers = self._client.providers.get(name, set())
                if (providers or name in self._known) and providers.isdisjoint(packages):
                    lacking.setdefault(min(providers, default=name), path.name)
        if not lacking:
            return []
        named = sources.listed([f"{name} (in {file})" for name, file in lacking.items()])
        return [
            f"Your code imports what the VMs will not have: {named}. If a task needs it, add it to "
            "pip= or package_sync_only=, or take it off package_sync_ignore=."
        ]

    def _in_use(self, beside: dict[str, Path]) -> dict[str, Path]:
        client = self._client
        found = {
            name: path
            for name, path in beside.items()
            if sources.is_regular(path)
            and path != client.script
            and not sources.SECRET.search(path.name)
        }
        for roots in self._editables.values():
            found |= {name: path for name, path in roots.items() if name in client.loaded}
        return found | {n: path for n, path in client.imported.items() if n not in sources.TOOLING}

    def _loose(self, packages: Collection[str]) -> dict[str, Path]:
        taken = {
            name.partition(".")[0]
            for package, roots in self._editables.items()
            if package in packages
            for name in roots
        }
        return {n: self.roots[n] for n in sorted(self.roots) if n.partition(".")[0] not in taken}


def with_imports(
    files: Mapping[str, Path], client: Client, options: EnvironmentOptions, notes: list[str]
) -> dict[str, Path]:
    """These files for the working folder, and the local modules that they and a script import."""
    code = [path for path in files.values() if path.suffix == ".py"]
    if not (code or client.sends_script):
        return dict(files)
    modules = Modules(client, options.ignores, code, only_imported=True)
    needed = modules.files(client.packages if options.syncs_packages else (), notes)
    named = {name.partition("/")[0] for name in files if name.endswith(".py")}
    if not options.docker_image:
        return {**needed, **files}
    # The image may have its own build of them, which a copy would hide.
    if unsent := sorted({name.partition("/")[0] for name in needed} - named):
        notes.append(
            f"Your code imports {sources.listed(unsent)}. Unless the container image has that "
            "too, name it in files= or with --file."
        )
    return dict(files)


def _files_of(name: str, root: Path, notes: list[str]) -> dict[str, Path]:
    """A package keeps its data files. Any folder of data can be imported, and is no package."""
    files = {sources.member(name, root, path): path for path in sources.walk(root)}
    data = {path for path in files.values() if path.suffix != ".py"}
    withheld = data
    if data and sources.is_regular(root):
        withheld = sources.withheld(root, data) | {p for p in data if p.suffix in sources.COMPILED}
        if sum(path.stat().st_size for path in data - withheld) > _TOTAL_DATA_LIMIT:
            withheld = data
    if names := sorted(member for member, path in files.items() if path in withheld):
        notes.append(
            f"Left out of {name}, as large, compiled, secret, ignored by git or in no package: "
            f"{sources.listed(names)}. Name what tasks need in files=."
        )
    return {member: path for member, path in files.items() if path not in withheld}


def _imports(root: Path) -> set[str]:
    names = set()
    for path in sources.walk(root):
        if path.suffix == ".py" or path == root:
            with (
                contextlib.suppress(OSError),
                path.open(encoding="utf-8-sig", errors="replace") as file,
            ):
                text = file.read(sources.DATA_LIMIT)  # what is past that imports nothing
                names |= set(re.findall(r"(?m)^[ \t]*from +(\w+)[\w.]* +import\b", text))
                for line in re.findall(r"(?m)^[ \t]*import +([^#\n]+)", text):
                    names |= set(re.findall(r"(?:^|,|; *import ) *(\w+)", line))
    return names
