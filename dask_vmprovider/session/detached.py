"""A detached cluster's controller, as it runs on the scheduler's VM under that VM's identity."""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask_vmprovider import store
from dask_vmprovider._support import codec
from dask_vmprovider.abilities import SelfControl, require
from dask_vmprovider.controller import events
from dask_vmprovider.controller.core import Role
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import Group, Offering
from dask_vmprovider.session import close
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.listener import PlainListener
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.session.recorded_options import options_on_vm

_HEARING_SECONDS = 2.5
"""Attached clients poll each second, and should hear from the hub why the cluster ends."""


class DetachedController:
    def __init__(self, record_text: str, hub_address: str, checks: Sequence[Any]) -> None:
        """Raises if the VM's identity lacks a permission. Leads once the client lets go."""
        os.environ.setdefault("DASK_VM_HOME", str(Path.cwd() / "dask-vm"))
        record = store.loads(record_text, "The bundle's record")
        options = options_on_vm(record)
        provider = pkgutil.resolve_name(record.provider)(options)
        identity = require(provider, SelfControl, "detached=True")  # type: ignore[type-abstract]
        identity.use_vm_identity()
        for group, offering in checks:
            first = codec.decode(Offering, offering)
            provider.prepare(record.cluster, [first])
            identity.check_control(record.cluster, codec.decode(Group, group), first)
        self._is_done = False
        session = self._session = Session(
            options, provider, record, Role.SCHEDULER, PlainListener()
        )
        session.on_end = self._tear_down
        session.move(Phase.STARTING)
        session.control.send(events.Connect(hub_address))
        session.control.start(session.follow)
        session.move(Phase.RUNNING)

    def is_done(self) -> bool:
        return self._is_done

    def _tear_down(self, why: VMProviderError) -> None:
        now = self._session.snapshot()
        if now.status.has_company:
            time.sleep(_HEARING_SECONDS)
        try:
            close.close_quietly(self._session, last=now.scheduler.name if now.scheduler else None)
        finally:
            self._is_done = True
