"""Tearing down when Python exits, or is told to with SIGTERM or SIGHUP."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE = 5.0
"""Seconds for the program's own ``finally`` blocks, before teardown and again after it."""

_hooks: dict[Callable[[], None], int] = {}
_leaving: set[int] = set()
"""By process id, which a forked child does not share."""


def register(hook: Callable[[], None]) -> None:
    """The hook must start no thread, and keeps its cluster from being collected."""
    _hooks[hook] = os.getpid()
    # Last in, first run: ahead of distributed's own hook, which gives up after 10 s.
    atexit.unregister(_run_hooks)
    atexit.register(_run_hooks)
    for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _on_signal)


def unregister(hook: Callable[[], None]) -> None:
    _hooks.pop(hook, None)


def _ours() -> list[Callable[[], None]]:
    """A forked child inherits the hooks, but the clusters are still its parent's."""
    return [hook for hook, pid in list(_hooks.items()) if pid == os.getpid()]


def _on_signal(number: int, frame: object) -> None:
    if not _ours():
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    # Supervisors repeat the signal, and that must not cut the teardown short.
    elif os.getpid() not in _leaving:
        _leaving.add(os.getpid())
        with contextlib.suppress(RuntimeError):  # Python is already on its way out
            threading.Thread(target=_insist, args=(128 + number,), daemon=True).start()
        raise SystemExit(128 + number)


def _insist(status: int) -> None:
    """The signal would have ended the process. A live thread or a bare ``except`` must not now."""
    time.sleep(_GRACE)
    _run_hooks()
    time.sleep(_GRACE)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def _run_hooks() -> None:
    _leaving.add(os.getpid())
    for hook in _ours():
        try:
            hook()
        except Exception as error:  # the other clusters must still go
            with contextlib.suppress(OSError, ValueError):  # the terminal may be gone
                print(f"{type(error).__name__}: {error}", file=sys.stderr)
        unregister(hook)
