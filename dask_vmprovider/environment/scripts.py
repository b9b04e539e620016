"""Which word of a command is a local script, and how that script is run."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from dask_vmprovider._support.files import LARGEST_TEXT
from dask_vmprovider.errors import ConfigurationError

_INTERPRETERS = {
    ".py": "python",
    **dict.fromkeys((".sh", ".bash"), "bash"),
    ".zsh": "zsh",
    ".r": "Rscript",
    ".jl": "julia",
    ".js": "node",
    ".pl": "perl",
    ".rb": "ruby",
}
_OTHER_LANGUAGES = {*_INTERPRETERS, ".ps1", ".bat", ".sql", ".qmd", ".rmd"} - {".py"}
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|(ba|da|k|z)?sh|Rscript|julia|node|perl|ruby")
_NOT_PYTHON = re.compile(rb"#!(?!.*(python|pypy|\buv\b))|\x7fELF")


def script_index(words: Sequence[str]) -> int | None:
    """Which word is a local file to run, if any is."""
    first = next((n for n, word in enumerate(words) if n and not word.startswith("-")), 0)
    for index, word in enumerate(words):
        is_run = not index or (index == first and bool(_INTERPRETER.fullmatch(words[0])))
        path, has_suffix = Path(word), Path(word).suffix.lower() in _INTERPRETERS
        if not (is_run or has_suffix) or not os.path.isfile(word):
            continue
        if not path.is_absolute() and ".." not in path.parts:
            return index
        # Not such as /usr/bin/env, which the VM has too.
        if is_run and (has_suffix or not path.is_absolute() or path.is_relative_to(Path.cwd())):
            return index
    return None


def is_command(first_word: str, is_after_dashes: bool) -> bool:
    """Whether ``dask-vm run`` is given something other than a Python script."""
    is_named_as_script = first_word.lower().endswith((".py", ".ipynb"))
    is_program = is_after_dashes and not (os.path.isfile(first_word) or is_named_as_script)
    return is_program or _is_other_program(first_word)


def _is_other_program(path: str | os.PathLike[str]) -> bool:
    """Whether it is a file to run, but not with Python."""
    suffix = Path(path).suffix.lower()
    if not os.path.isfile(path) or suffix == ".py":
        return False
    return suffix in _OTHER_LANGUAGES or bool(_NOT_PYTHON.match(_read(Path(path))))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(LARGEST_TEXT + 1).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ConfigurationError(
            f"{str(path)!r} cannot be read: {error}.", "Check its permissions."
        ) from None


def interpreter_of(path: Path) -> list[str]:
    """A script need not be executable, which on Windows none is."""
    source, suffix = _read(path), path.suffix.lower()
    if suffix == ".ipynb":
        check_python(path)
    if suffix != ".py" and source.startswith(b"#!"):
        return shlex.split(source[2:].splitlines()[0].decode(errors="replace"))
    if suffix in _INTERPRETERS:
        return [_INTERPRETERS[suffix]]
    if source.startswith(b"\x7fELF") and os.access(path, os.X_OK):
        return []
    raise ConfigurationError(
        f"It is not clear how to run {str(path)!r}.",
        "Put its interpreter before it, or give it a first line such as #!/bin/sh.",
    )


def with_unix_lines(path: Path) -> tempfile.TemporaryDirectory[str] | None:
    """A folder with a copy of a shell script from Windows, whose line ends a shell would run."""
    source = _read(path)
    is_shell = path.suffix.lower() in (".sh", ".bash", ".zsh") or re.match(rb"#!.*sh\b", source)
    clean = source.replace(b"\r\n", b"\n")
    if not is_shell or b"\0" in source or path.stat().st_size == len(clean):
        return None
    if path.stat().st_size > LARGEST_TEXT:
        return None
    folder = tempfile.TemporaryDirectory(prefix="dask-vm-")
    Path(folder.name, "script").write_bytes(clean)
    return folder


def check_python(path: Path) -> None:
    name = str(path)
    if not path.exists():
        raise ConfigurationError(f"There is no file {name!r}.", "Check the path.")
    if not path.is_file():
        raise ConfigurationError(f"{name!r} is not a file.", "Name a Python script.")
    if path.suffix.lower() == ".ipynb":
        raise ConfigurationError(
            f"{name!r} is a notebook, which cannot be run as a script.",
            "Convert it with `jupyter nbconvert --to script`, or open it with `dask-vm notebook`.",
        )
    source = _read(path)
    if path.suffix.lower() == ".pyc" or zipfile.is_zipfile(path):  # Python runs these too
        return
    if _is_other_program(path):
        raise ConfigurationError(
            f"{name!r} is not a Python script.", "Run it with Manager.run_command()."
        )
    if path.stat().st_size <= LARGEST_TEXT:
        try:
            compile(source, name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise ConfigurationError(
                f"{name!r} is not valid Python: {error}.", "Mend it, and run it again."
            ) from None
