"""One project or region of a cloud, and the ways to get hold of a cluster in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from dask_vmprovider import clouds, store
from dask_vmprovider._support import codec
from dask_vmprovider.errors import (
    ClusterEndedError,
    RecordError,
    UnreachableError,
    WaitTimeoutError,
)
from dask_vmprovider.model import VM
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import attach as attaching
from dask_vmprovider.session import finding, recorded_options
from dask_vmprovider.session.core import Deployment

CANNOT_BE_ASKED = (RecordError, ClusterEndedError, UnreachableError, WaitTimeoutError)
"""What attaching raises for a cluster that the cloud lists."""


class Account:
    """Every method blocks."""

    def __init__(self, cloud: str, given: Mapping[str, Any]) -> None:
        self.cloud = clouds.named(cloud)
        self.given = dict(given)
        self.options = self.cloud.options_class.load(given)

    def provider(self, name: str | None = None) -> Provider:
        """With a ``name``, for where that cluster's record says that it is."""
        options = self.options
        if name is not None:
            options = recorded_options.where_to_look(self.cloud.options_class, name, self.given)
        provider: Provider = self.cloud.provider_class(options)
        return provider

    def find(self, name: str) -> tuple[Provider, list[VM]]:
        provider = self.provider(name)
        return provider, finding.vms_of(provider, name)

    def records(self) -> dict[str, store.Record]:
        return {r.cluster.id: r for r in store.records() if r.cloud == self.cloud.section}

    @contextlib.contextmanager
    def watch(self, name: str) -> Iterator[Deployment]:
        """Look on, without leading the cluster or keeping it alive."""
        deployment = self._deployment(name, {**self.given, "progress": "none"})
        deployment.on_end = deployment.stopping.set  # so that waits raise why it ended
        attaching.attach(deployment, passive=True)
        try:
            yield deployment
        finally:
            if not deployment.is_swept:
                deployment.abandon()

    @contextlib.contextmanager
    def control(self, name: str) -> Iterator[Deployment]:
        """Give orders. If nobody else leads, this does, until they are carried out."""
        deployment = self._deployment(name, {"progress": "none", **self.given})
        attaching.attach(deployment)
        try:
            yield deployment
        finally:
            deployment.detach(for_good=False)

    def _deployment(self, name: str, given: Mapping[str, Any]) -> Deployment:
        return attaching.by_name(self.cloud.options_class, self.cloud.provider_class, name, given)


def remember(deployment: Deployment) -> None:
    """Bring the record up to date, since a cluster that nobody holds may end unseen."""
    if deployment.record.holder or not deployment.line.has_read_board:
        return
    past = codec.encode(deployment.past())

    def keep(record: store.Record) -> None:
        if not record.ended:
            record.past = {**past, "work": past["work"] or record.past.get("work", {})}

    with contextlib.suppress(RecordError):
        store.update(deployment.roll.cluster.id, keep)
