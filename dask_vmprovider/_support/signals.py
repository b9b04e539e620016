"""Handling a signal from a thread other than the main one, where ``signal.signal`` is refused.

``faulthandler.register`` works from any thread. Its handler writes a traceback to a file, which
here is a pipe that a thread is waiting to read. Windows has neither it nor these signals.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable

_pipes: dict[int, tuple[int, int]] = {}
_lock = threading.Lock()
_forking = threading.local()


def handle_in_thread(number: int, handler: Callable[[int], None]) -> None:
    """Call ``handler`` once, in a thread, when the signal comes. Any other handler is left alone.

    A later ``signal.signal`` takes the signal over, as it would from the default action.
    """
    if not hasattr(faulthandler, "register"):
        return
    with _lock:
        if _has_handler(number):
            return
        if number not in _pipes:
            _pipes[number] = reader, writer = os.pipe()
            os.set_blocking(writer, False)  # repeated signals may fill it
            threading.Thread(target=_wait, args=(reader, number, handler), daemon=True).start()
        # It takes itself for installed even if the program has since restored the default.
        faulthandler.unregister(number)
        # Reading the frames of other threads while they run can crash.
        faulthandler.register(number, _pipes[number][1], all_threads=False)


def act_by_default(number: int) -> None:
    """End the process as the signal would have."""
    faulthandler.unregister(number)
    # To this thread: one for the process would merge with a repeat that is pending, and come late.
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container is spared default actions


def _has_handler(number: int) -> bool:
    """``signal.getsignal`` does not know of those that were set from C, or by faulthandler."""
    getsig = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return bool(getsig(number))


def _wait(reader: int, number: int, handler: Callable[[int], None]) -> None:
    if os.read(reader, 1):
        handler(number)


def _before_fork() -> None:
    # A signal for the child must wait until it has let go of the pipes, or the parent would get it.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_pipes))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.Lock()  # its holder, if any, is not in the child
    while _pipes:
        number, ends = _pipes.popitem()
        if signal.getsignal(number) is signal.SIG_DFL:
            faulthandler.unregister(number)
        for end in ends:
            os.close(end)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
