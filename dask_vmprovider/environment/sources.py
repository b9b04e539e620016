"""Packs code that is imported from where it is written: editable installs and loose modules."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from dask.utils import format_bytes

from dask_vmprovider.environment import wheels
from dask_vmprovider.environment.client import Client, Package, file_path
from dask_vmprovider.environment.programs import run
from dask_vmprovider.errors import PackageError

MODULES = "dask-vm-modules"
"""The name of the wheel that holds the modules beside the script."""
DATA_LIMIT = 10_000_000
"""A larger file inside an editable package is taken for a data set."""
_MODEST_SOURCE = 100_000_000
"""Up to this many bytes of Python are packed, and then judged by their packed size."""

_COMPILED = (".so", ".pyd", ".dylib", ".dll")
_TOOLING = {"setup", "conftest", "noxfile", "sitecustomize", "usercustomize"}
_NOT_PRODUCT = {"test", "tests", "doc", "docs", "examples", "benchmarks", "scripts", "build"}
_SECRET = re.compile(
    r"(?i)secret|credential|passw(or)?d|api_?keys?|service.?account|^tokens?\.|^id_(rsa|ed|ec)"
    r"|^local_settings|\.(pem|key|p12|pfx|env|tfvars|tfstate)$"
)


def _walk(root: Path) -> Iterator[Path]:
    """The files under a folder, less hidden ones, caches and environments."""
    if root.is_file():
        yield root
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if n[0] != "." and n not in _CACHES)
        paths = (Path(folder, name) for name in names if name[0] != ".")
        yield from (path for path in paths if path.is_file())


_CACHES = ("__pycache__", "node_modules", "site-packages")


def _importable(folder: Path) -> dict[str, Path]:
    """The modules in a folder, and the folders that could be packages."""
    found = {}
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=lambda each: _is_regular(each)):
            name = path.name.removesuffix(".py")
            if (
                name.isidentifier()
                and name[:2] != "__"
                and os.path.isdir(path) == (name == path.name)
            ):
                found[name] = path
    return {name: path for name, path in found.items() if name not in _TOOLING}


def _is_regular(path: Path) -> bool:
    return os.path.isfile(path if path.suffix == ".py" else path / "__init__.py")


def _member(name: str, root: Path, path: Path) -> str:
    base = name.replace(".", "/")
    if path == root:
        return base + "".join(path.suffixes)
    return f"{base}/{path.relative_to(root).as_posix()}"


def editable_roots(package: Package) -> dict[str, Path]:
    """An editable install's modules by name. Empty if only its build backend can tell."""
    site, project = package.info.parent, file_path(package.origin["url"]).resolve()
    folders = [site] if package.info.suffix == ".egg-info" else []
    roots: dict[str, Path] = {}
    for name in wheels.recorded(package):
        if not (site / name).is_file():
            continue
        if re.fullmatch(r"__editable__.*_finder\.py", name):
            text = (site / name).read_text(encoding="utf-8")
            mapping = re.search(r"(?m)^MAPPING\b[^=]*= *(\{.*\})$", text)
            for module, place in ast.literal_eval(mapping[1] if mapping else "{}").items():
                roots[module] = Path(place if os.path.isdir(place) else f"{place}.py")
        elif name.endswith(".pth"):
            for line in (site / name).read_text(encoding="utf-8").splitlines():
                if line.startswith("import ") and "__editable__" not in line:
                    return {}
                if line.strip() and not line.startswith(("import ", "#")):
                    folders.append((site / line.strip()).resolve())
    declared = {package.name.replace("-", "_"), *package.read("top_level.txt").split()}
    for folder in folders:
        for name, path in _importable(folder).items():
            a_product = path.is_dir() and _is_regular(path) and name not in _NOT_PRODUCT
            if folder != project or a_product or name in declared or name.lower() in declared:
                roots[name] = path
    return roots


def pack_editable(
    package: Package, roots: Mapping[str, Path], folder: Path, notes: list[str], limit: int
) -> wheels.Wheel:
    """A wheel of the code as it is now, with the package's own data files."""
    files = {
        _member(name, root, path): path for name, root in roots.items() for path in _walk(root)
    }
    data = [path for path in files.values() if path.suffix not in (".py", *_COMPILED)]
    withheld = _ignored_by_git(file_path(package.origin["url"]), data)
    withheld |= {p for p in data if _SECRET.search(p.name) or p.stat().st_size > DATA_LIMIT}
    if names := sorted(member for member, path in files.items() if path in withheld):
        notes.append(
            f"Left out of {package.name}, as large, secret or ignored by git: {listed(names)}."
        )
    files = {member: path for member, path in files.items() if path not in withheld}
    _refuse_huge(files, limit)
    tags = package.tags
    if package.pure and any(member.endswith(_COMPILED) for member in files):
        tags = ["py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())]
    info = wheels.metadata_of(package)
    return wheels.write(folder, package.name, package.version, tags, files, info)


def _ignored_by_git(project: Path, paths: list[Path]) -> set[Path]:
    git = shutil.which("git")
    if not git or not paths or not project.is_dir():
        return set()
    command = [git, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    names = run(command, cwd=project, seconds=30).stdout.split("\0")
    # "./" means that the whole project is ignored by a repository around it.
    ignored = {project.resolve() / name for name in names if name not in ("", "./")}
    return {path for path in paths if ignored.intersection((path, *path.parents))}


def loose_modules(client: Client) -> dict[str, Path]:
    """The modules beside the script, and those imported from other folders on the path.

    A folder with no ``__init__.py``, the script itself and a name like ``credentials.py`` count
    only if something imports them.
    """
    beside = _importable(client.script_folder) if client.script_folder else {}
    found = {
        name: path
        for name, path in beside.items()
        if _is_regular(path) and path != client.script and not _SECRET.search(path.name)
    }
    found |= {name: path for name, path in client.imported.items() if name not in _TOOLING}
    queue = [*found.values(), *filter(None, [client.script])]
    while queue and (rest := beside.keys() - found.keys()):
        for name in rest & _imports(queue.pop()):
            found[name] = beside[name]
            queue.append(beside[name])
    return {name: found[name] for name in sorted(found) if name not in sys.stdlib_module_names}


def _imports(root: Path) -> set[str]:
    names = set()
    for path in _walk(root):
        if path.suffix == ".py":
            with (
                contextlib.suppress(OSError),
                path.open(encoding="utf-8", errors="replace") as file,
            ):
                text = file.read(DATA_LIMIT)  # what is past that is data, and imports nothing
                names |= set(re.findall(r"(?m)^[ \t]*from +(\w+)[\w.]* +import\b", text))
                for line in re.findall(r"(?m)^[ \t]*import +([^#\n]+)", text):
                    names |= set(re.findall(r"(?:^|,) *(\w+)", line))
    return names


def pack_modules(
    client: Client, unwanted: Callable[[str], bool], folder: Path, notes: list[str], limit: int
) -> wheels.Wheel | None:
    """A wheel of the loose modules' Python files, and of nothing else."""
    editable = [each for each in client.packages.values() if each.editable]
    taken = {name.partition(".")[0] for each in editable for name in editable_roots(each)}
    sites = {each.info.parent for each in client.packages.values() if not each.editable}
    files: dict[str, Path] = {}
    for name, root in loose_modules(client).items():
        if name in taken or unwanted(name):
            continue
        if any(_is_regular(site / name) or _is_regular(site / f"{name}.py") for site in sites):
            notes.append(f"{root} is not sent: an installed package has the same name.")
        elif root.suffix in _COMPILED:
            notes.append(f"{root} is not sent: install compiled code as a package.")
        else:
            files |= {_member(name, root, p): p for p in _walk(root) if p.suffix == ".py"}
    _refuse_huge(files, limit)
    return wheels.write(folder, MODULES, "0", ["py3-none-any"], files, {}) if files else None


def _refuse_huge(files: Mapping[str, Path], limit: int) -> None:
    """By their sizes alone: packing would read them all, and every VM would compile them."""
    sizes = {path: path.stat().st_size for path in files.values() if path.suffix == ".py"}
    if sum(sizes.values()) > max(limit, _MODEST_SOURCE):
        largest = max(sizes, key=sizes.__getitem__)
        raise PackageError(
            f"The Python files for the VMs weigh {format_bytes(sum(sizes.values()))}, and "
            f"max_bundle_size is {format_bytes(limit)}. The largest is {largest} "
            f"({format_bytes(sizes[largest])}).",
            "Name its module in package_sync_ignore, move it away, or raise the limit.",
        )


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
