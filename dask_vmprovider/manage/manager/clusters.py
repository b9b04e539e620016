"""The methods of ``Manager`` that find, start, change and delete clusters."""

from __future__ import annotations

import builtins
from typing import (
    Any,
)

from dask_vmprovider.manage import (
    operations,
    queries,
)
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import (
    Details,
    Elsewhere,
    Page,
    Summary,
)
from dask_vmprovider.model import WORKER


class ClusterMethods(Base[IsAsync]):
    @sync_or_async
    def list(
        self,
        *,
        owner: str | None = None,
        ended: bool = False,
        page_size: int = 100,
        page_token: str | None = None,
    ) -> Page:
        """List the clusters in all zones, in order of name.

        Parameters
        ----------
        owner
            Only the clusters that this user started.
        ended
            Add the clusters that have ended, if this computer has their records.
        page_size
            The most clusters to return.
        page_token
            The ``next_token`` of the previous page.

        Returns
        -------
        Page
            A ``Summary`` of each cluster, and the token for the next page.
        """
        return self._call(queries.page, page_size, page_token, owner, ended)

    @sync_or_async
    def list_elsewhere(self) -> builtins.list[Elsewhere]:
        """List the clusters that this computer knows in the cloud's other projects or regions.

        Returns
        -------
        list of Elsewhere
            Those that may still run, going by their records. ``list`` does not show them.
        """
        return self._call(queries.elsewhere)

    @sync_or_async
    def get(self, name: str) -> Summary:
        """Look up one cluster by the cloud's labels. This needs none of its keys.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Summary
            Its state, owner, size and zones.

        Raises
        ------
        ClusterNotFoundError
            If the cloud has no VM of such a cluster. If this computer has its record, the error
            is a ``ClusterGoneError``, which says when and why it ended.
        """
        return self._call(queries.get, name)

    @sync_or_async
    def details(self, name: str) -> Details:
        """Describe a cluster in full.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Details
            Its groups, nodes, utilization, cost and errors. If the cluster cannot be asked, this
            has only what the cloud knows, and ``note`` says why.
        """
        return self._call(queries.details, name)

    @sync_or_async
    def with_room(
        self, *, cpus: int = 0, memory: int | str = 0, gpus: int = 0, on_one_node: bool = False
    ) -> builtins.list[Summary]:
        """Find the running clusters that have this much free.

        Parameters
        ----------
        cpus
            Free threads.
        memory
            Free memory, in bytes or as text such as "16 GiB".
        gpus
            Free GPUs.
        on_one_node
            All of it must be free on a single VM.

        Returns
        -------
        list of Summary
            Only clusters whose keys this computer has. One that does not answer is left out,
            with a warning.
        """
        return self._call(queries.with_room, cpus, memory, gpus, on_one_node)

    @sync_or_async
    def console_url(self, name: str) -> str | None:
        """Link to the page of the cloud's console that lists a cluster's VMs.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        str or None
            None if the cloud has no console.
        """
        return self._call(queries.console_url, name)

    @sync_or_async
    def create(
        self, /, name: str | None = None, *, adapt: tuple[int, int] | None = None, **options: Any
    ) -> Summary:
        """Start a cluster and leave it running.

        Parameters
        ----------
        name
            The cluster's name. By default one is made up.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
            This implies ``detached=True``, since something has to do the scaling.
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        Summary
            The new cluster.
        """
        return self._call(operations.create, adapt, {**options, "name": name} if name else options)

    @sync_or_async
    def update(
        self,
        name: str,
        *,
        size: int | None = None,
        maximum: int | None = None,
        spot: bool | str | None = None,
        group: str = WORKER,
        wait: bool = False,
        force: bool = False,
    ) -> None:
        """Resize a worker group, or change whether it uses spot VMs.

        Parameters
        ----------
        name
            The cluster's name or id.
        size
            A fixed number of VMs or, with ``maximum``, the fewest.
        maximum
            Let the group adapt to the demand, up to this many VMs.
        spot
            A boolean or a ``spot_policy``, for the VMs that are launched from now on.
        group
            The worker group to change.
        wait
            Return only when the new workers have joined and the surplus ones have gone.
        force
            With a fixed ``size``, delete the surplus VMs without draining them.
        """
        return self._call(operations.update, name, group, size, maximum, spot, wait, force)

    @sync_or_async
    def delete(self, name: str) -> Summary:
        """Delete everything that has the cluster's label. This needs none of its keys.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        Summary
            The cluster, in the state "ended".

        Raises
        ------
        LeakError
            If something could not be deleted. The message names it.
        """
        return self._call(operations.delete, name)

    @sync_or_async
    def pause(self, name: str) -> None:
        """Stop a cluster's VMs and keep their disks. Results in memory are lost.

        Parameters
        ----------
        name
            The cluster's name or id.
        """
        return self._call(operations.pause, name)

    @sync_or_async
    def resume(self, name: str) -> None:
        """Start a paused cluster's VMs, and wait for its workers.

        Parameters
        ----------
        name
            The cluster's name or id.
        """
        return self._call(operations.resume, name)
