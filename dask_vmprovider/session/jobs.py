"""Jobs on the scheduler's VM: starting one, and following it."""

from __future__ import annotations

import base64
import codecs
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, TextIO, cast

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import (
    ConfigurationError,
    TransientError,
    UnreachableError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.options.values import KEEP_OUTPUT
from dask_vmprovider.session import changes
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.mirror import Mirror
from dask_vmprovider.session.programs import USE_A_BUCKET, Program

_RECONNECT_SECONDS = 120
_STREAMS = ("stdout", "stderr")
_PLENTY = 1 << 18
"""After a read of this many bytes, more are probably waiting."""
AnyPath = str | os.PathLike[str]


class Job:
    """A script that ``submit_script`` has started. Its methods block, in asynchronous code too.

    Attributes
    ----------
    id
        What the cluster calls this run. If it is None, the first read finds the latest.
    status
        Its exit status, once ``read`` or ``wait`` has seen it end.
    """

    def __init__(
        self, session: Session, id: str | None = None, mirror: Mirror | None = None
    ) -> None:
        self.id = id
        self.status: int | None = None
        self._session = session
        self._mirror = mirror
        self._progress: dict[str, Any] = {}
        self._has_news = False
        self._offsets = dict.fromkeys(_STREAMS, 0)
        self._decoders = {s: codecs.getincrementaldecoder("utf-8")("replace") for s in _STREAMS}

    def read(self) -> tuple[str, str]:
        """Fetch output that has not been read yet, without waiting for more.

        Returns
        -------
        tuple of str
            Standard output and standard error.
        """
        out, err = self._offsets.values()
        request = protocol.JobRead(id=self.id, stdout=out, stderr=err)
        if self._mirror:
            request["results"], request["fetched"] = self._mirror.offset, self._mirror.fetched
        with self._session.hub() as hub:
            try:
                reply = hub.call(protocol.READ_JOB, request, timeout=30)
            except Refused as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:
                    raise
                raise ConfigurationError("The cluster has run no such script.") from refusal
            if self._mirror:
                self._mirror.take(hub, reply["id"], base64.b64decode(reply["results"]))
        self.id, self.status, texts = reply["id"], reply["status"], []
        self._progress = reply.get("progress", {})
        self._has_news = any(len(reply.get(each, "")) > _PLENTY for each in (*_STREAMS, "results"))
        for stream in _STREAMS:
            data = base64.b64decode(reply[stream])
            self._offsets[stream] += len(data)
            texts.append(self._decoders[stream].decode(data))
        return texts[0], texts[1]

    def wait(
        self, timeout: float | None = None, out: TextIO | None = None, err: TextIO | None = None
    ) -> int:
        """Copy the script's output here as it comes, until the script ends.

        Parameters
        ----------
        timeout
            The most seconds to wait. By default there is no limit.
        out
            Where its standard output goes. By default ``sys.stdout``.
        err
            Where its standard error goes. By default ``sys.stderr``.

        Returns
        -------
        int
            Its exit status.

        Raises
        ------
        WaitTimeoutError
            If it still runs after ``timeout``. It is left running.
        """
        for texts in self._follow(timeout):
            for text, stream in zip(texts, (out or sys.stdout, err or sys.stderr), strict=True):
                print(text, end="", file=stream, flush=True)
        assert self.status is not None
        return self.status

    def _follow(self, timeout: float | None = None) -> Iterator[tuple[str, str]]:
        """What each read gives, until the job has ended. A lost connection is waited out."""
        began = heard = time.monotonic()
        while True:
            try:
                texts = self.read()
                heard = time.monotonic()
            except (UnreachableError, TransientError):
                if time.monotonic() - heard > _RECONNECT_SECONDS:
                    raise
                texts, self._has_news = ("", ""), False
            yield texts
            if self.status is not None:
                if self._mirror and self._mirror.fetched:
                    with contextlib.suppress(VMProviderError):  # this only frees the VM's disk
                        self.read()
                return
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise WaitTimeoutError(f"The script still runs after {timeout:g} s.", "Wait again.")
            # Often at first, since a short command's user is waiting.
            self._session.sleep(0 if self._has_news else min(0.25, 0.02 + waited / 20))

    def _stop(self) -> None:
        with self._session.hub() as hub:
            hub.call(protocol.STOP_JOB, self.id, timeout=30)

    def __repr__(self) -> str:
        return f"<Job {self.id}: {'running' if self.status is None else f'status {self.status}'}>"


def submit(
    session: Session,
    program: Program,
    *,
    output: str | None = None,
    ends_cluster: bool = False,
    keep_output: float = KEEP_OUTPUT,
    to_workers: bool = True,
    mirror: Mirror | None = None,
    blobs: Mapping[str, Path] | None = None,
    **more: Any,
) -> Job:
    """``more`` are further keys of ``protocol.JobRequest``, and ``blobs`` the files they name."""
    if ends_cluster and not session.options.detached:
        raise ConfigurationError(
            "Only a detached cluster can remove itself after a script.", "Pass detached=True."
        )
    notes: list[str] = []
    files = program.with_imports(session.options, notes)
    for note in notes:
        session.listener.say(note)
    paths = {**files, **program.own}
    digests = bundle.digests(paths, session.options.max_bundle_size, USE_A_BUCKET)
    listing = {}
    if session.has_working_folder:
        listing = bundle.working_files(files, {n: digests[n] for n in files}, is_batch=True)
    job = {
        "id": uuid.uuid4().hex[:12],
        "script": program.script,
        "arguments": program.words,
        "files": {name: digest for name, digest in digests.items() if name not in listing},
        "working_files": listing,
        "output": output and output.rstrip("/"),
        "ends_cluster": ends_cluster,
        "keep_output": keep_output,
        **more,
    }
    session.code.warn_of_changes(besides=paths.values())
    with session.hub() as hub:
        hub.send_blobs({**{digests[name]: each for name, each in paths.items()}, **(blobs or {})})
        if to_workers:
            # Once the script runs the client may vanish, so its scale() or adapt() must be there.
            session.control.flush()
            session.control.raise_refusal()
        if to_workers and listing:
            hub.call(protocol.MANIFEST, protocol.Manifest(script_files=dict(listing)), timeout=30)
            _await_files(session, next(iter(listing.values()))["batch"])
        hub.call(protocol.START_JOB, job, timeout=60)
    if ends_cluster:
        session.update_record(lambda record: setattr(record, "ends_with_script", True))
    return Job(session, cast(str, job["id"]), mirror)


def _await_files(session: Session, batch: str) -> None:
    """A VM that has not reported its files yet will put them in place before its workers start."""

    def have_arrived(now: Snapshot) -> bool:
        return all(
            batch in claim.report.get("batches", [batch])
            for claim in now.claims.values()
            if not claim.leaving
        )

    changes.await_vms(session, have_arrived, "the VMs to take the script's files")
