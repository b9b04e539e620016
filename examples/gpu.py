"""A VM with two GPUs gets two workers, each of which sees one of them."""

import os

from dask_vmprovider import GCPCluster

with (
    GCPCluster(n_workers=1, worker_gpu=2) as cluster,
    cluster.get_client() as client,
):
    print("devices:", sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()))
    task = client.submit(os.getenv, "CUDA_VISIBLE_DEVICES", resources={"GPU": 1})
    print("a task had this one to itself:", task.result())
