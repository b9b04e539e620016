"""The methods of ``Manager`` that open a way into a cluster."""

from __future__ import annotations

from dask_vmprovider.manage import (
    access,
)
from dask_vmprovider.manage.access import Tunnel
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import (
    Summary,
)
from dask_vmprovider.model import SCHEDULER


class AccessMethods(Base[IsAsync]):
    @sync_or_async
    def dashboard(self, name: str, *, port: int = 0) -> Tunnel:
        """Open a tunnel to a cluster's dashboard. It does not keep an idle cluster alive.

        Parameters
        ----------
        name
            The cluster's name or id.
        port
            The port on this computer's loopback. By default a free one.

        Returns
        -------
        Tunnel
            It has the ``url``. Close it when you are done.
        """
        return self._call(access.dashboard, name, port)

    @sync_or_async
    def ssh_command(self, name: str, node: str = SCHEDULER) -> list[str]:
        """Give the command that opens a shell on a VM. This needs none of the cluster's keys.

        Parameters
        ----------
        name
            The cluster's name or id.
        node
            The VM's name, "scheduler", or its group and number, as in "worker-3".

        Returns
        -------
        list of str
            The program and its arguments.

        Raises
        ------
        ConfigurationError
            If the VM takes no login. The message says which options would allow one.
        """
        return self._call(access.ssh_command, name, node)

    @sync_or_async
    def export(self, name: str) -> str:
        """Give the record with which another computer can use a cluster.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        str
            For ``adopt`` or ``from_name``. It is a secret: it lets one run code on the cluster.
        """
        return self._call(access.export, name)

    @sync_or_async
    def adopt(self, name: str, record: str) -> Summary:
        """Save an exported record on this computer, and check that it opens this cluster.

        Parameters
        ----------
        name
            The cluster's name or id.
        record
            What ``export`` gave on the other computer.

        Returns
        -------
        Summary
            The cluster, whose keys this computer now has.
        """
        return self._call(access.adopt, name, record)
