"""When and why a cluster has ended, and how a controller tells where its hub cannot say."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from dask_vmprovider.agent.hub.watchdog import LIFETIME_REASON, max_cost_reason, no_client_reason
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.errors import ClusterEndedError, VMProviderError
from dask_vmprovider.options.cluster import Options

_OPENING = "The cluster has ended: "
_ONE_MOMENT = 5.0


@dataclass(frozen=True)
class Ending:
    """When and why a cluster ended. Times are seconds since the epoch."""

    reason: str
    """Such as "it was closed". It says so if it is only the most likely one."""
    earliest: float
    latest: float | None
    """It ended between these, which are equal if the moment is known. None is unknown."""

    @property
    def time(self) -> float | None:
        """The moment, if it is known."""
        is_known = self.latest is not None and self.latest - self.earliest < _ONE_MOMENT
        return self.latest if is_known else None

    @property
    def when(self) -> str:
        """The time in words, in this computer's time zone."""
        if self.time is not None:
            return f"at {local_time(self.time)}"
        if self.latest is None:
            return f"after {local_time(self.earliest)}"
        return f"between {local_time(self.earliest)} and {local_time(self.latest)}"


def sentence(ending: Ending) -> str:
    """As a record and a report have it."""
    return f"{_OPENING}{ending.reason}."


def of_sentence(text: str, earliest: float, latest: float | None) -> Ending:
    return Ending(text.removeprefix(_OPENING).rstrip("."), earliest, latest)


def of_error(error: VMProviderError, now: float) -> Ending:
    """From the error with which a cluster ended."""
    if not isinstance(error, ClusterEndedError):
        return Ending(f"its start failed: {error.summary.rstrip('.')}", now, now)
    if error.earliest is None:
        return of_sentence(error.cause, now, now)
    return Ending(error.reason, error.earliest, error.latest)


def error_for(
    ending: Ending,
    subject: str = "The cluster",
    remedy: str = "Start a new one.",
    kind: type[ClusterEndedError] = ClusterEndedError,
) -> ClusterEndedError:
    error = kind(f"{subject} has ended: {ending.reason}. That was {ending.when}.", remedy)
    error.reason, error.earliest, error.latest = ending.reason, ending.earliest, ending.latest
    return error


def local_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def ended_because(
    reason: str, at: float | None = None, since: float | None = None
) -> ClusterEndedError:
    """With ``since``, it ended at some time from then until ``at``."""
    at = time.time() if at is None else at
    return error_for(Ending(reason, at if since is None else since, at))


def overspent(
    state: ClusterState, options: Options, until: float, since: float | None = None
) -> ClusterEndedError | None:
    cap = options.max_cost
    if cap is None or (state.cost(until).total or 0) < cap:
        return None
    return ended_because(max_cost_reason(cap), until, since)


def of_lost_scheduler(
    state: ClusterState,
    options: Options,
    scheduler: Claim,
    verdict: plan.Verdict,
    last_contact: float,
    expires: float | None,
) -> VMProviderError:
    """After a long silence, the limit that would have been reached first."""
    patience = None if options.detached else options.no_client_timeout
    until = min(state.now, last_contact + (patience or math.inf))
    if expires is not None and until >= expires - 1:
        return ended_because(LIFETIME_REASON, expires, min(expires, last_contact))
    if verdict.error and scheduler.joined is None:
        return verdict.error
    if verdict.error:
        ended = ended_because(verdict.error.summary.rstrip("."), state.now, last_contact)
        ended.log, ended.__cause__ = verdict.error.log, verdict.error
        return ended
    if spent := overspent(state, options, until, last_contact):
        return spent
    if patience and until < state.now:
        return ended_because(no_client_reason(patience), state.now, until)
    reason = f"the scheduler's VM is lost, as {verdict.reason}"
    return ended_because(reason, state.now, last_contact)
