"""Sending a job's result files on: to a bucket, or to the hub, where the client fetches them."""

from __future__ import annotations

import base64
import contextlib
import glob
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Union

from ..protocol import Delivery, ResultFile
from ..wire import CHUNK, write_atomically

MOST_FILES = 100_000
MOST_BYTES = 100 * 2**30
NOT_BROUGHT_BACK = 125
"""The status of a command that succeeded, if its files were lost on the way."""
_INLINE_BYTES = 8192
"""Up to this much of one delivery travels inside its message, which saves round trips."""

Files = Mapping[str, Union[Path, bytes]]
"""By their paths under the results."""


class TooLarge(Exception):
    pass


def matches(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """The files that the globs name, and those in the folders that they name."""
    found: dict[str, Path] = {}
    for pattern in patterns:
        whole = os.path.join(glob.escape(str(folder)), pattern)
        for match in map(Path, glob.iglob(whole, recursive=True)):
            inside = (Path(at, name) for at, _, names in os.walk(match) for name in names)
            for path in inside if match.is_dir() else [match]:
                if path.is_file() and "__pycache__" not in path.parts:
                    found[path.relative_to(folder).as_posix()] = path
                if len(found) > MOST_FILES:
                    raise TooLarge(f"Over {MOST_FILES:,} files match. Pack them in an archive.")
    return found


def refuse_large(files: Iterable[Path]) -> None:
    size = sum(path.stat().st_size for path in files)
    if size > MOST_BYTES:
        raise TooLarge(
            f"The files weigh {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB. "
            "Have the command write them to a bucket."
        )


def stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def pack(files: Files, send: Callable[[str, Mapping[str, Path]], None]) -> Delivery:
    """``send`` takes the delivery's id and its larger files, by hash, to the hub."""
    entries: list[ResultFile] = []
    large: dict[str, Path] = {}
    room = _INLINE_BYTES
    for name, source in files.items():
        if isinstance(source, Path) and source.stat().st_size > room:
            digest = _sha256(source)
            large[digest] = source
            entries.append({"path": name, "sha256": digest})
        else:
            data = source.read_bytes() if isinstance(source, Path) else source
            room = max(0, room - len(data))
            entries.append({"path": name, "data": base64.b64encode(data).decode()})
    delivery: Delivery = {"files": entries}
    if large:
        delivery["id"] = uuid.uuid4().hex
        send(delivery["id"], large)
    return delivery


class Outbox:
    """A job's deliveries and progress, in its folder on the scheduler's VM."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = (folder / "results").open("ab", 0)

    def add(self, delivery: Delivery) -> None:
        self._file.write(json.dumps(delivery).encode() + b"\n")

    def add_files(self, files: Files) -> None:
        """They must not change any more."""
        self.add(pack(files, self._hold))

    def show(self, progress: Mapping[str, Any]) -> None:
        write_atomically(self._folder / "progress", json.dumps(progress))

    def _hold(self, delivery: str, files: Mapping[str, Path]) -> None:
        held = self._folder / "held" / delivery
        held.mkdir(parents=True)
        for digest, path in files.items():
            try:
                os.link(path.resolve(), held / digest)
            except OSError:  # a link to another disk
                shutil.copyfile(path, held / digest)


def store(url: str, files: Files, replaces: str | None = None) -> None:
    """In order, and each whole or not at all. The folder ``replaces`` is removed first."""
    import fsspec

    filesystem, root = fsspec.url_to_fs(url)
    if replaces:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm(f"{root}/{replaces}", recursive=True)
    is_local = getattr(filesystem, "local_file", False)
    for name, source in files.items():
        target = f"{root}/{name}"
        # A bucket shows an object only once it is complete.
        partial = f"{target}.{uuid.uuid4().hex[:8]}.part" if is_local else target
        if is_local:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        if isinstance(source, Path):
            filesystem.put_file(str(source), partial)
        else:
            filesystem.pipe_file(partial, source)
        if is_local:
            os.replace(partial, target)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(16 * CHUNK), b""):
            digest.update(chunk)
    return digest.hexdigest()
