"""A PEP 503 index of the packages that this Python has, for a network with no way to PyPI."""

import functools
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from tests.clouds.cache import cached
from tests.clouds.web import Response

BUILD_TOOLS = ("hatchling", "editables", "setuptools>=77", "wheel")
"""What the client needs to make wheels of editable packages."""


def pins():
    """The version of each package that this Python got from an index."""
    return {
        canonicalize_name(each.name): Version(each.version)
        for each in importlib.metadata.distributions()
        if each.read_text("WHEEL") and not each.read_text("direct_url.json")
    }


def wheelhouse():
    """A folder of wheels for ``pins()`` and the build tools. Those it lacks are downloaded."""
    folder = cached("wheels", BUILD_TOOLS, lambda folder: _download(folder, BUILD_TOOLS))
    present = {parse_wheel_filename(wheel.name)[:2] for wheel in folder.glob("*.whl")}
    if missing := set(pins().items()) - present:
        _download(folder, ["--no-deps", *(f"{name}=={version}" for name, version in missing)])
    return folder


def _download(folder, arguments):
    pip = [sys.executable, "-m", "uv", "tool", "run", "--quiet", "--python", sys.executable, "pip"]
    with tempfile.TemporaryDirectory(dir=folder) as partial:
        subprocess.run([*pip, "wheel", "-qq", "--wheel-dir", partial, *arguments], check=True)
        for wheel in Path(partial).iterdir():
            wheel.rename(folder / wheel.name)


class Index:
    def __init__(self, folder):
        self.requests = 0
        self._wheels = {wheel.name: wheel for wheel in folder.glob("*.whl")}

    def __call__(self, request):
        self.requests += 1
        match request.path.strip("/").split("/"):
            case ["simple", project] if links := self._links(canonicalize_name(project)):
                page = f"<!DOCTYPE html><html><body>\n{links}</body></html>"
                return Response(200, page.encode(), {"Content-Type": "text/html"})
            case ["files", name] if name in self._wheels:
                wheel = self._wheels[name]
                body = b"" if request.method == "HEAD" else wheel.read_bytes()
                return Response(200, body, {"Content-Length": wheel.stat().st_size})
        return Response(404)

    def _links(self, project):
        return "".join(
            f'<a href="../../files/{name}#sha256={_sha256(wheel)}">{name}</a>\n'
            for name, wheel in self._wheels.items()
            if parse_wheel_filename(name)[0] == project
        )


@functools.cache
def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
