"""User-data. Anyone who can describe a VM can read it, so it holds nothing of the user's."""

from __future__ import annotations

import json
import math
import shlex
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dask_vmprovider.agent.protocol import BootSettings
from dask_vmprovider.transport.tls import Keys

HOME = "/var/lib/dask-vm"
UNITS = "/etc/systemd/system"
_TIMER_DELAY = 60  # the agent goes first, since it can say why
_STARTER = "dask-vm-start.service"
_RELEASE = "dask-vm-release.service"


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as it is, which keeps user-data small and readable."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style="|" if "\n" in text else None
    ),
)


def templates() -> Path:
    package = Path(__file__).parents[1]
    # A wheel has the folder inside the package, and a checkout beside it.
    folder = package / "cloud-init"
    return folder if folder.is_dir() else package.parent / "cloud-init"


def template(name: str) -> str:
    return (templates() / name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Boot:
    """All that a cluster's user-data is made from."""

    keys: Keys
    hub_port: int
    scheduler_port: int
    boot_timeout: float
    is_baking: bool = False

    def user_data(self, hub: str | None, lifetime: float | None) -> str:
        """For workers that find their hub at this address, or with None for the scheduler."""
        role = "worker" if hub else "scheduler"
        # A stub outwaits the client, which reads its console. Workers also wait for the hub.
        patience = self.boot_timeout * (2 if hub else 1) + min(self.boot_timeout, 60)
        settings: BootSettings = {
            "hub": hub,
            "port": self.hub_port,
            "scheduler_port": self.scheduler_port,
            "patience": patience,
            "lifetime": lifetime,
        }
        if self.is_baking:
            settings["is_baking"] = True
        files = {
            f"{HOME}/boot.json": json.dumps(settings),
            f"{HOME}/boot.pem": self.keys.identity(role),
            f"{HOME}/ca.pem": self.keys.ca(role),
            f"{HOME}/stub.py": template("stub.py"),
        }
        units = {"dask-vm.service": template("dask-vm.service")}
        if lifetime:
            timer = string.Template(template("dask-vm-lifetime.timer"))
            seconds = math.ceil(lifetime) + _TIMER_DELAY
            units["dask-vm-lifetime.timer"] = timer.substitute(seconds=seconds)
        # systemd finds a new unit with no reload, which would run all its generators again.
        start = ["systemctl", "enable", "--no-reload", "--now", "--no-block", *units]
        config: dict[str, Any] = {
            "bootcmd": _start_early(start),
            "write_files": [
                *(_file(path, content, "0600") for path, content in files.items()),
                *(_file(f"{UNITS}/{name}", content, "0644") for name, content in units.items()),
            ],
            "runcmd": [start],
        }
        return _dump(config)


def with_release(user_data: str, script: str) -> str:
    """For a cloud that bills a VM which is off: run this Python before it powers itself off."""
    config = yaml.safe_load(user_data) or {}
    files = config.setdefault("write_files", [])
    for file in files:
        if file["path"].endswith(".timer"):
            file["content"] = file["content"].replace("systemd-poweroff.service", _RELEASE)
    files += [
        _file(f"{HOME}/release.py", script, "0600"),
        _file(f"{UNITS}/{_RELEASE}", template(_RELEASE), "0644"),
        _file(f"{UNITS}/dask-vm.service.d/release.conf", template("dask-vm-release.conf"), "0644"),
    ]
    return _dump(config)


def _dump(config: dict[str, Any]) -> str:
    return "#cloud-config\n" + yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=1000)


def _start_early(start: list[str]) -> list[list[str]]:
    """runcmd waits for the rest of the boot, which is slow and can hang.

    These run at every boot, before the files are written. So the start is only queued, behind
    this stage of cloud-init, and runcmd then changes nothing. systemd-run would block here.
    """
    unit = string.Template(template(_STARTER)).substitute(start=shlex.join(start))
    return [
        ["sh", "-c", f'printf %s "$0" > /run/systemd/system/{_STARTER}', unit],
        ["systemctl", "start", "--no-block", _STARTER],
    ]


def _file(path: str, content: str, permissions: str) -> dict[str, str]:
    return {"path": path, "permissions": permissions, "content": content}
