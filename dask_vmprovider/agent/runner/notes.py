"""Adding to an exception what the VM lacks, before Dask sends it to the client."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import types
from typing import Any, Iterator, Mapping, NoReturn

import cloudpickle  # type: ignore[import-untyped]
import distributed.core
import distributed.protocol.core
from dask.task_spec import Task
from distributed import Scheduler, WorkerPlugin
from distributed.protocol import pickle
from distributed.utils import thread_state  # type: ignore[attr-defined]

from .. import missing
from ..trouble import SCHEDULER_VM, name_tasks
from .calls import watched
from .drain import claim_of

_NAME = "dask-vm-notes"
_SENDERS = ("core", "scheduler", "worker", "worker_state_machine")
"""Dask's modules that turn exceptions into messages."""
_GRAPH_ERROR = "Error during deserialization of the task graph"
_error_message = distributed.core.error_message
_graph_keys: contextvars.ContextVar[Any] = contextvars.ContextVar("graph_keys", default=None)
_is_reading_tasks = contextvars.ContextVar("is_reading_tasks", default=False)


def watch_scheduler(scheduler: Scheduler) -> None:
    """And each worker that joins it."""
    _annotate_errors(SCHEDULER_VM)
    streams = scheduler.stream_handlers
    streams["update-graph"] = watched(streams["update-graph"], _loading_graph)
    module = __name__

    # Local, so that it is pickled by value: a worker that the user starts by hand has no agent.
    class Notes(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(module).watch_worker(worker)

    scheduler.worker_plugins[_NAME] = cloudpickle.dumps(Notes())


def watch_worker(worker: Any) -> None:
    _annotate_errors(f"VM {claim_of(worker)}")
    # A worker unpickles its tasks as it reads them, and would close at the first that fails.
    distributed.protocol.core.pickle = types.SimpleNamespace(  # type: ignore[attr-defined,assignment]
        **{**vars(pickle), "loads": _load_or_defer}
    )
    handle_stream = worker.handle_stream

    async def handle_tasks(comm: Any, *args: Any, **kwargs: Any) -> None:
        comm.read = functools.partial(_read_tasks, comm.read)
        await handle_stream(comm, *args, **kwargs)

    worker.handle_stream = handle_tasks


def _annotate_errors(vm: str) -> None:
    """Dask has no hook between an exception and its pickle, so this replaces the function."""

    def error_message(error: BaseException, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # the user's own error matters more
            _annotate(error, vm)
        return _error_message(error, *args, **kwargs)

    for name in _SENDERS:
        vars(importlib.import_module(f"distributed.{name}"))["error_message"] = error_message


def _annotate(error: BaseException, vm: str) -> None:
    keys = _graph_keys.get()
    is_generic = keys is not None and str(error).startswith(_GRAPH_ERROR)
    lack = missing.in_exception(error)
    notes = getattr(error, "__notes__", ())
    # A task that waits for another passes on its error, which another VM has explained.
    if not lack or any(lack.cause in note for note in notes):
        return
    if keys:
        during = f" That was found while loading {name_tasks(sorted(keys, key=str))}."
    elif hasattr(thread_state, "key"):
        during = f" That stopped {name_tasks([thread_state.key])}."
    else:
        during = ""
    message = f"{vm}: {lack.cause}{during} {lack.remedy}"
    if is_generic:
        error.args = (message,)
    else:
        error.add_note(message)


@contextlib.contextmanager
def _loading_graph(arguments: Mapping[str, Any]) -> Iterator[None]:
    token = _graph_keys.set(arguments.get("keys", ()))
    try:
        yield
    finally:
        _graph_keys.reset(token)


async def _read_tasks(read: Any, *args: Any, **kwargs: Any) -> Any:
    token = _is_reading_tasks.set(True)
    try:
        return await read(*args, **kwargs)
    finally:
        _is_reading_tasks.reset(token)


def _load_or_defer(*args: Any, **kwargs: Any) -> Any:
    """Tasks are all that the scheduler's stream pickles. One that cannot be loaded fails if run."""
    try:
        return pickle.loads(*args, **kwargs)
    except Exception as error:
        if not _is_reading_tasks.get():
            raise
        return Task("unloadable", _raise, error)


def _raise(error: Exception) -> NoReturn:
    raise error
