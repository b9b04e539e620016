"""Packs code that is imported from where it is written: editable installs and loose modules."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shutil
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from dask.utils import format_bytes

from dask_vmprovider.environment import wheels
from dask_vmprovider.environment.client import Package, file_path
from dask_vmprovider.environment.programs import run
from dask_vmprovider.errors import PackageError

MODULES = "dask-vm-modules"
"""The name of the wheel that holds the modules beside the script."""
DATA_LIMIT = 10_000_000
"""A larger file inside an editable package is taken for a data set."""
_MODEST_SOURCE = 100_000_000
"""Up to this many bytes of Python are packed, and then judged by their packed size."""

COMPILED = (".so", ".pyd", ".dylib", ".dll")
TOOLING = {"setup", "conftest", "noxfile", "sitecustomize", "usercustomize"}
_VENDORED = ("node_modules", "site-packages")
_NOT_PRODUCT = {"test", "tests", "doc", "docs", "examples", "benchmarks", "scripts", "build"}
SECRET = re.compile(
    r"(?i)secret|credential|passw(or)?d|api_?keys?|service.?account|^tokens?\.|^id_(rsa|ed|ec)"
    r"|^local_settings|\.(pem|key|p12|pfx|env|tfvars|tfstate)$"
)


def walk(root: Path, everything: bool = False) -> Iterator[Path]:
    """The files under a folder, less environments, caches and by default what is hidden."""

    def counts(name: str) -> bool:
        return name != "__pycache__" and (everything or (name[0] != "." and name not in _VENDORED))

    if root.is_file():
        yield root
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(counts, folders))
        paths = (Path(folder, name) for name in sorted(filter(counts, names)))
        yield from (path for path in paths if path.is_file())


def importable(folder: Path) -> dict[str, Path]:
    """The modules in a folder, and the folders that could be packages."""
    found = {}
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=is_regular):
            name = path.name.removesuffix(".py")
            if (
                name.isidentifier()
                and name[:2] != "__"
                and os.path.isdir(path) == (name == path.name)
            ):
                found[name] = path
    return {name: path for name, path in found.items() if name not in TOOLING}


def is_regular(path: Path) -> bool:
    return os.path.isfile(path if path.suffix == ".py" else path / "__init__.py")


def member(name: str, root: Path, path: Path) -> str:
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
        for name, path in importable(folder).items():
            a_product = path.is_dir() and is_regular(path) and name not in _NOT_PRODUCT
            if folder != project or a_product or name in declared or name.lower() in declared:
                roots[name] = path
    return roots


def pack_editable(
    package: Package, roots: Mapping[str, Path], folder: Path, notes: list[str], limit: int
) -> wheels.Wheel:
    """A wheel of the code as it is now, with the package's own data files."""
    files = members(roots)
    data = [path for path in files.values() if path.suffix not in (".py", *COMPILED)]
    left_out = withheld(file_path(package.origin["url"]), data)
    if names := sorted(name for name, path in files.items() if path in left_out):
        notes.append(
            f"Left out of {package.name}, as large, secret or ignored by git: {listed(names)}."
        )
    files = {name: path for name, path in files.items() if path not in left_out}
    _refuse_huge(files, limit)
    tags = package.tags
    if package.pure and any(name.endswith(COMPILED) for name in files):
        tags = ["py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())]
    info = wheels.metadata_of(package)
    return wheels.write(folder, package.name, package.version, tags, files, info)


def members(roots: Mapping[str, Path]) -> dict[str, Path]:
    return {member(name, root, path): path for name, root in roots.items() for path in walk(root)}


def withheld(project: Path, data: Collection[Path]) -> set[Path]:
    """The data files that go only if the user names them."""
    risky = {p for p in data if SECRET.search(p.name) or p.stat().st_size > DATA_LIMIT}
    return risky | _ignored_by_git(project, data)


def _ignored_by_git(project: Path, paths: Collection[Path]) -> set[Path]:
    git = shutil.which("git")
    if not git or not paths or not project.is_dir():
        return set()
    command = [git, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    names = run(command, cwd=project, seconds=30).stdout.split("\0")
    # "./" means that the whole project is ignored by a repository around it.
    ignored = {project.resolve() / name for name in names if name not in ("", "./")}
    return {path for path in paths if ignored.intersection((path, *path.parents))}


def pack_modules(files: Mapping[str, Path], folder: Path, limit: int) -> wheels.Wheel:
    _refuse_huge(files, limit)
    return wheels.write(folder, MODULES, "0", ["py3-none-any"], files, {})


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
