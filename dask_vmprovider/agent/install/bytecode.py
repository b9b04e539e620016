"""Compiles the packages ahead of their import, which otherwise takes longer than the install.

This file's text is also run by the environment's own Python, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import py_compile
import re
import subprocess
import sys
import time
import zipfile
from importlib import metadata, util
from pathlib import Path
from typing import Iterator

# What Dask imports at its start, and then what most tasks do.
_FIRST = (
    *("distributed", "dask", "tornado", "toolz", "pyyaml", "jinja2", "click", "psutil", "zict"),
    *("packaging", "sortedcontainers", "cloudpickle", "msgpack", "fsspec", "urllib3", "numpy"),
    *("pandas", "python_dateutil", "pyarrow", "bokeh", "scipy"),
)
_UNUSED = re.compile(r"/(tests?|_?testing|f2py|distutils|sphinxext)/|/(conftest|\w*_test)\.py")
_running: list[subprocess.Popen[bytes]] = []


def unpack(archive: Path, folder: Path, python: str) -> None:
    """The client's bytecode, which is by its sources' paths, for this minor version of Python."""
    tag = "cpython-" + python.replace(".", "")
    with zipfile.ZipFile(archive) as zipped:
        for name in zipped.namelist():
            source = folder / name
            compiled = source.with_name("__pycache__") / f"{source.stem}.{tag}.pyc"
            compiled.parent.mkdir(parents=True, exist_ok=True)
            compiled.write_bytes(zipped.read(name))


def move_in(folder: Path, prefix: Path) -> None:
    """Put what was unpacked beside the packages that are here, and keep what they have."""
    # conda has the link python3.1 for python3.11.
    sites = (each for each in prefix.glob("lib/*/site-packages") if not each.parent.is_symlink())
    for site in sites:
        for cache in list(folder.rglob("__pycache__")):
            target = site / cache.relative_to(folder)
            moves = [(cache, target)]
            if target.exists():
                moves = [(each, target / each.name) for each in cache.iterdir()]
            for old, new in moves:
                if not new.exists():
                    with contextlib.suppress(OSError):  # such as a package that is not installed
                        old.rename(new)


def start(python: str, store: Path | None, delay: float = 0) -> None:
    """Compile everything on idle cores, from ``delay`` seconds on.

    Guests that share a ``store`` share their cores too. They compile only what Dask needs, once
    between them, and wait for it.
    """
    script = (pkgutil.get_data(__package__, "bytecode.py") or b"").decode()
    shares = min(os.cpu_count() or 1, 4 if store else 16)
    for share in range(shares):
        command = [python, "-I", "-c", script, str(share), str(shares), str(store or "")]
        command.append(str(delay))
        quiet = subprocess.DEVNULL
        _running.append(subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet))
        if not store and hasattr(os, "setpriority"):
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, _running[-1].pid, 19)
    for process in _running if store else ():
        process.wait()


def stop(after: float = 0) -> None:
    """A compiler would put folders back that an uninstall has removed."""
    deadline = time.monotonic() + after
    while _running:
        process = _running.pop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        process.kill()
        process.wait()


def _sources(only_first: bool) -> Iterator[tuple[Path, str, str]]:
    """Each file's site-packages, its distribution and version, and its name."""
    ranked = []
    for site in map(Path, sys.path):
        for info in site.glob("*.dist-info"):
            name = info.name.partition("-")[0].lower()
            if name in _FIRST or not only_first:
                ranked.append(((*_FIRST, name).index(name), info))
    for _, info in sorted(ranked):
        for line in (metadata.PathDistribution(info).read_text("RECORD") or "").splitlines():
            file = line.partition(",")[0]
            if file.endswith(".py") and not file.startswith("..") and not _UNUSED.search(file):
                yield info.parent, info.stem, file


def _compile(share: int, shares: int, store: str) -> None:
    # With the source's hash in it, bytecode is good in any environment or else ignored.
    mode = py_compile.PycInvalidationMode.CHECKED_HASH
    for site, release, file in list(_sources(only_first=bool(store)))[share::shares]:
        name = util.cache_from_source(file)
        compiled, kept = site / name, Path(store, release, name)
        if compiled.exists():
            continue
        if store and kept.exists():
            _link(kept, compiled)
        elif py_compile.compile(str(site / file), invalidation_mode=mode, quiet=2) and store:
            _link(compiled, kept)


def _link(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, link)
    except OSError:  # on another file system, say; a reader must never see half a file
        partial = link.with_name(f"{link.name}.{os.getpid()}")
        partial.write_bytes(source.read_bytes())
        partial.replace(link)


if __name__ == "__main__":
    time.sleep(float(sys.argv[4]))
    _compile(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
