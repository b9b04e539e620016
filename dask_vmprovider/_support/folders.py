"""Where this computer's state lives."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def state_folder(name: str) -> Path:
    home = os.environ.get("DASK_VM_HOME") or platformdirs.user_state_dir("dask-vmprovider")
    folder = Path(home, name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
