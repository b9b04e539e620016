"""The fleet of a detached cluster, as it runs on the scheduler's VM under that VM's identity."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support import codec
from dask_vmprovider.abilities import SelfControl, require
from dask_vmprovider.controller.replication import RESIDENT
from dask_vmprovider.model import Group, Offering
from dask_vmprovider.session import attach as attaching
from dask_vmprovider.transport.hub_client import HubClient

_HEARING_SECONDS = 2.5
"""Attached clients poll each second, and should hear from the hub why the cluster ends."""


class Resident:
    def __init__(self, record_text: str, hub_address: str, checks: Sequence[Any]) -> None:
        """Raises if the VM's identity lacks a permission. Leads once the client lets go."""
        os.environ.setdefault("DASK_VM_HOME", str(Path.cwd() / "dask-vm"))
        record = store.loads(record_text, "The bundle's record")
        deployment = self._deployment = attaching.rebuild(record, RESIDENT)
        provider = require(deployment.provider, SelfControl, "detached=True")  # type: ignore[type-abstract]
        provider.use_vm_identity()
        for group, offering in checks:
            first = codec.decode(Offering, offering)
            deployment.provider.prepare(record.cluster, [first])
            provider.check_control(record.cluster, codec.decode(Group, group), first)
        assert record.boot_keys
        deployment.line.hub = HubClient(hub_address, deployment.options.hub_port, record.boot_keys)
        deployment.on_end = self._tear_down
        deployment.is_up = True
        self._is_done = False
        deployment.run_fleet()

    def is_done(self) -> bool:
        return self._is_done

    def _tear_down(self) -> None:
        scheduler = self._deployment.roll.scheduler
        if self._deployment.line.has_company:
            time.sleep(_HEARING_SECONDS)
        try:
            self._deployment.close_quietly(last=scheduler.name if scheduler else None)
        finally:
            self._is_done = True
