"""``@function``: calling a Python function on VMs that exist only while they are of use."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from distributed import Client, Future
from distributed.core import Status

from dask_vmprovider import clouds
from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.declare import checked

P = ParamSpec("P")
T = TypeVar("T")


def function(
    *,
    cloud: str,
    cpu: int | None = None,
    memory: str | None = None,
    gpu: int | None = None,
    max_workers: int = DEFAULT_MAXIMUM,
    calls_per_worker: int = 1,
    keep_warm: float | str = "5 minutes",
    **options: Any,
) -> Callable[[Callable[P, T]], RemoteFunction[P, T]]:
    """Make a function run on VMs, which start at its first call and go when it is not used.

    Parameters
    ----------
    cloud
        "ec2", "gce" or "local".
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
    **options
        The cluster's options. A bad one is refused now, and not at the first call.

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
    sizes = {"worker_cpu": cpu, "worker_memory": memory, "worker_gpu": gpu}
    settings = {"n_workers": 1, **{k: v for k, v in sizes.items() if v is not None}, **options}
    settings["worker_options"] = {"nthreads": threads, **(options.get("worker_options") or {})}
    if "asynchronous" in options:
        raise ConfigurationError("A function's cluster is never asynchronous.", "Use submit().")
    # Refuses bad options now, and not at the first call.
    idle = cluster_class.options_class.load(settings).limits["idle"]
    if idle and idle < warm and "idle_timeout" not in options:
        settings["idle_timeout"] = warm + 60
    start = functools.partial(cluster_class, **settings)
    return lambda local: RemoteFunction(local, start, most, warm)


class RemoteFunction(Generic[P, T]):
    """A function that ``@function`` has decorated.

    Attributes
    ----------
    local
        The function itself, to run here.
    cluster
        The cluster that runs the calls, or None while there is none.
    """

    def __init__(
        self, local: Callable[P, T], start: Callable[[], VMCluster], most: int, keep_warm: float
    ) -> None:
        functools.update_wrapper(self, local)
        self.local = local
        self.cluster: VMCluster | None = None
        self._client: Client | None = None
        self._start = start
        self._most = most
        self._keep_warm = keep_warm
        self._last_used = 0.0
        self._lock = threading.RLock()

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
        with self._lock:
            future: Future[T] = self._connected().submit(call, *args, pure=False)
            self._last_used = time.monotonic()
        return future

    def map(self, *iterables: Iterable[Any], **kwargs: Any) -> Iterator[T]:
        """Start a call for each item now.

        Parameters
        ----------
        *iterables
            One for each positional argument. The shortest decides the number of calls.
        **kwargs
            Keyword arguments for every call.

        Returns
        -------
        iterator
            The results, in order.
        """
        futures = [self.submit(*items, **kwargs) for items in zip(*iterables, strict=False)]
        futures.reverse()
        return (self._result(futures.pop()) for _ in range(len(futures)))

    def close(self) -> None:
        """Delete the VMs now. The next call starts new ones."""
        with self._lock:
            client, cluster, self._client, self.cluster = self._client, self.cluster, None, None
            try:
                if client:
                    client.close()
            finally:
                if cluster:
                    cluster.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # On a VM, a call from one such function to another is a plain call.
        return functools.partial, (self.local,)

    def _connected(self) -> Client:
        if self.cluster and self.cluster.status is not Status.running:
            self.close()
        if self._client is None:
            self.cluster = self._start()
            self.cluster.adapt(
                maximum=self._most, interval=1, wait_count=max(1, round(self._keep_warm))
            )
            self._client = Client(self.cluster, set_as_default=False)
            self._last_used = time.monotonic()
            threading.Thread(target=self._cool_down, args=(self._client,), daemon=True).start()
        return self._client

    def _result(self, future: Future[T]) -> T:
        """Unlike ``future.result()``, this says why when no worker will ever come."""
        cluster = self.cluster
        try:
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(timeout=5)
                if cluster and not future.done():
                    cluster.wait_for_workers(1)
            return future.result()
        finally:
            future.release()  # a traceback would hold on to it

    def _cool_down(self, client: Client) -> None:
        while self._client is client:
            time.sleep(min(1, self._keep_warm / 4))
            with self._lock:
                if client.futures:
                    self._last_used = time.monotonic()
                if self._client is client and time.monotonic() - self._last_used > self._keep_warm:
                    self.close()
