"""The controller's decisions. Time and observations come in as arguments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from dask_vmprovider import errors
from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.agent.protocol import Demand, Trouble
from dask_vmprovider.controller.claims import Claim, Load
from dask_vmprovider.model import PAUSED_LABEL, SCHEDULER, VM, Shape, Stage, VMState

LISTING_LAG = 90.0
"""How long a new VM may be missing from listings."""
SILENCE = 15.0
"""How long an agent whose workers have left the scheduler may be silent."""
PROVEN_AFTER = 300.0
"""A VM that worked this long before it went is no part of a crash loop."""
LARGEST_BATCH = 1000

_FAILURES: Mapping[str, type[errors.VMProviderError]] = {
    "bootstrap": errors.BootstrapError,
    "install": errors.InstallError,
    "index": errors.IndexUnreachableError,
    "gpu": errors.GPUError,
    "identity": errors.PermissionDeniedError,
    "memory": errors.OutOfMemoryError,
    "disk": errors.OutOfDiskError,
}


@dataclass(frozen=True)
class Observation:
    """What the hub said in one reply. None means unknown, which is never taken for gone."""

    hub_answered: bool = False
    loads: Mapping[str, Load] | None = None
    drains: Mapping[str, str] = field(default_factory=dict)
    silent: Mapping[str, float] = field(default_factory=dict)
    demand: Sequence[Demand] = ()
    draining: Set[str] = frozenset()
    """The claims that it had been told to drain by then."""


@dataclass(frozen=True)
class Verdict:
    """Why a claim must go now."""

    reason: str
    error: errors.VMProviderError | None = None
    """Set if it was the VM's own failure, which the user is told of."""
    was_queued: bool = False
    """Its request has left the cloud's queue with no VM."""


def reported_error(claim: Claim, report: Trouble) -> errors.VMProviderError:
    kind = _FAILURES.get(report["kind"], errors.CrashError)
    stage = claim.report.get("stage", claim.stage)
    return kind(report["cause"], report["remedy"], vm=claim.name, stage=stage, log=report["tail"])


def judge(
    claim: Claim, seen: Observation, now: float, hub_up: float, timeout: float
) -> Verdict | None:
    """Whether a launched claim is lost. A worker's ``timeout`` runs from ``hub_up`` at earliest."""
    assert claim.vm
    assert claim.launched is not None
    if "failure" in claim.report:
        error = reported_error(claim, claim.report["failure"])
        return Verdict(error.cause, error)
    # Listings are eventually consistent, so a VM that still speaks is believed first.
    if claim.group == SCHEDULER and seen.hub_answered and claim.vm.state is not VMState.DELETING:
        return None
    if not claim.vm.alive and not is_paused(claim.vm):
        what = "was deleted" if claim.vm.state == "deleting" else "stopped"
        return _gone(claim, f"{what} ({claim.vm.reason})" if claim.vm.reason else what)
    if claim.unlisted and _is_really_gone(claim, seen, now):
        return _gone(claim, "is gone from the cloud's listing")
    if claim.group == SCHEDULER or seen.loads is None or claim.vm.queued:
        return None
    if claim.joined is None and now - max(claim.launched, hub_up) > timeout:
        return _late(claim, timeout)
    if claim.absent_since is not None and not claim.leaving:
        if seen.silent.get(claim.name, 0) > min(SILENCE, timeout):
            return Verdict("its agent has stopped answering")
        if now - claim.absent_since > timeout:
            return _late(claim, timeout)
    return None


def is_paused(vm: VM) -> bool:
    return vm.state is VMState.STOPPED and PAUSED_LABEL in vm.labels


def should_be_listed(claim: Claim, at: float) -> bool:
    return claim.listed or at - (claim.launched or at) > LISTING_LAG


def _is_really_gone(claim: Claim, seen: Observation, now: float) -> bool:
    if claim.report and claim.group != SCHEDULER:
        in_scheduler = seen.loads is None or claim.name in seen.loads
        has_left = claim.joined is not None and should_be_listed(claim, now)
        return not in_scheduler and (claim.name in seen.silent or has_left)
    return should_be_listed(claim, now)


def _gone(claim: Claim, what: str) -> Verdict:
    assert claim.vm
    if claim.vm.queued and not (claim.report or claim.vm.remedy):
        return Verdict(f"it {what}", None if claim.vm.spot else _boot_error(claim, what), True)
    if not claim.vm.remedy and (claim.joined is not None or claim.vm.spot):
        return Verdict(f"it {what}")
    error = _boot_error(claim, what)
    return Verdict(error.cause, error)


def _boot_error(claim: Claim, what: str) -> errors.BootError:
    assert claim.vm
    return errors.BootError(
        f"The VM {what} {'before' if claim.joined is None else 'after'} it joined.",
        claim.vm.remedy
        or "If that happens again, check that the image boots and has cloud-init and Python 3.8+.",
        vm=claim.name,
        stage=claim.stage,
    )


def queue_error(claim: Claim, shape: Shape) -> errors.CapacityError:
    waited = in_words(shape.queue_attempts * (shape.queue_timeout or 0))
    return errors.CapacityError(
        f"The cloud had no {claim.offering} to give within {waited}.",
        "Wait longer, or try another zone or machine type. Calling scale() or adapt() tries again.",
    )


def late_error(vm: str, stage: Stage, timeout: float) -> errors.BootTimeoutError:
    if stage is Stage.BOOTING:
        remedy = (
            "It never answered. Check that the image has cloud-init and Python 3.8+, and that "
            "the firewall lets the VMs reach each other; or raise boot_timeout."
        )
    else:
        remedy = "Raise boot_timeout, or trim the environment with package_sync_only."
    cause = f"The VM did not join within {in_words(timeout)}."
    return errors.BootTimeoutError(cause, remedy, vm=vm, stage=stage)


def _late(claim: Claim, timeout: float) -> Verdict:
    error = late_error(claim.name, claim.stage, timeout)
    return Verdict(error.cause, error)


def short_life_error(claim: Claim, reason: str) -> errors.BootError:
    """For a VM that went with no failure of its own, as a spot VM may."""
    assert claim.vm
    when = "before it joined" if claim.joined is None else "soon after it joined"
    remedy = "Check that the image boots and has cloud-init, and that no task brings the VM down."
    if claim.vm.spot:
        remedy += ' If they are being preempted, use spot_policy="spot_with_fallback".'
    cause = f"The VM was lost {when}: {reason}."
    return errors.BootError(cause, remedy, vm=claim.name, stage=claim.stage)


def trips_breaker(claim: Claim, error: Exception, streak: int, any_working: bool) -> bool:
    """Whether to stop replacing. ``streak`` counts the group's failures since its last join."""
    if type(error) is errors.InstallError and not any_working:
        return True  # the same pins will fail in the same way
    return claim.attempt >= (3 if streak >= 3 else 6)


def choose_surplus(claims: Sequence[Claim], loads: Mapping[str, Load], target: int) -> list[Claim]:
    """Pick the claims to give up: those that have not joined, then the emptiest and youngest."""

    def worth(claim: Claim) -> tuple[bool, bool, bool, int, int, int, int]:
        load = loads.get(claim.name, Load())
        progress = list(Stage).index(claim.stage)
        present = claim.joined is not None and claim.absent_since is None
        busy = load.actors > 0, load.running > 0
        return present, *busy, load.bytes, load.results, progress, -claim.number

    return sorted(claims, key=worth, reverse=True)[target:]


def runs(claims: Iterable[Claim]) -> Iterator[list[Claim]]:
    """Split a group's claims into runs of consecutive numbers, each of which one call launches."""
    run: list[Claim] = []
    for claim in sorted(claims, key=lambda each: each.number):
        if run and (claim.number != run[-1].number + 1 or len(run) == LARGEST_BATCH):
            yield run
            run = []
        run.append(claim)
    if run:
        yield run
