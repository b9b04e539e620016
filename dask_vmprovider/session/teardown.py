"""Deleting all that bears a cluster's label.

It needs no scheduler and no thread pool, so it works on every path, interpreter exit too.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Sequence

from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.errors import LeakError, PartialListingError, TransientError, VMProviderError
from dask_vmprovider.model import VM, Resource, VMState
from dask_vmprovider.provider import Provider
from dask_vmprovider.retry import pauses

logger = logging.getLogger(__name__)

_REFUSALS = 3
"""How often an error that waiting will not cure is tried, in case the user is curing it."""


class _Patience:
    def __init__(self, deadline: Deadline) -> None:
        self.error: VMProviderError | None = None
        self.call = deadline.call
        self._deadline = deadline
        self._pauses = pauses(longest=5)
        self._refusals = 0

    def note(self, error: VMProviderError) -> None:
        self.error = error
        self._refusals += not isinstance(error, TransientError)

    def lasts(self) -> bool:
        """Pause, and say whether to try again."""
        if self._refusals >= _REFUSALS or self._deadline.has_passed:
            return False
        self._deadline.clock.sleep(min(next(self._pauses), self._deadline.left))
        return True


def sweep(
    provider: Provider,
    cluster_id: str,
    known: Iterable[VM],
    deadline: Deadline,
    spare: Collection[str] = (),
) -> None:
    """Return once a listing shows each VM gone or going, and the rest is removed.

    Listings lag, so ``known`` VMs are deleted whether they are listed or not. VMs that ``spare``
    names stay, and with them what they depend on.
    """

    patience = _Patience(deadline)
    try:
        vms, confirmed = _delete_vms(
            provider, known, cluster_id, lambda vm: vm.name not in spare, patience
        )
        found = [] if spare else _find_leftovers(provider, cluster_id, patience)
        resources = found if vms or not found else _remove(provider, found, patience)
    except KeyboardInterrupt:
        logger.warning(
            "Teardown was interrupted, so VMs may be left. `dask-vm down %s` deletes them.",
            cluster_id,
        )
        raise
    if vms or resources or resources is None or not confirmed:
        raise leak(provider, [*vms, *(resources or ())], patience.error) from patience.error


def remove_all(provider: Provider, things: Sequence[VM | Resource], timeout: float) -> None:
    """Delete exactly these, and check that the VMs go."""
    patience = _Patience(Deadline(timeout))
    vms = [thing for thing in things if isinstance(thing, VM)]
    ids, confirmed = {vm.id for vm in vms}, True
    if vms:
        vms, confirmed = _delete_vms(provider, vms, None, lambda vm: vm.id in ids, patience)
    resources = [each for each in things if isinstance(each, Resource)]
    left: list[VM | Resource] = [*vms, *_remove(provider, resources, patience)]
    if left or not confirmed:
        raise leak(provider, left, patience.error, "Try again") from patience.error


def leak(
    provider: Provider,
    left: Sequence[VM | Resource],
    why: Exception | None,
    again: str = "Call close() again",
) -> LeakError:
    because = f" {why}" if why else " The cloud did not finish in time (close_timeout)."
    if not left:
        return LeakError(
            f"Teardown could not confirm that nothing is left.{because}",
            f"{again} once that is mended. The cluster class's reap() finds what is left.",
        )
    things = "".join(f"\n  {thing}" for thing in left)
    return LeakError(
        f"Teardown could not finish.{because}\nThis is left, and may cost money:{things}\n"
        f"{again}, or remove it with:\n{provider.removal_command(left)}"
    )


def _find_leftovers(
    provider: Provider, cluster_id: str, patience: _Patience
) -> list[Resource] | None:
    """None if the cloud would not say."""
    while True:
        try:
            return patience.call(provider.leftovers, cluster_id)
        except VMProviderError as error:
            patience.note(error)
        if not patience.lasts():
            return None


def _delete_vms(
    provider: Provider,
    known: Iterable[VM],
    cluster_id: str | None,
    is_target: Callable[[VM], bool],
    patience: _Patience,
) -> tuple[list[VM], bool]:
    """The VMs that are left, and whether a listing has confirmed that."""
    left = {vm.id: vm for vm in known if is_target(vm)}
    while True:
        tried = set(left)
        try:
            if left:
                patience.call(provider.delete, list(left.values()))
            left = {}
        except VMProviderError as error:
            patience.note(error)
        try:
            listed = patience.call(provider.list_vms, cluster_id)
        except VMProviderError as error:
            patience.note(error)
            if isinstance(error, PartialListingError):
                seen = (vm for vm in error.vms if vm.state is not VMState.DELETING)
                left |= {vm.id: vm for vm in seen if is_target(vm)}
            if not patience.lasts():
                return list(left.values()), False
            continue
        for vm in filter(is_target, listed):
            if vm.state is VMState.DELETING:
                left.pop(vm.id, None)
            else:
                left[vm.id] = vm
        if not left or (left.keys() <= tried and not patience.lasts()):
            return list(left.values()), True


def _remove(
    provider: Provider, resources: Sequence[Resource], patience: _Patience
) -> list[Resource]:
    left = list(resources)
    while True:
        for resource in list(left):
            try:
                patience.call(provider.remove, resource)
                left.remove(resource)
            except VMProviderError as error:
                patience.note(error)
        if not left or not patience.lasts():
            return left
