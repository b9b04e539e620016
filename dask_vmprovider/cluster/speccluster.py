"""Every override of ``SpecCluster``'s private methods.

Upstream reconciles under one lock and closes through the scheduler, which suits processes that
start in a second. With slow, billed VMs it blocks, loses data and leaks, so a ``Deployment``
does that work here, and the spec is a view of its claims.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Generator
from typing import Any, ClassVar, Self, TypeVar

from distributed import Security, SpecCluster
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from tornado.ioloop import IOLoop

from dask_vmprovider._support import exits
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.cluster.interfaces import VMInterface
from dask_vmprovider.errors import ConfigurationError, LeakError, UnreachableError
from dask_vmprovider.model import WORKER
from dask_vmprovider.session import attach as attaching
from dask_vmprovider.session import start as starting
from dask_vmprovider.session.core import Deployment
from dask_vmprovider.transport.tls import Keys

_DISCONNECT_SECONDS = 3
T = TypeVar("T")


class DeployedCluster(SpecCluster):
    scheduler_class: ClassVar[type[VMInterface]] = VMInterface
    worker_class: ClassVar[type[VMInterface]] = VMInterface

    def __init__(self, deployment: Deployment, asynchronous: bool, loop: IOLoop | None) -> None:
        self._deployment = deployment
        self.options = deployment.options
        deployment.on_end = self._on_end
        self._interfaces: dict[str, VMInterface] = {}
        self._starting: asyncio.Future[None] | None = None
        self._silence = contextlib.ExitStack()
        if level := deployment.options.silence_logs:
            for logger in map(logging.getLogger, ("dask_vmprovider", "distributed")):
                self._silence.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        exits.register(self._at_exit)
        try:
            super().__init__(  # type: ignore[no-untyped-call]
                scheduler={"cls": self.scheduler_class, "options": {}},
                worker=self._spec_of(WORKER),
                asynchronous=asynchronous,
                loop=loop,
                security=_client_security(deployment.record.dask_keys),
                name=deployment.roll.cluster.name,
                # Upstream's exit hook gives up after 10 s, and needs thread pools that are gone.
                shutdown_on_close=False,
            )
        except LeakError:
            self._loop_runner.stop()
            raise
        except BaseException:
            # Upstream lets Ctrl-C pass, and the start would go on in its thread.
            self._end_blocking(self._ending(None))
            raise
        self._name = type(self).__name__

    @property
    def workers(self) -> dict[str, VMInterface]:
        """The worker VMs by name, from when they are asked for until they are deleted."""
        roll = self._deployment.roll
        with roll.lock:
            self._interfaces = {
                name: self._interfaces.get(name) or self.worker_class(self._deployment, claim)
                for pool in roll.worker_pools
                for name, claim in pool.claims.items()
            }
            return dict(self._interfaces)

    @workers.setter
    def workers(self, _: object) -> None:
        """Upstream's constructor assigns it."""

    @property
    def worker_spec(self) -> dict[str, dict[str, Any]]:
        """The worker VMs that are wanted."""
        roll = self._deployment.roll
        with roll.lock:
            specs = {pool: self._spec_of(pool.group.name) for pool in roll.worker_pools}
            return {claim.name: spec for pool, spec in specs.items() for claim in pool.wanted}

    @worker_spec.setter
    def worker_spec(self, _: object) -> None:
        """Upstream's constructor assigns it."""

    @property
    def observed(self) -> set[str]:
        """Counted in VMs, as ``plan`` and ``requested`` are."""
        with self._deployment.roll.lock:
            return self._deployment.roll.loads.keys() & self.workers.keys()

    @property
    def scheduler_address(self) -> str:
        if self.status is Status.paused:
            raise ConfigurationError("The cluster is paused.", "Call resume() first.")
        return super().scheduler_address

    def close(self, timeout: float | None = None) -> Awaitable[None] | None:
        """Delete the cluster, or only detach from it if this object came from ``from_name``.

        Raises ``LeakError`` if something is left, and may then be called again.
        """
        return self._end(self._ending(timeout))

    def __await__(self) -> Generator[Any, Any, Self]:
        # Upstream also reconciles, which makes Client(cluster) wait for launches.
        async def started() -> Self:
            await self._start()
            return self

        return started().__await__()

    async def __aenter__(self) -> Self:
        return await self

    def _on_loop(self, *args: Any, **kwargs: Any) -> Any:
        return super().sync(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _blocking(self, call: Callable[[], T]) -> T | asyncio.Future[T]:
        """Keep a blocking call off the event loop."""
        return asyncio.wrap_future(in_thread(call)) if self.asynchronous else call()

    def _spec_of(self, group: str) -> dict[str, Any]:
        return {"cls": self.worker_class, "options": {"group": group}}

    async def _start(self) -> None:
        if self._starting is None:
            self._deployment.sleep(0)
            self.status = Status.starting
            self._starting = asyncio.ensure_future(self._start_once())
        if self.status in (Status.running, Status.paused):
            return
        try:
            await asyncio.shield(self._starting)
        except LeakError:  # the start has just tried to tear down
            await self._disconnect()
            raise
        except BaseException:
            is_overtaken = self._starting.cancelled()  # by close()
            await self._close()  # cancellation too
            if not is_overtaken:
                raise
        self._deployment.sleep(0)

    async def _start_once(self) -> None:
        deployment = self._deployment
        begin = starting.start if deployment.is_founder else attaching.attach
        await asyncio.wrap_future(in_thread(begin, deployment))
        if deployment.roll.paused:
            self.status = Status.paused
        else:
            await self._connect()

    async def _connect(self) -> None:
        deployment = self._deployment
        deployment.sleep(0)
        hub, options = deployment.line.hub, deployment.options
        assert hub
        assert deployment.roll.scheduler
        protocol = "tls" if options.security else "tcp"
        scheduler = self.scheduler = self.scheduler_class(deployment, deployment.roll.scheduler)
        scheduler.address = f"{protocol}://{scheduler.internal_ip}:{options.inner_scheduler_port}"
        host, port = hub.host, options.scheduler_port
        if options.pipes_scheduler:
            host, port = "127.0.0.1", hub.tunnel("scheduler")
        scheduler.external_address = f"{protocol}://{host}:{port}"
        self.scheduler_comm = rpc(
            scheduler.external_address, connection_args=self.security.get_connection_args("client")
        )
        try:
            await asyncio.wait_for(Cluster._start(self), 60)
        except OSError as error:
            deployment.sleep(0)
            raise UnreachableError(
                f"The scheduler runs, but Dask cannot talk to it at {host}:{port}: {error!r}.",
                "If you passed a Security, check that one authority signed all its certificates.",
            ) from error

    async def _correct_state_internal(self) -> None:
        """The fleet reconciles by itself."""
        self._correct_state_waiting = None

    def _update_worker_status(self, op: str, msg: Any) -> None:
        # Upstream closes lost workers, which is the fleet's job, and trips over a late "remove".
        if op != "remove" or msg in self.scheduler_info["workers"]:
            Cluster._update_worker_status(self, op, msg)

    async def _close(self) -> None:
        # Upstream needs a live scheduler, stops at its first error and ignores a start under way.
        await self._end_awaiting(self._ending(None))

    def _ending(self, timeout: float | None) -> Callable[[], None]:
        deployment = self._deployment
        if deployment.is_founder and not deployment.is_detached:
            return lambda: deployment.close(timeout=timeout)
        return lambda: deployment.detach(for_good=False)

    def _end(self, let_go: Callable[[], None]) -> Awaitable[None] | None:
        if self.asynchronous:
            return self._end_awaiting(let_go)
        self._end_blocking(let_go)
        return None

    async def _end_awaiting(self, let_go: Callable[[], None]) -> None:
        self._mark_closing()
        try:
            await asyncio.wrap_future(in_thread(let_go))
            exits.unregister(self._at_exit)
        finally:
            await self._disconnect()

    def _end_blocking(self, let_go: Callable[[], None]) -> None:
        """Teardown on the caller's thread, so that it owes nothing to the event loop."""
        self._mark_closing()
        try:
            let_go()
            exits.unregister(self._at_exit)
        finally:
            runner = getattr(self, "_loop_runner", None)
            if runner and runner.is_started():
                with contextlib.suppress(RuntimeError, TimeoutError):
                    self._on_loop(self._disconnect, callback_timeout=2 * _DISCONNECT_SECONDS)
                runner.stop()
            self.status = Status.closed

    def _mark_closing(self) -> None:
        # A Client looks at this before it tries to reconnect.
        if getattr(self, "status", None) is not Status.closed:
            self.status = Status.closing

    async def _disconnect(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        self._adaptive = None  # upstream would stop it, and a detached cluster needs it
        if self._watch_worker_status_comm:
            self._watch_worker_status_comm.abort()  # closing would wait for a dead peer
        with contextlib.suppress(OSError):
            await asyncio.wait_for(Cluster._close(self), _DISCONNECT_SECONDS)
        if self._deployment.roll.ended:
            self._silence.close()
        self.status = Status.closed

    def _on_end(self) -> None:
        self._mark_closing()
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            assert self.loop
            self.loop.add_callback(self._disconnect)
        self._deployment.close_quietly()

    def _at_exit(self) -> None:
        self.status = Status.closed
        deployment, options = self._deployment, self._deployment.options
        deletes = options.shutdown_on_close
        if deletes is None:
            deletes = deployment.is_founder and not (options.detached or deployment.roll.paused)
        if deletes or (deployment.is_founder and not deployment.is_up):
            deployment.close("Python exited")
        else:
            deployment.detach(for_good=deployment.is_founder)


def _client_security(keys: Keys | None) -> Security:
    if not (keys and keys.roles):
        return Security(require_encryption=False)
    client = keys.roles["client"]
    return Security(
        require_encryption=True,
        tls_ca_file=client["ca"],
        tls_client_cert=client["cert"],
        tls_client_key=client["key"],
        tls_ciphers=client.get("ciphers"),
    )
