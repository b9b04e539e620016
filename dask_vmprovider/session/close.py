"""The ways in which a session ends: letting go of its cluster, and deleting it.

Each may come from any thread at any moment, runs on that thread, and may be repeated.
"""

from __future__ import annotations

import contextlib
import logging

from dask_vmprovider._support.deadline import GRACE, Deadline
from dask_vmprovider.agent import protocol
from dask_vmprovider.controller import events
from dask_vmprovider.controller.endings import ended_because, of_error
from dask_vmprovider.errors import ClusterEndedError, LeakError, VMProviderError
from dask_vmprovider.session import (
    auto_shutdown,
    checkpoints,
    endings,
    forwarding,
    last_logs,
    notices,
    teardown,
)
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.phase import Phase

logger = logging.getLogger(__name__)

_HUB_SECONDS = 3
"""Teardown needs no hub, so it gives it little time."""


def abandon(session: Session) -> None:
    """Stop this process's threads, and leave the cluster as it is."""
    why = ClusterEndedError(
        "This object has been detached from its cluster.",
        f"Attach again with from_name({session.record.cluster.name!r}).",
    )
    if session.move(Phase.DETACHED, why):
        status = session.control.status()
        if status.leads and status.hub_answers:
            session.control.last_poll()
        ending = endings.heard_by(session)
        if ending and status.has_state and not session.record.is_held:
            # This may be the only process that has heard why.
            checkpoints.save(session)
            endings.save(session.record, ending)
        session.control.disconnect()


def detach(session: Session, for_good: bool = True) -> None:
    """Let go once nothing is half done. ``for_good`` lets it outlive ``no_client_timeout``."""
    control, lapses = session.control, []
    try:
        if session.phase.is_up and not (control.ended or control.status().paused):
            if for_good:
                session.lift_client_timeout()
            if control.status().leads or control.status().open_commands:
                control.flush()
                await_settled(session)
            lapses.append(forwarding.hand_off(session))
            if for_good:
                lapses.append(auto_shutdown.hand_off(session))
    except VMProviderError:
        if not (control.ended or control.status().paused):  # or there is nothing to hand over
            raise
    finally:
        try:
            if not control.ended:
                checkpoints.save(session)
        finally:
            abandon(session)
    for lapse in filter(None, lapses):
        notices.warn(lapse)


def await_settled(session: Session) -> None:
    seconds = session.options.start_timeout
    session.control.expect(lambda now: now.is_settled, seconds, "launches under way")


def close(
    session: Session,
    reason: str = "it was closed",
    timeout: float | None = None,
    last: str | None = None,
) -> None:
    """Delete everything, the VM named ``last`` last. Raises ``LeakError`` if it cannot."""
    control = session.control
    deadline = Deadline(timeout or session.options.close_timeout, control.clock, "close_timeout")
    if not session.move(Phase.CLOSING, ended_because(reason, control.clock.now().wall)):
        return
    if not session.creating.acquire(timeout=deadline.left + 2 * GRACE):
        why = VMProviderError("Another thread is still waiting for the cloud.")
        raise teardown.leak(session.provider, session.snapshot().known_vms, why)
    try:
        if session.phase is Phase.CLOSING and session.is_recorded:
            _tear_down(session, reason, deadline, last)
        session.move(Phase.CLOSED)
    finally:
        session.creating.release()
        control.disconnect()


def close_quietly(session: Session, last: str | None = None) -> None:
    """For a thread that has nobody to raise to."""
    try:
        close(session, last=last)
    except LeakError as leak:
        logger.error("%s", leak)


def may_have_created(session: Session) -> bool:
    # prepare() can make firewall rules and roles that are the cluster's own.
    has_extras = session.is_recorded and session.options.owns_extras
    return has_extras or session.control.status().may_have_created


def _tear_down(session: Session, reason: str, deadline: Deadline, last: str | None) -> None:
    control = session.control
    assert control.ended
    ending = of_error(control.ended, control.clock.now().wall)
    session.update_record(lambda record: endings.note(record, ending))
    try:
        session.collect_work(_HUB_SECONDS)
        last_logs.fetch_at_end(session, min(last_logs.SECONDS, deadline.left / 4), control.ended)
        # Another controller may be launching. Alone, we spare each VM a call to delete itself.
        if not control.status().is_alone and _tell_hub(session, reason):
            control.last_poll()
        is_whole = _sweep(session, deadline, last)
    except BaseException:
        _tell_hub(session, reason)  # it needs no credentials to power the VMs off
        raise
    finally:
        session.save_history()
    session.update_record(lambda record: record.mark_gone(swept=is_whole))


def _tell_hub(session: Session, reason: str) -> bool:
    if hub := session.control.hub():
        with contextlib.suppress(OSError):
            hub.call(protocol.END, reason, _HUB_SECONDS)
            return True
    return False


def _sweep(session: Session, deadline: Deadline, last: str | None) -> bool:
    """Whether nothing at all is left, not even a VM that is kept on purpose."""
    control, provider, cluster_id = session.control, session.provider, session.record.cluster.id
    # A launch that hangs must leave time to delete the rest.
    is_settled = control.settle(Deadline(deadline.left / 2, control.clock))
    snapshot, now = control.snapshot(), control.clock.now().wall
    known, kept = snapshot.known_vms, {name for name, end in snapshot.kept.items() if end > now}
    if last:
        teardown.sweep(provider, cluster_id, known, deadline, spare={last, *kept})
        known = [vm for vm in known if vm.name == last]
    if may_have_created(session) or not is_settled:
        teardown.sweep(provider, cluster_id, known, deadline, spare=kept)
    if not is_settled:
        raise teardown.leak(provider, [], VMProviderError("A launch got no answer."))
    control.send(events.Swept())
    if kept:
        logger.warning("Kept for debugging, until they end themselves: %s", ", ".join(kept))
    return not kept
