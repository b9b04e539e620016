"""An index on loopback, a client's virtual environment, and a folder that stands in for a VM."""

import base64
import dataclasses
import functools
import hashlib
import http.server
import json
import os
import platform
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

from uv import find_uv_bin

from dask_vmprovider.agent.clouds import Cloud
from dask_vmprovider.agent.install import install, refresh
from dask_vmprovider.agent.steps import Context
from dask_vmprovider.environment.client import Client
from dask_vmprovider.environment.plan import make_plan
from dask_vmprovider.options.environment import EnvironmentOptions

HERE = platform.machine()
OTHER = "aarch64" if HERE == "x86_64" else "x86_64"
LINUX = f"py3-none-manylinux_2_17_{HERE}"
MAC = "py3-none-macosx_11_0_arm64"
PLATFORMS = {
    "macos": ("posix", "darwin", "Darwin", "arm64"),
    "windows": ("nt", "win32", "Windows", "AMD64"),
}


def make_wheel(folder, name, version="1.0", requires=(), tag="py3-none-any", files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    members = {
        **(files or {f"{name.replace('-', '_')}.py": f"version = {version!r}\n"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*members, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return path


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


_BACKEND = """
import pathlib, zipfile
def build(folder, members):
    info = "{name}-1.0.dist-info/"
    members[info + "METADATA"] = "Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n{needs}"
    members[info + "WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    members[info + "RECORD"] = "".join(each + ",,\\n" for each in [*members, info + "RECORD"])
    with zipfile.ZipFile(folder + "/{name}-1.0-py3-none-any.whl", "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return "{name}-1.0-py3-none-any.whl"
def build_wheel(folder, *_, **__):
    return build(folder, {{str(p): p.read_text() for p in pathlib.Path("{name}").rglob("*.py")}})
def build_editable(folder, *_, **__):
    return build(folder, {{"{name}.pth": {pth}}})
"""


def make_project(root, name, requires=(), import_hook=False):
    """A project with a build backend of its own, which needs no index."""
    here = "str(pathlib.Path.cwd())"
    pth = f"'import sys; sys.path.append(%r)' % {here}" if import_hook else here
    needs = "".join(f"Requires-Dist: {each}\\n" for each in requires)
    system = 'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {
        "pyproject.toml": f"[build-system]\n{system}\n",
        "backend.py": _BACKEND.format(name=name, needs=needs, pth=pth),
        f"{name}/__init__.py": "version = 'first'\n",
    }
    return write(root, files)


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


class Index:
    """A PEP 503 index of a folder. With ``hashes`` false it is a plain listing."""

    def __init__(self, folder, login=None, hashes=True, tls=None):
        self.folder = folder
        self.requests = []
        self.before_request = lambda path: None
        self.refusal = lambda path: None
        """May give the status and the headers of an answer with no body."""
        folder.mkdir(parents=True, exist_ok=True)
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                index.before_request(self.path)
                index.requests.append(self.path)
                if refusal := index.refusal(self.path):
                    self.send_response(refusal[0])
                    for name, value in {"Content-Length": 0, **refusal[1]}.items():
                        self.send_header(name, str(value))
                    return self.end_headers()
                expected = login and "Basic " + base64.b64encode(login.encode()).decode()
                if login and self.headers["Authorization"] != expected:
                    return self.send_error(401)
                return super().send_head()

            def log_message(self, *_):
                pass

        handler = functools.partial(Handler, directory=folder)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._hashes = hashes
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}/"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, name, *arguments, **keywords):
        return self.publish(name, make_wheel(self.folder / name, name, *arguments, **keywords))

    def publish(self, name, file):
        page = self.folder / name / "index.html"
        page.parent.mkdir(exist_ok=True)
        if file.parent != page.parent:
            os.link(file, page.parent / file.name)
        if self._hashes:
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            with page.open("a") as html:
                html.write(f'<a href="{file.name}#sha256={digest}">{file.name}</a>\n')
        return page.parent / file.name

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Laptop:
    """A real virtual environment, and a folder for a script."""

    def __init__(self, root):
        self.prefix = root / "my env@1"
        self.work = root / "my work@2"
        self.wheels = root / "wheels"
        self.platform = None
        self.work.mkdir(parents=True)
        self._uv("venv", "--python", sys.executable, self.prefix)

    def _uv(self, *arguments):
        done = subprocess.run([find_uv_bin(), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def install(self, *arguments):
        platform = ["--python-platform", self.platform] if self.platform else []
        self._uv("pip", "install", "--python", self.prefix, *platform, *arguments)

    def uninstall(self, *names):
        self._uv("pip", "uninstall", "--python", self.prefix, *names)

    @property
    def client(self):
        [site] = self.prefix.glob("lib/python*.??/site-packages")
        client = Client(self.prefix, [site], self.work, self.work / "job.py")
        keys = ("os_name", "sys_platform", "platform_system", "platform_machine")
        changed = dict(zip(keys, PLATFORMS.get(self.platform, ()), strict=False))
        return dataclasses.replace(client, markers={**client.markers, **changed})

    def resolve(self, architectures=(HERE,), **options):
        return make_plan(load(**options), architectures, self.wheels, self.client)


def load(**options):
    class Options(EnvironmentOptions):
        section = "local"

    return Options.load(options)


def _as_sent(environment):
    return json.loads(json.dumps(environment.spec))


class Machine:
    def __init__(self, home):
        self.home = home
        self.log = []
        self.runtime = None
        (home / "files").mkdir(parents=True)

    def install(self, environment):
        self.runtime = install(_as_sent(environment), self._context(environment))
        return self

    def refresh(self, before, environment):
        """Whether the change could be made with no install."""
        return refresh(_as_sent(before), _as_sent(environment), self._context(environment))

    def _context(self, environment):
        def fetch(name):
            return Path(shutil.copy(environment.files[name], self.home / "files" / name))

        return Context(self.home, Cloud(), self.log.append, fetch)

    def python(self, code):
        command, env = self.runtime.command(["-c", code], {})
        done = subprocess.run(command, env=env, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @property
    def versions(self):
        listing = "{d.name: d.version for d in m.distributions()}"
        return json.loads(
            self.python(f"import json, importlib.metadata as m; print(json.dumps({listing}))")
        )


def planned(environment, architecture=HERE):
    packages = environment.spec["targets"][architecture]["packages"]
    return {each["name"]: each["version"] for each in packages}


def members(environment, name):
    [path] = [path for file, path in environment.files.items() if file.startswith(f"{name}-")]
    with zipfile.ZipFile(path) as wheel:
        return {each for each in wheel.namelist() if ".dist-info/" not in each}
