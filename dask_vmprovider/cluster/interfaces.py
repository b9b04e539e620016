"""The objects in a cluster's spec."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed.core import Status
from distributed.deploy.spec import ProcessInterface

from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.model import SCHEDULER, VM, Shape, Stage
from dask_vmprovider.session.core import Deployment


class VMInterface(ProcessInterface):
    """A live view of one claim. The cluster makes these, and its fleet does the work."""

    def __init__(self, deployment: Deployment, claim: Claim) -> None:
        self._deployment = deployment
        self._claim = claim
        self.name = claim.name
        self.group = claim.group
        super().__init__()  # type: ignore[no-untyped-call]

    @property
    def shape(self) -> Shape:
        return self._deployment.roll.pools[self.group].group.shape

    @property
    def stage(self) -> Stage:
        return self._claim.stage

    @property
    def vm(self) -> VM | None:
        """The VM as the cloud last described it, once there is one."""
        return self._claim.vm

    @property
    def internal_ip(self) -> str | None:
        return self.vm.private_address if self.vm else None

    @property
    def external_ip(self) -> str | None:
        return self.vm.public_address if self.vm else None

    @property
    def status(self) -> Status:
        if self.stage is Stage.DELETED:
            return Status.closed
        if self._claim.leaving:
            return Status.closing
        return Status.running if self.stage is Stage.JOINED else Status.starting

    @status.setter
    def status(self, _: Any) -> None:
        """It follows the claim."""

    async def start(self) -> None:
        """Nothing to do: a claim is launched as soon as it exists."""

    async def close(self) -> None:
        """Ask for this VM to be drained and deleted, and return at once."""
        if self.group != SCHEDULER and not self._deployment.roll.ended:
            self._deployment.order("release", names=[self.name])

    async def finished(self) -> None:
        while self.status is not Status.closed:
            await asyncio.sleep(0.2)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.stage}>"

    _repr_html_ = None  # type: ignore[assignment]
