"""Running the user's script so that a bare ``Client()`` finds the cluster."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any, Mapping

from ..exits import explain_script

logger = logging.getLogger("distributed.script")

_STREAMS = ("stdout", "stderr")
_MOST_NAMES = 8
_LAST_BYTES = 8000


class Script:
    def __init__(
        self,
        spec: Mapping[str, Any],
        process: asyncio.subprocess.Process,
        inputs: Mapping[str, int],
    ) -> None:
        self._inputs = inputs
        self._spec = spec
        self._process = process

    async def finished(self) -> None:
        code = await self._process.wait()
        status = 128 - code if code < 0 else code
        folder = Path(self._spec["folder"])
        explain_script(folder / "stderr", code, self._process.pid, self._spec["vm"])
        self._name_what_it_wrote(folder)
        if status:
            _log_last_lines(folder / "stderr", status)
        (folder / "status").write_text(str(status))
        if self._spec["output"]:
            try:
                _store(folder, self._spec["output"], status)
            except Exception:
                # The VM then stays, so that the output can still be read.
                with (folder / "stderr").open("a") as log:
                    log.write(f"The output could not be stored:\n{traceback.format_exc()}")

    async def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()

    def _name_what_it_wrote(self, folder: Path) -> None:
        now = _times(folder / "work")
        names = sorted(name for name in now if now[name] != self._inputs.get(name))
        if names:
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            with contextlib.suppress(OSError), (folder / "stderr").open("ab") as log:
                log.write(
                    f"dask-vm: The script wrote {', '.join(names[:_MOST_NAMES])}{more} on the "
                    "scheduler's VM. Files there are not brought back, and go with the cluster. "
                    "Write results to a bucket.\n".encode(errors="replace")
                )


def _times(work: Path) -> dict[str, int]:
    times = {}
    for folder, folders, names in os.walk(work):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                times[path.relative_to(work).as_posix()] = path.stat().st_mtime_ns
    return times


def _log_last_lines(stderr: Path, status: int) -> None:
    """The VM's log is masked, and the cluster's record keeps its end."""
    with stderr.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
        last = file.read().decode(errors="replace").splitlines()[bool(start) :]
    logger.error("The script exited with status %d.\n%s", status, "\n".join(last))


async def start(spec: Mapping[str, Any], operations: object) -> tuple[Script, dict[str, Any]]:
    folder = Path(spec["folder"])
    if spec["output"]:
        _clear_status(spec["output"])
    inputs = _times(folder / "work")
    with (folder / "stdout").open("ab") as out, (folder / "stderr").open("ab") as err:
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            spec["script"],
            *spec["arguments"],
            cwd=folder / "work",
            env={**os.environ, "DASK_CONFIG": str(_write_config(spec, folder))},
            stdout=out,
            stderr=err,
        )
    return Script(spec, process, inputs), {}


def _write_config(spec: Mapping[str, Any], folder: Path) -> Path:
    import dask.config

    settings = {**spec["dask_config"], "scheduler-address": spec["scheduler"]}
    if spec["tls"]:
        settings["distributed.comm.require-encryption"] = True
        for key, part in (("ca-file", "ca"), ("client.cert", "cert"), ("client.key", "key")):
            settings[f"distributed.comm.tls.{key}"] = spec["tls"][part]
    config: dict[str, Any] = {}
    dask.config.set(settings, config=config)
    path = folder / "dask.json"
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path


def _clear_status(url: str) -> None:
    """An earlier run's would pass for this one's. Trouble with the storage is told at the end."""
    with contextlib.suppress(Exception):
        import fsspec

        filesystem, path = fsspec.url_to_fs(f"{url}/status")
        filesystem.rm_file(path)


def _store(folder: Path, url: str, status: int) -> None:
    import fsspec

    for name in _STREAMS:
        with (folder / name).open("rb") as source, fsspec.open(f"{url}/{name}", "wb") as sink:
            shutil.copyfileobj(source, sink)
    # Last, so that whoever finds the status finds the whole output.
    with fsspec.open(f"{url}/status", "w") as sink:
        sink.write(f"{status}\n")
    (folder / "stored").touch()
