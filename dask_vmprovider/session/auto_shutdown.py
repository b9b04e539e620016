"""Putting off the time at which the cloud shuts down VMs that cannot end their own billing."""

from __future__ import annotations

import contextlib
import logging

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import AutoShutdown
from dask_vmprovider.controller.endings import local_time
from dask_vmprovider.errors import TransientError, VMProviderError
from dask_vmprovider.session.core import Session

logger = logging.getLogger(__name__)
PAUSE = 120.0
_CALL_SECONDS = 60


def follow(session: Session) -> None:
    """For as long as this process holds the cluster."""
    if isinstance(session.provider, AutoShutdown):
        in_thread(_keep_postponing, session)


def hand_off(session: Session) -> str | None:
    """For a process that lets go. Returns what to warn of, if the cloud will now step in."""
    with contextlib.suppress(VMProviderError):
        if at := _postpone(session):
            return (
                f"The cloud shuts down the VMs of {session.record.cluster.name!r} at "
                f"{local_time(at)}, whatever they are doing, unless a process holds the cluster "
                "by then. from_name() does that."
            )
    return None


def _keep_postponing(session: Session) -> None:
    complaint = ""
    while True:
        try:
            _postpone(session)
        except VMProviderError as error:
            if error.cause != complaint and not isinstance(error, TransientError):
                logger.warning("The VMs' automatic shutdown could not be put off. %s", error)
                complaint = error.cause
        if session.control.stopped.wait(PAUSE):
            return


def _postpone(session: Session) -> float | None:
    provider, status = session.provider, session.control.status()
    if not isinstance(provider, AutoShutdown) or status.paused or session.control.ended:
        return None
    vms = [vm for vm in session.snapshot().known_vms if vm.alive]
    return Deadline(_CALL_SECONDS).call(provider.postpone_shutdown, vms)
