"""The modules behind those of the clusters' methods that many programs never call."""

from typing import TYPE_CHECKING

from dask_vmprovider._support.lazy import Module

__all__ = ["changes", "jobs", "logs", "pausing", "planning", "programs", "report"]

if TYPE_CHECKING:
    from dask_vmprovider.session import changes, jobs, logs, pausing, planning, programs
    from dask_vmprovider.ui import report
else:
    changes, jobs, logs, pausing, planning, programs = (
        Module(f"dask_vmprovider.session.{name}") for name in __all__[:-1]
    )
    report = Module("dask_vmprovider.ui.report")
