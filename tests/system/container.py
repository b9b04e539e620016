"""A container image with the client's packages, built with no Docker on this computer."""

import sys
import tarfile
import tempfile

import yaml

from tests.clouds.cache import cached
from tests.clouds.system import image, index
from tests.system import packages

_ENV = {"PATH": f"{image.CONTAINER_PREFIX}/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
_SITE = f"{image.CONTAINER_PREFIX.lstrip('/')}/lib/python{image.PYTHON}/site-packages"
_LIBRARIES = ("dask", "distributed", "numpy", "pandas")


def push(host, modules, folder):
    """Put an image with Dask, pandas and these files in the host's registry, and name it."""
    pins = index.pins()
    libraries = cached("libraries", [pins[name] for name in _LIBRARIES], _pack_libraries)
    layers = [image.folder() / image.CONTAINER_BASE, libraries / "layer.tar"]
    host.disk = _disk_with(host, layers)
    with tarfile.open(folder / "modules.tar", "w") as layer:
        for module in modules:
            layer.add(module, f"{_SITE}/{module.name}")
    return host.registry.push("project", [*layers, folder / "modules.tar"], _ENV)


def _pack_libraries(folder):
    def needed(entry):
        return None if entry.name.endswith("/tests") else entry

    with tempfile.TemporaryDirectory() as site, tarfile.open(folder / "layer.tar", "w") as layer:
        place = ["--python", sys.executable, "--target", site, "--link-mode", "copy"]
        packages.install(*place, "--compile-bytecode", *_LIBRARIES)
        layer.add(site, _SITE, filter=needed)


def _disk_with(host, layers):
    """A disk whose Docker has the lower layers, which take minutes to unpack under emulation."""
    name = host.registry.push("base", layers, _ENV)
    config = {"runcmd": [["docker", "pull", "-q", name]], "power_state": {"mode": "poweroff"}}

    def bake(folder):
        console = host.bake("#cloud-config\n" + yaml.safe_dump(config), folder, 1200).console()
        assert f"]: {name}" in console, console

    return cached("docker-disk", (host.disk, layers, config), bake) / "disk.qcow2"
