"""When and why a cluster has ended: from its record, its scheduler's console, or its limits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from dask_vmprovider import clouds, store
from dask_vmprovider._support.clock import SYSTEM_CLOCK
from dask_vmprovider.agent.hub import watchdog
from dask_vmprovider.controller.endings import Ending, error_for, of_error, of_sentence, sentence
from dask_vmprovider.controller.plan import LISTING_LAG
from dask_vmprovider.errors import ClusterEndedError, ClusterGoneError, RecordError, VMProviderError
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, VMState, newest_scheduler
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import last_logs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.history import History, last_seen

_CONSOLE_SECONDS = 5.0
_CLOCK_SKEW = 60.0
_EARLY_EXPIRY = 2.0
_FROM_OUTSIDE = "its scheduler's VM was stopped or deleted from elsewhere"


def is_over(vms: Sequence[VM]) -> bool:
    """Whether the listing of a cluster shows its scheduler's VM off, and not just paused."""
    schedulers = [vm for vm in vms if vm.group == SCHEDULER]
    return bool(schedulers) and not any(
        vm.alive or (PAUSED_LABEL in vm.labels and vm.state is not VMState.DELETING)
        for vm in schedulers
    )


def is_listed_by(provider: Provider, record: store.Record) -> bool:
    """Whether the provider's listings would show this cluster."""
    here = provider.site().location
    cloud = next((each for each in clouds.CLOUDS if each.section == record.cloud), None)
    return cloud.same_listing(record.location, here) if cloud else record.location == dict(here)


def last_record(provider: Provider, cloud: str, name: str) -> store.Record | None:
    """The newest record of this name, but for those of clusters that may run elsewhere."""
    named = [each for each in store.records() if each.cloud == cloud and each.goes_by(name)]
    named.sort(key=lambda each: each.created, reverse=True)
    return next((each for each in named if each.ended or is_listed_by(provider, each)), None)


def note(record: store.Record, ending: Ending) -> None:
    """An earlier ending stands."""
    if not record.ended:
        record.ended, record.ended_between = sentence(ending), [ending.earliest, ending.latest]


def save(record: store.Record, ending: Ending, is_gone: bool = False) -> None:
    """``is_gone`` also drops the keys."""

    def change(saved: store.Record) -> None:
        note(saved, ending)
        if is_gone:
            saved.mark_gone()

    change(record)
    with contextlib.suppress(RecordError):
        store.update(record.cluster.id, change)


def heard_by(session: Session) -> Ending | None:
    """What this process has learnt from the hub or the cloud."""
    why = session.control.status().ended
    return of_error(why, session.control.clock.now().wall) if why else None


def on_record(record: store.Record) -> Ending | None:
    if not record.ended:
        return None
    if record.ended_between:
        return of_sentence(record.ended, *record.ended_between)
    # The first release kept no time. If it saw the end, its history stops there.
    past = History.decode(record.past)
    seen = last_seen(record, past)
    return of_sentence(record.ended, seen, seen if past.is_whole else None)


def find_out(record: store.Record, provider: Provider, vms: Sequence[VM]) -> Ending:
    """For a cluster that has ended. ``vms`` is a listing, with the VMs that are being deleted.

    What the cloud confirms is saved, since it will soon forget. A guess is not: a stopped VM may
    be started again, and one that is missing may only be in another account.
    """
    if known := on_record(record):
        return known
    past = History.decode(record.past)
    earliest, latest = last_seen(record, past), time.time()
    own = [vm for vm in vms if vm.cluster_id == record.cluster.id]
    vm = newest_scheduler(own)
    console = _console(provider, vm) if vm else ""
    reason, said_at = watchdog.ending_in(console)
    at = said_at or (vm and vm.stopped)
    if at and at > earliest - _CLOCK_SKEW:
        earliest = latest = at
    has_ended_itself = reason not in (None, watchdog.SHUTTING_DOWN)
    is_certain = has_ended_itself or (vm and vm.state is VMState.DELETING)
    if not has_ended_itself and record.expires and earliest > record.expires - _EARLY_EXPIRY:
        reason = watchdog.LIFETIME_REASON
    elif reason == watchdog.SHUTTING_DOWN:
        reason = _FROM_OUTSIDE
    ending = Ending(reason or _likely_reason(record, past, latest), earliest, latest)
    if vm:
        last_logs.add_console(record, vm.name, console, latest)
    if is_certain and is_over(own) and not record.is_held:
        save(record, ending)
    return ending


def error(record: store.Record, ending: Ending, has_vms: bool) -> ClusterEndedError:
    """For whoever asks for the cluster by name."""
    remedy = "reap() removes what is left of it." if has_vms else "Start a new one."
    if last_logs.read(record):
        remedy += f" `dask-vm logs {record.cluster.id}` shows its last logs."
    if not (record.ended or has_vms) and time.time() - record.created < 2 * LISTING_LAG:
        remedy += " A cluster this new can also be missing from the cloud's listing for a minute."
    kind = ClusterEndedError if has_vms else ClusterGoneError
    return error_for(ending, f"The cluster {record.cluster.name!r}", remedy, kind)


def _console(provider: Provider, vm: VM) -> str:
    try:
        return SYSTEM_CLOCK.run_within(_CONSOLE_SECONDS, lambda: provider.console(vm))
    except (TimeoutError, VMProviderError):
        return ""


def _likely_reason(record: store.Record, past: History, latest: float) -> str:
    """The limits that it can have reached by then."""
    limits, age = record.limits, latest - record.created
    no_client, idle = limits.get("no_client") if record.holder else None, limits.get("idle")
    likely = []
    if past.is_paused:
        likely.append("it was deleted or resumed from elsewhere, since it was paused")
    elif record.ends_with_script:
        likely.append(watchdog.SCRIPT_REASON)
    elif no_client and no_client <= min(age, idle or age):
        likely.append(watchdog.no_client_reason(no_client))
    elif idle and idle <= age:
        likely.append(watchdog.idle_reason(idle))
    elif record.expires and record.expires <= latest:
        likely.append(watchdog.LIFETIME_REASON)
    elif not limits:
        likely.append("it reached idle_timeout or another of its limits")
    if cap := limits.get("cost"):
        likely.append(watchdog.max_cost_reason(cap))
    return f"this computer did not see why, but most likely {', or '.join(likely) or _FROM_OUTSIDE}"
