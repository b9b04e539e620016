"""Dask clusters on cloud VMs, with no service in between."""

from typing import TYPE_CHECKING

from dask_vmprovider import clouds, errors
from dask_vmprovider._support.lazy import exports

if TYPE_CHECKING:
    from dask_vmprovider.aws.cluster import EC2Cluster, EC2Scheduler, EC2Worker
    from dask_vmprovider.cluster.core import VMCluster
    from dask_vmprovider.cluster.interfaces import VMInterface
    from dask_vmprovider.gcp.cluster import GCPCluster, GCPScheduler, GCPWorker
    from dask_vmprovider.local.cluster import LocalVMCluster
    from dask_vmprovider.manage import Manager
    from dask_vmprovider.remote_function import function

__version__ = "0.1.0"
__all__ = [
    "EC2Cluster",
    "EC2Scheduler",
    "EC2Worker",
    "GCPCluster",
    "GCPScheduler",
    "GCPWorker",
    "LocalVMCluster",
    "Manager",
    "VMCluster",
    "VMInterface",
    "errors",
    "function",
]
__getattr__ = exports(
    __name__,
    {
        **{
            clouds.cluster_name(cloud.section): cloud.cluster_path.partition(":")[0]
            for cloud in clouds.CLOUDS
        },
        **dict.fromkeys(("EC2Scheduler", "EC2Worker"), ".aws.cluster"),
        **dict.fromkeys(("GCPScheduler", "GCPWorker"), ".gcp.cluster"),
        "Manager": ".manage",
        "function": ".remote_function",
        "VMCluster": ".cluster.core",
        "VMInterface": ".cluster.interfaces",
    },
)
