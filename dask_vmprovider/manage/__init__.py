"""Finding, watching and changing clusters by name, with no Dask connection."""

from dask_vmprovider.manage.access import Tunnel
from dask_vmprovider.manage.logs import LogStream
from dask_vmprovider.manage.manager import Manager
from dask_vmprovider.manage.notebooks import Notebook

__all__ = ["LogStream", "Manager", "Notebook", "Tunnel"]
