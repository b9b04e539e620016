"""Asking the cloud which VMs there are, no more often than is needed."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.errors import TransientError, VMProviderError
from dask_vmprovider.model import SCHEDULER, VM, VMState
from dask_vmprovider.provider import Provider

logger = logging.getLogger(__name__)

# Seconds between listings, which count against the cloud's rate limits.
_WHEN_UNSURE = 1.0
_WHILE_BOOTING = 5.0
_AT_REST = 30.0


class Lister:
    def __init__(self, roll: Roll, provider: Provider, connects_privately: bool) -> None:
        self.deleted: dict[str, float] = {}
        """When the cloud accepted a VM's deletion, by id."""
        self._roll = roll
        self._provider = provider
        self._connects_privately = connects_privately
        self._listed_at = 0.0
        self._unsure_since: float | None = None

    def address_of(self, vm: VM) -> str | None:
        """Where this computer connects to a VM."""
        return vm.private_address if self._connects_privately else vm.public_address

    def hurry(self) -> None:
        self._listed_at = 0.0

    def list_if_due(self, hub_is_lost: bool) -> None:
        with self._roll.lock:
            pause = self._listing_pause(hub_is_lost)
        if pause is None or time.time() - self._listed_at < pause:
            return
        began = time.time()
        try:
            vms = self._provider.list_vms(self._roll.cluster.id)
        except VMProviderError as error:
            logger.debug("The listing failed: %s", error)
            if not isinstance(error, TransientError):
                with self._roll.lock:
                    self._roll.note(error)
        else:
            with self._roll.lock:
                self._absorb_listing(vms, began)
        self._listed_at = time.time()

    def _listing_pause(self, hub_is_lost: bool) -> float | None:
        claims = [claim for claim in self._roll.claims() if claim.vm and not claim.launch]
        if not claims:
            return None
        if not hub_is_lost and not any(map(self._is_unsure, claims)):
            self._unsure_since = None
            return _WHILE_BOOTING if any(c.joined is None for c in claims) else _AT_REST
        self._unsure_since = self._unsure_since or time.time()
        return min(_WHEN_UNSURE + (time.time() - self._unsure_since) / 5, _AT_REST / 2)

    def _is_unsure(self, claim: Claim) -> bool:
        assert claim.vm
        if claim.group == SCHEDULER and not self.address_of(claim.vm):
            return True
        return not claim.vm.private_address or bool(claim.absent_since)

    def _absorb_listing(self, vms: Sequence[VM], began: float) -> None:
        claims = {claim.name: claim for claim in self._roll.claims()}
        found = set()
        for vm in vms:
            claim = claims.get(vm.name)
            if claim and claim.launch:
                continue  # the launch's own reply will tell
            if claim and claim.vm and claim.vm.id == vm.id:
                if claim.vm.queued and not vm.queued:
                    claim.launched = began
                    self._roll.bill(claim, began)
                claim.vm, claim.listed = vm, True
                found.add(vm.name)
            elif self._is_stray(vm, began):
                self._roll.doomed[vm.id] = vm
        for claim in claims.values():
            if claim.launched is not None and claim.launched < began:
                claim.unlisted = claim.name not in found
        self.deleted = {k: at for k, at in self.deleted.items() if began - at < plan.LISTING_LAG}

    def _is_stray(self, vm: VM, now: float) -> bool:
        kept = vm.alive and self._roll.kept.get(vm.name, 0) > now
        just_deleted = now - self.deleted.get(vm.id, 0) < _AT_REST
        return vm.state is not VMState.DELETING and not kept and not just_deleted
