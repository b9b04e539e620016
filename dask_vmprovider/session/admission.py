"""``allow_ingress_from="me"``: keeping this computer's address in the cluster's firewall."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import logging
import math
import socket
import threading
import time
from typing import TYPE_CHECKING

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import Admission, require
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.session import routes
from dask_vmprovider.transport import own_address

if TYPE_CHECKING:
    from dask_vmprovider.session.core import Session

logger = logging.getLogger(__name__)
_PAUSE = 5.0
_CALL_SECONDS = 60


class OwnAddress:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._admitted: tuple[str, ...] = ()
        self._looked = -math.inf
        self._looking = threading.Lock()
        self._complaint = ""

    def find(self) -> tuple[str, ...]:
        session = self._session
        require(session.provider, Admission, 'allow_ingress_from="me"')  # type: ignore[type-abstract]
        return own_address.public_ranges(routes.dialer(session.options, session.provider))

    def admit(self, ranges: tuple[str, ...], deadline: Deadline) -> None:
        session = self._session
        assert isinstance(session.provider, Admission)
        with session.creating:  # so that teardown finds the rule
            session.check()
            deadline.call(session.provider.admit, session.record.cluster, _computer(), ranges)
        self._admitted, self._looked = ranges, time.monotonic()

    def follow(self) -> None:
        """Returns at once. The address is looked at only while the hub does not answer."""
        status = self._session.control.status()
        is_due = time.monotonic() - self._looked > _PAUSE
        is_cut_off = status.hub_address and not status.hub_answers
        if is_due and is_cut_off and self._looking.acquire(blocking=False):
            in_thread(self._look)

    def _look(self) -> None:
        ranges = self._admitted
        try:
            ranges = self.find()
            if ranges != self._admitted:
                self.admit(ranges, Deadline(_CALL_SECONDS))
        except VMProviderError as error:
            # With no address this computer is offline, which is no news.
            is_news = ranges != self._admitted and error.cause != self._complaint
            if is_news and not self._session.control.ended:
                logger.warning("The firewall cannot admit %s. %s", ", ".join(ranges), error)
                self._complaint = error.cause
        finally:
            self._looked = time.monotonic()
            self._looking.release()


def _computer() -> str:
    """Each has rules of its own, or two that share a cluster would shut each other out."""
    user = ""
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    # A laptop's domain changes with its network.
    host = socket.gethostname().partition(".")[0]
    return hashlib.sha256(f"{user}@{host}".encode()).hexdigest()[:8]
