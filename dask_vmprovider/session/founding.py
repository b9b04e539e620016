"""The first half of a start: choosing the machines and the region, and launching there."""

from __future__ import annotations

import contextlib
import time
from typing import Any, NamedTuple

from dask_vmprovider import store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Buckets
from dask_vmprovider.boot import bundle
from dask_vmprovider.controller import events
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.errors import (
    BudgetError,
    CapacityError,
    CredentialsError,
    MachineTypeError,
    QuotaError,
)
from dask_vmprovider.model import WORKER, Offering
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Site
from dask_vmprovider.session import (
    admission,
    finding,
    groups,
    notices,
    reaper,
    regions,
    routes,
)
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.forwarding import Forwarder
from dask_vmprovider.session.handshake import Handshake


class Launch(NamedTuple):
    """A start whose scheduler's VM is booting, in the region where the cluster stays."""

    site: Site
    specs: tuple[GroupSpec, GroupSpec]
    payload: bundle.Payload
    forwarder: Forwarder | None
    handshake: Handshake


def launch(session: Session, deadline: Deadline, progress: contextlib.ExitStack) -> Launch:
    """The display of progress is entered on ``progress`` once there is something to show."""
    return _Attempts(session, deadline, progress).launch()


class _Attempts:
    """Tries the regions in order. With only one, it launches there and waits for nothing."""

    def __init__(
        self, session: Session, deadline: Deadline, progress: contextlib.ExitStack
    ) -> None:
        self._session = session
        self._deadline = deadline
        self._progress = progress
        self._has_begun = False

    def launch(self) -> Launch:
        session, refusals = self._session, []
        *earlier, last = self._deadline.call(regions.choices, session.options, session.provider)
        if last.warning and not earlier:
            notices.warn(last.warning)
        for choice in (*earlier, last):
            regions.enter(session, choice)
            try:
                launched = self._launch_here(is_last=choice is last)
                if earlier:
                    self._await_launches(launched.handshake, is_last=choice is last)
            except (CapacityError, QuotaError, MachineTypeError) as error:
                if not earlier:
                    raise
                region = choice.options.named_regions[0]
                refusals.append(f"{region}: {error.cause}")
                if choice is last:
                    cause = "\n".join(["No region has the machines.", *refusals])
                    raise type(error)(cause, error.remedy) from error
                session.listener.say(f"Passing {region} by. {error.cause}")
                if self._has_begun:
                    regions.leave(session, f"{region} could not give the cluster its machines")
            else:
                break
        if choice.warning and earlier:
            notices.warn(choice.warning)
        return launched

    def _launch_here(self, is_last: bool) -> Launch:
        session, deadline = self._session, self._deadline
        options, provider, control = session.options, session.provider, session.control
        site = deadline.call(provider.site)
        doubt = in_thread(routes.check, options, provider)
        refuse_name_in_use(session, deadline)
        size = session.snapshot().groups[WORKER].target
        fit = deadline.call(groups.first_groups, provider, options, size)
        specs = fit.scheduler, fit.workers
        if fit.size < size and not is_last:
            raise QuotaError(fit.note)
        if fit.note:
            notices.warn(fit.note)
        if fit.size < size:
            session.shortfall = fit.size, QuotaError(fit.note)
        forwarder = deadline.call(Forwarder, provider) if options.forward_credentials else None
        lines = notices.opening(session.record.cluster.name, options, site)
        if isinstance(provider, Buckets):
            lines += filter(None, [deadline.call(provider.bucket_advice)])
        for line in lines[:1] if self._has_begun else lines:
            session.listener.say(line)
        if not self._has_begun:
            self._progress.enter_context(session.listener.waiting(session.snapshot))
            control.start(session.follow)
            self._has_begun = True
        ranges = deadline.call(admission.find, session)
        payload = _prepare(session, site, [o for spec in specs for o in spec.offerings], deadline)
        if warning := deadline.call(doubt.result):
            notices.warn(warning)
        if ranges:
            admission.admit(session, ranges, deadline)
        control.caller.prepared |= {spec.group.name for spec in specs}
        control.send(
            events.Found(specs, session.record.expires, fit.size if fit.size < size else None)
        )
        in_thread(reaper.reap_own, provider, options.section, dict(site.location))
        return Launch(site, specs, payload, forwarder, Handshake(session, site))

    def _await_launches(self, handshake: Handshake, is_last: bool) -> None:
        """Raise unless the cloud creates the workers that the start waits for.

        The last region need give only one. The VMs boot meanwhile, so this costs no time.
        """
        awaited = 1 if is_last else max(self._session.options.workers_to_await, 1)

        def has_enough(now: Snapshot) -> bool:
            workers = now.groups[WORKER]
            count = sum(claim.vm is not None for claim in workers.wanted)
            if count >= min(awaited, workers.target):
                return True
            if isinstance(error := workers.obstacle, CapacityError | QuotaError):
                gave = f"It gave {count} of {workers.target} workers. " if count else ""
                raise type(error)(gave + error.cause, error.remedy)
            return workers.blocked or isinstance(error, BudgetError | CredentialsError)

        handshake.await_vm()
        self._session.control.wait_for(has_enough, self._deadline.left)


def refuse_name_in_use(session: Session, deadline: Deadline) -> None:
    if name := session.options.name:
        deadline.call(finding.refuse_name_in_use, session.provider, name, session.record.cluster.id)


def _prepare(
    session: Session, site: Site, offered: list[Offering], deadline: Deadline
) -> bundle.Payload:
    record, lifetime = session.record, session.options.max_lifetime
    with session.creating:
        session.check()
        _record(session, site)
        began = time.time()
        resolving = in_thread(session.resolve, offered)
        deadline.call(session.provider.prepare, record.cluster, offered)
    while not resolving.done():
        session.sleep(0.02)
    payload = resolving.result()
    session.code.watch(payload.environment, began)
    expires = time.time() + lifetime if lifetime else None
    session.update_record(lambda saved: setattr(saved, "expires", expires))
    return payload


def _record(session: Session, site: Site) -> None:
    """Before anything is made in a region, so that a client that is killed leaves a trail."""

    def place(record: store.Record) -> None:
        record.location, record.options = dict(site.location), recorded(session.options)

    place(session.record)
    if session.is_recorded:
        store.update(session.record.cluster.id, place)
    else:
        store.create(session.record)
        session.is_recorded = True


def recorded(options: Options) -> dict[str, Any]:
    return {**options.as_arguments(), "security": bool(options.security)}
