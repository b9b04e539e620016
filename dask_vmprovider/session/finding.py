"""Finding a cluster by name. The cloud's labels are the truth; the record only holds the keys."""

from __future__ import annotations

import difflib
import math
import time
from collections.abc import Sequence

from dask_vmprovider.errors import (
    ClusterExistsError,
    ClusterNotFoundError,
    ConfigurationError,
    PartialListingError,
)
from dask_vmprovider.model import NAME_LABEL, SCHEDULER, VM, VMState, slug
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import endings
from dask_vmprovider.session.reaper import live_clusters


def visible(
    provider: Provider, cluster_id: str | None
) -> tuple[Sequence[VM], PartialListingError | None]:
    """The VMs in the zones that answer, and the error to raise if those are not enough."""
    try:
        return provider.list_vms(cluster_id), None
    except PartialListingError as error:
        return error.vms, error


def named(vms: Sequence[VM], name: str) -> list[VM]:
    """The VMs of the clusters that go by this name or id, but for those being deleted."""
    return [
        vm
        for vm in vms
        if vm.state is not VMState.DELETING
        and (slug(name) == vm.labels.get(NAME_LABEL) or name in (vm.cluster_id, _default_name(vm)))
    ]


def refuse_name_in_use(provider: Provider, name: str, own_id: str) -> None:
    """Of two clusters that start at once, the one whose scheduler's VM is younger gives way."""
    if not slug(name):
        raise ConfigurationError(f"The name {name!r} has no ASCII letter or digit.", "Add one.")
    # A zone that is down must not stop every start. Namesakes can be told apart by their ids.
    vms = named(visible(provider, None)[0], name)
    rivals = live_clusters(vms, time.time()) - {own_id}
    born = {vm.cluster_id: (vm.created, vm.cluster_id) for vm in vms if vm.group == SCHEDULER}
    # A cluster's VM that is not listed yet is the younger.
    unlisted = (math.inf, "")
    if any(own_id not in born or born.get(each, unlisted) < born[own_id] for each in rivals):
        raise ClusterExistsError(
            f"A cluster named {name!r} is already running.",
            "Attach to it with from_name(), delete it with `dask-vm down`, or choose another name.",
        )


def vms_of(provider: Provider, name: str, cloud: str | None = None) -> list[VM]:
    """The VMs of the one cluster with this name. A live one goes before what others left.

    If there are none, this cloud's records may say when and why it ended.
    """
    everything, partial = visible(provider, None)
    vms = named(everything, name)
    if partial and not any(vm.group == SCHEDULER or vm.cluster_id == name for vm in vms):
        raise partial
    if not vms:
        record = endings.last_record(provider, cloud, name) if cloud else None
        if record and not record.is_held:
            ending = endings.find_out(record, provider, everything)
            raise endings.error(record, ending, has_vms=False)
        raise not_found(name, everything)
    ids = live_clusters(vms, time.time()) or {max(vms, key=lambda vm: vm.created).cluster_id}
    if len(ids) > 1:
        raise ClusterExistsError(
            f"Several clusters are named {name!r}.",
            f"Give one of their ids: {', '.join(sorted(ids))}.",
        )
    return [vm for vm in vms if vm.cluster_id in ids]


def not_found(name: str, vms: Sequence[VM]) -> ClusterNotFoundError:
    names = sorted(
        {vm.labels.get(NAME_LABEL, "") for vm in vms if vm.state is not VMState.DELETING}
    )
    near = difflib.get_close_matches(slug(name), names, n=5, cutoff=0.4) or names[:5]
    return ClusterNotFoundError(
        f"There is no cluster named {name!r}.",
        f"There are: {', '.join(near)}." if near else "There is none in this project or region.",
    )


def _default_name(vm: VM) -> str:
    return f"dask-{vm.cluster_id}"
