"""A cluster to rehearse with."""

from __future__ import annotations

from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.cluster.interfaces import VMInterface
from dask_vmprovider.local.options import LocalOptions
from dask_vmprovider.local.provider import LocalProvider


class LocalScheduler(VMInterface):
    """The scheduler's VM."""


class LocalWorker(VMInterface):
    """A worker VM."""


class LocalVMCluster(VMCluster):
    """The boot path of a cloud cluster, with processes on this computer for VMs.

    >>> with LocalVMCluster(n_workers=4) as cluster, cluster.get_client() as client:
    ...     client.submit(sum, [1, 2]).result()

    Its keywords are the cluster's options, and its methods are those of ``VMCluster``.
    """

    options_class = LocalOptions
    provider_class = LocalProvider
    scheduler_class = LocalScheduler
    worker_class = LocalWorker
