"""Running JupyterLab, telling the hub when it is in use, and sending back what is saved in it."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..ports import free_port
from . import results

_PAUSE = 0.5
_START_SECONDS, _STOP_SECONDS = 300, 3


class Watch:
    """Sends each file once it has changed and then held still, since Jupyter writes in place."""

    def __init__(self, work: Path, patterns: Sequence[str], folder: Path) -> None:
        self._work, self._patterns, self._folder = work, patterns, folder
        self._outbox = results.Outbox(folder)
        self._seen = self._look()
        self._sent = dict(self._seen)

    def send_changes(self, is_last: bool = False) -> bool:
        before, self._seen = self._seen, self._look()
        changed = [name for name, stamp in self._seen.items() if stamp != self._sent.get(name)]
        for name in changed:
            if is_last or self._seen[name] == before.get(name):
                with contextlib.suppress(FileNotFoundError):
                    self._send(name)
        return bool(changed)

    def _send(self, name: str) -> None:
        copy = self._folder / "copy"
        try:
            shutil.copyfile(self._work / name, copy)
            if results.stamp(self._work / name) == self._seen[name]:
                self._outbox.add_files({name: copy})
                self._sent[name] = self._seen[name]
        finally:
            copy.unlink(missing_ok=True)

    def _look(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for name, path in results.matches(self._work, self._patterns).items():
            with contextlib.suppress(FileNotFoundError):
                stamps[name] = results.stamp(path)
        return stamps


def _start(port: int, token: str, folder: Path) -> subprocess.Popen[bytes]:
    settings = {
        # Only the hub's pipe leads here.
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": port,
        "ServerApp.port_retries": 0,
        "ServerApp.allow_root": True,
        "ServerApp.open_browser": False,
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.news_url": None,
        "LabApp.extension_manager": "readonly",
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    env = {**os.environ, "JUPYTER_TOKEN": token, "JUPYTER_RUNTIME_DIR": str(folder / "jupyter")}
    return subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], env=env)


def _kernels(port: int, token: str) -> list[Mapping[str, Any]] | None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as server:
        try:
            server.request("GET", "/api/kernels", headers={"Authorization": f"token {token}"})
            reply = server.getresponse()
            return json.load(reply) if reply.status == 200 else None
        except (OSError, ValueError, http.client.HTTPException):
            return None


def _uses(kernels: list[Mapping[str, Any]] | None) -> list[str]:
    return [each["last_activity"] for each in kernels or ()]


def main() -> None:
    if not importlib.util.find_spec("jupyterlab"):
        sys.exit("The VM has no JupyterLab. With bootstrap=False, its image must have it.")
    spec = json.loads(Path(sys.argv[1]).read_text())
    folder, token = Path(spec["folder"]), spec["settings"]["token"]
    watch = Watch(Path(spec["work"]), spec["pull"], folder)
    port = free_port()
    server, stopping = _start(port, token, folder), []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    born, known = time.monotonic(), None
    while not stopping and server.poll() is None:
        before, kernels = known, _kernels(port, token)
        known = before if kernels is None else kernels  # a busy machine may give no answer
        if known is None and time.monotonic() > born + _START_SECONDS:
            sys.exit("JupyterLab does not answer.")
        if before is None and known is not None:
            results.Outbox(folder).show({"port": port})
        began = time.monotonic()
        is_busy = any(each["execution_state"] == "busy" for each in known or ())
        if watch.send_changes() or is_busy or _uses(known) != _uses(before):
            (folder / "busy").touch()
        # A folder with many files must not take a core from the user.
        time.sleep(min(10, max(_PAUSE, 10 * (time.monotonic() - began))))
    watch.send_changes(is_last=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_STOP_SECONDS)  # it ends its kernels, which have process groups of their own
    sys.exit(0 if stopping else server.returncode)
