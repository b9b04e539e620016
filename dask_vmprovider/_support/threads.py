"""Background calls in daemon threads, which never hold up the interpreter's exit."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


def in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """The call runs to its end, even if the future is abandoned."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(call: Callable[[Item], T], items: Iterable[Item], most: int = 16) -> list[T]:
    """The results, in order. The first failure is raised once every item has been tried.

    The caller's thread works too, so this also runs where no thread can start.
    """
    jobs = [(item, Future[T]()) for item in items]
    waiting = collections.deque(jobs)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                try:
                    future.set_result(call(item))
                except Exception as error:
                    future.set_exception(error)

    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits
        for _ in jobs[1:most]:
            in_thread(work)
    work()
    for _, future in jobs:
        future.exception()
    return [future.result() for _, future in jobs]


def together(*steps: Callable[[], Any]) -> list[Any]:
    """``in_parallel`` for calls that differ."""
    return in_parallel(lambda step: step(), steps)
