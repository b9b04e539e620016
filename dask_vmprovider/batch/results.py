"""A batch's results as they lie in a folder or a bucket, and the tasks that are still to run."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_vmprovider.agent import protocol
from dask_vmprovider.batch.inputs import Input
from dask_vmprovider.errors import ConfigurationError, VMProviderError

FORMAT = 1
MOST_BYTES = 256 << 20
"""Of all the inputs together."""
_AT_ONCE = 1000


def name_of(value: Input) -> str:
    """The task's folder. It depends on the input alone, and is valid on every file system."""
    text = value if isinstance(value, str) else " ".join(value[key] for key in sorted(value))
    words = re.sub(r"[^a-z0-9]+", "-", text[-200:].lower())[-40:].strip("-")
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
    return f"{words}-{digest}".lstrip("-")


class Results:
    def __init__(self, place: str) -> None:
        self.place = place

    def read(self, name: str) -> bytes | None:
        with self._reading() as (filesystem, root), contextlib.suppress(FileNotFoundError):
            filesystem.invalidate_cache()
            return bytes(filesystem.cat_file(f"{root}/{name}"))
        return None

    def summary(self) -> protocol.BatchProgress | None:
        if (data := self.read(protocol.BATCH_SUMMARY)) is None:
            return None
        try:
            summary: protocol.BatchProgress = json.loads(data)
            is_newer = summary["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise ConfigurationError(
                f"{self.place} has a {protocol.BATCH_SUMMARY} that no batch wrote.",
                "Choose another place for the results, or remove that file.",
            ) from None
        if is_newer:
            cause = f"A later version wrote the results in {self.place}."
            raise ConfigurationError(cause, "Upgrade dask_vmprovider.")
        return summary

    def tasks(self) -> set[str]:
        with self._reading() as (filesystem, root), contextlib.suppress(FileNotFoundError):
            filesystem.invalidate_cache()
            return {path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(root, False)}
        return set()

    def successes(self, names: Collection[str], generation: int) -> set[str]:
        if not names:
            return set()
        with self._reading() as (filesystem, root):
            paths = [f"{root}/{name}/{protocol.TASK_STATUS}" for name in names]
            # Unlike cat(), this takes no path for a glob. A bucket is read concurrently.
            nowhere = [None] * len(paths)
            found = filesystem.cat_ranges(paths, nowhere, nowhere, on_error="return")
            statuses = zip(names, found, strict=True)
            return {name for name, data in statuses if _is_success(data, generation)}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            if "://" in self.place:
                yield fsspec.url_to_fs(self.place)
            else:
                yield fsspec.filesystem("file"), Path(self.place).as_posix()
        except Exception as error:  # each file system has errors of its own
            raise VMProviderError(
                f"The results at {self.place} cannot be read: {error!r}.",
                "Check your access to them, and that s3fs or gcsfs is installed for a bucket.",
            ) from error


def _is_success(data: bytes | Exception, generation: int) -> bool:
    if isinstance(data, FileNotFoundError | NotADirectoryError):
        return False
    if isinstance(data, Exception):
        raise data
    try:
        status = json.loads(data)
        return status["error"] is None and status["generation"] >= generation
    except (ValueError, KeyError, TypeError):  # cut short by a loss of power
        return False


@dataclass
class Work:
    total: int = 0
    skipped: int = 0
    repeats: int = 0


def write_tasks(values: Iterable[Input], results: Results, generation: int, path: Path) -> Work:
    """Write those that have not succeeded to ``path``, as ``BatchSettings.inputs`` describes."""
    work, earlier, seen = Work(), results.tasks(), set[int]()
    size, remaining = 0, iter(values)
    with path.open("w", encoding="utf-8") as file:
        while chunk := list(itertools.islice(remaining, _AT_ONCE)):
            fresh = {}
            for value in chunk:
                name = name_of(value)
                if (digest := int(name[-16:], 16)) not in seen:
                    seen.add(digest)
                    fresh[name] = value
            done = results.successes(fresh.keys() & earlier, generation)
            work.total += len(fresh)
            work.repeats += len(chunk) - len(fresh)
            work.skipped += len(done)
            for name, value in fresh.items():
                size += len(str(value))
                if name not in done:
                    file.write(json.dumps([name, value, name in earlier]) + "\n")
            if size > MOST_BYTES:
                raise ConfigurationError(
                    f"The inputs weigh over {MOST_BYTES >> 20} MiB together.",
                    "Put large data in a bucket, and give its names.",
                )
    return work
