"""Checks requests against Microsoft's own management packages, which are fetched once."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from tests.clouds.azure.wire import ArmError
from tests.clouds.cache import cached

PACKAGES = (
    *("azure-mgmt-authorization==4.0.0", "azure-mgmt-compute==39.1.0"),
    *("azure-mgmt-devtestlabs==9.0.1", "azure-mgmt-msi==7.1.0", "azure-mgmt-network==33.2.0"),
    *("azure-mgmt-resource==26.0.0", "azure-mgmt-resource-deployments==2.0.0"),
    "azure-mgmt-storage==25.3.0",
)
_EXTRACT = Path(__file__).with_name("extract.py")
_PLAIN = {"str": str, "int": int, "float": int | float, "bool": bool}


@functools.cache
def load():
    def fill(folder):
        with tempfile.TemporaryDirectory() as target:
            install = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable]
            subprocess.run([*install, "--target", target, *PACKAGES], check=True)
            found = subprocess.check_output([sys.executable, "-I", _EXTRACT, target])
        (folder / "models.json").write_bytes(found)

    folder = cached("azure-models", (PACKAGES, _EXTRACT.read_text()), fill)
    return json.loads((folder / "models.json").read_text())


def check_route(method, path, version):
    words = path.lower().split("/")
    versions = {
        each
        for word in {*words[-2:]}
        for pattern, each in _routes(method, word)
        if pattern.fullmatch(path)
    }
    if not versions:
        raise ArmError(400, "InvalidResourceType", f"Nothing answers {method} {path}.")
    if version not in versions:
        message = f"The api-version '{version}' is invalid. Supported: {sorted(versions)}."
        raise ArmError(400, "InvalidApiVersionParameter", message)


@functools.lru_cache(4096)
def _routes(method, word):
    """Those whose last fixed word is this one."""
    return [(_pattern(url), version) for url, version in _by_word().get((method, word), ())]


@functools.cache
def _by_word():
    found = {}
    for method, url, version in load()["routes"]:
        fixed = [each for each in url.lower().split("/") if each and "{" not in each]
        if fixed:
            found.setdefault((method, fixed[-1]), []).append((url, version))
    return found


def _pattern(url):
    text = re.sub(r"\{\w+\}", "[^/]+", url.rstrip("/").replace("{scope}", ".+"))
    return re.compile(text, re.IGNORECASE)


def check_body(root, body):
    _check(load()["roots"][root], body, root)


def _check(kind, value, where):
    def refuse(why):
        raise ArmError(400, "InvalidRequestContent", f"The request is invalid: {where} {why}.")

    name, *rest = kind
    wanted = {"model": dict, "dict": dict, "list": list, "enum": str, **_PLAIN}.get(name, object)
    if not isinstance(value, wanted) or (isinstance(value, bool) and name in ("int", "float")):
        refuse(f"must be a {name}")
    if name == "enum" and value.lower() not in rest[0]:
        refuse(f"cannot be '{value}'")
    for each in value if name == "list" else value.values() if name == "dict" else ():
        _check(rest[0], each, where)
    for key, each in value.items() if name == "model" else ():
        fields = load()["models"][rest[0]]
        if key not in fields:
            refuse(f"has no writable member '{key}'")
        _check(fields[key], each, f"{where}.{key}")
