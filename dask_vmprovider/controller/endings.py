"""Why a cluster has ended, where its hub cannot say."""

from __future__ import annotations

import math

from dask_vmprovider.agent.hub.watchdog import max_cost_reason, no_client_reason
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.errors import ClusterEndedError, VMProviderError
from dask_vmprovider.options.cluster import Options


def ended_because(reason: str) -> ClusterEndedError:
    return ClusterEndedError(f"The cluster has ended: {reason}.", "Start a new one.")


def overspent(state: ClusterState, options: Options, until: float) -> ClusterEndedError | None:
    cap = options.max_cost
    if cap is None or (state.cost(until).total or 0) < cap:
        return None
    return ended_because(max_cost_reason(cap))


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
        return ended_because("it reached its max_lifetime")
    if verdict.error and scheduler.joined is None:
        return verdict.error
    if verdict.error:
        ended = ended_because(verdict.error.summary.rstrip("."))
        ended.log, ended.__cause__ = verdict.error.log, verdict.error
        return ended
    if spent := overspent(state, options, until):
        return spent
    if patience and until < state.now:
        return ended_because(no_client_reason(patience))
    return ended_because(f"the scheduler's VM is lost, as {verdict.reason}")
