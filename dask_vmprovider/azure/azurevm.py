"""Where dask-cloudprovider keeps this class."""

from dask_vmprovider.azure.cluster import AzureVMCluster

__all__ = ["AzureVMCluster"]
