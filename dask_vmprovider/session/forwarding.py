"""Keeping the tasks' forwarded tokens fresh while the client lives."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from dask_vmprovider.agent import protocol
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.provider import Provider
from dask_vmprovider.transport.hub_client import HubClient

logger = logging.getLogger(__name__)

_EARLY = 20 * 60  # botocore asks for a new token 15 minutes before the old one expires
_RESEND = 60  # the hub keeps tokens in memory only, and so loses them when it restarts


class Forwarder:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._renew()

    def start(self, hub: Callable[[], HubClient], stopping: threading.Event) -> None:
        """``hub`` is asked each time, since its address changes when a cluster is resumed."""
        hub().call(protocol.CREDENTIALS, self._current.secret)
        threading.Thread(target=self._keep_fresh, args=(hub, stopping), daemon=True).start()

    def _renew(self) -> None:
        self._current = self._provider.task_credentials()
        life = self._current.expires - time.time()
        self._renew_at = time.time() + max(life - _EARLY, life / 2)

    def _keep_fresh(self, hub: Callable[[], HubClient], stopping: threading.Event) -> None:
        warned = False
        while not stopping.wait(max(1, min(_RESEND, self._renew_at - time.time()))):
            try:
                if time.time() >= self._renew_at:
                    self._renew()
                hub().call(protocol.CREDENTIALS, self._current.secret)
                warned = False
            except VMProviderError as error:
                self._renew_at = time.time() + 15
                if not warned:
                    logger.warning("The tasks' credentials could not be renewed: %s", error)
                warned = True
            except OSError as error:
                logger.debug("The hub did not take the credentials: %s", error)
