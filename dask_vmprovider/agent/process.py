"""A Dask process, seen from the agent. They talk in JSON lines over its input and output."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import queue
import subprocess
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoReply
from pathlib import Path
from typing import Any, Callable, Mapping

from .exits import Exit
from .steps import Failure, Runtime

_LAUNCH = "import sys; sys.path.append(sys.argv.pop()); import dask_vm_agent.runner as r; r.main()"
_STOP_SECONDS = 10
_KEPT_LINES = 2000
"""A crash can print the calls of every thread."""
_LAST_SIGNAL = 64
WORKER_EXIT = "dask-vm-worker-exit "
"""Begins a nanny's word of its worker's exit, which follows the last lines on standard error."""


class DaskProcess:
    def __init__(
        self,
        runtime: Runtime,
        home: Path,
        spec: Mapping[str, Any],
        env: Mapping[str, str],
        log: Callable[[str], None],
        changed: threading.Event,
        worker_ended: Callable[[Exit], None] = lambda ended: None,
    ) -> None:
        self.ready: dict[str, Any] | None = None
        """What the process said of itself, once it has started."""
        self.status: int | None = None
        """Its exit status. Once that is set, ``ready`` is final, so read this first."""
        self._changed = changed
        self._worker_ended = worker_ended
        self._lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._numbers = itertools.count()
        self._replies: dict[int, Future[Any]] = {}
        self._requests: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._is_open = True
        self._is_held = bool(spec.get("held"))
        self._lock = threading.Lock()
        env = {"PYTHONFAULTHANDLER": "1", **env}  # so that a crash says where it happened
        command, environment = runtime.command(["-c", _LAUNCH, str(home / "agent.zip")], env)
        self._is_contained = command[0] != runtime.python
        (home / "work").mkdir(exist_ok=True)
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=home / "work",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise Failure("crash", f"Python could not be started: {error}.") from error
        self._readers = [_start(self._copy_log, log), _start(self._read_replies, log)]
        _start(self._write_requests, json.dumps(spec))
        _start(self._await_exit)

    @property
    def exit(self) -> Exit:
        """How it ended, once ``status`` is set."""
        assert self.status is not None
        status, pid = self.status, None if self._is_contained else self._process.pid
        if self._is_contained and 128 < status <= 128 + _LAST_SIGNAL:  # how Docker says a signal
            status = 128 - status
        address = (self.ready or {}).get("address")
        return Exit(status, pid, list(self._lines), self.ready is not None, address)

    def ask(self, operation: str, arguments: Mapping[str, Any], timeout: float) -> Any:
        """Raises OSError if the process is gone, too busy to answer, or fails to."""
        reply: Future[Any] = Future()
        with self._lock:
            if not self._is_open:
                raise BrokenPipeError("Dask is not running")
            number = next(self._numbers)
            self._replies[number] = reply
            self._requests.put({"number": number, "operation": operation, "arguments": arguments})
        try:
            return reply.result(timeout)
        except NoReply:
            raise TimeoutError("Dask did not answer") from None
        finally:
            self._take_reply(number)

    def release(self) -> None:
        """Let one that was started as ``held`` go on. Before this, it only imports."""
        with self._lock:
            if self._is_held:
                self._is_held, number = False, next(self._numbers)
                self._replies[number] = Future()
                self._requests.put({"number": number, "operation": "release", "arguments": {}})

    def ask_to_stop(self) -> None:
        with self._lock:
            self._is_open = False
            self._requests.put(None)

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _take_reply(self, number: int) -> Future[Any] | None:
        with self._lock:
            return self._replies.pop(number, None)

    def _write_requests(self, spec: str) -> None:
        """In a thread of its own, since a write blocks for as long as the process does not read."""
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stdin:
            print(spec, file=stdin, flush=True)
            for request in iter(self._requests.get, None):
                if request["number"] in self._replies:  # or else its asker has given up
                    print(json.dumps(request), file=stdin, flush=True)

    def _copy_log(self, log: Callable[[str], None]) -> None:
        stderr = self._process.stderr
        assert stderr
        with stderr:
            for line in iter(lambda: stderr.readline(1 << 16), ""):
                text, marker, news = line.rstrip().partition(WORKER_EXIT)
                if text or not marker:
                    self._lines.append(text)
                    log(text)
                if marker:
                    self._take_worker_exit(news)

    def _take_worker_exit(self, news: str) -> None:
        try:
            ended = Exit(**json.loads(news), lines=list(self._lines))
        except (ValueError, TypeError):  # tasks write here too
            return
        self._lines.clear()
        self._worker_ended(ended._replace(pid=None) if self._is_contained else ended)

    def _read_replies(self, log: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as stdout:
            for line in stdout:
                # A container's entry point may print before Python takes over.
                if not line.startswith('{"dask-vm"'):
                    log(line.rstrip())
                    continue
                message = json.loads(line)["dask-vm"]
                reply = self._take_reply(message.get("number"))
                if "ready" in message:
                    self.ready = message["ready"]
                    self._changed.set()
                elif reply and "error" in message:
                    reply.set_exception(OSError(message["error"]))
                elif reply:
                    reply.set_result(message["result"])

    def _await_exit(self) -> None:
        status = self._process.wait()
        # Its last words say whether it had started, and why it ended. A child that it left
        # behind may keep the pipes open.
        for reader in self._readers:
            reader.join(1)
        self.ask_to_stop()
        with self._lock:
            unanswered, self._replies = self._replies, {}
        for reply in unanswered.values():
            reply.set_exception(BrokenPipeError("Dask has exited"))
        self.status = status
        self._changed.set()


def _start(job: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, daemon=True)
    thread.start()
    return thread
