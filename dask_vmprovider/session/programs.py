"""What a job runs, and the files that it needs. All of it is checked before there is a VM."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from dask_vmprovider.boot import bundle
from dask_vmprovider.environment import scripts
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.files import add, gather
from dask_vmprovider.environment.modules import with_imports
from dask_vmprovider.environment.sources import listed
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import checked

USE_A_BUCKET = "Put large inputs in a bucket"
_Paths = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Program:
    words: list[str]
    """A Python script's arguments, or a whole command."""
    files: dict[str, Path]
    """By their paths in the working folder."""
    source: Path
    """The local modules beside this file count as the user's code. It need not exist."""
    script: str = ""
    own: dict[str, Path] = field(default_factory=dict)
    """The script, which the workers do not need."""
    modules_in: str = ""
    """The folder from which the command's Python script imports."""
    keeps: Any = field(default=None, repr=False)
    """A temporary folder that holds one of the files."""

    def with_imports(self, options: Options, notes: list[str]) -> dict[str, Path]:
        if not (self.source.is_file() or any(name.endswith(".py") for name in self.files)):
            return self.files
        found = with_imports(self.files, Client.current(self.source), options, notes)
        modules = {n: path for n, path in found.items() if n not in self.files}
        placed = {str(PurePosixPath(self.modules_in, name)): path for name, path in modules.items()}
        return {**placed, **self.files}

    def note_unsent(self, words: Iterable[str]) -> str | None:
        """Of these words, those that name a file here which the VMs will not have."""
        names = [
            word
            for word in words
            if os.path.isfile(word)
            and Path(os.path.normpath(word)).as_posix() not in self.files
            and (not os.path.isabs(word) or Path(word).is_relative_to(Path.cwd()))
        ]
        if not names:
            return None
        return (
            f"{listed(names)} is on this computer, and is not sent to the VMs. If the command "
            "reads it, name it with --file, and use its relative path."
        )


def of_script(
    script: str | os.PathLike[str], arguments: Sequence[object], inputs: _Paths, options: Options
) -> Program:
    path = Path(script)
    scripts.check_python(path)
    files, path = _gather(inputs), path.resolve()
    add(whole := dict(files), path.name, path)
    bundle.refuse_large(whole, options.max_bundle_size, USE_A_BUCKET)
    words = [parse.verbatim(each) for each in arguments]
    return Program(words, files, path, f"./{path.name}", {path.name: path})


def of_command(command: Sequence[object], inputs: _Paths, options: Options) -> Program:
    """The script that a command runs is sent without being named."""
    words, files = words_of(command), _gather(inputs)
    source, folder, keeps = Path.cwd() / "<command>", "", None
    if (index := scripts.script_index(words)) is not None:
        path = Path(words[index])
        [name] = gather([path], Path.cwd())
        add(files, name, path.resolve())
        if index == 0:
            words[:1] = [*scripts.interpreter_of(path), f"./{name}"]
        elif name != Path(os.path.normpath(path)).as_posix():
            words[index] = f"./{name}"
        if path.suffix.lower() == ".py":
            if words[0].startswith("python") and "-m" not in words[:index]:
                scripts.check_python(path)
            source, folder = path.resolve(), str(PurePosixPath(name).parent)
        if keeps := scripts.with_unix_lines(path):
            files[name] = Path(keeps.name, "script")
    elif words[0].startswith(("./", "../")) and not (options.docker_image or "{" in words[0]):
        raise ConfigurationError(f"There is no file {words[0]!r}.", "Check the path.")
    bundle.refuse_large(files, options.max_bundle_size, USE_A_BUCKET)
    return Program(words, files, source, modules_in=folder, keeps=keeps)


def words_of(command: Sequence[object]) -> list[str]:
    words = [command] if isinstance(command, str | os.PathLike) else command
    words = [checked("command", parse.verbatim, word) for word in words]
    if not (words and words[0]):
        raise ConfigurationError("There is no command.", "Give a program and its arguments.")
    if len(words) == 1 and re.search(r"\s", words[0]) and not os.path.exists(words[0]):
        raise ConfigurationError(
            "The command is a single word with spaces in it, and no shell will split it.",
            "Give each word by itself. For pipes and redirections, put sh -c before it.",
        )
    return words


def _gather(inputs: _Paths) -> dict[str, Path]:
    return gather([inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path.cwd())
