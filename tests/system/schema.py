"""cloud-init's schema, taken from the distribution's package without installing it."""

import functools
import json
import subprocess

import jsonschema
import yaml

from tests.clouds.cache import cached


@functools.cache
def _load():
    (file,) = cached("cloud-init", (), _unpack).rglob("schema-cloud-config-v1.json")
    return json.loads(file.read_text(encoding="utf-8"))


def _unpack(folder):
    download = ["apt-get", "-qq", "download", "cloud-init"]
    if subprocess.run(download, cwd=folder).returncode:
        # A fresh machine has no package lists, or stale ones.
        subprocess.run(["apt-get", "-qq", "update"])
        subprocess.run(download, cwd=folder, check=True)
    (package,) = folder.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", package, folder / "files"], check=True)


def problems(user_data):
    if not user_data.startswith("#cloud-config\n"):
        return ["the first line is not #cloud-config"]
    config, schema = yaml.safe_load(user_data), _load()
    errors = jsonschema.Draft4Validator(schema).iter_errors(config)
    # Older schemas let a misspelt module pass, and cloud-init then ignores it.
    known = {key for module in schema["$defs"].values() for key in module.get("properties", ())}
    return [
        *(f"{error.json_path}: {error.message}" for error in errors),
        *(f"unknown key {key}" for key in config.keys() - known),
    ]
