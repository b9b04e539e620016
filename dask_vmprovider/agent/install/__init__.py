"""Installs the environment that the client planned.

A spec has a ``kind``:

- ``image``: use what the machine image has.
- ``packages``: ``python`` is the minor version, and ``python_patch`` the preferred release.
  ``targets`` has, for each architecture or for "local", where ``uv`` is, the ``conda`` packages'
  URLs by name, and the Python ``packages``. Each of those has a name, a version and its files,
  which are at a ``url`` or are a ``file`` of the bundle.
- ``docker``: an ``image``, ``arguments`` for ``docker run``, and whether to ``bootstrap`` Docker.

The last two may have ``indexes``, and the words of ``extra_pip`` and ``extra_conda``.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from ..steps import Context, Failure, Runtime
from . import packages, sources
from .indexes import PYPI
from .tools import NO_ROOM, Tools, write_private

BAKED = Path("/opt/dask-vm")
"""The agent's folder while an image is baked."""
_PIP_CONFIG = "pip.ini" if os.name == "nt" else "pip.conf"


def install(spec: Mapping[str, Any], context: Context) -> Runtime:
    """Bring the VM to ``spec``, doing only what an earlier call has not done."""
    with _explained():
        if spec["kind"] == "docker":
            from . import docker

            return docker.install(spec, context)
        if spec["kind"] == "packages":
            return _with_bytecode(Tools(spec, context))
        return packages.installed(BAKED) or _images_python()


def start_docker(spec: Mapping[str, Any], context: Context) -> None:
    from . import docker

    with _explained():
        docker.start(Tools(spec, context, shared=False))


def refresh(before: Mapping[str, Any], spec: Mapping[str, Any], context: Context) -> bool:
    """Go from one spec to the next if only pure Python code differs, and say whether it did."""
    with _explained():
        return before == spec or (
            spec["kind"] == "packages" and sources.swap(before, Tools(spec, context))
        )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failure("disk", "The disk filled up during the install.", NO_ROOM) from error
        raise Failure("install", f"The install failed: {error}.") from error


def _with_bytecode(tools: Tools) -> Runtime:
    from . import bytecode  # an image is baked without it

    bytecode.stop()
    runtime = packages.install(tools)
    write_private(tools.context.home / "env" / _PIP_CONFIG, _pip_config(tools))
    bytecode.start(runtime.python, tools.cache / "bytecode" if tools.shares_cache else None)
    return runtime


def _pip_config(tools: Tools) -> str:
    """Or Dask's PipInstall would look for a private package's name on PyPI."""
    settings = tools.spec["indexes"]
    urls = settings["indexes"]
    values = {
        "index-url": [url for url in urls[-1:] if url != PYPI],
        "extra-index-url": [url for url in urls[:-1] if url != PYPI],
        "no-index": [] if urls else ["true"],
        "find-links": settings["links"],
        "trusted-host": settings["insecure"],
        "cert": [tools.certificates] if tools.certificates else [],
    }
    return "[global]\n" + "".join(f"{k} = {' '.join(v)}\n" for k, v in values.items() if v)


def _images_python() -> Runtime:
    folders = [*os.get_exec_path(), "/opt/conda/bin"]
    others = [shutil.which(name, path=each) for each in folders for name in ("python3", "python")]
    probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('distributed'))"
    for python in dict.fromkeys(filter(None, [sys.executable, *others])):
        if subprocess.run([python, "-c", probe], capture_output=True, timeout=60).returncode == 0:
            path = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
            return Runtime(python, {"PATH": path})
    raise Failure(
        "install",
        "bootstrap=False installs nothing, and no Python on this image has Dask.",
        "Bake an image with get_cloud_init(), or drop bootstrap=False.",
    )
