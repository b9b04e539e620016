"""Keeps one environment in step with the spec. It is changed in place, as Dask may be running."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Container, Mapping, Sequence

from ..steps import Runtime
from . import interpreter, lock
from .tools import Tools

STATE = "installed.json"


def installed(home: Path) -> Runtime | None:
    """The environment that an install in this folder has finished."""
    runtime = read_state(home).get("runtime")
    return Runtime(**runtime) if runtime else None


def read_state(home: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((home / "install" / STATE).read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return {}


def wanted_state(tools: Tools, without: Container[str] = ()) -> dict[str, Any]:
    return {
        "base": [tools.spec["python"], bool(tools.target["conda"]), tools.spec["extra_conda"]],
        "conda": tools.target["conda"],
        "packages": {p["name"]: p for p in tools.target["packages"] if p["name"] not in without},
        "extra_pip": tools.spec["extra_pip"],
    }


def runtime_of(prefix: Path) -> Runtime:
    return Runtime(_python(prefix), _activation(prefix))


def install(tools: Tools, without: Container[str] = ()) -> Runtime:
    spec, context = tools.spec, tools.context
    prefix, wanted = context.home / "env", wanted_state(tools, without)
    state = read_state(context.home) if os.path.exists(_python(prefix)) else {}
    if "runtime" in state and all(state.get(key) == wanted[key] for key in wanted):
        return Runtime(**state["runtime"])

    def save(**done: Any) -> None:
        state.update(done)
        tools.write(STATE, json.dumps(state))

    state.pop("runtime", None)
    if state.get("base") != wanted["base"]:
        state.clear()
        save()
        shutil.rmtree(prefix, ignore_errors=True)
        _create(tools, prefix)
        save(base=wanted["base"], conda=wanted["conda"], packages={})

    before, after = state["packages"], wanted["packages"]
    changed = [name for name in after if before.get(name) != after[name]]
    # Should the install be cut short, these are neither the old version nor the new.
    save(packages={**before, **dict.fromkeys(changed)})
    pip = ["--python", _python(prefix)]
    gone = sorted(set(before) - set(after))
    if gone:
        tools.run([tools.uv, "pip", "uninstall", *pip, *gone], "Removing packages", tools.uv_env)
    if state["conda"] != wanted["conda"]:
        _update_conda(tools, prefix, state["conda"], wanted["conda"])
        save(conda=wanted["conda"])
    if changed:
        command = [tools.uv, "pip", "install", *pip, "--no-deps"]
        # A local wheel changes without changing its version.
        command += [f"--reinstall-package={name}" for name in changed if name in before]
        lock.install(tools, command, [after[name] for name in changed])
    if spec["extra_pip"] and (changed or gone or state.get("extra_pip") != spec["extra_pip"]):
        command = [tools.uv, "pip", "install", *pip, *tools.extra_pip()]
        tools.run(command, "Installing EXTRA_PIP_PACKAGES", tools.uv_env)
    runtime = vars(runtime_of(prefix))
    save(packages=after, extra_pip=spec["extra_pip"], runtime=runtime)
    return Runtime(**state["runtime"])


def _python(prefix: Path) -> str:
    if os.name != "nt":
        return str(prefix / "bin" / "python")
    return str(
        prefix / ("python.exe" if (prefix / "conda-meta").exists() else "Scripts/python.exe")
    )


def _create(tools: Tools, prefix: Path) -> None:
    if tools.target["conda"]:
        _install_conda(tools, "create", prefix, list(tools.target["conda"].values()))
    elif tools.spec["extra_conda"]:
        interpreter.from_conda_forge(tools, prefix)
    else:
        interpreter.create(tools, prefix)
    if tools.spec["extra_conda"]:
        command = tools.micromamba("install", prefix, *tools.extra_conda())
        tools.run(command, "Installing EXTRA_CONDA_PACKAGES")


def _install_conda(tools: Tools, verb: str, prefix: Path, urls: Sequence[str]) -> None:
    file = tools.write("explicit.txt", "\n".join(["@EXPLICIT", *urls, ""]))
    command = tools.micromamba(verb, prefix, "--file", file)
    tools.run(command, f"Installing {len(urls)} conda packages")


def _update_conda(
    tools: Tools, prefix: Path, before: Mapping[str, str], after: Mapping[str, str]
) -> None:
    present = {path.name.rsplit("-", 2)[0] for path in prefix.glob("conda-meta/*.json")}
    stale = sorted(name for name in present & set(before) if before[name] != after.get(name))
    if stale:
        command = tools.micromamba("remove", prefix, "--force", "--no-prune-deps", *stale)
        tools.run(command, "Removing conda packages")
    fresh = [url for name, url in after.items() if before.get(name) != url]
    if fresh:
        _install_conda(tools, "install", prefix, fresh)


def _activation(prefix: Path) -> dict[str, str]:
    python = _python(prefix)
    env = {"PATH": os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])}
    env["CONDA_PREFIX" if (prefix / "conda-meta").exists() else "VIRTUAL_ENV"] = str(prefix)
    # GDAL, PROJ and others find their data through what these scripts set.
    scripts = sorted(map(str, prefix.glob("etc/conda/activate.d/*.sh")))
    bash = shutil.which("bash")
    if scripts and bash:
        show = "import json, os; print(json.dumps(dict(os.environ)))"
        source = 'for each in "${@:2}"; do . "$each"; done >&2; exec "$0" -c "$1"'
        reply = subprocess.run(
            [bash, "-c", source, python, show, *scripts],
            env={**os.environ, **env},
            capture_output=True,
            timeout=120,
        )
        after = json.loads(reply.stdout or "{}")
        shells_own = ("_", "PWD", "SHLVL")
        env.update(
            {k: v for k, v in after.items() if os.environ.get(k) != v and k not in shells_own}
        )
    return env
