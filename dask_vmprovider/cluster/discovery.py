"""The ``dask_cluster_discovery`` entry point, through which dask-ctl finds clusters."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dask_vmprovider import clouds, store
from dask_vmprovider.controller import commands

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster


@dataclass(frozen=True)
class _Discovered:
    """What dask-ctl takes for a cluster's class."""

    cloud: clouds.Cloud
    cluster_id: str

    def from_name(self, name: str) -> VMCluster:
        # By id, since two regions may each have a cluster of one name.
        cluster: VMCluster = self.cloud.cluster_class.from_name(self.cluster_id)
        if cluster.status.name == "paused":  # it has no address, which would end the listing
            cluster.close()
            raise commands.paused()
        # `dask cluster delete` calls close(), and then reports the cluster as deleted.
        cluster._close_deletes = True
        return cluster


async def discover() -> AsyncIterator[tuple[str, _Discovered]]:
    """The clusters whose keys this computer has. dask-ctl allows 5 s, so no cloud is asked."""
    by_section = {cloud.section: cloud for cloud in clouds.CLOUDS}
    for record in sorted(store.records(), key=lambda each: -each.created):
        may_run = not record.ended and (record.expires or math.inf) > time.time()
        if may_run and record.cloud in by_section:
            yield record.cluster.name, _Discovered(by_section[record.cloud], record.cluster.id)
