"""The objects in a cluster's spec."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed.core import Status
from distributed.deploy.spec import ProcessInterface

from dask_vmprovider.controller.commands import Release
from dask_vmprovider.controller.snapshot import ClaimStatus
from dask_vmprovider.model import SCHEDULER, VM, Shape, Stage
from dask_vmprovider.session.core import Session


class VMInterface(ProcessInterface):
    """A live view of one VM: ``cluster.scheduler``, or a value of ``cluster.workers``.

    Attributes
    ----------
    name
        The VM's name, which is never used again.
    group
        Its worker group, or "scheduler".
    """

    def __init__(self, session: Session, claim: ClaimStatus) -> None:
        self._session = session
        self._last_seen = claim
        self.name = claim.name
        self.group = claim.group
        super().__init__()  # type: ignore[no-untyped-call]

    @property
    def _claim(self) -> ClaimStatus:
        claim = self._session.snapshot().claims.get(self.name)
        self._last_seen = claim or self._last_seen._replace(stage=Stage.DELETED)
        return self._last_seen

    @property
    def shape(self) -> Shape:
        """The machines that its group asks for."""
        return self._session.snapshot().groups[self.group].spec.group.shape

    @property
    def stage(self) -> Stage:
        """How far it has come."""
        return self._claim.stage

    @property
    def vm(self) -> VM | None:
        """The VM as the cloud last described it, once there is one."""
        return self._claim.vm

    @property
    def internal_ip(self) -> str | None:
        """Its address in the cloud's network, once it has one."""
        return self.vm.private_address if self.vm else None

    @property
    def external_ip(self) -> str | None:
        """Its public address, if it has one."""
        return self.vm.public_address if self.vm else None

    @property
    def status(self) -> Status:
        """Its ``stage`` in Dask's terms: starting, running, closing or closed."""
        if self.stage is Stage.DELETED:
            return Status.closed
        if self._claim.leaving:
            return Status.closing
        return Status.running if self.stage is Stage.JOINED else Status.starting

    @status.setter
    def status(self, _: Any) -> None:
        """It follows the claim."""

    async def start(self) -> None:
        """Do nothing, since a VM is launched as soon as it is asked for."""

    async def close(self) -> None:
        """Ask for this VM to be drained and deleted, and return at once."""
        if self.group != SCHEDULER and not self._session.control.ended:
            self._session.submit(Release([self.name]))

    async def finished(self) -> None:
        """Wait until the VM has been deleted."""
        while self.status is not Status.closed:
            await asyncio.sleep(0.2)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.stage}>"

    _repr_html_ = None  # type: ignore[assignment]
