"""A cluster on Google Compute Engine."""

from __future__ import annotations

from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.cluster.interfaces import VMInterface
from dask_vmprovider.gcp.options import GCPOptions
from dask_vmprovider.gcp.provider import GCPProvider


class GCPScheduler(VMInterface):
    """The scheduler's VM."""


class GCPWorker(VMInterface):
    """A worker VM."""


class GCPCluster(VMCluster):
    """A Dask cluster on Google Compute Engine.

    >>> with GCPCluster(n_workers=4) as cluster, cluster.get_client() as client:
    ...     client.submit(sum, [1, 2]).result()

    Its keywords are the cluster's options, and its methods are those of ``VMCluster``.
    """

    options_class = GCPOptions
    provider_class = GCPProvider
    positional = ("projectid", "zone")
    scheduler_class = GCPScheduler
    worker_class = GCPWorker
