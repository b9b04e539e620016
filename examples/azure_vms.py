"""Four workers on Azure, with the subscription that you are logged in to."""

import dask.array as da

from dask_vmprovider.azure import AzureVMCluster

with AzureVMCluster(n_workers=4) as cluster, cluster.get_client() as client:
    x = da.arange(10_000_000, chunks=500_000, dtype="int64").persist()
    print("sum:", x.sum().compute())
    hosts = {address.rpartition(":")[0] for address, chunks in client.has_what().items() if chunks}
    print("VMs that did the work:", len(hosts))
