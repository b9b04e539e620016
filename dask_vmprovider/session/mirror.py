"""Saving a job's result files in a folder on this computer: inside it, and whole or not at all."""

from __future__ import annotations

import base64
import errno
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.wire import CHUNK
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.transport.hub_client import HubClient

_DOWNLOADS = 8
T = TypeVar("T")


class _Unsaved(VMProviderError):
    """A file that has no place here, which is no reason to give up the others."""


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Made now, so that no work is paid for whose results have nowhere to go."""
    try:
        folder = Path(path).expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigurationError(
            f"The folder {os.fspath(path)!r} cannot take the results: {error.strerror}.",
            "Choose another.",
        ) from None
    return folder


class Mirror:
    downloads = _DOWNLOADS

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self.root = root
        self.offset = 0
        self.fetched: list[str] = []
        """The deliveries that the hub may forget."""
        self.saved = 0
        self.unsaved = 0
        self._say = say
        self._rest = b""

    def take(self, hub: HubClient, job: str, data: bytes) -> None:
        """Save what these bytes of the job's deliveries name. If it raises, they are read again."""
        *lines, rest = (self._rest + data).split(b"\n")
        deliveries: list[protocol.Delivery] = [json.loads(line) for line in lines]
        queue = iter(deliveries)

        def work() -> list[bool]:
            return [outcome for each in queue for outcome in self._deliver(hub, job, each)]

        fetched = [each["id"] for each in deliveries if "id" in each]
        helpers = [in_thread(work) for _ in range(min(self.downloads, len(fetched)) - 1)]
        try:
            outcomes = work()
        finally:
            list(queue)  # so that the others stop too
        outcomes += [outcome for helper in helpers for outcome in helper.result()]
        self.saved += sum(outcomes)
        self.unsaved += len(outcomes) - sum(outcomes)
        self.offset, self._rest, self.fetched = self.offset + len(data), rest, fetched

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        target = self._inside(name)
        partial = target.with_name(f".dask-vm-{uuid.uuid4().hex[:12]}.part")
        try:
            with _on_disk(name, _create, partial) as file:
                for chunk in chunks:
                    _on_disk(name, file.write, chunk)
                _on_disk(name, file.flush)
            _on_disk(name, self._put_in_place, name, partial, target)
        except BaseException:
            if os.path.lexists(partial):
                partial.unlink()
            raise

    def _put_in_place(self, name: str, partial: Path, target: Path) -> None:
        os.replace(partial, target)

    def _deliver(self, hub: HubClient, job: str, delivery: protocol.Delivery) -> Iterator[bool]:
        """It stops at a file that cannot be saved, so that a task's status never vouches for it."""
        try:
            if "replaces" in delivery and (old := self._inside(delivery["replaces"])).is_dir():
                _on_disk(old.name, shutil.rmtree, old)
            for file in delivery["files"]:
                if "data" in file:
                    self.write(file["path"], [base64.b64decode(file["data"])])
                else:
                    place = f"{protocol.HELD}{job}/{delivery['id']}/{file['sha256']}"
                    self.write(file["path"], _download(hub, place, file["sha256"]))
                yield True
        except _Unsaved as error:
            self._say(error.cause)
            yield False

    def _inside(self, name: str) -> Path:
        parts = PurePosixPath(name).parts
        is_plain = parts and not (
            name.startswith("/")
            or "\0" in name
            or ".." in parts
            or (os.name == "nt" and set(name) & set(":\\"))
        )
        folders = itertools.accumulate(parts[:-1], Path.joinpath, initial=self.root)
        if not is_plain or any(map(os.path.islink, folders)):
            raise _Unsaved(f"{name!r} is not saved: its path could lead out of {self.root}.")
        return self.root.joinpath(*parts)


class CarefulMirror(Mirror):
    """For files that the user may be editing here too. Newer local work is never overwritten."""

    downloads = 1  # a file's versions must arrive in order

    def __init__(self, root: Path, say: Callable[[str], None], sent: Mapping[str, str]) -> None:
        """``sent`` has the hashes of the files as the VM got them."""
        super().__init__(root, say)
        self._known = {root / name: digest for name, digest in sent.items()}
        self._copies: dict[Path, Path] = {}

    def _put_in_place(self, name: str, partial: Path, target: Path) -> None:
        digest = sha256_of(partial)
        numbers = itertools.chain([""], (f" {n}" for n in itertools.count(2)))
        copies = (target.with_stem(f"{target.stem} (from the VM{n})") for n in numbers)
        place = next(
            each
            for each in itertools.chain([self._copies.get(target, target)], copies)
            if not os.path.lexists(each)
            or (each.is_file() and sha256_of(each) in (digest, self._known.get(each)))
        )
        if place != self._copies.get(target, target):
            self._say(f"{name} has changed here too, so the VM's is saved as {place.name}.")
        if place.exists():
            shutil.copymode(place, partial)
        os.replace(partial, place)
        self._known[place], self._copies[target] = digest, place


def _download(hub: HubClient, place: str, digest: str) -> Iterator[bytes]:
    seen = hashlib.sha256()
    with hub.get(place) as reply:
        while chunk := reply.read(16 * CHUNK):
            seen.update(chunk)
            yield chunk
        if reply.length:
            raise ConnectionError("a file was cut short")
    if seen.hexdigest() != digest:
        raise _Unsaved("A file is not saved: it changed on the VM as it was being sent.")


def _create(path: Path) -> BinaryIO:
    try:
        return path.open("xb")
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")


def _on_disk(name: str, call: Callable[..., T], *arguments: object) -> T:
    """Keeps this computer's errors apart from the connection's, which are waited out."""
    try:
        return call(*arguments)
    except OSError as error:
        cause = f"{name!r} cannot be saved: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise VMProviderError(cause, "Make room on this computer, and run it again.") from None
        raise _Unsaved(cause) from None
