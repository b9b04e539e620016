"""What a step of the boot works with, and how it fails."""

from __future__ import annotations

import collections
import contextlib
import os
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Mapping, Sequence

from .clouds import Cloud

TAIL_LINES = 30


class Failure(Exception):
    """A reason to give up, which the client turns into a typed error.

    ``kind`` is one of bootstrap, gpu, install, index, identity, crash, memory and disk.
    """

    def __init__(self, kind: str, cause: str, remedy: str = "", tail: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.kind = kind
        self.cause = cause
        self.remedy = remedy
        self.tail = list(tail)


@dataclass
class Context:
    home: Path
    """The agent's folder, which survives a restart."""
    cloud: Cloud
    log: Callable[[str], None]
    """Writes a line to the VM's log, with the bundle's secrets masked."""
    fetch: Callable[[str], Path]
    """Brings a file of the bundle by name, checked by hash, to a path that ends in that name."""
    gpus: int = 0

    @property
    def root(self) -> Path:
        """The agent's folder is var/lib/dask-vm, also where a folder stands in for the disk."""
        return self.home.parents[2]

    @property
    def is_vm(self) -> bool:
        """Whether the machine is the agent's to change, and not somebody's computer."""
        return self.root == Path("/")

    def run(
        self,
        command: Sequence[str],
        *,
        kind: str,
        doing: str,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
    ) -> list[str]:
        """Run a command with ``env`` added, log its output and return the last lines of it."""
        try:
            process = subprocess.Popen(
                command,
                cwd=self.home,
                env={**os.environ, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise Failure(kind, f"{doing} failed: {error}.") from error
        tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)

        def copy_output() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    tail.append(line.rstrip())
                    self.log(tail[-1])

        copier = threading.Thread(target=copy_output, daemon=True)
        copier.start()
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(stdin)
        process.wait()
        copier.join(1)  # a daemon that it left behind may keep the output open
        if process.returncode:
            raise Failure(kind, f"{doing} failed with status {process.returncode}.", tail=tail)
        return list(tail)


@dataclass
class Runtime:
    """An installed environment: how to run Python in it."""

    python: str
    env: Mapping[str, str] = field(default_factory=dict)
    """What activates the environment, such as PATH."""

    def command(
        self, arguments: Sequence[str], env: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """The command that runs ``python ARGUMENTS`` with ``env`` set, and its whole environment.

        That Python must see the agent's folder at the same path and the VM's own network, get
        the command's standard input, output and error, and be able to start processes.
        """
        return [self.python, *arguments], {**os.environ, **self.env, **env}
