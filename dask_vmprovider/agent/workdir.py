"""The user's files in the working folder of a VM's Dask, or of a script."""

from __future__ import annotations

import contextlib
import errno
import glob
import json
import os
import shutil
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, Iterator, Mapping

from .protocol import WorkingFile
from .steps import Failure
from .trouble import MORE_DISK
from .wire import write_atomically


class WorkingFolder:
    """``fetch`` gives the blob for a file's name and hash. What tasks write here is left alone."""

    def __init__(self, path: Path, fetch: Callable[[str, str], Path]) -> None:
        self.path = path
        self._fetch = fetch
        self._record = path.with_suffix(".json")
        self.files: Mapping[str, WorkingFile] = {}
        with contextlib.suppress(OSError, ValueError):
            self.files = json.loads(self._record.read_text(encoding="utf-8"))

    def forget_edited(self) -> None:
        """Have the next update restore the files that were changed or removed here."""

        def is_intact(path: Path) -> bool:
            return path.is_file() and path.stat().st_mtime_ns <= self._record.stat().st_mtime_ns

        self.files = {
            name: each for name, each in self.files.items() if is_intact(self.path / name)
        }

    def update(self, files: Mapping[str, WorkingFile]) -> list[str]:
        """Return the names of the files that were added, changed or removed."""
        if files == self.files:
            return []
        gone = [name for name in self.files if name not in files]
        fresh = [name for name in files if _content(files[name]) != _content(self.files.get(name))]
        try:
            remove(self.path, gone)
            for name in fresh:
                with self._fetch(name, files[name]["sha256"]).open("rb") as blob, replacing(
                    self.path / name, files[name]["executable"]
                ) as copy:
                    shutil.copyfileobj(blob, copy)
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._record, json.dumps(files))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Failure("disk", "There is no room for `files`.", MORE_DISK) from error
            cause = f"`files` cannot be put into the working folder: {error}."
            raise Failure("install", cause, "Rename the file, or what is in its way.") from error
        self.files = files
        return gone + fresh


def _content(file: WorkingFile | None) -> tuple[str, bool] | None:
    return (file["sha256"], file["executable"]) if file else None


@contextlib.contextmanager
def replacing(path: Path, executable: bool) -> Iterator[BinaryIO]:
    """Never in place: a task may be reading the file, and uv links it to its cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / ".dask-vm-partial"
    with partial.open("wb") as file:
        yield file
    partial.chmod(0o755 if executable else 0o644)
    partial.replace(path)
    _remove_bytecode(path)


def remove(root: Path, names: Iterable[str]) -> None:
    """With the folders that this empties, which could still be imported."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            (root / name).unlink()
        _remove_bytecode(root / name)
        with contextlib.suppress(OSError):
            for folder in list(Path(name).parents)[:-1]:
                if os.listdir(root / folder) == ["__pycache__"]:
                    shutil.rmtree(root / folder / "__pycache__")
                (root / folder).rmdir()


def _remove_bytecode(source: Path) -> None:
    """Python would take it for current after an edit of the same size in the same second."""
    if source.suffix == ".py":
        for path in source.parent.glob(f"__pycache__/{glob.escape(source.stem)}.*.pyc"):
            path.unlink(missing_ok=True)
