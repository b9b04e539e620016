"""``allow_ingress_from="me"``: keeping this computer's address in the cluster's firewall."""

from __future__ import annotations

import hashlib
import logging
import socket

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Admission, require
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.session import routes
from dask_vmprovider.session.core import Session
from dask_vmprovider.transport import own_address

logger = logging.getLogger(__name__)
_FIRST_PAUSE, _PAUSE = 1, 5
_CALL_SECONDS = 60


def find(session: Session) -> tuple[str, ...]:
    """The ranges that "me" stands for now. Empty if the cluster has no such wish."""
    if not session.options.follows_address:
        return ()
    _admission(session)
    return own_address.public_ranges(routes.dialer(session.options, session.provider))


def admit(session: Session, ranges: tuple[str, ...], deadline: Deadline) -> None:
    with session.creating:  # so that teardown finds the rule
        session.check()
        deadline.call(_admission(session).admit, session.record.cluster, _computer(), ranges)


def follow(session: Session) -> None:
    """From now on, look the address up whenever the hub does not answer."""
    if session.options.follows_address:
        in_thread(_keep_following, session)


def _keep_following(session: Session) -> None:
    control, pause, complaint = session.control, _FIRST_PAUSE, ""
    admitted: tuple[str, ...] = ()
    while not control.stopped.wait(pause):
        status, ranges, pause = control.status(), admitted, _PAUSE
        try:
            if status.hub_address and not status.hub_answers:
                ranges = find(session)
            if ranges != admitted:
                admit(session, ranges, Deadline(_CALL_SECONDS))
                admitted = ranges
        except VMProviderError as error:
            # With no address this computer is offline, which is no news.
            if ranges != admitted and error.cause != complaint and not control.ended:
                logger.warning("The firewall cannot admit %s. %s", ", ".join(ranges), error)
                complaint = error.cause


def _admission(session: Session) -> Admission:
    return require(session.provider, Admission, 'allow_ingress_from="me"')  # type: ignore[type-abstract]


def _computer() -> str:
    """Each has rules of its own, or two that share a cluster would shut each other out."""
    host = socket.gethostname().partition(".")[0]  # a laptop's domain changes with its network
    return hashlib.sha256(f"{ClusterIdentity.new().owner}@{host}".encode()).hexdigest()[:8]
