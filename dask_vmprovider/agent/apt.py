"""A VM that has just booted may be setting apt up, or using it for its own updates."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from . import cloud_init
from .steps import Context

_PATIENCE = 300
_LOCKS = (
    *("var/lib/apt/lists/lock", "var/cache/apt/archives/lock"),
    *("var/lib/dpkg/lock", "var/lib/dpkg/lock-frontend"),
)
_SETTINGS = f'DPkg::Lock::Timeout "{_PATIENCE}";\nAcquire::Retries "5";\n'


def prepare(context: Context) -> None:
    """Make apt patient, and wait until it is free: its own timeout covers only dpkg's locks."""
    cloud_init.await_end(context)
    root = context.root
    with contextlib.suppress(OSError):
        (root / "etc/apt/apt.conf.d/90dask-vm").write_text(_SETTINGS, encoding="utf-8")
    if _is_busy(root):
        context.log("Waiting for apt, which another program is using.")
        deadline = time.monotonic() + _PATIENCE
        while _is_busy(root) and time.monotonic() < deadline:
            time.sleep(0.5)


def _is_busy(root: Path) -> bool:
    """Reads the kernel's list, since trying a lock could make its next user fail."""
    locks = [(root / name).stat() for name in _LOCKS if (root / name).exists()]
    held = Path("/proc/locks").read_text(encoding="utf-8") if locks else ""
    return any(
        f" {os.major(each.st_dev):02x}:{os.minor(each.st_dev):02x}:{each.st_ino} " in held
        for each in locks
    )
