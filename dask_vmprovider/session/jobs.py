"""Scripts that run on the scheduler's VM."""

from __future__ import annotations

import base64
import codecs
import os
import re
import sys
import time
import uuid
import zipfile
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TextIO

from dask_vmprovider._support.files import LARGEST_TEXT
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.wire import Refused
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.files import add, gather
from dask_vmprovider.environment.modules import with_imports
from dask_vmprovider.errors import (
    ConfigurationError,
    TransientError,
    UnreachableError,
    WaitTimeoutError,
)
from dask_vmprovider.options import parse
from dask_vmprovider.session import changes
from dask_vmprovider.session.core import Session

KEEP_OUTPUT = 3600.0
_RECONNECT_SECONDS = 120
_STREAMS = ("stdout", "stderr")
_USE_A_BUCKET = "Put large inputs in a bucket"
_OTHER_LANGUAGES = (
    ".sh",
    ".bash",
    ".zsh",
    ".ps1",
    ".bat",
    ".r",
    ".jl",
    ".js",
    ".sql",
    ".qmd",
    ".rmd",
)
_OTHER_INTERPRETER = re.compile(rb"#!(?!.*(python|pypy|\buv\b))")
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


def gather_files(script: AnyPath, inputs: Iterable[AnyPath], limit: int) -> dict[str, Path]:
    """The inputs, by their paths in the working folder. Refuses what could not be run or sent."""
    _check_script(Path(script))
    files = gather(inputs, Path.cwd())
    path = Path(script).resolve()
    add(whole := dict(files), path.name, path)
    bundle.refuse_large(whole, limit, _USE_A_BUCKET)
    return files


def _check_script(path: Path) -> None:
    name = str(path)
    if not path.exists():
        raise ConfigurationError(f"There is no file {name!r}.", "Check the path.")
    if not path.is_file():
        raise ConfigurationError(f"{name!r} is not a file.", "Name a Python script.")
    suffix = path.suffix.lower()
    if suffix == ".ipynb":
        raise ConfigurationError(
            f"{name!r} is a notebook, and only Python scripts can be run.",
            "Convert it with `jupyter nbconvert --to script`.",
        )
    try:
        with path.open("rb") as file:
            source = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise ConfigurationError(
            f"{name!r} cannot be read: {error}.", "Check its permissions."
        ) from None
    if suffix == ".pyc" or zipfile.is_zipfile(path):  # Python runs these too
        return
    if suffix in _OTHER_LANGUAGES or (suffix != ".py" and _OTHER_INTERPRETER.match(source)):
        raise ConfigurationError(
            f"{name!r} is not a Python script, and only those can be run.",
            "Send it along as a file, and start it from a Python script with subprocess.run().",
        )
    if len(source) <= LARGEST_TEXT:
        try:
            compile(source, name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise ConfigurationError(
                f"{name!r} is not valid Python: {error}.", "Mend it, and run it again."
            ) from None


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
    path, limit = Path(script).resolve(), session.options.max_bundle_size
    notes: list[str] = []
    files = gather_files(script, inputs, limit)
    files = with_imports(files, Client.current(path), session.options, notes)
    for note in notes:
        session.listener.say(note)
    paths = {**files, path.name: path}
    digests = bundle.digests(paths, limit, _USE_A_BUCKET)
    shared = {}
    if session.has_working_folder:
        shared = bundle.working_files(files, {name: digests[name] for name in files}, is_batch=True)
    job: protocol.JobRequest = {
        "id": uuid.uuid4().hex[:12],
        "script": f"./{path.name}",
        "arguments": [parse.verbatim(each) for each in arguments],
        "files": {name: digest for name, digest in digests.items() if name not in shared},
        "working_files": shared,
        "output": output and output.rstrip("/"),
        "ends_cluster": ends_cluster,
        "keep_output": keep_output,
    }
    session.code.warn_of_changes(besides=paths.values())
    with session.hub() as hub:
        hub.send_blobs({digests[name]: each for name, each in paths.items()})
        # Once the script runs the client may vanish, so its scale() or adapt() must be there.
        session.control.flush()
        session.control.raise_refusal()
        if shared:
            hub.call(protocol.MANIFEST, protocol.Manifest(script_files=dict(shared)), timeout=30)
            _await_files(session, next(iter(shared.values()))["batch"])
        hub.call(protocol.START_JOB, job, timeout=60)
    return Job(session, job["id"])


def _await_files(session: Session, batch: str) -> None:
    """A VM that has not reported its files yet will put them in place before its workers start."""

    def have_arrived(now: Snapshot) -> bool:
        return all(
            batch in claim.report.get("batches", [batch])
            for claim in now.claims.values()
            if not claim.leaving
        )

    changes.await_vms(session, have_arrived, "the VMs to take the script's files")
