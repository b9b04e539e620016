"""Running the user's script or command so that a bare ``Client()`` finds the cluster."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Mapping

from ..exits import explain_script
from . import results
from .commands import Command, last_lines, python_running, shell_status

logger = logging.getLogger("distributed.script")

_STREAMS = ("stdout", "stderr")
_MOST_NAMES = 8
_LAST_BYTES = 8000


class Job:
    def __init__(self, spec: Mapping[str, Any]) -> None:
        self._spec = spec
        self._folder, self._work = Path(spec["folder"]), Path(spec["work"])
        self._before = _stamps(self._work)
        self._is_stored = True
        env = {**os.environ, "DASK_CONFIG": str(_write_config(spec, self._folder))}
        cwd = None if spec.get("in_image_folder") else self._work
        self._command = Command(self._words(), cwd, env, self._folder)

    async def finished(self) -> None:
        await asyncio.get_running_loop().run_in_executor(None, self._finish)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(None, self._command.stop)

    def _words(self) -> list[str]:
        spec = self._spec
        if spec.get("driver"):
            settings = self._folder / "settings.json"
            settings.touch(0o600)
            settings.write_text(json.dumps({**spec, "tls": None}))
            return python_running(spec["driver"], str(settings))
        script = [sys.executable, spec["script"]] if spec["script"] else []
        return [*script, *spec["arguments"]]

    def _finish(self) -> None:
        spec, folder = self._spec, self._folder
        code = self._command.wait()
        status = shell_status(code)
        if self._command.has_started:
            explain_script(folder / "stderr", code, self._command.pid, spec["vm"])
        if not spec.get("driver") and not self._bring_back():
            status = status or results.NOT_BROUGHT_BACK
        if status:
            # The VM's log is masked, and the cluster's record keeps its end.
            last = "\n".join(last_lines(folder / "stderr", _LAST_BYTES))
            logger.error("The script exited with status %d.\n%s", status, last)
        (folder / "status").write_text(str(status))
        if spec["output"]:
            # The status last, so that whoever finds it finds the whole output.
            files = {name: folder / name for name in _STREAMS}
            try:
                results.store(spec["output"], {**files, "status": b"%d\n" % status})
            except Exception:
                # The VM then stays, so that the output can still be read.
                self._say(f"The output could not be stored:\n{traceback.format_exc()}")
            else:
                if self._is_stored:
                    (folder / "stored").touch()

    def _bring_back(self) -> bool:
        """Whether all that was asked for is on its way."""
        spec, now = self._spec, _stamps(self._work)
        written = {name for name in now if now[name] != self._before.get(name)}
        if not spec.get("pull"):
            if written:
                self._say(
                    f"The script wrote {_listed(written)} on the scheduler's VM. Files there go "
                    "with the cluster, unless --pull names them."
                )
            return True
        try:
            found = results.matches(self._work, spec["pull"])
            unchanged = set(spec["sent"]) - written
            files = {name: path for name, path in found.items() if name not in unchanged}
            results.refuse_large(files.values())
            if spec["results"]:
                results.store(spec["results"], files)
            else:
                outbox = results.Outbox(self._folder)
                for name, path in files.items():
                    outbox.add_files({name: path})
        except Exception as error:  # each file system has errors of its own
            self._is_stored = False
            self._say(f"The files of --pull could not be sent on. {error}")
            return False
        if not files:
            wrote = f" The command wrote {_listed(written)}." if written else ""
            self._say(f"No new file matches --pull {', '.join(spec['pull'])}.{wrote}")
        return True

    def _say(self, message: str) -> None:
        with contextlib.suppress(OSError), (self._folder / "stderr").open("ab") as log:
            log.write(f"dask-vm: {message}\n".encode(errors="replace"))


def _listed(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(sorted(names)[:_MOST_NAMES]) + more


def _stamps(work: Path) -> dict[str, tuple[int, int]]:
    stamps = {}
    for folder, folders, names in os.walk(work):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                stamps[path.relative_to(work).as_posix()] = results.stamp(path)
    return stamps


async def start(
    spec: Mapping[str, Any], operations: dict[str, Callable[..., Any]]
) -> tuple[Job, dict[str, Any]]:
    if spec["output"]:
        _clear_status(spec["output"])
    job = Job(spec)
    operations["stop"] = job.close
    return job, {}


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
