"""What software the VMs run."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.options import package_lists, parse
from dask_vmprovider.options.declare import Alias, Declared, option
from dask_vmprovider.options.environment_file import EnvironmentFile

EXTRA_PIP = "EXTRA_PIP_PACKAGES"
EXTRA_CONDA = "EXTRA_CONDA_PACKAGES"


def _package_sync(value: Any) -> bool:
    if isinstance(value, list | tuple):
        raise ValueError("must be true or false. List packages in package_sync_only")
    return parse.boolean(value)


def _names(value: Any) -> tuple[str, ...]:
    names = parse.names(value)
    if not all(re.fullmatch(r"[\w.*?-]+", name) for name in names):
        raise ValueError('must hold bare names or patterns, such as "torch" or "nvidia-*"')
    return tuple(re.sub(r"[-_.]+", "-", name).lower() for name in names)


def _image(value: Any) -> str:
    name = parse.text(value)
    if not re.fullmatch(r"\w[\w.:/@-]*", name) or "://" in name:
        raise ValueError('must name an image, such as "ghcr.io/dask/dask:latest"')
    return name


def _shell_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(parse.text, value))
    return parse.text(value)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EnvironmentOptions(Declared):
    """The software that the VMs get."""

    aliases: ClassVar[Mapping[str, Alias]] = {
        # Coiled's
        "container": Alias("docker_image"),
        "environ": Alias("env_vars"),
    }

    bootstrap: bool = option(
        True, parse.boolean, "False installs and resolves nothing, and uses what the image has."
    )
    package_sync: bool | None = option(
        None,
        _package_sync,
        """Give the VMs this computer's packages and the modules beside the script. On unless
        `pip`, `conda` or `docker_image` is given. False installs only Dask and NumPy.""",
    )
    package_sync_ignore: tuple[str, ...] = option(
        (), _names, 'Packages and modules to leave out, by name or by a pattern such as "jupyter*".'
    )
    package_sync_only: tuple[str, ...] = option(
        (), _names, "Sync only these packages, Dask, and what they depend on."
    )
    pip: tuple[str, ...] | str = option(
        (),
        package_lists.pip,
        """Requirements, requirements files or a pyproject.toml, to install beside Dask in place of
        package sync.""",
        secret=True,
    )
    conda: tuple[str, ...] | str = option(
        (),
        package_lists.conda,
        "Conda packages, or an environment file, to install beside Dask in place of package sync.",
        secret=True,
    )
    docker_image: str | None = option(
        None, _image, "Run Dask in this container image, which must have the client's Dask."
    )
    docker_args: str | None = option(
        None, _shell_text, "More arguments for `docker run`, as shell text.", secret=True
    )
    env_vars: Mapping[str, str] = option(
        {},
        parse.variables,
        """Environment variables for the scheduler and the workers. They travel in the bundle.
        None leaves one unset. `EXTRA_PIP_PACKAGES` and `EXTRA_CONDA_PACKAGES` install more
        packages.""",
        secret=True,
    )
    files: tuple[str, ...] = option(
        (),
        parse.many(parse.text, commas=False),
        """Files, folders and globs to put into the working folder of the scheduler and of every
        worker. A relative path keeps its place, so `open("data/rates.csv")` works there too.
        `sync()` sends changes.""",
        overridable=True,
    )
    max_bundle_size: int = option(
        "1 GiB",
        parse.size,
        "The most that local packages and `files` may weigh together. Every VM downloads them.",
        overridable=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        trims = self._given("package_sync_ignore", "package_sync_only")
        syncing = self._given("package_sync") + trims
        lists = self._given("pip", "conda")
        extras = [name for name in (EXTRA_PIP, EXTRA_CONDA) if self.extra_packages(name)]
        if not self.bootstrap:
            wanted = syncing + lists + ([] if self.docker_image else extras)
            _refuse(wanted, "bootstrap=False", "Bake the packages in with `dask-vm bake`")
        if self.docker_image:
            _refuse(syncing + lists, "docker_image", f"Add to an image with {EXTRA_PIP}")
        if lists:
            _refuse(syncing, lists[0], f"Add to the synced packages with {EXTRA_PIP}")
        if self.package_sync is False:
            _refuse(trims, "package_sync=False", "Turn package sync on")
        for name in ("dask", "distributed", *self.package_sync_only):
            if self.ignores(name):
                raise ConfigurationError(
                    f"package_sync_ignore leaves out {name}, which the VMs must have.",
                    "Take it off that list, or narrow the pattern.",
                )

    def for_start(self) -> Self:
        options = super().for_start()
        if self.docker_args and not self.docker_image:
            # dask-cloudprovider has a default image, so programs for it may name none.
            warnings.warn(
                "docker_args has no effect: without docker_image, Dask runs on the VM itself. "
                "Name an image, or drop it. Variables go in env_vars.",
                VMProviderWarning,
                stacklevel=2,
            )
            options = options._with(docker_args=None)
        if isinstance(self.conda, str):
            variables = EnvironmentFile.read(self.conda).variables
            options = options._with(env_vars={**variables, **self.env_vars})
        return options

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name)]

    @property
    def syncs_packages(self) -> bool:
        others = self._given("pip", "conda", "docker_image")
        return self.bootstrap and self.package_sync is not False and not others

    @property
    def secret_sources(self) -> list[str]:
        """What says which software to run, and may hold a secret."""
        extras = [name for name in (EXTRA_PIP, EXTRA_CONDA) if self.extra_packages(name)]
        return self._given("pip", "conda", "docker_args") + extras

    @property
    def runs_library(self) -> bool:
        """Whether a VM needs this library's own dependencies, whatever else it gets."""
        return False

    def ignores(self, name: str) -> bool:
        name = re.sub(r"[-_.]+", "-", name).lower()
        return any(fnmatchcase(name, pattern) for pattern in self.package_sync_ignore)

    def extra_packages(self, variable: str) -> list[str]:
        """The words of EXTRA_PIP_PACKAGES or EXTRA_CONDA_PACKAGES."""
        try:
            words = shlex.split(self.env_vars.get(variable, ""))
            # People quote the whole list, to get it through another tool's shell.
            if len(words) == 1 and not re.search(r"\s[@<>=!~]|;", words[0]):
                words = shlex.split(words[0])
        except ValueError as error:
            raise ConfigurationError(
                f"{variable} in env_vars cannot be split into words: {error}.", "Check its quotes."
            ) from None
        return words


def _refuse(options: list[str], other: str, remedy: str) -> None:
    if options:
        raise ConfigurationError(
            f"{options[0]} cannot be used with {other}.", f"{remedy}, or drop one of them."
        )
