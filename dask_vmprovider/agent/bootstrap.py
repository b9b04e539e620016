"""The user's ``extra_bootstrap``."""

from __future__ import annotations

import dataclasses
import re
from typing import Mapping, Sequence

from . import apt
from .steps import Context, Failure

_QUOTATION = re.compile(r"(bootstrap\.sh: line \d+: )`.*")
"""How bash repeats a line that it cannot parse."""
_DOCKER_COMMAND = re.compile(r"(?m)^[^#\n]*(?<![\w./-])(/usr/bin/)?docker +(--?)?[a-z]")
_DOCKER_INSTALL = re.compile(
    r"\b(apt|apt-get|yum|dnf|snap|zypper) ([^;&|\n]|\\\n)*\b(docker|moby)|(get|download)[.-]docker"
)


def runs_docker(lines: Sequence[str]) -> bool:
    """Whether Docker must be there first. Other lines may prepare the machine for its install."""
    text = "\n".join(lines)
    return bool(_DOCKER_COMMAND.search(text)) and not _DOCKER_INSTALL.search(text)


def run_once(lines: Sequence[str], env: Mapping[str, str], context: Context) -> None:
    """Run the lines as one shell script that stops at its first failure, at first boot only."""
    done = context.home / "bootstrap.done"
    if not lines or done.exists():
        return
    apt.prepare(context)
    script = context.home / "bootstrap.sh"
    script.touch(0o600)
    # The line's number and not its text, which often holds a password.
    prologue = "set -e; trap 'echo \"extra_bootstrap failed at line $((LINENO - 1))\"' ERR"
    script.write_text("\n".join([prologue, *lines, ""]), encoding="utf-8")
    discreet = dataclasses.replace(context, log=lambda line: context.log(_unquoted(line)))
    try:
        discreet.run(["bash", str(script)], kind="bootstrap", doing="extra_bootstrap", env=env)
    except Failure as failure:
        failure.tail = [_unquoted(line) for line in failure.tail]
        failure.remedy = "Mend that line, or end it with '|| true' if it may fail."
        raise
    done.touch()


def _unquoted(line: str) -> str:
    return _QUOTATION.sub(r"\1***", line)
