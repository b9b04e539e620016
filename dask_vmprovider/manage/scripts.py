"""A script's output: from the cluster, and then from storage."""

from __future__ import annotations

import io
import math
import sys
import time
from typing import TextIO, cast

from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterNotFoundError,
    ConfigurationError,
    RecordError,
    TransientError,
    UnreachableError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.manage.account import Account, remember
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session.jobs import Job

GONE = (ClusterNotFoundError, ClusterEndedError, UnreachableError, RecordError)
_STORAGE_PAUSE = 5


def exists(account: Account, name: str) -> bool:
    with account.watch(name) as session, session.hub():
        try:
            Job(session).read()
        except ConfigurationError:
            return False
    return True


def copy_output(
    account: Account,
    name: str,
    follow: bool,
    timeout: float | str | None,
    url: str | None,
    stdout: TextIO | None,
    stderr: TextIO | None,
) -> int | None:
    if timeout is not None and not follow:
        raise ConfigurationError("Without follow nothing is waited for.", "Drop timeout.")
    seconds = None if timeout is None else checked("timeout", parse.duration, timeout)
    end = math.inf if seconds is None else time.monotonic() + seconds
    out, err = _Copy(stdout or sys.stdout), _Copy(stderr or sys.stderr)
    try:
        with account.watch(name, renews=follow) as session:
            job = Job(session)
            if follow:
                job.wait(seconds, cast(TextIO, out), cast(TextIO, err))
            while job.status is None and any(texts := job.read()):
                out.write(texts[0])
                err.write(texts[1])
            remember(session)
            return job.status
    except GONE as error:
        if url is None:
            error.remedy += " If its script ran with `output`, pass the same here."
            raise
        gone = error
    # Without the cluster's keys, or a route to it, its script may still be running.
    while True:
        may_run = isinstance(gone, RecordError | UnreachableError) and is_alive(account, name)
        status = _from_storage(url, out, err)
        if status is not None or (may_run and not follow):
            return status
        if not may_run:
            raise type(gone)(f"{gone.cause} No script's status is at `output`.", gone.remedy)
        if time.monotonic() >= end:
            raise WaitTimeoutError(f"The script still runs after {seconds:g} s.", "Wait again.")
        time.sleep(min(_STORAGE_PAUSE, max(0, end - time.monotonic())))


def is_alive(account: Account, name: str) -> bool:
    try:
        return any(vm.group == SCHEDULER and vm.alive for vm in account.find(name)[1])
    except (ClusterNotFoundError, ClusterEndedError):
        return False
    except TransientError:  # a wait of hours must outlast a bad moment
        return True


class _Copy(io.TextIOBase):
    """Counts, so that storage can go on where the cluster left off."""

    def __init__(self, stream: TextIO) -> None:
        self.count = 0
        self._stream = stream

    def write(self, text: str) -> int:
        self.count += len(text)
        self._stream.write(text)
        self._stream.flush()
        return len(text)


def _from_storage(url: str, out: _Copy, err: _Copy) -> int | None:
    import fsspec

    def read(name: str) -> str:
        with fsspec.open(f"{str(url).rstrip('/')}/{name}", "rb") as file:
            return str(file.read().decode(errors="replace"))

    try:
        fsspec.url_to_fs(url)[0].invalidate_cache()
        if not (written := read("status")):  # a local file is empty for a moment
            return None
        status, texts = int(written), (read("stdout"), read("stderr"))
    except FileNotFoundError:
        return None
    except Exception as error:  # each file system has errors of its own
        raise VMProviderError(
            f"`output` cannot be read: {error}", "Check the URL, and your access to it."
        ) from error
    for stream, text in zip((out, err), texts, strict=True):
        stream.write(text[stream.count :])
    return status
