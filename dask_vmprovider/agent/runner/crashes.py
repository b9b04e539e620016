"""Having a Dask process that crashes print the calls of the thread at fault, and no others.

faulthandler reads other threads' frames while they run. That can segfault, and hide the real cause.
"""

from __future__ import annotations

import faulthandler
import functools
from typing import Any, Callable


def dump_only_the_faulting_thread() -> None:
    if faulthandler.is_enabled():
        faulthandler.enable(all_threads=False)


def extend_to_nannies_workers() -> None:
    """A preload would be the public way, but that setting is the user's."""
    from distributed.nanny import WorkerProcess

    run = staticmethod(functools.partial(_run_worker, WorkerProcess._run))
    WorkerProcess._run = run  # type: ignore[method-assign]


def _run_worker(run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    dump_only_the_faulting_thread()
    run(*args, **kwargs)
