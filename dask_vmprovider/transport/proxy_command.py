"""Dialling through a command whose standard input and output are the stream, as OpenSSH does."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.options.proxies import PLACEHOLDER
from dask_vmprovider.transport.dialers import TRIAL_HOST, Dial, Dialer, DialError

_CHUNK = 1 << 18
_SLOWNESS = 3
"""A cloud's own command takes seconds to start."""
_EXIT_SECONDS = 2
_TLS_RECORDS = b"\x15\x16"
"""How an alert and a handshake begin."""
_NOT_RUN = (126, 127, 9009)
"""The shells' statuses for a program that is missing."""
_LOGIN_FAILED = re.compile(
    r"Permission denied|Host key verification failed|Could not resolve hostname|AccessDenied"
    r"|Too many authentication failures|SessionManagerPlugin is not found"
)
_SECRET = re.compile(
    r"(?i)(?:://[^\s:/]*:|(?:pass\w*|token|secret|auth)[= ]+|sshpass -p *)([^\s@]+)"
)


class CommandDialer(Dialer):
    def __init__(self, command: str) -> None:
        self._command = command

    def check(self, port: int) -> str:
        if {*PLACEHOLDER.findall(self._command)} & {*"niz"}:  # which mean nothing with no VM
            with contextlib.suppress(ValueError):
                program = shlex.split(self._command)[0]
                look = (
                    f"where {program}" if os.name == "nt" else f"command -v {shlex.quote(program)}"
                )
                is_plain = re.fullmatch(r"[\w./-]+", program)
                if is_plain and subprocess.run(look, shell=True, capture_output=True).returncode:
                    cause = f"proxy_command runs {program}, which is not installed."
                    raise DialError(cause, "Install it, or give its whole path.", True)
            return ""
        try:
            self._connect(Dial(TRIAL_HOST, port, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), 1))
        except DialError as error:
            if error.is_final:
                raise
        except ssl.SSLError:
            pass
        return ""

    def _connect(self, dial: Dial) -> socket.socket:
        vm = dial.vm
        values = {"h": dial.host, "p": str(dial.port), "%": "%"}
        values |= {"n": vm.name, "i": vm.id, "z": vm.zone} if vm else {}
        running = _Running(PLACEHOLDER.sub(lambda m: shlex.quote(values[m[1]]), self._command))
        running.socket.settimeout(dial.timeout * _SLOWNESS)
        try:
            return dial.secure(running.socket)
        except ssl.SSLCertVerificationError:
            raise
        except OSError as error:
            status, said = running.outcome()
            for secret in _SECRET.findall(self._command):
                said = said.replace(secret.strip("\"'"), "***")
            what = "gave no answer in time" if isinstance(error, TimeoutError) else "ended"
            raise DialError(
                f"proxy_command, for {dial}, {what}" + (f": {said.rstrip('.')}." if said else "."),
                "Run it by hand. It cannot ask for a password, and must be let through to the VM.",
                is_final=status in _NOT_RUN or bool(_LOGIN_FAILED.search(said)),
            ) from error


class _Running:
    """One run of the command. It ends when its socket is closed."""

    def __init__(self, command: str) -> None:
        # In a session of its own, or a notebook's interrupt would cut every connection.
        self._process = subprocess.Popen(
            command,
            shell=True,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.socket, self._inner = socket.socketpair()
        self._said: collections.deque[bytes] = collections.deque(maxlen=3)
        try:
            self._readers = in_thread(self._read_errors), in_thread(self._read_output)
            self._ended = in_thread(self._feed)
        except RuntimeError as error:
            self._kill()
            raise DialError("Python is exiting.") from error

    def outcome(self) -> tuple[int | None, str]:
        with contextlib.suppress(TimeoutError):
            self._ended.result(2 * _EXIT_SECONDS)
        lines = (line.decode(errors="replace").strip() for line in list(self._said))
        return self._process.poll(), printable(" ".join(lines))[-500:]

    def _feed(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stdin:
            while data := memoryview(self._inner.recv(_CHUNK)):
                while data:
                    data = data[os.write(stdin.fileno(), data) :]
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill()
        for reader in self._readers:
            with contextlib.suppress(TimeoutError):
                reader.result(_EXIT_SECONDS)
        self._inner.close()

    def _read_output(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(OSError), self._process.stdout as stdout:
            # AWS's plugin prints a greeting, which SSH would pass over and TLS does not.
            while (data := stdout.read(1)) and data not in _TLS_RECORDS:
                self._note(data if data == b"\n" else data + stdout.readline(1000))
            while data:
                self._inner.sendall(data)
                data = stdout.read(_CHUNK)
        with contextlib.suppress(OSError):
            self._inner.shutdown(socket.SHUT_RDWR)

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stderr:
            while line := stderr.readline(1000):
                self._note(line)

    def _note(self, line: bytes) -> None:
        if line.strip():
            self._said.append(line)

    def _kill(self) -> None:
        if sys.platform == "win32":
            subprocess.run(
                ["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True
            )
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
