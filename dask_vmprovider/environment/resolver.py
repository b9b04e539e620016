"""Asks uv, on the client, which files a platform needs."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.agent.install import download, throttling
from dask_vmprovider.agent.install.indexes import uv_toml
from dask_vmprovider.agent.steps import Failure
from dask_vmprovider.environment import wheels
from dask_vmprovider.environment.client import Client, file_path
from dask_vmprovider.environment.indexes import Indexes, is_remote
from dask_vmprovider.environment.programs import last_lines, run
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError
from dask_vmprovider.options.package_lists import is_project

Locked = dict[str, Any]
"""A package's table in a pylock.toml."""

OLDEST_UV = "0.9"
_KEPT_VARIABLES = re.compile(r"UV_(CACHE_DIR|NO_CACHE|OFFLINE|HTTP_\w+|NATIVE_TLS|SYSTEM_CERTS)")
_UVS_INDEX = "https://pypi.org/simple"
_UNREADABLE = (
    r"(?i)failed to (decode|read|parse)|couldn't parse|error parsing|unexpected|unsupported"
)
_NAME = r"([A-Za-z0-9][\w.-]*)(?:\[[^\]]*\])?(?:\{[^}]*\})?"
_UNAVAILABLE = re.compile(
    rf"{_NAME} was not found in the|there (?:is no version|are no versions) of {_NAME}"
    rf"|{_NAME}==\S+ has no (?:usable )?wheels|only {_NAME}[<>=]\S* is available"
)


class Unresolvable(PackageError):
    """uv found no solution."""

    def __init__(self, target: Target, said: str, files: Sequence[str] = ()) -> None:
        of_files = f" of {' and '.join(files)}" if files else ""
        or_ignore = "" if files else ", or list it in package_sync_ignore"
        super().__init__(
            f"The packages{of_files} cannot be resolved for {target}.",
            f"Change the one that uv names below{or_ignore}.",
            log=last_lines(said),
        )
        self.said = " ".join(said.split())
        match = _UNAVAILABLE.search(self.said)
        self.package = canonicalize_name(match[match.lastindex or 0]) if match else None
        """The package that no index has for the platform, if that is the trouble."""


class Resolver:
    def __init__(self, indexes: Indexes, folder: Path) -> None:
        self.indexes = indexes
        self.folder = folder

    @property
    def has_folders(self) -> bool:
        return not all(map(is_remote, self.indexes.urls))

    @property
    def only_folders(self) -> bool:
        return not is_remote(self.indexes.default or "")

    def listing(self, lines: Iterable[str], files: Sequence[str]) -> str:
        """The requirements and the indexes that uv finds in these, and in what they include.

        Nothing is resolved. What uv cannot read is left out, and ``lock`` says why.
        """
        with self._scratch(folders=True) as scratch:
            own, empty, script, found = (scratch / n for n in ("a.txt", "b.txt", "c.py", "d.txt"))
            own.write_text("\n".join(lines), encoding="utf-8")
            for path in (empty, script, found):
                path.touch()
            inputs = [str(own), *(file for file in files if not is_project(file))]
            add = ["add", "--frozen", "--raw", "--script", str(script)]
            self._uv(scratch, [*add, *(f"--requirements={each}" for each in inputs)])
            block = re.sub(r"(?m)^# ?(///.*)?", "", script.read_text(encoding="utf-8"))
            # With no settings, since an index of theirs would hide the file's.
            (scratch / "uv.toml").write_text("")
            emit = ["compile", str(empty), "--offline", "--emit-index-url", "--emit-find-links"]
            emit += ["--no-header", "-o", str(found), *(f"--overrides={each}" for each in inputs)]
            self._pip(scratch, emit)
            named = found.read_text(encoding="utf-8").splitlines()
        indexes = [line for line in named if line != f"--index-url {_UVS_INDEX}"]
        return "\n".join([*indexes, *tomllib.loads(block).get("dependencies", [])])

    def lock(
        self,
        target: Target,
        requirements: Iterable[str],
        *,
        files: Sequence[str] = (),
        overrides: Iterable[str] = (),
        excludes: Iterable[str] = (),
        prefer: Mapping[str, str] | None = None,
        dependencies: bool = True,
        folders: bool = False,
    ) -> list[Locked]:
        """Resolve. What is found in this computer's ``folders`` would have to be uploaded."""
        with self._scratch(folders) as scratch:
            lock = scratch / "pylock.toml"
            if prefer:  # uv keeps the versions in an existing lock where it can
                table = "[[packages]]\nname = {}\nversion = {}\n"
                tables = [table.format(json.dumps(n), json.dumps(v)) for n, v in prefer.items()]
                lock.write_text('lock-version = "1.0"\ncreated-by = "uv"\n' + "".join(tables))
            arguments = ["compile", *files, *target.uv_arguments, "--no-sources", "-o", str(lock)]
            arguments += [] if dependencies else ["--no-deps"]
            inputs = {"": requirements, "--overrides": overrides, "--excludes": excludes}
            for flag, lines in inputs.items():
                path = scratch / f"{flag.strip('-') or 'requirements'}.txt"
                if path.write_text("\n".join(lines), encoding="utf-8") or not flag:
                    arguments += filter(None, [flag, str(path)])
            if said := self._pip(scratch, arguments):
                if "No solution found" in said:
                    raise Unresolvable(target, said, files)
                if files and re.search(_UNREADABLE, said):
                    raise PackageError(
                        f"{' or '.join(files)} cannot be read as requirements.",
                        "Mend the line that uv names below, and save the file as UTF-8.",
                        log=last_lines(said),
                    )
                raise _failed(f"Resolving the packages for {target}", said)
            text = lock.read_text(encoding="utf-8")
            packages: list[Locked] = tomllib.loads(text).get("packages", [])
            for package in packages:
                places = [package.get(key) for key in ("sdist", "archive", "directory")]
                for place in filter(None, [*package.get("wheels", []), *places]):
                    if "path" in place:
                        place["url"] = (scratch / place.pop("path")).resolve().as_uri()
            return packages

    def build(self, name: str, url: str) -> wheels.Wheel:
        """Build a project, a repository or a source archive with its own backend."""
        with self._scratch(folders=True) as scratch:
            site, wanted = scratch / "site-packages", scratch / "requirements.txt"
            wanted.write_text(f"{name} @ {url}", encoding="utf-8")
            arguments = ["install", "--no-deps", "--target", str(site), "-r", str(wanted)]
            if said := self._pip(scratch, [*arguments, "--reinstall-package", name]):
                raise _failed(f"Building {name}", said)
            return wheels.repack(Client(site, [site]).packages[name], site, self.folder)

    def uv_for(self, target: Target, files: dict[str, Path]) -> dict[str, str]:
        """Where a VM gets uv: the client's version if the index has it."""
        if target.architecture is None:
            return {"path": find_uv_bin()}
        for folders in (False, True):
            for wanted in (f"uv=={metadata.version('uv')}", f"uv>={OLDEST_UV}"):
                try:
                    [found] = self.lock(target, ["--only-binary :all:", wanted], folders=folders)
                except Unresolvable:
                    continue
                return self._hashed(found["wheels"][0], files)
        raise PackageError(
            f"The VMs install with uv, and your indexes have no uv>={OLDEST_UV} for {target}.",
            "Add its wheel to one of them, or add PyPI as an extra index.",
        )

    def _hashed(self, wheel: Mapping[str, Any], files: dict[str, Path]) -> dict[str, str]:
        url, digest = wheel["url"], wheel.get("hashes", {}).get("sha256")
        if not is_remote(url):
            path = files[file_path(url).name] = file_path(url)
            return {"file": path.name, "sha256": sha256_of(path)}
        if not digest:  # a plain folder listing gives none
            with self._scratch(folders=False) as scratch:
                settings = self.indexes.settings(local=False)
                try:
                    digest = throttling.retrying(
                        lambda: download.fetch(
                            url, scratch / "uv", settings, self.indexes.certificate
                        ),
                        logging.getLogger(__name__).debug,
                        patience=10,  # the user is waiting, and no VM yet
                    )
                except Failure as failure:
                    raise PackageError(failure.cause, "Check the index.") from failure
        return {"url": url, "sha256": digest}

    @contextmanager
    def _scratch(self, folders: bool) -> Iterator[Path]:
        """A private folder with uv's settings, which keeps credentials off the command line."""
        with tempfile.TemporaryDirectory(prefix="dask-vm-") as name:
            settings = self.indexes.settings(local=folders or self.only_folders)
            Path(name, "uv.toml").write_text(uv_toml(settings), encoding="utf-8")
            yield Path(name).resolve()

    def _pip(self, scratch: Path, arguments: Sequence[str]) -> str:
        return self._uv(scratch, ["pip", *arguments])

    def _uv(self, scratch: Path, arguments: Sequence[str]) -> str:
        """Run uv, and return its complaint if it has one."""
        env = {k: v for k, v in os.environ.items() if k[:3] != "UV_" or _KEPT_VARIABLES.match(k)}
        env |= {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        if self.indexes.certificate and os.path.isfile(self.indexes.certificate):
            env["SSL_CERT_FILE"] = self.indexes.certificate
        command = [find_uv_bin(), *arguments, "--python", sys.executable]
        reply = run([*command, "--config-file", str(scratch / "uv.toml")], env=env)
        return (reply.stderr or f"status {reply.returncode}") if reply.returncode else ""


def _failed(doing: str, said: str) -> PackageError:
    if re.search(r"Failed to fetch|error sending request|Network connectivity", said):
        remedy = "Check this computer's connection to the index below, and its credentials."
    else:
        remedy = "Mend the package that uv names below, or list it in package_sync_ignore."
    return PackageError(f"{doing} failed.", remedy, log=last_lines(said))
