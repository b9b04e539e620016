"""The methods of ``Manager`` that look at a running cluster's nodes, and steer their work."""

from __future__ import annotations

from dask_vmprovider.manage import (
    operations,
    queries,
)
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import (
    Node,
    Preempted,
    Utilization,
)


class NodeMethods(Base[IsAsync]):
    @sync_or_async
    def nodes(self, name: str) -> list[Node]:
        """List a cluster's VMs.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        list of Node
            The scheduler's VM first. Without the cluster's keys, no node has a ``usage``.
        """
        return self._call(queries.nodes, name)

    @sync_or_async
    def utilization(self, name: str) -> Utilization:
        """Ask a cluster how busy it is.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Utilization
            The workers' threads, memory and GPUs, and how many tasks are running and queued.
        """
        return self._call(queries.utilization, name)

    @sync_or_async
    def cordon(self, name: str, node: str) -> None:
        """Give a node no new tasks. It finishes those that it has, and keeps its results.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        """
        return self._call(operations.cordon, name, node, True)

    @sync_or_async
    def uncordon(self, name: str, node: str) -> None:
        """Give a cordoned node tasks again.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        """
        return self._call(operations.cordon, name, node, False)

    @sync_or_async
    def drain(self, name: str, node: str, *, replace: bool = False) -> None:
        """Move a node's results to other workers, and delete it.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, or its group and number, as in "worker-3".
        replace
            Launch another VM in its place. Otherwise its group shrinks.

        Raises
        ------
        ConfigurationError
            If its results have nowhere to go. The node then stays.
        """
        return self._call(operations.drain, name, node, replace)

    @sync_or_async
    def preempt(self, name: str) -> Preempted:
        """Cancel the unfinished futures, and restart the busy workers that have a nanny.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Preempted
            How many futures were cancelled, and which workers were restarted or are still busy.
        """
        return self._call(operations.preempt, name)
