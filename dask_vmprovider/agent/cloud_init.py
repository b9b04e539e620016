"""The agent starts before cloud-init has chosen apt's mirror, or run the image's own scripts."""

from __future__ import annotations

import time

from .steps import Context

_PATIENCE = 300


def await_end(context: Context) -> None:
    state = context.root / "run/cloud-init"
    if (state / "status.json").exists() and not (state / "result.json").exists():
        context.log("Waiting for cloud-init to finish.")
        deadline = time.monotonic() + _PATIENCE
        while not (state / "result.json").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
