"""Installs the environment that the client planned.

A spec has a ``kind``:

- ``image``: use what the machine image has.
- ``packages``: ``python`` is the minor version, and ``python_patch`` the preferred release.
  ``targets`` has, for each architecture or for "local", where ``uv`` is, the ``conda`` packages'
  URLs by name, and the Python ``packages``. Each of those has a name, a version and its files,
  which are at a ``url`` or are a ``file`` of the bundle. ``deferred`` has the modules of those
  that Dask may start without.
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
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from .. import apt
from ..steps import Context, Failure, Runtime
from . import bytecode as compiler
from . import deferred, image, packages, sources
from .indexes import PYPI
from .tools import NO_ROOM, Tools, write_private

BAKED = Path("/opt/dask-vm")
"""Where the user-data of ``get_cloud_init()`` installs."""
_COMPILER_DELAY = 15
"""With the client's bytecode there is no hurry, and even on an idle core it slows Dask's start."""
_PIP_CONFIG = "pip.ini" if os.name == "nt" else "pip.conf"


def install(
    spec: Mapping[str, Any], context: Context, bytecode: Callable[[], Path | None] = lambda: None
) -> Runtime:
    """Bring the VM to ``spec``, doing only what an earlier call has not done.

    ``bytecode`` brings the client's, if it has been sent by the time that the packages are in.
    """
    with explained():
        if spec["kind"] == "docker":
            from . import docker

            _prepare_for_docker(context)
            return docker.install(spec, context)
        if spec["kind"] == "packages":
            return _install_packages(Tools(spec, context), bytecode)
        return image.runtime(context) or packages.installed(BAKED) or _images_python()


def start_docker(spec: Mapping[str, Any], context: Context) -> None:
    from . import docker

    with explained():
        _prepare_for_docker(context)
        docker.start(Tools(spec, context, shared=False))


def _prepare_for_docker(context: Context) -> None:
    if context.gpus or not shutil.which("docker"):  # each may take an install
        apt.prepare(context)


def refresh(before: Mapping[str, Any], spec: Mapping[str, Any], context: Context) -> bool:
    """Go from one spec to the next if only pure Python code differs, and say whether it did."""
    with explained():
        if before == spec:
            return True
        deferred.finish(context.home / "env")
        return spec["kind"] == "packages" and sources.swap(before, Tools(spec, context))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failure("disk", "The disk filled up during the install.", NO_ROOM) from error
        raise Failure("install", f"The install failed: {error}.") from error


def _install_packages(tools: Tools, bytecode: Callable[[], Path | None]) -> Runtime:
    home, prefix = tools.context.home, tools.context.home / "env"
    compiler.stop()
    deferred.finish(prefix)
    image.adopt(tools)
    # A shared cache has them at once, and EXTRA_PIP_PACKAGES is resolved against them.
    may_defer = not (packages.read_state(home) or tools.shares_cache or tools.spec["extra_pip"])
    later = tools.target.get("deferred", {}) if may_defer else {}
    with tempfile.TemporaryDirectory(dir=tools.folder) as unpacked, ThreadPoolExecutor(1) as pool:

        def unpack() -> bool:
            archive = None if tools.shares_cache else bytecode()
            if archive:
                compiler.unpack(archive, Path(unpacked), tools.spec["python"])
            return bool(archive)

        early = pool.submit(unpack)  # while the installer waits for its downloads
        runtime = packages.install(tools, without=later)
        if has_bytecode := early.result() or unpack():
            compiler.move_in(Path(unpacked), prefix)
    write_private(prefix / _PIP_CONFIG, _pip_config(tools))
    store = tools.cache / "bytecode" if tools.shares_cache else None
    compiler.start(runtime.python, store, _COMPILER_DELAY if has_bytecode else 0)
    if not later:
        return runtime
    deferred.start(prefix, later, lambda: _install_the_rest(tools))
    # A program cannot be waited for as a module can, so the agent's own uv stands in meanwhile.
    path = os.pathsep.join([runtime.env["PATH"], os.path.dirname(tools.uv)])
    return Runtime(runtime.python, {**runtime.env, "PATH": path})


def _install_the_rest(tools: Tools) -> None:
    """Dask may be at work by now, so a failure costs only the tasks that import one of these."""
    try:
        with explained():
            packages.install(tools)
    except Failure as failure:
        missing = ", ".join(tools.target["deferred"])
        tools.context.log(f"Error: {failure.cause} This VM lacks {missing}.")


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
        "Make an image with `dask-vm bake`, or drop bootstrap=False.",
    )
