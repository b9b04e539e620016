"""A cluster on Amazon EC2."""

from __future__ import annotations

from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.provider import EC2Provider
from dask_vmprovider.cluster.core import VMCluster
from dask_vmprovider.cluster.interfaces import VMInterface


class EC2Scheduler(VMInterface):
    """The scheduler's VM."""


class EC2Worker(VMInterface):
    """A worker VM."""


class EC2Cluster(VMCluster):
    """A Dask cluster on Amazon EC2.

    >>> with EC2Cluster(n_workers=4) as cluster, cluster.get_client() as client:
    ...     client.submit(sum, [1, 2]).result()

    Its keywords are the cluster's options, and its methods are those of ``VMCluster``.
    """

    options_class = EC2Options
    provider_class = EC2Provider
    positional = ("region", "availability_zone")
    scheduler_class = EC2Scheduler
    worker_class = EC2Worker
