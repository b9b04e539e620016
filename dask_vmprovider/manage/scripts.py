"""A script's output: from its cluster while that lasts, and then from storage."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO, cast

from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterNotFoundError,
    ConfigurationError,
    RecordError,
    UnreachableError,
    VMProviderError,
)
from dask_vmprovider.manage.account import Account, remember
from dask_vmprovider.session.jobs import Job

_GONE = (ClusterNotFoundError, ClusterEndedError, UnreachableError, RecordError)


class _Copy(io.TextIOBase):
    """Counts, so that storage can go on where the cluster left off."""

    def __init__(self, stream: TextIO, clean: Callable[[str], str]) -> None:
        self.count = 0
        self._stream = stream
        self._clean = clean

    def write(self, text: str) -> int:
        self.count += len(text)
        self._stream.write(self._clean(text))
        self._stream.flush()
        return len(text)


def storage_url(account: Account, url: str | None) -> str | None:
    if url is None or ("://" in url and not url.startswith(("file:", "local:", "memory:"))):
        return url
    if not account.options.runs_here:
        raise ConfigurationError(
            "--output is written by the scheduler's VM, and a path there goes with the VM.",
            "Give a URL, such as s3://bucket/run or gs://bucket/run.",
        )
    return url if "://" in url else str(Path(url).resolve())


def copy(
    account: Account,
    cluster: str,
    url: str | None,
    *,
    follow: bool,
    timeout: float | None = None,
    clean: Callable[[str], str] = str,
) -> int | None:
    """Print the latest script's output. Returns its status, or None while it runs."""
    out, err = _Copy(sys.stdout, clean), _Copy(sys.stderr, clean)
    try:
        with account.watch(cluster) as session:
            job = Job(session)
            if follow:
                job.wait(timeout, cast(TextIO, out), cast(TextIO, err))
            while job.status is None and any(texts := job.read()):
                out.write(texts[0])
                err.write(texts[1])
            remember(session)
            return job.status
    except _GONE as error:
        if url is None:
            error.remedy += " If its script ran with --output, pass the same here."
            raise
        return _from_storage(url, out, err, error)


def _from_storage(url: str, out: _Copy, err: _Copy, gone: VMProviderError) -> int:
    import fsspec

    def read(name: str) -> str:
        with fsspec.open(f"{url.rstrip('/')}/{name}", "rb") as file:
            return str(file.read().decode(errors="replace"))

    try:
        status, texts = int(read("status")), (read("stdout"), read("stderr"))
    except FileNotFoundError as error:
        raise type(gone)(f"{gone.cause} No script's status is at --output.", gone.remedy) from error
    except Exception as error:  # each file system has errors of its own
        raise VMProviderError(
            f"--output cannot be read: {error}", "Check the URL, and your access to it."
        ) from error
    for stream, text in zip((out, err), texts, strict=True):
        stream.write(text[stream.count :])
    return status
