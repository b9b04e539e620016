"""Performing the controller's calls. Every failure comes back as an outcome."""

from __future__ import annotations

import contextlib
import logging

from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.agent.steps import TAIL_LINES
from dask_vmprovider.boot.cloudinit import Boot
from dask_vmprovider.controller import events
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import ClusterIdentity, LaunchRequest
from dask_vmprovider.provider import Launched, Provider
from dask_vmprovider.transport.hub_client import HubClient, translated

logger = logging.getLogger(__name__)

_POLL_SECONDS = 8


class Caller:
    def __init__(self, cluster: ClusterIdentity, provider: Provider, boot: Boot) -> None:
        self.prepared: set[str] = set()
        """The groups whose images and network the provider has looked up."""
        self._cluster = cluster
        self._provider = provider
        self._boot = boot

    def use(self, provider: Provider) -> None:
        """For a start that moves to another region."""
        self._provider, self.prepared = provider, set()

    def perform(self, call: events.Call, hub: HubClient | None) -> events.Outcome:
        """Blocks. ``hub`` is needed for a poll."""
        try:
            return self._perform(call, hub)
        except VMProviderError as error:
            logger.debug("%s failed: %s", type(call).__name__, error)
            return _failed(call, error, is_unexpected=False)
        except Exception as error:
            logger.exception("%s failed", type(call).__name__)
            wrapped = VMProviderError(
                f"The call {type(call).__name__} raised {error!r}.",
                "That is a fault in dask_vmprovider, the provider or the cloud's SDK: report it.",
            )
            wrapped.__cause__ = error
            return _failed(call, wrapped, is_unexpected=True)

    def _perform(self, call: events.Call, hub: HubClient | None) -> events.Outcome:
        match call:
            case events.PollHub(message=message):
                assert hub
                with translated(hub):
                    return events.PollDone(call, hub.call(protocol.POLL, message, _POLL_SECONDS))
            case events.ListVMs():
                return events.ListDone(call, self._provider.list_vms(self._cluster.id))
            case events.LaunchVMs():
                return events.LaunchDone(call, self._launch(call))
            case events.DeleteVMs(vms=vms):
                self._provider.delete(vms)
                return events.DeleteDone(call, None)
            case events.ReadLog():
                return events.LogRead(call, self._last_lines(call, hub))

    def _launch(self, call: events.LaunchVMs) -> Launched:
        launch = call.launch
        if launch.group not in self.prepared:
            self._provider.prepare(self._cluster, call.spec.offerings)
            self.prepared.add(launch.group)
        request = LaunchRequest(
            self._cluster,
            call.spec.group,
            launch.first,
            launch.count,
            launch.offering,
            self._boot.user_data(call.hub, launch.lifetime),
            launch.token,
            launch.lifetime,
        )
        return self._provider.launch(request)

    def _last_lines(self, call: events.ReadLog, hub: HubClient | None) -> tuple[str, ...]:
        """From the hub's log or, where the VM never answered, from its serial console."""
        lines, name = [], call.vm.name
        if call.has_reported and hub:
            with contextlib.suppress(OSError):
                logs = hub.call(protocol.LOGS, protocol.LogFilter(names=[name]))
                lines = [entry[3] for entry in logs.get(name, [])]
        lines = lines or self._provider.console(call.vm).splitlines()
        return tuple(printable(line) for line in lines[-TAIL_LINES:])


def _failed(call: events.Call, error: VMProviderError, is_unexpected: bool) -> events.Outcome:
    match call:
        case events.PollHub():
            return events.PollDone(call, error)
        case events.ListVMs():
            return events.ListDone(call, error)
        case events.LaunchVMs():
            return events.LaunchDone(call, Launched([], error), is_unexpected)
        case events.DeleteVMs():
            return events.DeleteDone(call, error)
        case events.ReadLog():
            return events.LogRead(call, ())
