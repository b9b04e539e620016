"""Azure virtual machines."""

from typing import TYPE_CHECKING

from dask_vmprovider._support.lazy import exports

if TYPE_CHECKING:
    from dask_vmprovider.azure.cluster import AzureVMCluster
    from dask_vmprovider.azure.plugin import AzurePreemptibleWorkerPlugin

__all__ = ["AzurePreemptibleWorkerPlugin", "AzureVMCluster"]
__getattr__ = exports(
    __name__, {"AzurePreemptibleWorkerPlugin": ".plugin", "AzureVMCluster": ".cluster"}
)
