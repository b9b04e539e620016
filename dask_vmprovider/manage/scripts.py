"""Scripts on clusters of their own, and their output: from the cluster, and then from storage."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, cast

from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterNotFoundError,
    ConfigurationError,
    RecordError,
    UnreachableError,
    VMProviderError,
)
from dask_vmprovider.manage import operations
from dask_vmprovider.manage.account import Account, remember
from dask_vmprovider.manage.views import StartedScript
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.jobs import AnyPath, Job, gather_files

_GONE = (ClusterNotFoundError, ClusterEndedError, UnreachableError, RecordError)


def run(
    account: Account,
    script: AnyPath,
    args: Sequence[object],
    files: Iterable[AnyPath],
    output: str | None,
    adapt: tuple[int, int] | None,
    options: Mapping[str, Any],
) -> int:
    account = account.with_options(options)
    url, inputs = _storage_url(account, output), _inputs(script, files)
    with operations.started(account, adapt) as cluster:
        job: Job = cluster.submit_script(script, args, files=inputs, output=url)
        return job.wait()


def start(
    account: Account,
    script: AnyPath,
    args: Sequence[object],
    files: Iterable[AnyPath],
    output: str | None,
    keep_output: float | str,
    adapt: tuple[int, int] | None,
    options: Mapping[str, Any],
) -> StartedScript:
    account = operations.detached_for("start_script", account.with_options(options))
    keep = checked("keep_output", parse.duration, keep_output)
    url, inputs = _storage_url(account, output), _inputs(script, files)
    with operations.started(account, adapt) as cluster:
        cluster.submit_script(
            script, args, files=inputs, output=url, shutdown=True, keep_output=keep
        )
        summary = operations.leave_running(account, cluster)
    try:
        hourly = None if url else account.deadline().call(_scheduler_price, cluster._session)
    except VMProviderError as error:  # the script runs, so this must not look like a failure
        return StartedScript(summary, url, keep, None, error.cause)
    return StartedScript(summary, url, keep, None if hourly is None else hourly * keep / 3600)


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
    out, err = _Copy(stdout or sys.stdout), _Copy(stderr or sys.stderr)
    try:
        with account.watch(name) as session:
            job = Job(session)
            if follow:
                job.wait(seconds, cast(TextIO, out), cast(TextIO, err))
            while job.status is None and any(texts := job.read()):
                out.write(texts[0])
                err.write(texts[1])
            remember(session)
            return job.status
    except _GONE as error:
        if url is None:
            error.remedy += " If its script ran with `output`, pass the same here."
            raise
        return _from_storage(url, out, err, error)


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


def _inputs(script: AnyPath, files: Iterable[AnyPath]) -> list[AnyPath]:
    """Checked now, before anything is billed."""
    inputs: list[AnyPath] = [files] if isinstance(files, str | Path) else list(files)
    gather_files(script, inputs)
    return inputs


def _storage_url(account: Account, url: str | None) -> str | None:
    if url is None:
        return None
    url = str(url)
    if "://" in url and not url.startswith(("file:", "local:", "memory:")):
        return url
    if not account.options.runs_here:
        raise ConfigurationError(
            "`output` is written by the scheduler's VM, and a path there goes with the VM.",
            "Give a URL, such as s3://bucket/run or gs://bucket/run.",
        )
    return url if "://" in url else str(Path(url).resolve())


def _scheduler_price(session: Session) -> float | None:
    past = session.history().priced(session.provider, session.options)
    own = [each for each in past.billing if each.group == SCHEDULER]
    return past.cost(time.time(), own).hourly if own else None


def _from_storage(url: str, out: _Copy, err: _Copy, gone: VMProviderError) -> int:
    import fsspec

    def read(name: str) -> str:
        with fsspec.open(f"{str(url).rstrip('/')}/{name}", "rb") as file:
            return str(file.read().decode(errors="replace"))

    try:
        status, texts = int(read("status")), (read("stdout"), read("stderr"))
    except FileNotFoundError as error:
        raise type(gone)(f"{gone.cause} No script's status is at `output`.", gone.remedy) from error
    except Exception as error:  # each file system has errors of its own
        raise VMProviderError(
            f"`output` cannot be read: {error}", "Check the URL, and your access to it."
        ) from error
    for stream, text in zip((out, err), texts, strict=True):
        stream.write(text[stream.count :])
    return status
