"""dask-cloudprovider's worker plugin for spot VMs."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
import urllib.request
from collections.abc import Sequence
from email.utils import parsedate_to_datetime

from distributed import Worker, WorkerPlugin

_EVENTS = "http://169.254.169.254/metadata/scheduledevents?api-version=2020-07-01"


class AzurePreemptibleWorkerPlugin(WorkerPlugin):
    """Retires a worker when one of its VM's scheduled events is due.

    ``AzureVMCluster`` does not need it, since its VMs move their results at the first notice.

    Parameters
    ----------
    poll_interval_s
        Seconds between two looks at the events.
    metadata_url
        Where to look. By default Azure's metadata service.
    termination_events
        The types of event that count. By default "Preempt" and "Terminate".
    termination_offset_minutes
        How long after an event's earliest time to retire. It may be negative.
    """

    def __init__(
        self,
        poll_interval_s: float = 1,
        metadata_url: str | None = None,
        termination_events: Sequence[str] | None = None,
        termination_offset_minutes: float = 0,
    ) -> None:
        self._pause = poll_interval_s
        self._url = metadata_url or _EVENTS
        self._kinds = tuple(termination_events or ("Preempt", "Terminate"))
        self._offset = termination_offset_minutes * 60

    def setup(self, worker: Worker) -> None:
        self._watcher = asyncio.create_task(self._watch(worker))

    def teardown(self, worker: Worker) -> None:
        self._watcher.cancel()

    async def _watch(self, worker: Worker) -> None:
        while not await asyncio.to_thread(self._is_due):
            await asyncio.sleep(self._pause)
        worker.loop.add_callback(worker.close_gracefully, restart=False)

    def _is_due(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self._url, headers={"Metadata": "true"})
        with contextlib.suppress(OSError, ValueError), direct.open(request, timeout=5) as reply:
            return any(
                event.get("EventStatus") == "Started"
                or parsedate_to_datetime(event["NotBefore"]).timestamp() + self._offset
                < time.time()
                for event in json.load(reply).get("Events", ())
                if event["EventType"] in self._kinds
            )
        return False
