"""Scripts that run on the scheduler's VM."""

from __future__ import annotations

import base64
import codecs
import os
import sys
import time
import uuid
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TextIO

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.boot import bundle
from dask_vmprovider.errors import (
    ConfigurationError,
    TransientError,
    UnreachableError,
    WaitTimeoutError,
)
from dask_vmprovider.options import parse
from dask_vmprovider.session.core import Session

KEEP_OUTPUT = 3600.0
_RECONNECT_SECONDS = 120
_STREAMS = ("stdout", "stderr")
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

    def __init__(self, session: Session, id: str | None = None) -> None:
        self.id = id
        self.status: int | None = None
        self._session = session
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
        with self._session.hub() as hub:
            try:
                reply = hub.call(protocol.READ_JOB, request, timeout=30)
            except Refused as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:
                    raise
                raise ConfigurationError("The cluster has run no such script.") from refusal
        self.id, self.status, texts = reply["id"], reply["status"], []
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
        began = heard = time.monotonic()
        while True:
            try:
                texts = self.read()
                heard = time.monotonic()
            except (UnreachableError, TransientError):
                if time.monotonic() - heard > _RECONNECT_SECONDS:
                    raise
                texts = "", ""
            for text, stream in zip(texts, (out or sys.stdout, err or sys.stderr), strict=True):
                print(text, end="", file=stream, flush=True)
            if self.status is not None:
                return self.status
            if timeout is not None and time.monotonic() - began > timeout:
                raise WaitTimeoutError(f"The script still runs after {timeout:g} s.", "Wait again.")
            self._session.sleep(0 if any(texts) else 0.25)

    def __repr__(self) -> str:
        return f"<Job {self.id}: {'running' if self.status is None else f'status {self.status}'}>"


def gather_files(script: AnyPath, inputs: Iterable[AnyPath]) -> dict[str, Path]:
    """By their paths in the job's folder: relative ones as they are, others by name alone."""
    files: dict[str, Path] = {}
    for given in (Path(script).resolve(), *map(Path, inputs)):
        if not given.exists():
            raise ConfigurationError(f"There is no file {str(given)!r}.", "Check the path.")
        name = Path(given.name) if given.is_absolute() or ".." in given.parts else given
        for path in sorted(given.rglob("*")) if given.is_dir() else [given]:
            place = (name / path.relative_to(given)).as_posix()
            if path.is_file() and not files.setdefault(place, path).samefile(path):
                raise ConfigurationError(f"Two files would be named {place!r}.", "Rename one.")
    if not Path(script).is_file():
        raise ConfigurationError(f"{str(script)!r} is not a file.", "Name a Python script.")
    return files


def submit(
    session: Session,
    script: AnyPath,
    arguments: Sequence[object],
    inputs: Iterable[AnyPath],
    output: str | None,
    ends_cluster: bool,
    keep_output: float,
) -> Job:
    if ends_cluster and not session.options.detached:
        raise ConfigurationError(
            "Only a detached cluster can remove itself after a script.", "Pass detached=True."
        )
    files = gather_files(script, inputs)
    digests = bundle.digests(files, session.options.max_bundle_size, "Put large inputs in a bucket")
    job: protocol.JobRequest = {
        "id": uuid.uuid4().hex[:12],
        "script": f"./{Path(script).resolve().name}",
        "arguments": [parse.verbatim(each) for each in arguments],
        "files": digests,
        "output": output and output.rstrip("/"),
        "ends_cluster": ends_cluster,
        "keep_output": keep_output,
    }
    with session.hub() as hub:
        hub.send_blobs({digests[name]: path for name, path in files.items()})
        # Once the script runs the client may vanish, so its scale() or adapt() must be there.
        session.control.flush()
        session.control.raise_refusal()
        hub.call(protocol.START_JOB, job, timeout=60)
    return Job(session, job["id"])
