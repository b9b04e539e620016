"""What a VM asks of its cloud. Each module here has a ``create(settings)`` that makes a Cloud."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Mapping


class Cloud:
    """A cloud with no metadata service. Methods return within seconds and never raise OSError."""

    local_disk_links = ""
    """The pattern of the names in /dev/disk/by-id that only its local NVMe disks have."""

    def preemption_notice(self) -> bool:
        """Whether the cloud has said that it is about to take this VM."""
        return False

    def delete_self(self) -> None:
        """Where powering off does not delete the VM, delete it if its identity may."""

    def registry_login(self, registry: str) -> tuple[str, str] | None:
        """A user and password from the VM's identity, if the host is this cloud's registry."""
        return None

    def serve_credentials(self, current: Callable[[], Mapping[str, Any]]) -> dict[str, str]:
        """Serve forwarded tokens on loopback, and return the variables that lead SDKs there."""
        return {}


def load(settings: Mapping[str, Any]) -> Cloud:
    if "kind" not in settings:
        return Cloud()
    cloud: Cloud = importlib.import_module("." + settings["kind"], __name__).create(settings)
    return cloud
