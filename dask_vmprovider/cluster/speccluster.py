"""Every override of ``SpecCluster``'s private methods.

Upstream reconciles under one lock and closes through the scheduler, which suits processes that
start in a second. With slow, billed VMs it blocks, loses data and leaks, so a ``Session``
does that work here, and the spec is a view of its claims.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator
from typing import Any, ClassVar, Self, TypeVar

from distributed import Client, Security, SpecCluster
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from distributed.objects import SchedulerInfo
from distributed.utils import NoOpAwaitable
from tornado.ioloop import IOLoop

from dask_vmprovider._support import exits
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.agent.runner.addresses import OUTSIDE
from dask_vmprovider.cluster import addresses
from dask_vmprovider.cluster.interfaces import VMInterface
from dask_vmprovider.controller import commands
from dask_vmprovider.controller.core import Role
from dask_vmprovider.errors import LeakError, UnreachableError, VMProviderError
from dask_vmprovider.model import WORKER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import attach, close, start
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.transport.tls import Keys

logger = logging.getLogger(__name__)

_DISCONNECT_SECONDS = 3
_REJOIN_SECONDS = 20
T = TypeVar("T")


class SessionCluster(SpecCluster):
    scheduler_class: ClassVar[type[VMInterface]] = VMInterface
    worker_class: ClassVar[type[VMInterface]] = VMInterface

    def __init__(self, session: Session, asynchronous: bool, loop: IOLoop | None) -> None:
        self._session = session
        self.options = session.options
        session.on_end, session.on_change = self._on_end, self._on_change
        self._connected_to: str | None = None
        """The address of the hub whose scheduler Dask is connected to."""
        self._route: addresses.Route | None = None
        self._worker_names: dict[str, str] = {}
        """By address, for the workers that have left the scheduler."""
        self._close_deletes = session.role is Role.FOUNDER
        self._shutdown_on_close: bool | None = None
        self._connecting = asyncio.Lock()
        self._stopping_loop = threading.RLock()
        self._interfaces: dict[str, VMInterface] = {}
        self._starting: asyncio.Future[None] | None = None
        self._silence = contextlib.ExitStack()
        if level := session.options.silence_logs:
            for each in map(logging.getLogger, ("dask_vmprovider", "distributed")):
                self._silence.callback(each.setLevel, each.level)
                each.setLevel(level)
        # Upstream's exit hook gives up after 10 s, and needs thread pools that are gone. Ours
        # runs first, and leaves it a closed cluster.
        exits.register(self._at_exit)
        try:
            super().__init__(  # type: ignore[no-untyped-call]
                scheduler={"cls": self.scheduler_class, "options": {}},
                worker=self._spec_of(WORKER),
                asynchronous=asynchronous,
                loop=loop,
                security=_client_security(session.record.dask_keys),
                name=session.record.cluster.name,
                shutdown_on_close=session.options.shutdown_on_close,
            )
        except LeakError:
            self._loop_runner.stop()
            raise
        except BaseException:
            # Upstream lets Ctrl-C pass, and the start would go on in its thread.
            self._end_blocking(self._letting_go(None))
            raise
        self._name = type(self).__name__

    @property
    def workers(self) -> dict[str, VMInterface]:
        """The worker VMs by name, from when they are asked for until they are deleted."""
        known = self._interfaces
        workers = self._interfaces = {
            claim.name: known.get(claim.name) or self.worker_class(self._session, claim)
            for group in self._session.snapshot().worker_groups
            for claim in group.claims
        }
        return dict(workers)

    @workers.setter
    def workers(self, _: object) -> None:
        """Upstream's constructor assigns it."""

    @property
    def worker_spec(self) -> dict[str, dict[str, Any]]:
        """The worker VMs that are wanted."""
        specs = [
            (each, self._spec_of(each.name)) for each in self._session.snapshot().worker_groups
        ]
        return {claim.name: spec for group, spec in specs for claim in group.wanted}

    @worker_spec.setter
    def worker_spec(self, _: object) -> None:
        """Upstream's constructor assigns it."""

    @property
    def observed(self) -> set[str]:
        """The names of the worker VMs that the scheduler has seen join."""
        return self._session.snapshot().loads.keys() & self.workers.keys()

    @property
    def shutdown_on_close(self) -> bool:
        """Whether the cluster is deleted if Python exits without ``close()``.

        Set it to False to leave the cluster running, under its idle timeout and its lifetime.
        """
        if self._shutdown_on_close is not None:
            return self._shutdown_on_close
        session = self._session
        stays = session.options.detached or session.control.status().paused
        return session.role is Role.FOUNDER and not stays

    @shutdown_on_close.setter
    def shutdown_on_close(self, value: bool | None) -> None:
        self._shutdown_on_close = (
            None if value is None else checked("shutdown_on_close", parse.boolean, value)
        )

    @property
    def scheduler_address(self) -> str:
        """The address that a ``Client`` connects to. A paused cluster has none, and raises.

        In this process and in the cluster's tasks, ``Client(address)`` finds the keys by itself.
        """
        if self.status is Status.paused:
            raise commands.paused()
        return super().scheduler_address

    def close(self, timeout: float | str | None = None) -> Awaitable[None] | None:
        """Delete the cluster, or only detach from it if this object came from ``from_name``.

        Parameters
        ----------
        timeout
            How long to try, in seconds or as text such as "30s". By default ``close_timeout``.

        Raises
        ------
        LeakError
            If something is left. The message names it, and the call may be repeated.
        """
        if self._session.is_forked:  # the cluster is still the parent's
            self.status = Status.closed
            return NoOpAwaitable() if self.asynchronous else None
        if _is_client_shutdown():
            return self._end(self._closing("a client shut it down", timeout))
        return self._end(self._letting_go(timeout))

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
            self._session.check()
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
        self._session.check()

    async def _start_once(self) -> None:
        session = self._session
        begin = start.start if session.role is Role.FOUNDER else attach.attach
        await asyncio.wrap_future(in_thread(begin, session))
        session.check()
        await self._follow()

    def _change_power(self, change: Callable[[Session], None]) -> Any:
        async def change_and_follow() -> None:
            try:
                await asyncio.wrap_future(in_thread(change, self._session))
            finally:
                await self._follow()

        self._session.check()
        return self._on_loop(change_and_follow)

    def _on_change(self) -> None:
        if self.status in (Status.running, Status.paused) and not (
            self._connecting.locked()
            or (self._connected_to == self._wanted_address() and not self._can_rejoin)
        ):
            self._soon(self._follow_quietly)

    @property
    def _can_rejoin(self) -> bool:
        """Whether the line to the scheduler has dropped, and its VM answers again."""
        watching = self._watch_worker_status_task
        has_dropped = self._connected_to is not None and watching is not None and watching.done()
        return has_dropped and self._session.control.status().hub_answers

    def _wanted_address(self) -> str | None:
        is_running = self._session.phase is Phase.RUNNING
        return self._session.control.status().hub_address if is_running else None

    async def _follow(self) -> None:
        """Connect to the scheduler or let go of it, whoever has paused or resumed the cluster."""
        async with self._connecting:
            if not self._session.phase.is_up:
                return
            address = self._wanted_address()
            if self._connected_to not in (None, address):
                await self._close_comms()
            if self._connected_to is None and self._session.phase.is_up:
                if address is None or self.status is not Status.starting:
                    self.status = Status.paused
                if address:
                    await self._connect()
                    self._connected_to = address
            elif self._can_rejoin:
                with contextlib.suppress(OSError, TimeoutError):
                    await asyncio.wait_for(self._rejoin(), _REJOIN_SECONDS)

    async def _rejoin(self) -> None:
        """Upstream subscribes once. The status must not change, or each Client would close."""
        assert self.scheduler_comm
        for idle in [comm for comm, is_idle in self.scheduler_comm.comms.items() if is_idle]:
            idle.abort()
        comm = await self.scheduler_comm.live_comm()
        await comm.write({"op": "subscribe_worker_status"})
        self.scheduler_info = SchedulerInfo(await comm.read())
        self._watch_worker_status_comm = comm
        watching = self._watch_worker_status(comm)  # type: ignore[no-untyped-call]
        self._watch_worker_status_task = asyncio.ensure_future(watching)
        logger.warning(
            "The connection to the scheduler was cut, and is back. Dask has cancelled the futures "
            "of each Client that lost it, so submit that work again. Replace one that has closed."
        )

    async def _follow_quietly(self) -> None:
        try:
            await self._follow()
        except VMProviderError as error:
            logger.debug("The scheduler cannot be reached yet: %s", error)

    async def _connect(self) -> None:
        session = self._session
        # Dask loads the keys through temporary files, which would hold up the event loop.
        tls = await asyncio.wrap_future(in_thread(self.security.get_connection_args, "client"))
        hub, claim, options = session.control.hub(), session.snapshot().scheduler, session.options
        session.check_running()
        assert hub
        assert claim
        protocol = "tls" if options.security else "tcp"
        scheduler = self.scheduler = self.scheduler_class(session, claim)
        scheduler.address = f"{protocol}://{scheduler.internal_ip}:{options.inner_scheduler_port}"
        host, port = hub.host, options.scheduler_port
        if options.pipes_scheduler or not hub.dialer.is_direct:
            host, port = "127.0.0.1", hub.tunnel("scheduler")
        scheduler.external_address = f"{protocol}://{host}:{port}"
        self.scheduler_comm = rpc(scheduler.external_address, connection_args=tls)
        try:
            await asyncio.wait_for(self._introduce(scheduler.address), 60)
        except OSError as error:
            session.check()
            raise UnreachableError(
                f"The scheduler runs, but Dask cannot talk to it at {host}:{port}: {error!r}.",
                "If you passed a Security, check that one authority signed all its certificates.",
            ) from error

    async def _introduce(self, private_address: str) -> None:
        """Start following the scheduler, and let clients find it by either of its addresses."""
        assert self.scheduler_comm
        cluster, address = self._session.record.cluster, self.scheduler_comm.address
        await self.scheduler_comm.set_metadata(keys=[OUTSIDE, address], value=True)
        await Cluster._start(self)
        route = addresses.Route(cluster.id, cluster.name, address, private_address, self.security)
        addresses.register(route)
        self._route = route

    def _worker_name(self, name_or_address: str) -> str:
        """Dask's own methods and errors give a worker by its address."""
        present = self.scheduler_info["workers"].get(name_or_address)
        if present:
            return str(present["name"])
        return self._worker_names.get(name_or_address, name_or_address)

    async def _correct_state_internal(self) -> None:
        """The controller reconciles by itself."""
        self._correct_state_waiting = None

    def _update_worker_status(self, op: str, msg: Any) -> None:
        # Upstream closes lost workers, the controller's job, and trips over a late "remove".
        if op == "remove":
            if msg not in self.scheduler_info["workers"]:
                return
            self._worker_names[msg] = self._worker_name(msg)
        Cluster._update_worker_status(self, op, msg)

    async def _refresh_workers(self) -> None:
        """``scheduler_info`` has each worker as it was when it joined, before it was running."""
        assert self.scheduler_comm
        # Upstream replaces the whole of it, which undoes a change that was heard meanwhile.
        fresh = (await self.scheduler_comm.identity(n_workers=-1))["workers"]
        known = self.scheduler_info["workers"]
        known.update({address: fresh[address] for address in known.keys() & fresh.keys()})

    async def _close(self) -> None:
        # Upstream needs a live scheduler, stops at its first error and ignores a start under way.
        await self._end_awaiting(self._letting_go(None))

    def _closing(self, reason: str, timeout: float | str | None) -> Callable[[], None]:
        """The timeout is parsed now, so that a bad one changes nothing."""
        seconds = checked("timeout", parse.duration, timeout) if timeout else None
        return lambda: close.close(self._session, reason, seconds)

    def _letting_go(self, timeout: float | str | None) -> Callable[[], None]:
        session, closing = self._session, self._closing("it was closed", timeout)
        is_owner = self._close_deletes and session.phase is not Phase.DETACHED
        if is_owner or session.phase is Phase.CLOSING:
            return closing
        return lambda: close.detach(session, for_good=False)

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
            with exits.uninterrupted():
                let_go()
                exits.unregister(self._at_exit)
        finally:
            # One caller must not stop the loop while another is using it.
            with self._stopping_loop:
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
        await self._close_comms()
        self._silence.close()
        self.status = Status.closed

    async def _close_comms(self) -> None:
        self._connected_to = None
        if self._route:
            addresses.unregister(self._route)
            self._route = None
        self._adaptive = None  # upstream would stop it, and a detached cluster needs it
        if self._watch_worker_status_comm:
            self._watch_worker_status_comm.abort()  # closing would wait for a dead peer
        with contextlib.suppress(OSError):
            await asyncio.wait_for(Cluster._close(self), _DISCONNECT_SECONDS)

    def _soon(self, call: Callable[[], Awaitable[None]]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            assert self.loop
            self.loop.add_callback(call)

    def _on_end(self, why: VMProviderError) -> None:
        self._mark_closing()
        self._soon(self._disconnect)
        close.close_quietly(self._session)

    def _at_exit(self) -> None:
        self.status = Status.closed
        session = self._session
        is_founder, deletes = session.role is Role.FOUNDER, self.shutdown_on_close
        has_failed_to_start = is_founder and session.phase in (Phase.NEW, Phase.STARTING)
        if session.phase is not Phase.DETACHED and (
            deletes or has_failed_to_start or session.phase is Phase.CLOSING
        ):
            close.close(session, "Python exited")
        else:
            close.detach(session, for_good=is_founder)


def _is_client_shutdown() -> bool:
    """``Client.shutdown()`` asks its cluster for a plain ``close()``, and means more than that."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is Client._shutdown.__code__ for frame, _ in frames)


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
