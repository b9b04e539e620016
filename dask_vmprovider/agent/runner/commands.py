"""Running the user's commands so that they leave no process behind, and saying how they ended."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Mapping, Sequence

from .. import missing

NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as in a shell
_GRACE = 5
_REAPER = """
import os, signal, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass
"""
_lock = threading.Lock()


@functools.lru_cache(maxsize=None)
def _reaper() -> subprocess.Popen[bytes]:
    """A process that ends the commands' groups when this one has gone, even by SIGKILL."""
    command = [sys.executable, "-I", "-S", "-c", _REAPER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)


def _toggle(group: int) -> None:
    """Add a group to the reaper's, or take it away. 0 only sees that the reaper runs."""
    if sys.platform != "win32":
        with _lock, contextlib.suppress(OSError):
            stdin = _reaper().stdin
            assert stdin
            if group:
                stdin.write(b"%d\n" % group)


class Command:
    """A process group, whose output is added to ``stdout`` and ``stderr`` in ``logs``."""

    def __init__(
        self, words: Sequence[str], cwd: Path | None, env: Mapping[str, str], logs: Path
    ) -> None:
        self.pid: int | None = None
        self.timed_out = False
        self._process: subprocess.Popen[bytes] | None = None
        self._refusal = 0
        _toggle(0)
        # With bootstrap=False or in a container, nothing else makes `python` Dask's own.
        path = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
        with open(logs / "stdout", "ab", 0) as out, open(logs / "stderr", "ab", 0) as err:
            try:
                self._process = subprocess.Popen(
                    words,
                    cwd=cwd,
                    env={**env, "PATH": path},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                is_missing = isinstance(error, FileNotFoundError)
                self._refusal = NOT_FOUND if is_missing else NOT_EXECUTABLE
                lack = missing.in_exception(error)
                why = f"{lack.cause} {lack.remedy}" if lack else f"It cannot be run: {error}."
                err.write(f"dask-vm: {why}\n".encode(errors="replace"))
                return
        self.pid = self._process.pid
        _toggle(self.pid)

    @property
    def has_started(self) -> bool:
        return self._process is not None

    def wait(self, timeout: float | None = None) -> int:
        """The exit status, negative for a signal. What it left in the background is ended."""
        if self._process is None:
            return self._refusal
        # Popen.wait(timeout) polls, which would add up to 50 ms to every task.
        timer = threading.Timer(timeout, self._time_out) if timeout else None
        if timer:
            timer.daemon = True
            timer.start()
        status = self._process.wait()
        if timer:
            timer.cancel()
        self._signal(kill=True)
        _toggle(self._process.pid)
        return status

    def stop(self) -> None:
        """Ask it to end, and after a while make it."""
        if self._process and self._process.returncode is None:
            self._signal(kill=False)
            try:
                self._process.wait(_GRACE)
            except subprocess.TimeoutExpired:
                self._signal(kill=True)

    def _time_out(self) -> None:
        self.timed_out = True
        self.stop()

    def _signal(self, kill: bool) -> None:
        assert self._process
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL if kill else signal.SIGTERM)


def shell_status(status: int) -> int:
    return 128 - status if status < 0 else status


def last_lines(path: Path, size: int) -> list[str]:
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        lines = file.read().decode(errors="replace").splitlines()
    return lines[1:] if start and len(lines) > 1 else lines


def python_running(module: str, *arguments: str) -> list[str]:
    """The command that calls ``main()`` in a module of this package."""
    archive = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append(sys.argv.pop()); from {__package__}.{module} import main"
    return [sys.executable, "-c", f"{code}; main()", *arguments, archive]
