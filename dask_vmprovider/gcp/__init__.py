"""Google Compute Engine."""

from typing import TYPE_CHECKING

from dask_vmprovider._support.lazy import exports

if TYPE_CHECKING:
    from dask_vmprovider.gcp.cluster import GCPCluster, GCPScheduler, GCPWorker

__all__ = ["GCPCluster", "GCPScheduler", "GCPWorker"]
__getattr__ = exports(__name__, dict.fromkeys(__all__, ".cluster"))
