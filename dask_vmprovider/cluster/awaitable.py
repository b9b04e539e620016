"""The result types of a cluster's methods, which are awaited if the cluster is asynchronous.

Dask decides that at each call, so no type can tell the two apart. For a type checker each class
here is the result itself, and can also be awaited. At run time it is the plain class.
"""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any

from distributed import utils

from dask_vmprovider.cluster.lazy import jobs, report

if TYPE_CHECKING:

    class Job(jobs.Job):
        def __await__(self) -> Generator[Any, Any, jobs.Job]: ...

    class Logs(utils.Logs):
        def __await__(self) -> Generator[Any, Any, utils.Logs]: ...

    class Report(report.Report):
        def __await__(self) -> Generator[Any, Any, report.Report]: ...

    class Nothing(Coroutine[Any, Any, None]):
        """None. As a subclass, it spares a synchronous caller the warning of a lost coroutine."""

else:
    Logs, Nothing = utils.Logs, type(None)

    def __getattr__(name: str) -> type:
        if name not in ("Job", "Report"):
            raise AttributeError(name)
        return jobs.Job if name == "Job" else report.Report
