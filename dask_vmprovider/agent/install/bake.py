"""Installs an environment while a machine image is made.

Its arguments are a spec's file, a folder, and "docker-only" to stop once Docker runs.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

from ..clouds import Cloud
from ..steps import Context, Failure
from .tools import Tools


def _no_bundle(name: str) -> Path:
    raise Failure("install", f"{name} is a local file, which cannot be baked in.")


def main(spec_file: str, home: str, step: str = "") -> None:
    spec = json.loads(Path(spec_file).read_text(encoding="utf-8"))
    context = Context(Path(home), Cloud(), lambda line: print(line, flush=True), _no_bundle)
    try:
        if spec["kind"] == "docker":  # user-data has room for only the one that is needed
            from . import docker

            if step == "docker-only":
                docker.start(Tools(spec, context))
                return
            docker.pull(Tools(spec, context))
        else:
            from . import packages

            python = packages.install(Tools(spec, context)).python
            # Its status is ignored, since some packages hold files that are not meant to compile.
            flags = ["-qq", "-j0", "-x", "/tests?/"]
            subprocess.call([python, "-m", "compileall", *flags, str(Path(home, "env"))])
    except Failure as failure:
        sys.exit(f"{failure.cause} {failure.remedy}")
    for cache in ("cache", "conda"):
        shutil.rmtree(Path(home, "install", cache), ignore_errors=True)
    print("The environment is baked.")


if __name__ == "__main__":
    main(*sys.argv[1:])
