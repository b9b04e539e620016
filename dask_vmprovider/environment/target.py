"""The platform that an environment is resolved for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from packaging.tags import parse_tag

from dask_vmprovider.environment.client import Client
from dask_vmprovider.model import Architecture

GLIBC = "2.39"
"""Ubuntu 24.04's. Wheels for older ones are kept too, and each VM takes the best that it can."""


@dataclass(frozen=True)
class Target:
    client: Client
    architecture: Architecture | None
    """None is the client's own platform."""

    def __str__(self) -> str:
        return f"Linux {self.architecture}" if self.architecture else "this computer"

    @property
    def key(self) -> str:
        return self.architecture or "local"

    @property
    def markers(self) -> dict[str, str]:
        if self.architecture is None:
            return dict(self.client.markers)
        return {
            **self.client.markers,
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": self.architecture,
            "platform_release": "6.8.0",
            "platform_version": "",
        }

    @property
    def foreign(self) -> bool:
        """Whether the client's compiled code is of no use there."""
        ours, theirs = self.client.markers, self.markers
        return any(ours[key] != theirs[key] for key in ("sys_platform", "platform_machine"))

    @property
    def uv_arguments(self) -> list[str]:
        arguments = ["--python-version", self.client.python]
        if self.architecture:
            name = f"{self.architecture}-manylinux_{GLIBC.replace('.', '_')}"
            arguments += ["--python-platform", name]
        return arguments

    @property
    def conda_subdir(self) -> str:
        system, machine = self.markers["platform_system"], self.markers["platform_machine"].lower()
        family = {"Darwin": "osx", "Windows": "win"}.get(system, "linux")
        return f"{family}-{'64' if machine in ('x86_64', 'amd64') else machine}"

    def runs(self, tags: Iterable[str]) -> bool:
        """Whether a wheel with these tags suits the platform."""
        platforms = {each.platform for tag in tags for each in parse_tag(tag)}
        return self.architecture is None or any(
            name == "any"
            or (name.startswith(("linux", "manylinux")) and name.endswith(self.architecture))
            for name in platforms
        )
