"""Tearing down when Python exits or gets SIGTERM or SIGHUP, and in spite of Ctrl-C."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from dask_vmprovider._support import signals

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE = 5.0
"""Seconds for the program's own ``finally`` blocks, before teardown and again after it."""
_PRESSES = 3
_PRESS_SECONDS = 10
"""So many presses of Ctrl-C within so many seconds give a teardown up."""
_WAITING = (
    "Waiting for the cluster to close, so that no VM is left running. "
    f"To give up, press Ctrl-C {_PRESSES} times within {_PRESS_SECONDS} seconds."
)
_GIVING_UP = (
    "Gave up closing the cluster. Its VMs may still run, and cost money: "
    "find it with `dask-vm ls`, and remove it with `dask-vm down NAME`."
)

_hooks: dict[Callable[[], None], int] = {}
_leaving: set[int] = set()
"""By process id, which a forked child does not share."""
_presses: list[float] = []
"""Kept when a teardown is given up, so that one more press also gives up the one at exit."""


def register(hook: Callable[[], None]) -> None:
    """The hook must start no thread and be safe to repeat. It keeps its cluster in memory."""
    _hooks[hook] = os.getpid()
    # Last in, first run: ahead of distributed's own hook, which gives up after 10 s.
    atexit.unregister(_run_hooks)
    atexit.register(_run_hooks)
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_DFL:
            continue
        if _is_main_thread():
            signal.signal(number, _on_signal)
        else:
            signals.handle_in_thread(number, _on_signal_in_thread)


def unregister(hook: Callable[[], None]) -> None:
    _hooks.pop(hook, None)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block is over, unless the user insists.

    It does nothing off the main thread, inside another such block, or if the program has a
    handler of its own.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    is_pending = False

    def on_ctrl_c(number: int, frame: object) -> None:
        nonlocal is_pending
        is_pending = not _note_press()
        if not is_pending:
            raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, on_ctrl_c)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is on_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_pending:
            _presses.clear()
            raise KeyboardInterrupt


def _note_press() -> bool:
    """Answer a Ctrl-C, and say whether the user insists."""
    now = time.monotonic()
    _presses[:] = [*(at for at in _presses if now - at < _PRESS_SECONDS), now]
    insists = len(_presses) >= _PRESSES
    _say(_GIVING_UP if insists else _WAITING)
    return insists


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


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


def _on_signal_in_thread(number: int) -> None:
    """No exception can be raised in the main thread from here, so the signal just ends it late."""
    _run_hooks()
    _flush()
    signals.act_by_default(number)


def _insist(status: int) -> None:
    """The signal would have ended the process. A live thread or a bare ``except`` must not now."""
    time.sleep(_GRACE)
    _run_hooks()
    time.sleep(_GRACE)
    _flush()
    os._exit(status)


def _run_hooks() -> None:
    _leaving.add(os.getpid())
    with contextlib.suppress(KeyboardInterrupt), uninterrupted():
        # Other threads run on meanwhile, and may start another cluster.
        while hooks := _ours():
            noted = _presses[-1:]
            try:
                hooks[0]()
            except Exception as error:  # the other clusters must still go
                _say(f"{type(error).__name__}: {error}")
            except (KeyboardInterrupt, SystemExit):
                # From our handler if the user insists, or else from one of the program's own.
                if _presses[-1:] != noted or _note_press():
                    return
                continue
            unregister(hooks[0])


def _say(message: str) -> None:
    # The terminal may be gone, or the signal may have come in the middle of another write.
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        print(message, file=sys.stderr, flush=True)


def _flush() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
