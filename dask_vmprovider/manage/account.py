"""One project or region of a cloud, and the ways to get hold of a cluster in it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from dask_vmprovider import clouds, store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.endings import Ending, of_error
from dask_vmprovider.errors import (
    ClusterEndedError,
    ConfigurationError,
    PartialListingError,
    RecordError,
    UnreachableError,
    VMProviderError,
    WaitTimeoutError,
)
from dask_vmprovider.model import VM
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import (
    attach,
    checkpoints,
    close,
    endings,
    finding,
    forwarding,
    notices,
    recorded_options,
    regions,
)
from dask_vmprovider.session.core import Session
from dask_vmprovider.ui import progress

CANNOT_BE_ASKED = (
    RecordError,
    ClusterEndedError,
    UnreachableError,
    WaitTimeoutError,
    PartialListingError,
)
"""What attaching raises for a cluster that the cloud lists."""


class Account:
    """Every method blocks."""

    def __init__(self, cloud: str, given: Mapping[str, Any]) -> None:
        self.cloud = clouds.named(cloud)
        self.given = dict(given)
        self.options = self.cloud.options_class.load(given)

    def with_options(self, options: Mapping[str, Any]) -> Account:
        return Account(self.cloud.name, {**self.given, **options})

    def deadline(
        self, option: Literal["start_timeout", "close_timeout"] = "start_timeout"
    ) -> Deadline:
        """Each call to the cloud goes through one, since an API may hang."""
        return Deadline(getattr(self.options, option), option=option)

    def provider(self, name: str | None = None) -> Provider:
        """With a ``name``, for where that cluster's record says that it is."""
        if name is None:
            return self.providers()[0]
        options = recorded_options.where_to_look(self.cloud.options_class, name, self.given)
        return self.deadline().call(regions.provider_of, name, options, self.cloud.provider_class)

    def providers(self) -> list[Provider]:
        """Several, if a list of regions takes a listing for each."""
        return self.deadline().call(regions.providers, self.options, self.cloud.provider_class)

    def find(self, name: str) -> tuple[Provider, list[VM]]:
        provider = self.provider(name)
        return provider, self.deadline().call(finding.vms_of, provider, name, self.cloud.section)

    def records(self) -> dict[str, store.Record]:
        return {r.cluster.id: r for r in store.records() if r.cloud == self.cloud.section}

    def ended(self, name: str, error: VMProviderError) -> tuple[store.Record, Ending]:
        """The record of the cluster that ``error`` says has ended, or else that error."""
        provider = self.provider(name)
        record = self.deadline().call(endings.last_record, provider, self.cloud.section, name)
        if record is None:
            raise error
        if not isinstance(error, ClusterEndedError):
            raise ConfigurationError(
                f"The cluster {name!r} is starting or ending.", "Try again soon."
            )
        return record, endings.on_record(record) or of_error(error, time.time())

    @contextlib.contextmanager
    def watch(self, name: str, renews: bool = False) -> Iterator[Session]:
        """Look on, without leading the cluster or keeping it alive.

        One that ``renews`` forwarded credentials warns if it stops before its work is done.
        """
        session, lapse = self._attach(name, Role.OBSERVER), None
        try:
            if renews:
                forwarding.take_over(session)
            yield session
        except BaseException:
            lapse = forwarding.hand_off(session) if renews else None
            raise
        finally:
            close.abandon(session)
            if lapse:
                notices.warn(lapse)

    @contextlib.contextmanager
    def control(self, name: str) -> Iterator[Session]:
        """Give commands. If nobody else leads, this does, until they are carried out."""
        session = self._attach(name, Role.ATTACHED)
        try:
            yield session
        finally:
            close.detach(session, for_good=False)

    def _attach(self, name: str, role: Role) -> Session:
        given = {"progress": "none", **self.given}
        given |= {"progress": "none"} if role is Role.OBSERVER else {}
        classes = self.cloud.options_class, self.cloud.provider_class
        session = attach.by_name(*classes, name, given, role, progress.for_options)
        attach.attach(session)
        return session


def remember(session: Session) -> None:
    """Bring the record up to date, unless its holder will."""
    if not session.record.is_held:
        session.collect_work(timeout=10)
        checkpoints.save(session)
