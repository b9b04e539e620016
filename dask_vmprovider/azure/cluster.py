"""A cluster on Azure."""

from __future__ import annotations

from dask_vmprovider.azure.options import AzureOptions
from dask_vmprovider.azure.provider import AzureProvider
from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.cluster.interfaces import VMInterface


class AzureVMScheduler(VMInterface):
    """The scheduler's VM."""


class AzureVMWorker(VMInterface):
    """A worker VM."""


class AzureVMCluster(VMCluster):
    """A Dask cluster on Azure virtual machines.

    >>> with AzureVMCluster(n_workers=4) as cluster, cluster.get_client() as client:
    ...     client.submit(sum, [1, 2]).result()

    Its keywords are the cluster's options, and its methods are those of ``VMCluster``.
    """

    options_class = AzureOptions
    provider_class = AzureProvider
    positional = ("location", "resource_group", "vnet", "subnet", "security_group")
    scheduler_class = AzureVMScheduler
    worker_class = AzureVMWorker
