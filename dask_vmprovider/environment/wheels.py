"""Writes wheels whose bytes depend on nothing but their contents."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import LARGEST_TEXT, sha256_of
from dask_vmprovider.environment.client import Package
from dask_vmprovider.errors import PackageError

Contents = Mapping[str, Path | bytes]
_CHUNK = 1 << 20
_INSTALLERS_OWN = re.compile(r"RECORD.*|WHEEL|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json")


@dataclass(frozen=True)
class Wheel:
    """A wheel on this computer, which travels in the bundle."""

    name: str
    version: str
    path: Path
    sources: Mapping[str, Path] = field(default_factory=dict)
    """The files that it was packed from, by their names in it."""

    @cached_property
    def entry(self) -> dict[str, Any]:
        """Its place in the spec."""
        wheels = [{"file": self.path.name, "sha256": sha256_of(self.path)}]
        return {"name": self.name, "version": self.version, "wheels": wheels}

    @property
    def tag(self) -> str:
        return "-".join(self.path.stem.split("-")[-3:])


def _stem(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version.replace('-', '_')}"


def write(
    folder: Path, name: str, version: str, tags: Sequence[str], files: Contents, info: Contents
) -> Wheel:
    """Write a wheel of ``files``, with ``info`` in its .dist-info."""
    stem = _stem(name, version)
    tag = "-".join(".".join(sorted({t.split("-")[i] for t in tags})) for i in range(3))
    header = "Wheel-Version: 1.0\nGenerator: dask-vmprovider\n"
    header += f"Root-Is-Purelib: {str(tag.endswith('-any')).lower()}\n"
    header += "".join(f"Tag: {each}\n" for each in tags)
    info = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode(),
        **info,
        "WHEEL": header.encode(),
    }
    members = {**files, **{f"{stem}.dist-info/{key}": value for key, value in info.items()}}
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    # The last wheel of this name may be on its way to a VM, so it is replaced in one step.
    handle, partial = tempfile.mkstemp(dir=folder)
    try:
        with os.fdopen(handle, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            for member in sorted(members):
                rows.writerow(_add(archive, member, members[member]))
            rows.writerow([f"{stem}.dist-info/RECORD", "", ""])
            _add(archive, f"{stem}.dist-info/RECORD", record.getvalue().encode())
    except OSError as error:
        os.unlink(partial)
        raise PackageError(
            f"{name} could not be packed for the VMs: {error}.",
            "Mend that, or list it in package_sync_ignore.",
        ) from error
    sources = {member: path for member, path in files.items() if isinstance(path, Path)}
    return Wheel(name, version, Path(partial).replace(folder / f"{stem}-{tag}.whl"), sources)


def _add(archive: zipfile.ZipFile, name: str, source: Path | bytes) -> tuple[str, str, int]:
    member = zipfile.ZipInfo(name)
    member.create_system = 3
    runnable = ".data/scripts/" in name
    if isinstance(source, Path):
        status = source.stat()
        member.file_size = status.st_size
        runnable = runnable or bool(status.st_mode & 0o100)
    member.external_attr = (0o100755 if runnable else 0o100644) << 16
    digest = hashlib.sha256()
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as reader:
        chunk = reader.read(_CHUNK)
        # Deflating weights or archives is slow and gains nothing.
        dense = len(chunk) == _CHUNK and len(zlib.compress(chunk, 1)) > 0.9 * _CHUNK
        member.compress_type = zipfile.ZIP_STORED if dense else zipfile.ZIP_DEFLATED
        with archive.open(member, "w") as writer:
            while chunk:
                digest.update(chunk)
                writer.write(chunk)
                chunk = reader.read(_CHUNK)
    encoded = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return name, f"sha256={encoded}", member.file_size


def metadata_of(package: Package) -> dict[str, Path | bytes]:
    """A package's .dist-info, less what its installer added."""
    if package.info.suffix == ".egg-info":
        text = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
        text += "".join(f"Requires-Dist: {each}\n" for each in package.requirements)
        points = package.read("entry_points.txt")
        return {"METADATA": text.encode(), "entry_points.txt": points.encode()}
    return {
        path.relative_to(package.info).as_posix(): path
        for path in package.info.rglob("*")
        if path.is_file() and not _INSTALLERS_OWN.fullmatch(path.name)
    }


def recorded(package: Package) -> list[str]:
    """The files that were installed, relative to the folder that holds its metadata."""
    return [row[0] for row in csv.reader(package.read("RECORD").splitlines()) if row]


def _portable(program: Path) -> Path | bytes:
    """A script without the path of this computer's Python. A large program is no script."""
    if program.stat().st_size > LARGEST_TEXT:
        return program
    return re.sub(rb"\A#!.*python.*", b"#!python", program.read_bytes())


def repack(package: Package, prefix: Path, folder: Path) -> Wheel:
    """Make a wheel of an installed package's files: what the client runs, with no build."""
    site = package.info.parent
    data = f"{_stem(package.name, package.version)}.data"
    points = package.dist.entry_points
    launchers = {each.name for each in points if each.group in ("console_scripts", "gui_scripts")}
    files: dict[str, Path | bytes] = {}
    for name in recorded(package):
        path = Path(os.path.normpath(site / name))
        if "__pycache__" in path.parts or path.is_relative_to(package.info) or not path.is_file():
            continue
        if path.parent in (prefix / "bin", prefix / "Scripts"):
            if path.name.removesuffix(".exe") not in launchers:
                files[f"{data}/scripts/{path.name}"] = _portable(path)
        elif path.is_relative_to(site):
            files[path.relative_to(site).as_posix()] = path
        elif path.is_relative_to(prefix):
            files[f"{data}/data/{path.relative_to(prefix).as_posix()}"] = path
    return write(folder, package.name, package.version, package.tags, files, metadata_of(package))
