"""Telling from an error what a VM lacks, and which option supplies it."""

from __future__ import annotations

import errno
import re
import subprocess
import traceback
from typing import Iterator

from .steps import Failure
from .trouble import MORE_MEMORY, SCHEDULER_VM, in_line

_SYSTEM_PACKAGE = (
    'Install the package that has it with extra_bootstrap=["apt-get update", "apt-get install -y '
    'PACKAGE"] or with conda=[...], or use a docker_image that has it.'
)
_PYTHON_PACKAGE = (
    "If it is a package, install it on your computer and call cluster.sync(), and see that "
    "package_sync_only and package_sync_ignore do not leave it out; if you list the packages "
    "yourself, add it to pip=, conda= or the docker_image. Send your own code with files=."
)
_NOT_FOUND = 127  # a shell's status
_SIGNS = (
    (
        r"([^\s:'\"]+): cannot open shared object file",
        "The VM lacks the shared library {}.",
        _SYSTEM_PACKAGE,
    ),
    (
        r"version [`']((?:GLIBC|GLIBCXX|CXXABI)_[\d.]+)' not found",
        "The VM's system libraries are too old: they lack {}.",
        "Use a newer docker_image, or take the package from conda=[...].",
    ),
    (r"No module named '([\w.]+)'", "The VM lacks the Python module {}.", _PYTHON_PACKAGE),
    (
        r"sh: (?:(?:line )?\d+: )?(\S+): (?:command )?not found",
        "The VM lacks the program {}.",
        _SYSTEM_PACKAGE,
    ),
)


def in_text(text: str) -> Failure | None:
    """What an error's message says is missing."""
    for sign, cause, remedy in _SIGNS:
        found = re.search(sign, text[-2000:])
        if found:
            return Failure("crash", cause.format(found.group(1)), remedy)
    return in_line(text)


def in_traceback(text: str) -> Failure | None:
    """What is missing, by the traceback that a process printed as its last words."""
    _, _, last = text.rpartition("Traceback (most recent call last):")
    if re.search(rf"(?m)^(\S+: )?(VM \S+|{SCHEDULER_VM}): ", last):
        return None  # it came from a worker or the scheduler, and was explained there
    said = "\n".join(line for line in last.splitlines() if not line.startswith(" "))
    path = re.search(r"(?m)^FileNotFoundError: \[Errno 2\] [^:]*: '(.*)'$", said)
    if path:
        return _path(path.group(1), is_program=", in _execute_child\n" in last)
    if re.search(r"(?m)^[\w.]*MemoryError\b", said):
        return _memory()
    return in_text(said)


def in_exception(error: BaseException) -> Failure | None:
    """What is missing, by an exception or by one that it was raised from."""
    return next(filter(None, map(_in_one, _chain(error))), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # A failed import that was handled says nothing about a later, unrelated error.
        is_reworded = isinstance(error, ImportError)
        error = error.__cause__ or (error.__context__ if is_reworded else None)


def _in_one(error: BaseException) -> Failure | None:
    if isinstance(error, MemoryError):
        return _memory()
    if isinstance(error, subprocess.CalledProcessError) and error.returncode == _NOT_FOUND:
        said = error.stderr or error.output or ""
        found = in_text(said.decode(errors="replace") if isinstance(said, bytes) else said)
        return found or Failure(
            "crash", "The VM lacks a program that the command runs.", _SYSTEM_PACKAGE
        )
    if isinstance(error, OSError) and error.errno == errno.ENOENT and error.filename:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_spawn = bool(frames) and frames[-1].f_code.co_name == "_execute_child"
        is_program = is_spawn and error.filename != frames[-1].f_locals.get("cwd")
        return _path(str(error.filename), is_program)
    return in_text(str(error)) if isinstance(error, (ImportError, OSError)) else None


def _path(name: str, is_program: bool) -> Failure:
    if is_program and "/" not in name:
        return Failure("crash", f"The VM lacks the program {name}.", _SYSTEM_PACKAGE)
    return Failure(
        "crash",
        f"The VM has no {name!r}.",
        "If that is on your computer, send it with files= and use its relative path.",
    )


def _memory() -> Failure:
    return Failure("memory", "The VM does not have that much memory.", MORE_MEMORY)
