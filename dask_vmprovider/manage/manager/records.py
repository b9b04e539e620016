"""The methods of ``Manager`` that say what clusters have done, after their end too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import (
    Literal,
)

from dask_vmprovider.manage import (
    logs,
    queries,
    spending,
)
from dask_vmprovider.manage.logs import LogStream
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import Spend
from dask_vmprovider.session.logs import Moment
from dask_vmprovider.ui.report import Report
from dask_vmprovider.ui.report.model import Change


class RecordMethods(Base[IsAsync]):
    @sync_or_async
    def history(self, name: str, node: str | None = None) -> list[Change]:
        """List the changes of state of a cluster and its VMs, even after it has ended.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            Only this VM's changes. Give its name, "scheduler", or its group and number.

        Returns
        -------
        list of Change
            The oldest first, each with its reason.
        """
        return self._call(queries.history, name, node)

    @sync_or_async
    def report(self, name: str) -> Report:
        """Report what a cluster has done, even after it has ended.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Report
            Its VMs, cost, tasks and errors, to save as JSON or as one HTML page.
        """
        return self._call(queries.report_of, name)

    @sync_or_async
    def spend(self, *, since: Moment = None, until: Moment = None) -> Spend:
        """Add up what the clusters on record on this computer have cost, ended and running ones.

        It covers every region or project of the cloud, unless the manager was given one.

        Parameters
        ----------
        since
            Count from this datetime, timestamp, ISO date or age such as "30 days".
        until
            Count up to this time, given in the same way.

        Returns
        -------
        Spend
            The total, by day and by name, with notes on all that it leaves out.
        """
        return self._call(spending.add_up, since, until)

    @sync_or_async
    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        nodes: str | Iterable[str] = (),
        source: Literal["system", "dask"] | None = None,
        since: Moment = None,
        until: Moment = None,
        errors_only: bool = False,
    ) -> LogStream:
        """Read the logs of a cluster's VMs, those of VMs that have died too.

        Once the cluster has ended, this gives the last lines that this computer has kept.

        Parameters
        ----------
        name
            The cluster's name or id.
        follow
            Go on with new lines until the cluster ends or the stream is closed.
        nodes
            Only these VMs or groups, such as "worker-3" or "scheduler". A worker's address, as a
            ``KilledWorker`` error gives it, stands for its VM.
        source
            Only the boot and the install ("system"), or only Dask's processes ("dask").
        since
            A datetime, a timestamp, or an age such as "10 minutes".
        until
            The same. It cannot be combined with ``follow``.
        errors_only
            Only errors and tracebacks.

        Returns
        -------
        LogStream
            A ``LogLine`` for each line, oldest first.
        """
        return self._call(logs.stream, name, follow, nodes, source, since, until, errors_only)
