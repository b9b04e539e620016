"""The boot files as a ``startup-script``, for guests that have no cloud-init."""

from __future__ import annotations

import base64
import shlex
from pathlib import Path

import yaml

from dask_vmprovider.boot.cloudinit import HOME, UNITS

_HEAD = f"""\
#!/bin/bash
set -eu
# This runs at every boot. After the first, systemd starts the units by itself.
if [ -e {HOME}/written ]; then exit 0; fi
put() {{ install -D -m "$2" /dev/null "$1"; printf %s "$3" | base64 -d > "$1"; }}
"""
_RELEASE = f"[Service]\nExecStopPost=-/usr/bin/env python3 {HOME}/release.py\n"


def script(user_data: str, *, release: bool = False) -> str:
    """With ``release``, a TPU node is deleted however its unit ends, with an agent or without."""
    config = yaml.safe_load(user_data) or {}
    files = [(f["path"], f["permissions"], f["content"]) for f in config.get("write_files", ())]
    if release:
        source = Path(__file__).with_name("release.py").read_text(encoding="utf-8")
        files.append((f"{HOME}/release.py", "0600", source))
        files.append((f"{UNITS}/dask-vm.service.d/release.conf", "0644", _RELEASE))
    commands = [
        *(
            ["put", path, mode, base64.b64encode(text.encode()).decode()]
            for path, mode, text in files
        ),
        ["systemctl", "daemon-reload"],
        *config.get("runcmd", ()),
        ["touch", f"{HOME}/written"],
    ]
    lines = (each if isinstance(each, str) else shlex.join(each) for each in commands)
    return _HEAD + "\n".join(lines) + "\n"
