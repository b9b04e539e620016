"""One process's hold on a cluster, from its first cloud call to its last. It needs no Dask."""
