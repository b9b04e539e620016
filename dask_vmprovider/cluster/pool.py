"""The cluster of the functions that have the same options. It exists only while they use it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
from distributed import Client
from distributed.core import Status

from dask_vmprovider.cluster import printing
from dask_vmprovider.cluster.core import VMCluster

_pools: list[Pool] = []


class Pool:
    def __init__(
        self, kind: type[VMCluster], settings: Mapping[str, Any], most: int, keep_warm: float
    ) -> None:
        self.cluster: VMCluster | None = None
        self.users: set[object] = set()
        """The functions that have called on this cluster, and have not been closed since."""
        self._kind, self._settings, self._most, self._keep_warm = kind, settings, most, keep_warm
        self._client: Client | None = None
        self._last_used = 0.0
        self._lock = threading.RLock()

    @classmethod
    def shared(
        cls, kind: type[VMCluster], settings: Mapping[str, Any], most: int, keep_warm: float
    ) -> Pool:
        # Parsed, so that "5 minutes" and 300 are the same.
        wanted = kind, kind.options_class.parsed(settings), most, keep_warm
        for pool in _pools:
            parsed = pool._kind.options_class.parsed(pool._settings)
            if (pool._kind, parsed, pool._most, pool._keep_warm) == wanted:
                return pool
        _pools.append(cls(kind, settings, most, keep_warm))
        return _pools[-1]

    @contextlib.contextmanager
    def client(self, user: object) -> Iterator[Client]:
        with self._lock:
            if self.cluster and self.cluster.status is not Status.running:
                self._close()
            client = self._client or self._start()
            self.users.add(user)
            yield client
            self._last_used = time.monotonic()

    def leave(self, user: object) -> None:
        with self._lock:
            self.users.discard(user)
            if not self.users:
                self._close()

    def _start(self) -> Client:
        self.cluster = self._kind(**self._settings)
        try:
            wait_count = max(1, round(self._keep_warm))
            self.cluster.adapt(maximum=self._most, interval=1, wait_count=wait_count)
            client = self._client = Client(self.cluster, set_as_default=False)
            cloudpickle.register_pickle_by_value(printing)
            client.subscribe_topic(printing.TOPIC, printing.show)
            client.register_plugin(printing.ForwardPrints())
        except BaseException:
            self._close()
            raise
        self._last_used = time.monotonic()
        threading.Thread(target=self._cool_down, args=(client,), daemon=True).start()
        return client

    def _close(self) -> None:
        client, cluster, self._client, self.cluster = self._client, self.cluster, None, None
        self.users = set()
        try:
            if client:
                client.close()
        finally:
            if cluster:
                cluster.close()

    def _cool_down(self, client: Client) -> None:
        while self._client is client:
            time.sleep(min(1, self._keep_warm / 4))
            with self._lock:
                if client.futures:
                    self._last_used = time.monotonic()
                if self._client is client and time.monotonic() - self._last_used > self._keep_warm:
                    self._close()
