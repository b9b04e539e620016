"""Keeping a cluster's record up to date, since it may end unseen and this process be killed."""

from __future__ import annotations

import contextlib

from dask_vmprovider import store
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.session import last_logs
from dask_vmprovider.session.core import Session

_PAUSE = 60.0


def save(session: Session) -> None:
    """The history, the limits and the last logs, as far as they can be had now."""
    status, now = session.control.status(), session.control.clock.now().wall

    def seen(record: store.Record) -> None:
        if not record.ended:
            record.last_seen, record.limits = now, dict(session.options.limits)

    # Or this history could replace the last one, which a teardown is about to save.
    if session.creating.acquire(blocking=False):
        try:
            session.save_history()
            if status.has_state and status.hub_answers:
                session.update_record(seen)
        finally:
            session.creating.release()
        last_logs.fetch(session)


def start(session: Session) -> None:
    """Save now, and every minute for as long as this process holds the cluster."""

    def keep_saving() -> None:
        with contextlib.suppress(VMProviderError):  # it is over
            session.check()
            while True:
                save(session)
                session.sleep(_PAUSE)

    session.control.clock.start_thread(keep_saving, "dask-vm-record")
