"""Which of the zones that a listing has left out matter to a cluster."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_vmprovider.errors import PartialListingError
from dask_vmprovider.gcp import names

logger = logging.getLogger(__name__)
SOME_ZONES = "some zones"
"""For a reply that is partial, and does not say where."""


def partial_listing(missing: Iterable[str]) -> PartialListingError:
    return PartialListingError(
        f"Google Cloud could not list what is in {', '.join(sorted(missing))}.",
        "Try again when https://status.cloud.google.com shows that the outage is over.",
    )


def is_partial(listing: Mapping[str, Any]) -> bool:
    return listing.get("warning", {}).get("code") in ("UNREACHABLE", "PARTIAL_SUCCESS")


def overlapping(missing: Iterable[str], places: Collection[str]) -> set[str]:
    """Those of ``missing`` that may hold part of ``places``. Both have zones or regions."""
    around = {SOME_ZONES, *places, *map(names.region_of, places)}
    return {each for each in missing if each in around or names.region_of(each) in places}


@dataclass
class _Cluster:
    used: set[str] = field(default_factory=set)
    is_tracked: bool = False
    """Whether ``used`` is all. Until then, the cluster may be in any permitted zone."""
    is_ending: bool = False
    warned: set[str] = field(default_factory=set)


class Outages:
    def __init__(self, places: Sequence[str]) -> None:
        self._places = places
        self._lock = threading.Lock()
        self._clusters: dict[str, _Cluster] = {}

    def note(self, cluster_id: str, zone: str, *, starts: bool = False, ends: bool = False) -> None:
        """A VM is or may be in the zone. The cluster ``starts`` and ``ends`` with its scheduler."""
        with self._lock:
            cluster = self._clusters.setdefault(cluster_id, _Cluster())
            cluster.used.add(zone)
            cluster.is_tracked |= starts
            cluster.is_ending |= ends

    def used(self, cluster_id: str | None) -> set[str]:
        with self._lock:
            return {*self._clusters.get(cluster_id or "", _Cluster()).used}

    def hiding(self, cluster_id: str | None, missing: Collection[str]) -> set[str]:
        """Those of a listing's missing zones without which it cannot be trusted."""
        if cluster_id is None:
            return set(missing)
        with self._lock:
            cluster = self._clusters.setdefault(cluster_id, _Cluster())
            permitted = overlapping(missing, self._places)
            cluster.is_tracked |= not permitted
            if hiding := overlapping(missing, cluster.used):
                return hiding
            if not cluster.is_ending:
                return set() if cluster.is_tracked else permitted
            # A worker that nobody knows of powers off once its scheduler is gone.
            if permitted - cluster.warned:
                cluster.warned |= permitted
                logger.warning(
                    "%s The cluster is not known to have VMs there. Run reap() later to be sure.",
                    partial_listing(permitted).cause,
                )
            return set()
