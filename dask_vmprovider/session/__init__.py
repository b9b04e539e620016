"""A cluster's life from its first cloud call to its last, in blocking calls and without Dask."""
