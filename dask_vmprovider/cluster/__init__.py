"""The cluster as Dask sees it. Only this package knows of ``SpecCluster``."""
