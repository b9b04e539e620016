"""Amazon EC2."""

from typing import TYPE_CHECKING

from dask_vmprovider._support.lazy import exports

if TYPE_CHECKING:
    from dask_vmprovider.aws.cluster import EC2Cluster, EC2Scheduler, EC2Worker

__all__ = ["EC2Cluster", "EC2Scheduler", "EC2Worker"]
__getattr__ = exports(__name__, dict.fromkeys(__all__, ".cluster"))
