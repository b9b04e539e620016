"""Where dask-cloudprovider keeps these classes."""

from dask_vmprovider.azure.cluster import AzureVMCluster, AzureVMScheduler, AzureVMWorker

__all__ = ["AzureVMCluster", "AzureVMScheduler", "AzureVMWorker"]
