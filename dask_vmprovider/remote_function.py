"""``@function``: calling a Python function on VMs that exist only while they are of use."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, ParamSpec, TypeVar, cast, overload

from distributed import Future

from dask_vmprovider import clouds
from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.cluster.pool import Pool
from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER, WORKER
from dask_vmprovider.options import one_vm, parse, values
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.options.declare import checked

P = ParamSpec("P")
T = TypeVar("T")
# Dask holds these libraries to one thread, since it expects a task on each core.
_ALL_CORES = {
    f"distributed.nanny.pre-spawn-environ.{library}_NUM_THREADS": None
    for library in ("OMP", "MKL", "OPENBLAS")
}


def function(
    *,
    cloud: str,
    cpu: int | None = None,
    memory: str | None = None,
    gpu: int | None = None,
    max_workers: int = DEFAULT_MAXIMUM,
    calls_per_worker: int = 1,
    keep_warm: float | str = "5 minutes",
    retries: int = 0,
    **options: Any,
) -> Callable[[Callable[P, T]], RemoteFunction[P, T]]:
    """Make a function run on VMs, which start at its first call and go when it is not used.

    Parameters
    ----------
    cloud
        The cloud's name, such as "ec2", "gce" or "local".
    cpu
        The cores of one VM.
    memory
        The memory of one VM, such as "64 GiB".
    gpu
        The GPUs of one VM.
    max_workers
        The most VMs, up to 10,000. Their number grows with the calls that wait.
    calls_per_worker
        How many calls a worker runs at once.
    keep_warm
        How long the VMs stay after the last result has been let go of.
    retries
        How many times more a call that raises is tried.
    **options
        The cluster's options. A bad one is refused now, and not at the first call. Functions with
        the same options share a cluster.

    Returns
    -------
    callable
        A decorator that makes a ``RemoteFunction``.

    Examples
    --------
    >>> @function(cloud="ec2", memory="64 GiB")
    ... def total(numbers):
    ...     return sum(numbers)
    >>> total([1, 2])
    """
    cluster_class: type[VMCluster] = clouds.named(cloud).cluster_class
    warm = checked("keep_warm", parse.duration, keep_warm)
    most = checked("max_workers", parse.integer(1, values.MOST_VMS), max_workers)
    threads = checked("calls_per_worker", values.threads, calls_per_worker)
    tries = checked("retries", parse.integer(0, 100), retries)
    sizes = {"worker_cpu": cpu, "worker_memory": memory, "worker_gpu": gpu}
    settings = {**{k: v for k, v in sizes.items() if v is not None}, **options}
    settings["worker_options"] = {"nthreads": threads, **(options.get("worker_options") or {})}
    if "asynchronous" in options:
        raise ConfigurationError("A function's cluster is never asynchronous.", "Use submit().")
    # Refuses bad options now, and not at the first call.
    parsed = cluster_class.options_class.load(settings)
    idle = parsed.limits["idle"]
    if idle and idle < warm and "idle_timeout" not in options:
        settings["idle_timeout"] = warm + 60
    if parsed.worker_options["nthreads"] == parsed.processes == 1:
        settings["dask_config"] = {**_ALL_CORES, **parsed.dask_config}
    if (machine := _scheduler_as_worker(parsed, options)) is not None:
        settings |= {**machine, "n_workers": 0, "worker_on_scheduler": True}
        most -= 1
    else:
        settings.setdefault("n_workers", 1)
    pool = Pool.shared(cluster_class, settings, most, warm)
    return lambda local: RemoteFunction(local, pool, tries)


def _scheduler_as_worker(parsed: Options, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The options that make the scheduler's VM just like a worker's, or None if it cannot be."""
    known = type(parsed)
    stated = {n: getattr(parsed, n) for n in parsed.declarations() if parsed.is_stated(n)}
    if given.keys() & {"n_workers", "worker_on_scheduler"}:
        return None
    if one_vm.sizes_scheduler(known, stated) or parsed.processes > 1:
        return None
    like = one_vm.scheduler_like_workers(known, stated)
    both = parsed.overridden(known.parsed(like))
    scheduler, worker = both.shape(SCHEDULER), both.shape(WORKER)
    # The scheduler's VM may have more, such as the only public address.
    is_alike = scheduler == replace(worker, extras={**scheduler.extras, **worker.extras})
    return like if is_alike and worker.gpus <= 1 else None


class RemoteFunction(Generic[P, T]):
    """A function that ``@function`` has decorated.

    Attributes
    ----------
    local
        The function itself, to run here.
    """

    def __init__(self, local: Callable[P, T], pool: Pool, retries: int) -> None:
        functools.update_wrapper(self, local)
        self.local = local
        self._pool = pool
        self._retries = retries

    @property
    def cluster(self) -> VMCluster | None:
        """The cluster that runs the calls, or None while there is none."""
        return self._pool.cluster if self in self._pool.users else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the function on a VM, and wait for it.

        Parameters
        ----------
        *args
            The function's arguments.
        **kwargs
            Its keyword arguments.

        Returns
        -------
        object
            What it returns. What it raises is raised here.
        """
        return self._result(self.submit(*args, **kwargs))

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Start a call. This waits only for the cluster to start, if there is none.

        Parameters
        ----------
        *args
            The function's arguments.
        **kwargs
            Its keyword arguments.

        Returns
        -------
        Future
            Dask's future. The VMs stay for as long as it is held.
        """
        # Bound here, so that the function's keywords cannot be taken for submit()'s own.
        call = functools.update_wrapper(functools.partial(self.local, **kwargs), self.local)
        with self._pool.client(self) as client:
            future: Future[T] = client.submit(call, *args, pure=False, retries=self._retries)
        return future

    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: Literal[False] = False, **kwargs: Any
    ) -> Iterator[T]: ...
    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: bool, **kwargs: Any
    ) -> Iterator[T | Exception]: ...
    def map(self, *iterables: Iterable[Any], **kwargs: Any) -> Iterator[T | Exception]:
        """Start a call for each item now.

        Parameters
        ----------
        *iterables
            One for each positional argument. The shortest decides the number of calls.
        **kwargs
            Keyword arguments for every call. With ``return_exceptions=True``, the exception of a
            call that fails takes the place of its result, unless the function itself has a
            parameter of that name, or takes any keyword.

        Returns
        -------
        iterator
            The results, in order.
        """
        returns = False
        if "return_exceptions" in kwargs and not _has_parameter(self.local, "return_exceptions"):
            returns = checked("return_exceptions", parse.boolean, kwargs.pop("return_exceptions"))
        futures = [self.submit(*items, **kwargs) for items in zip(*iterables, strict=False)]
        futures.reverse()
        return (self._result(futures.pop(), returns) for _ in range(len(futures)))

    def close(self) -> None:
        """Delete the VMs now, unless another function has used them. The next call starts anew."""
        self._pool.leave(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # On a VM, a call from one such function to another is a plain call.
        return functools.partial, (self.local,)

    def _result(self, future: Future[T], returns_exception: bool = False) -> T:
        """Unlike ``future.result()``, this says why when no worker will ever come."""
        cluster = self._pool.cluster
        try:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(timeout=5)
                if cluster and not future.done():
                    cluster.wait_for_workers(1)
            if returns_exception and future.status == "error":
                return cast(T, future.exception())
            return future.result()
        finally:
            future.release()  # a traceback would hold on to it


def _has_parameter(local: Callable[..., Any], name: str) -> bool:
    try:
        parameters = inspect.signature(local).parameters.values()
    except ValueError:  # a built-in function
        return False
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)
