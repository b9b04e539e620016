"""The methods of ``Manager`` that concern the project or region as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import (
    Any,
)

from dask_vmprovider.abilities import Finding
from dask_vmprovider.manage import (
    maintenance,
    queries,
    smoke_test,
)
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import (
    SmokeTest,
)
from dask_vmprovider.model import VM, Resource
from dask_vmprovider.provider import Site
from dask_vmprovider.session.planning import Plan


class AccountMethods(Base[IsAsync]):
    @sync_or_async
    def plan(self, /, **options: Any) -> Plan:
        """Work out what ``create`` would launch, and its price. This creates nothing.

        Parameters
        ----------
        **options
            Cluster options, which override the manager's.

        Returns
        -------
        Plan
            The machines of each group, and the hourly price.
        """
        return self._call(maintenance.plan, options)

    @sync_or_async
    def diagnose(self) -> list[Finding]:
        """Check that a cluster with the manager's options could start. This creates nothing.

        Returns
        -------
        list of Finding
            One for each check of credentials, APIs, permissions, network, quota and the folder
            of records. One that has not passed has its ``fix``.
        """
        return self._call(maintenance.diagnose)

    @sync_or_async
    def smoke_test(self, *, confirm: Callable[[str], bool] | None = None) -> SmokeTest | None:
        """Start the smallest cluster, run a task, replace a worker, close, and look for leftovers.

        It costs under 0.10 USD, and is refused if the manager's options would make it dearer.

        Parameters
        ----------
        confirm
            Is told what would run and what that costs, before anything starts. False stops it.

        Returns
        -------
        SmokeTest or None
            Each step's time and error, or None if it was not confirmed.
        """
        return self._call(smoke_test.run, confirm)

    @sync_or_async
    def reap(
        self,
        *,
        dry_run: bool = False,
        firewalls: bool = False,
        only: Iterable[VM | Resource] | None = None,
    ) -> list[VM | Resource]:
        """Delete what clusters that have ended left behind.

        Parameters
        ----------
        dry_run
            Only find it.
        firewalls
            Add the shared firewall rules that no VM uses.
        only
            What a dry run returned, or a part of it. Nothing else is deleted, and of this only
            what is still left over.

        Returns
        -------
        list of VM or Resource
            What was deleted, or would be.

        Raises
        ------
        LeakError
            If something could not be deleted. The message names it.
        """
        return self._call(maintenance.reap, dry_run, firewalls, only)

    @sync_or_async
    def site(self) -> Site:
        """Say where the manager looks, which may come from the cloud's own configuration.

        Returns
        -------
        Site
            Its ``description`` is for people, and its ``location`` has the options that name it.
        """
        return self._call(queries.site)
