"""Keeping the tasks' forwarded tokens fresh, from whichever process holds the cluster."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from dask_vmprovider import store
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.controller.core import Role
from dask_vmprovider.controller.endings import local_time
from dask_vmprovider.errors import RecordError, VMProviderError
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.provider import Provider, TaskCredentials
from dask_vmprovider.session import notices
from dask_vmprovider.session.core import Session
from dask_vmprovider.transport.hub_client import HubClient

logger = logging.getLogger(__name__)

_EARLY = 20 * 60  # botocore asks for a new token 15 minutes before the old one expires
_RESEND = 15  # the hub keeps tokens in memory only, and so loses them when it restarts
_RETRY = 15
_LAST_CALL = 5 * 60
"""A login that gives no later token by then is about to end."""
_PATIENCE = 5
"""Seconds for which a token may hold up attaching, resuming or letting go."""


class Forwarder:
    def __init__(self, provider: Provider, is_lazy: bool = False) -> None:
        """Raises if there is no token to be had, unless it is to wait for the first round."""
        self._provider = provider
        self._current: TaskCredentials | None = None
        self._renew_at = 0.0
        self._has_warned = False
        if not is_lazy:
            self._renew()

    def start(self, hub: Callable[[], HubClient | None], stopping: threading.Event) -> None:
        """``hub`` is asked each time, since its address changes when a cluster is resumed."""
        self._send(hub())
        self.keep_fresh(hub, stopping)

    def keep_fresh(self, hub: Callable[[], HubClient | None], stopping: threading.Event) -> None:
        def rounds() -> None:
            while not stopping.wait(max(1, min(_RESEND, self._renew_at - time.time()))):
                self.refresh(hub())

        threading.Thread(target=rounds, name="dask-vm-credentials", daemon=True).start()

    def refresh(self, hub: HubClient | None) -> None:
        """One round, which warns of a failure."""
        try:
            if time.time() >= self._renew_at:
                self._renew()
            self._send(hub)
        except VMProviderError as error:
            self._renew_at = time.time() + _RETRY
            self._warn(str(error))
        except OSError as error:
            logger.debug("The hub did not take the credentials: %s", error)

    def _renew(self) -> None:
        before, self._current = self._current, self._provider.task_credentials()
        life = self._current.expires - time.time()
        self._renew_at = time.time() + max(life - _EARLY, life / 2)
        if not before or self._current.expires > before.expires:
            self._has_warned = False
        elif life < _LAST_CALL:
            self._warn("Your login gives no later ones. Log in again.")

    def _send(self, hub: HubClient | None) -> None:
        # One that has expired must not replace what another process has sent.
        if hub and self._current and self._current.expires > time.time():
            hub.call(protocol.CREDENTIALS, self._current.secret)

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            lapse = f" They expire {_when(self._current.expires)}." if self._current else ""
            logger.warning("The tasks' credentials could not be renewed.%s %s", lapse, why)
        self._has_warned = True


def take_over(session: Session) -> None:
    """For a process that has attached. It can use the cluster even if it has no token to give."""
    if not session.options.forward_credentials:
        return
    cluster, control = session.record.cluster, session.control
    if cluster.owner != ClusterIdentity.new().owner:
        notices.warn(
            f"{cluster.owner} started {cluster.name!r} with forward_credentials=True, so its tasks "
            "now get short-lived tokens of your cloud identity."
        )
    forwarder = Forwarder(session.provider, is_lazy=True)
    with contextlib.suppress(OSError):  # the next round tries again
        control.clock.run_within(_PATIENCE, lambda: forwarder.refresh(_hub(session)))
    forwarder.keep_fresh(lambda: _hub(session), control.stopped)


def send_fresh(session: Session) -> float | None:
    """Give the hub a new token. Returns when that expires, or None if none was sent."""

    def send(hub: HubClient) -> float:
        credentials = session.provider.task_credentials()
        hub.call(protocol.CREDENTIALS, credentials.secret, _PATIENCE)
        return credentials.expires

    if session.options.forward_credentials and (hub := _hub(session)):
        with contextlib.suppress(OSError, VMProviderError):
            return session.control.clock.run_within(_PATIENCE, lambda: send(hub))
    return None


def hand_off(session: Session) -> str | None:
    """For a process that lets go. Returns what to warn of, if the tokens may now lapse."""
    status, cluster = session.control.status(), session.record.cluster
    if not session.options.forward_credentials or session.control.ended or status.paused:
        return None
    with contextlib.suppress(RecordError):
        saved = store.find(cluster.id)
        if saved and saved.is_held and session.role is not Role.FOUNDER:
            return None  # its founder goes on renewing them
    expires = send_fresh(session)
    return (
        f"This process no longer renews the forwarded credentials of {cluster.name!r}. Unless "
        f"another holds the cluster, they expire {_when(expires) if expires else 'soon'}, and "
        "tasks then lose their access. from_name() and `dask-vm wait` renew them while they run. "
        "To need neither, give the VMs an identity of their own in place of forward_credentials."
    )


def _hub(session: Session) -> HubClient | None:
    return session.control.hub() if session.control.status().hub_answers else None


def _when(expires: float) -> str:
    return f"in {in_words(max(0, round(expires - time.time())))}, at {local_time(expires)}"
