"""Runs Dask in the user's container image."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..steps import Context, Failure, Runtime
from . import throttling
from .tools import Tools, write_private

_LABEL = "dask-vm-agent"
_THIS_RUN = f"{_LABEL}={uuid.uuid4().hex}"
"""Marks the Dask processes of this agent, as opposed to an earlier one's and to probes."""
_CONDA_PREFIX = "/opt/dask-vm-conda"
# Dask's own images install these at every start, and would install them a second time.
_INSTALLED_HERE = ("EXTRA_PIP_PACKAGES", "EXTRA_CONDA_PACKAGES")
_PROBE = """import json, os, sys, sysconfig
print("dask-vm", json.dumps({
    "python": sys.executable, "prefix": sys.prefix, "version": "%d.%d" % sys.version_info[:2],
    "conda": os.path.isdir(sys.prefix + "/conda-meta"), "site": sysconfig.get_path("purelib"),
}))"""
_WITH_ENV = """import json, os, sys
os.execve(sys.argv[2], sys.argv[2:], {**os.environ, **json.loads(sys.argv[1])})"""


@dataclass
class Container(Runtime):
    docker: str = "docker"
    image: str = ""
    home: Path = Path()
    arguments: Sequence[str] = ()
    """The user's, which come last so that they win."""
    use_entrypoint: bool = True
    """Whether the image's entrypoint runs the command that it is given."""
    gpus: bool = False

    def command(
        self, arguments: Sequence[str], env: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        self.remove_old()
        flags = ["--rm", "--init"]
        if self.gpus and not any(word.startswith("--gpus") for word in self.arguments):
            flags += ["--gpus", "all"]
        command, passed = self.run_command([self.python, *arguments], env, *flags, label=_THIS_RUN)
        return command, {**os.environ, **passed}

    def run_command(
        self, inside: Sequence[str], env: Mapping[str, str], *flags: str, label: str = _LABEL
    ) -> tuple[list[str], dict[str, str]]:
        """``docker run``, and the variables that it must find in its own environment."""
        env = {k: v for k, v in {**self.env, **env}.items() if k not in _INSTALLED_HERE}
        # A file keeps PATH and DOCKER_HOST away from the docker command, but has a line a value.
        passed = {k: v for k, v in env.items() if {"\n", "\r"} & set(v) or len(v) > 10_000}
        lines = "".join(f"{k}={v}\n" for k, v in env.items() if k not in passed)
        command = [self.docker, "run", "-i", *flags, "--label", label]
        # Workers that start together differ in their variables, and must not share the file.
        name = f"container-{hashlib.sha256(lines.encode()).hexdigest()[:16]}.env"
        command += ["--env-file", write_private(self.home / "install" / name, lines)]
        command += [word for name in passed for word in ("--env", name)]
        # Only root can read the agent's folder.
        command += ["--volume", f"{self.home}:{self.home}", "--user", "0:0"]
        if not any(word.partition("=")[0] in ("--net", "--network") for word in self.arguments):
            command += ["--network", "host"]
        command += self.arguments
        if self.use_entrypoint:
            return [*command, self.image, *inside], passed
        return [*command, "--entrypoint", inside[0], self.image, *inside[1:]], passed

    def remove_old(self) -> None:
        """A container outlives a ``docker run`` that was killed, and would keep Dask's ports."""
        every, ours = (
            set((_ask([self.docker, "ps", "-aq", "--filter", f"label={label}"]) or "").split())
            for label in (_LABEL, _THIS_RUN)
        )
        if every - ours:
            _ask([self.docker, "rm", "--force", *every - ours])


def _ask(command: Sequence[str]) -> str | None:
    """What a command prints, or None if it fails."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        reply = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", timeout=120
        )
        if reply.returncode == 0:
            return reply.stdout.strip()
    return None


def install(spec: Mapping[str, Any], context: Context) -> Runtime:
    # The containers see only the agent's folder, so the tools and their caches have to be in it.
    tools = Tools(spec, context, shared=False)
    docker = pull(tools)
    if context.gpus:
        _let_containers_see_gpus(tools)
    arguments = _expand(spec["arguments"])
    container = Container(
        "", {}, docker, spec["image"], context.home, arguments, gpus=bool(context.gpus)
    )
    key = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:16]
    record = tools.folder / f"container-{key}.json"
    if record.exists():
        known = replace(container, **json.loads(record.read_text(encoding="utf-8")))
        if _has_image(docker, known.image):
            return known
    facts = _probe(tools, container)
    if spec["extra_conda"] or spec["extra_pip"]:
        _add_extras(tools, container, facts, f"dask-vm-extras:{key}")
    kept = {name: getattr(container, name) for name in ("python", "image", "use_entrypoint")}
    tools.write(record.name, json.dumps(kept))
    return container


def pull(tools: Tools) -> str:
    """See that Docker runs and has the image, and return its command."""
    docker = start(tools)
    image = tools.spec["image"]
    if not _has_image(docker, image):
        registry = image.partition("/")[0]
        login = tools.context.cloud.registry_login(registry) if "/" in image else None
        # Not in root's home, which would put the token into a baked image.
        env = {"DOCKER_CONFIG": str(tools.folder / "docker")} if login else {}
        if login:
            command = [docker, "login", "--username", login[0], "--password-stdin", registry]
            tools.run(command, f"Logging in to {registry}", env, stdin=login[1])
        try:
            tools.run([docker, "pull", "--quiet", image], f"Pulling {image}", env)
        except Failure as failure:
            if failure.kind == "install":
                failure.remedy = "Check docker_image, and that the VM's identity may pull it."
            raise
    return docker


def _has_image(docker: str, image: str) -> bool:
    return _ask([docker, "image", "inspect", "--format", "{{.Id}}", image]) is not None


def start(tools: Tools) -> str:
    """See that Docker is installed and runs, and return its command."""
    if not shutil.which("docker"):
        remedy = "Use a machine image that has it, or install it in extra_bootstrap."
        if not tools.spec["bootstrap"]:
            raise Failure("install", "bootstrap=False, and this image has no Docker.", remedy)
        if shutil.which("apt-get"):
            _apt_install(tools, "docker.io", "Installing Docker")
        elif shutil.which("yum"):
            tools.run(["yum", "install", "-y", "docker"], "Installing Docker")
        else:
            raise Failure("install", "This image has no Docker, apt-get or yum.", remedy)
    docker = shutil.which("docker") or "docker"
    if _ask([docker, "version"]) is None:
        tools.run(["systemctl", "start", "docker"], "Starting Docker")
    return docker


def _let_containers_see_gpus(tools: Tools) -> None:
    """``docker run --gpus`` needs NVIDIA's container toolkit, which a driver alone lacks."""
    if shutil.which("nvidia-container-runtime-hook"):
        return
    try:
        if not (tools.spec["bootstrap"] and shutil.which("apt-get")):
            raise Failure("gpu", "")
        _apt_install(tools, "nvidia-container-toolkit", "Installing NVIDIA's container toolkit")
    except throttling.Throttled:
        raise
    except Failure as failure:
        raise Failure(
            "gpu",
            "GPUs cannot be passed into the container without NVIDIA's container toolkit.",
            "Use a machine image that has it, or install it in extra_bootstrap.",
            failure.tail,
        ) from failure
    tools.run(["systemctl", "restart", "docker"], "Restarting Docker")


def _apt_install(tools: Tools, package: str, doing: str) -> None:
    apt = ["apt-get", "-qy", "-o", "DPkg::Lock::Timeout=180"]
    apt += ["-o", "Acquire::http::Timeout=10", "-o", "Acquire::Retries=1"]
    env = {"DEBIAN_FRONTEND": "noninteractive"}
    tools.run([*apt, "-o", "APT::Update::Error-Mode=any", "update"], "Updating apt", env)
    tools.run([*apt, "install", package], doing, env)


def _expand(text: str) -> list[str]:
    """The words that a shell makes of docker_args."""
    if not text:
        return []
    # In an array, the text may span lines.
    script = f"words=(\n{text}\n) && printf '%s\\0' \"${{words[@]}}\"\n"
    try:
        reply = subprocess.run(
            ["bash"], input=script, capture_output=True, encoding="utf-8", timeout=120
        )
    except subprocess.TimeoutExpired:
        raise Failure("install", "A command in docker_args ran for over two minutes.") from None
    if reply.returncode:
        # Bash goes on to quote the text, which may hold a secret.
        said = reply.stderr.splitlines()[:1]
        raise Failure("install", "docker_args is not valid shell text.", "Mend it.", said)
    return list(filter(None, reply.stdout.split("\0")))


def _probe(tools: Tools, container: Container) -> dict[str, Any]:
    """Find the image's Python: through its entrypoint, which may activate it, or else without."""
    said: list[str] = []
    for use_entrypoint in (True, False):
        container.use_entrypoint = use_entrypoint
        for python in ("python", "python3"):
            command, _ = container.run_command([python, "-c", _PROBE], {}, "--rm")
            try:
                reply = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                    timeout=120,
                )
            except subprocess.TimeoutExpired:  # the entrypoint is a server of its own
                container.remove_old()
                break
            for line in reply.stdout.splitlines():
                if line.startswith("dask-vm {"):
                    facts: dict[str, Any] = json.loads(line.partition(" ")[2])
                    container.python = facts["python"]
                    tools.context.log(f"{container.image} has Python {facts['version']}.")
                    return facts
            said += (reply.stdout + reply.stderr).splitlines()[-5:]
    raise Failure(
        "install",
        f"Python cannot be started in {container.image}.",
        "The image needs python or python3 on its PATH. Check docker_args too.",
        list(dict.fromkeys(said)),
    )


def _add_extras(tools: Tools, container: Container, facts: Mapping[str, Any], tag: str) -> None:
    """Install into a new image, so that no later start has to do it again."""

    def layer(inside: Sequence[str], doing: str) -> None:
        id_file = tools.folder / "container.id"
        command, _ = container.run_command(inside, {}, "--cidfile", str(id_file))

        def attempt() -> None:
            id_file.unlink(missing_ok=True)
            tools.run_once(command, doing)

        throttling.retrying(attempt, tools.context.log)
        made = id_file.read_text(encoding="utf-8").strip()
        tools.run([container.docker, "commit", made, tag], "Saving the image")
        _ask([container.docker, "rm", made])
        container.image = tag

    if tools.spec["extra_conda"]:
        doing = "Installing EXTRA_CONDA_PACKAGES"
        if facts["conda"]:
            layer(tools.micromamba("install", facts["prefix"], *tools.extra_conda()), doing)
        else:  # they go beside the image's Python, which looks there last
            wanted = tools.extra_conda(f"python={facts['version']}")
            layer(tools.micromamba("create", _CONDA_PREFIX, *wanted), doing)
            hook = f"{_CONDA_PREFIX}/lib/python{facts['version']}/site-packages\n"
            hook += f"import os; os.environ['PATH'] += ':{_CONDA_PREFIX}/bin'\n"
            write = f"open({facts['site'] + '/dask-vm-conda.pth'!r}, 'w').write({hook!r})"
            layer([container.python, "-c", write], "Linking the conda packages")
    if tools.spec["extra_pip"]:
        if "targets" in tools.spec:
            # An image keeps its container's variables, and these would mislead the user's uv.
            inside = [container.python, "-c", _WITH_ENV, json.dumps(tools.uv_env), tools.uv, "pip"]
            inside += ["install", "--python", container.python, "--link-mode", "copy"]
            inside += ["--break-system-packages"]
        else:  # with bootstrap=False the client has not looked for uv
            inside = [container.python, "-m", "pip", "install"]
        layer([*inside, *tools.extra_pip()], "Installing EXTRA_PIP_PACKAGES")
