"""Answers that are slow to get and slow to change, such as a cloud's machine types and prices."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from typing import Any

from dask_vmprovider._support.folders import state_folder
from dask_vmprovider.agent.wire import write_atomically

DAY = 86400.0


def cached(key: object, fetch: Callable[[], Any], max_age: float = DAY) -> Any:
    """``fetch()``'s JSON result, from disk if it is young enough. ``key`` is JSON too."""
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        path = state_folder("cache") / f"{name}.json"
        if 0 <= time.time() - path.stat().st_mtime < max_age:
            return json.loads(path.read_text(encoding="utf-8"))
    text = json.dumps(fetch())
    with contextlib.suppress(OSError):
        write_atomically(state_folder("cache") / f"{name}.json", text)
    return json.loads(text)
