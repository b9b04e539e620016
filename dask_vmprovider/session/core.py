"""A cluster as one process holds it, and the ways of letting go."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dask_vmprovider import environment, store
from dask_vmprovider._support import codec
from dask_vmprovider.boot import bundle
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller.core import Fleet
from dask_vmprovider.controller.replication import HubLine, ended_because
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.errors import (
    ClusterEndedError,
    ConfigurationError,
    LeakError,
    RecordError,
    UnreachableError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.model import Offering
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import teardown
from dask_vmprovider.session.history import Past
from dask_vmprovider.transport.hub_client import HubClient
from dask_vmprovider.ui import progress

logger = logging.getLogger(__name__)

_ORDER_SECONDS = 60
"""Long enough for a dead leader's lease to run out."""


class Deployment:
    """Making one calls no cloud. ``close`` may come from any thread, at any moment."""

    def __init__(
        self,
        options: Options,
        provider: Provider,
        record: store.Record,
        is_founder: bool,
        name: str | None = None,
    ) -> None:
        self.options = options
        self.provider = provider
        self.record = record
        self.is_founder = is_founder
        self.roll = Roll(record.cluster, options.is_capped)
        self.line = HubLine(self.roll, is_founder, name)
        self.progress = progress.for_options(options)
        self.fleet: Fleet | None = None
        self.on_end: Callable[[], None] = self.abandon
        """Called from the fleet's thread when the cluster turns out to have ended."""
        self.is_recorded = not is_founder
        self.is_up = False
        self.is_swept = False
        self.is_detached = False
        self.stopping = threading.Event()
        self.creating = threading.Lock()
        """Held while the start creates things, and by teardown."""
        self._folder: Path | None = None
        self._work: dict[str, Any] = record.past.get("work", {})

    @property
    def offerings(self) -> list[Offering]:
        return [offering for pool in self.roll.pools.values() for offering in pool.offerings]

    @property
    def folder(self) -> Path:
        """For files on their way to the hub."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="dask-vm-"))
        return self._folder

    @property
    def may_have_created(self) -> bool:
        launched = self.fleet is not None and self.fleet.launcher.may_have_created
        # prepare() can make firewall rules and roles that are the cluster's own.
        return launched or not self.is_founder or (self.is_recorded and self.options.owns_extras)

    def run_fleet(self) -> Fleet:
        options, keys = self.options, self.record.boot_keys
        assert keys
        boot = Boot(keys, options.hub_port, options.inner_scheduler_port, options.boot_timeout)
        with self.creating:
            self.sleep(0)
            self.fleet = Fleet(
                self.roll, self.line, self.provider, options, boot, self.record.expires, self._tick
            )
            for name in self.roll.pools if self.is_founder else ():
                self.fleet.launcher.count_as_prepared(name)
            self.fleet.start()
        return self.fleet

    def sleep(self, seconds: float) -> None:
        """Sleep, and raise if the cluster is over."""
        self.stopping.wait(seconds)
        if self.roll.ended:
            raise self.roll.ended

    def wait_until(self, is_done: Callable[[], object], seconds: float, what: str) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"Gave up after {seconds:g} s of waiting for {what}.",
                    "Check this computer's connection, and see get_logs().",
                )
            self.sleep(0.1)

    def order(self, verb: str, **arguments: Any) -> None:
        """Give one of ``fleet.orders``. Returns at once."""
        self.sleep(0)
        if self.roll.paused and verb != "resume":
            raise ConfigurationError("The cluster is paused.", "Call resume() first.")
        with self.roll.lock:
            self.line.order(verb, **codec.encode(arguments))
        if self.fleet:
            self.fleet.wake()

    def flush(self) -> None:
        """Wait until the hub's board shows every order that this process has given."""
        began = time.time()
        assert self.fleet
        self.fleet.wake()
        self.wait_until(
            lambda: not self.line.has_open_orders and self.line.last_contact > began,
            _ORDER_SECONDS,
            "the cluster's controller",
        )

    @contextlib.contextmanager
    def hub(self) -> Iterator[HubClient]:
        self.sleep(0)
        if self.roll.paused:
            raise ConfigurationError("The cluster is paused.", "Call resume() first.")
        if self.line.hub is None:
            raise ConfigurationError("The cluster has not started yet.", "Await it first.")
        try:
            yield self.line.hub
        except OSError as error:
            self.sleep(0)
            if isinstance(error, VMProviderError):
                raise
            raise UnreachableError(
                f"The scheduler's VM at {self.line.hub.host} did not answer: {error}.",
                "Check this computer's connection, and try again.",
            ) from error

    def ask_scheduler(self, operation: str, **arguments: Any) -> Any:
        with self.hub() as hub:
            return hub.call("/scheduler", {"operation": operation, "arguments": arguments}, 30)

    def resolve(self, offerings: Iterable[Offering]) -> bundle.Payload:
        """The client's environment, for machines like these."""
        if self.record.withheld and not self.is_founder:
            raise ConfigurationError(
                f"The cluster's environment depends on {self.record.withheld[0]}, which its record "
                "does not keep.",
                "Do this in the process that started it, or start a new cluster.",
            )
        architectures = None if self.options.runs_here else {o.architecture for o in offerings}
        resolved = environment.resolve(self.options, architectures, self.folder)
        for note in resolved.notes:
            self.progress.say(note)
        return bundle.Payload.of(resolved, self.options.max_bundle_size)

    def past(self) -> Past:
        self._collect_work(timeout=10)
        return Past.of(self.roll, self._work)

    def lift_client_timeout(self) -> None:
        with self.hub() as hub:
            hub.call("/manifest", {"limits": {**self.options.limits, "no_client": None}})
        self.update_record(holder=None)

    def hand_over(self) -> None:
        """Leave the lease to the fleet on the scheduler's VM."""
        self.wait_until(self._is_settled, self.options.start_timeout, "launches under way")
        self.line.wants_lease = False
        self.flush()
        self.lift_client_timeout()

    def abandon(self) -> None:
        """Stop this process's threads, and leave the cluster as it is."""
        with self.roll.lock:
            self.is_detached = True
            self.roll.ended = ClusterEndedError(
                "This object has been detached from its cluster.",
                f"Attach again with from_name({self.roll.cluster.name!r}).",
            )
        self._let_go()
        if self.fleet and self.line.leads and not self.line.is_lost:
            self.fleet.last_word()
        if self.line.hub:
            self.line.hub.close()

    def detach(self, for_good: bool = True) -> None:
        """Stop controlling the cluster. ``for_good`` lets it outlive ``no_client_timeout``."""
        if self.roll.ended:
            return
        try:
            if self.is_up and not self.roll.paused:
                if for_good:
                    self.lift_client_timeout()
                self.flush()
                self.wait_until(self._is_settled, self.options.start_timeout, "launches under way")
        finally:
            self.abandon()
        if self.line.has_read_board:
            self.update_record(past=codec.encode(Past.of(self.roll, self._work)))

    def close(
        self, reason: str = "it was closed", timeout: float | None = None, last: str | None = None
    ) -> None:
        """Delete everything, the VM named ``last`` last. Starts no thread, and may be repeated."""
        with self.roll.lock:
            if self.is_detached:
                self.roll.ended, self.is_detached = None, False
            self.roll.ended = self.roll.ended or ended_because(reason)
        self._let_go()
        with self.creating:
            if self.is_swept or not self.is_recorded:
                self.is_swept = True
                return
            self._take_leave(reason)
            self.update_record(ended=self.roll.ended.cause)
            try:
                self._sweep(timeout or self.options.close_timeout, last)
            finally:
                if self.is_swept:
                    self.update_record(swept=not self.roll.kept, boot_keys=None, dask_keys=None)
                if self.line.has_read_board:
                    self.update_record(past=codec.encode(Past.of(self.roll, self._work)))

    def update_record(self, **fields: Any) -> None:
        vars(self.record).update(fields)
        try:
            store.update(self.record.cluster.id, lambda saved: vars(saved).update(fields))
        except (RecordError, OSError) as error:
            logger.warning("The cluster's record was not saved: %s", error)

    def _is_settled(self) -> bool:
        """Whether no launch, drain or deletion would be left half done if this leader went."""
        with self.roll.lock:
            open_ended = any(
                claim.launch
                or (claim.vm and not (claim.vm.private_address or claim.vm.queued))
                or (claim.leaving and not claim.preempted)
                or (claim.is_unsent and not pool.obstacle)
                for pool in self.roll.pools.values()
                for claim in pool.claims.values()
            )
            return not (self.line.leads and (open_ended or self.roll.doomed))

    def _let_go(self) -> None:
        self.stopping.set()
        if self.fleet:
            self.fleet.stop()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _collect_work(self, timeout: float) -> None:
        if self.line.hub and self.is_up and not (self.line.is_lost or self.roll.paused):
            with contextlib.suppress(OSError):
                request = {"operation": "report", "arguments": {}}
                self._work = self.line.hub.call("/scheduler", request, timeout)

    def _take_leave(self, reason: str) -> None:
        """Teardown needs none of this, so it is brief and may fail."""
        hub, line = self.line.hub, self.line
        if hub is None or self.fleet is None:
            return
        self._collect_work(timeout=2)
        if (line.has_company or not line.leads) and not self.roll.paused:
            with contextlib.suppress(OSError):
                hub.call("/end", reason, timeout=3)
            if not line.leads:
                self.fleet.last_word()
                with self.roll.lock:
                    self.fleet.launcher.inherit()
        hub.close()

    def _tick(self) -> None:
        self.progress.update(self.roll)
        if self.is_up and self.roll.ended and not self.stopping.is_set():
            logger.warning("%s", self.roll.ended)
            self.on_end()

    def _sweep(self, timeout: float, last: str | None) -> None:
        settled, known = True, []
        if self.fleet:
            self.fleet.stop()
            settled = self.fleet.launcher.settle(timeout)
            known = self.fleet.known_vms()
        kept = {name for name, until in self.roll.kept.items() if until > time.time()}
        cluster_id = self.roll.cluster.id
        if last:
            teardown.sweep(self.provider, cluster_id, known, timeout=timeout, spare={last})
            known = [vm for vm in known if vm.name == last]
        if self.may_have_created or not settled:
            teardown.sweep(self.provider, cluster_id, known, timeout=timeout, spare=kept)
        if not settled:
            raise teardown.leak(self.provider, [], VMProviderError("A launch got no answer."))
        with self.roll.lock:
            for claim in list(self.roll.claims()):
                self.roll.strike(claim, "the cluster has ended")
        if kept:
            logger.warning("Kept for debugging, until they end themselves: %s", ", ".join(kept))
        self.is_swept = True

    def close_quietly(self, last: str | None = None) -> None:
        """For a thread that has nobody to raise to."""
        try:
            self.close(last=last)
        except LeakError as leak:
            logger.error("%s", leak)
