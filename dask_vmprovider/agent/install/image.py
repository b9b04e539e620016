"""The environment in an image of ``dask-vm bake``: saving it there, and starting from it.

Its contents are listed by name and version, or by a salted digest where a login could be part of
the name. Images outlive releases, so readers of FORMAT 1 must go on reading it.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from typing import Any, Mapping, Sequence

from ..steps import Context, Failure, Runtime
from . import bytecode, deferred, packages
from .tools import Tools

FORMAT = 1
_FOLDER = "opt/dask-vm/image"
_COMPILE_SECONDS = 90
"""What is used most comes first, and each VM does the rest in the background."""
_KEPT = ("env", "install/python", "install/uv-*", "install/micromamba-*")
_SAYS_WHENCE = ("lib/*/site-packages/*.dist-info/direct_url.json", "conda-meta/*")


def save(
    spec: Mapping[str, Any], lines: Sequence[str], secrets: Sequence[str], context: Context
) -> None:
    folder, salt = context.root / _FOLDER, os.urandom(16).hex()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    contents = {"format": FORMAT, "salt": salt, "bootstrap": [len(lines), _digest(lines, salt)]}
    if spec["kind"] == "packages":
        tools = Tools(spec, context)
        contents["environment"] = _save_packages(tools, secrets, salt)
        context.log("Copying the environment to the disk.")
        for source in (path for each in _KEPT for path in context.home.glob(each)):
            target = folder / source.relative_to(context.home)
            shutil.copytree(source, target, symlinks=True)
    (folder / "contents.json").write_text(json.dumps(contents), encoding="utf-8")


def _save_packages(tools: Tools, secrets: Sequence[str], salt: str) -> dict[str, Any]:
    prefix = tools.context.home / "env"
    deferred.finish(prefix)
    bytecode.stop()
    # The user's own code may hold secrets, and travels with each start anyway.
    local = {each["name"] for each in tools.target["packages"] if _is_local(each)}
    python = packages.install(tools, without=local).python
    tools.context.log("Compiling the packages.")
    bytecode.start(python, None)
    bytecode.stop(after=_COMPILE_SECONDS)
    for compiled in list(prefix.rglob("__pycache__/*")):
        if not (compiled.parents[1] / f"{compiled.name.partition('.')[0]}.py").exists():
            compiled.unlink()
    (prefix / "pip.conf").unlink()
    for path in (path for each in _SAYS_WHENCE for path in prefix.glob(each) if path.is_file()):
        text = path.read_bytes()
        for secret in secrets:
            text = text.replace(secret.encode(), b"***")
        path.unlink()  # it may be a link into uv's cache
        path.write_bytes(text)
    state = packages.read_state(tools.context.home)
    return {
        "base": _digest(state["base"], salt),
        "extra_pip": _digest(state["extra_pip"], salt),
        "packages": {name: _release(each) for name, each in state["packages"].items()},
        "conda": {name: _conda_file(url) for name, url in state["conda"].items()},
    }


def lines_to_run(lines: Sequence[str], context: Context) -> Sequence[str]:
    """Those of ``extra_bootstrap`` that follow the ones which ran when the image was baked."""
    contents = _contents(context) if lines else {}
    count, digest = contents.get("bootstrap", (0, ""))
    if count and _digest(lines[:count], contents["salt"]) == digest:
        context.log(f"The image has run the first {count} lines of extra_bootstrap already.")
        return lines[count:]
    return lines


def adopt(tools: Tools) -> None:
    """Take the image's environment for one that an earlier install has made."""
    contents = _unpack(tools.context)
    if not contents or packages.read_state(tools.context.home):
        return
    held, wanted = contents["environment"], packages.wanted_state(tools)

    def is_same(key: str) -> bool:
        return bool(held[key] == _digest(wanted[key], contents["salt"]))

    def kept(name: str, release: str) -> Any:
        package = wanted["packages"].get(name)
        # The pip that is only there for PipInstall is whichever is newest on the day.
        return package if package and (name == "pip" or _release(package) == release) else None

    urls = wanted["conda"]
    state: dict[str, Any] = {
        "base": wanted["base"] if is_same("base") else None,
        "extra_pip": wanted["extra_pip"] if is_same("extra_pip") else None,
        "packages": {name: kept(name, each) for name, each in held["packages"].items()},
        "conda": {
            name: urls[name] if _conda_file(urls.get(name, "")) == file else None
            for name, file in held["conda"].items()
        },
    }
    tools.write(packages.STATE, json.dumps(state))
    remote = [name for name, each in wanted["packages"].items() if not _is_local(each)]
    lacking = [name for name in remote if not state["packages"].get(name)]
    if not is_same("base"):
        tools.context.log("The image has another Python, so its environment is made anew.")
    elif lacking:
        tools.context.log(f"The image lacks this release of: {', '.join(lacking)}.")


def runtime(context: Context) -> Runtime | None:
    """The image's environment as it is, for ``bootstrap=False``."""
    return packages.runtime_of(context.home / "env") if _unpack(context) else None


def _unpack(context: Context) -> dict[str, Any]:
    """Move the environment back to where it was made. Empty if the image has none."""
    contents, folder = _contents(context), context.root / _FOLDER
    if "environment" not in contents:
        return {}
    (context.home / "install").mkdir(mode=0o700, exist_ok=True)
    for source in [path for each in _KEPT for path in folder.glob(each)]:
        shutil.move(str(source), context.home / source.relative_to(folder))
    return contents


def _contents(context: Context) -> dict[str, Any]:
    path = context.root / _FOLDER / "contents.json"
    contents = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if contents.get("format", FORMAT) > FORMAT:
        raise Failure("install", "A later release baked this image.", "Upgrade, or bake it again.")
    return dict(contents)


def _is_local(package: Mapping[str, Any]) -> bool:
    return any("file" in each for each in package.get("wheels") or [package.get("sdist", {})])


def _release(package: Mapping[str, Any]) -> str:
    """Not its URL, which changes with the mirror. A file of no index's goes by its hash too."""
    file = package["wheels"][0] if package.get("direct") or _is_local(package) else {}
    return " ".join(filter(None, [package["version"], file.get("sha256")]))


def _conda_file(url: str) -> str:
    return url.partition("#")[0].rpartition("/")[2]


def _digest(value: Any, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", json.dumps(value).encode(), salt.encode(), 50_000).hex()
