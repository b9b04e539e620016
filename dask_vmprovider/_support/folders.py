"""Where this computer's state lives."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

from dask_vmprovider.errors import RecordError


class UnusableFolderError(RecordError, OSError):
    """The state folder cannot be written."""


def state_path(name: str) -> Path:
    """For reading. The folder may not exist."""
    home = os.environ.get("DASK_VM_HOME") or platformdirs.user_state_dir("dask-vmprovider")
    return Path(home, name)


def state_folder(name: str) -> Path:
    """A private folder for this computer's state, made if it is missing."""
    folder = state_path(name)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(folder, error) from error
    return folder


def unusable(folder: Path, error: OSError) -> UnusableFolderError:
    return UnusableFolderError(
        f"The state folder {folder} cannot be used: {error.strerror or error}.",
        "Set DASK_VM_HOME to a folder that you can write to.",
    )
