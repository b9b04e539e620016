"""From what the agents and the scheduler tell the hub to each claim's stage."""

from __future__ import annotations

from dask_vmprovider.agent import protocol
from dask_vmprovider.controller import plan
from dask_vmprovider.controller.claims import Claim, host_names, loads_of, merge_reports
from dask_vmprovider.controller.state import ClusterState
from dask_vmprovider.model import SCHEDULER, Stage, claim_name


class Reports:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._by_host: dict[str, protocol.NodeState] = {}
        self._noted: dict[str, protocol.Trouble] = {}
        self._deaths: dict[str, set[str]] = {}
        """The ids of those that have been noted, by host."""

    def observe(self, poll: protocol.Poll, reply: protocol.PollReply) -> plan.Observation:
        """Give each claim its latest report. That is no change of the cluster's state."""
        state, overview = self._state, reply["overview"]
        if reply["is_new"]:
            self._by_host.clear()
        self._by_host |= reply["reports"]
        for claim in state.claims():
            claim.report = merge_reports([self._by_host.get(n, {}) for n in host_names(claim)])
        if len(self._by_host) > 2 * len(state.loads) + 100:
            names = {claim.name for claim in state.claims()}
            self._by_host = {k: v for k, v in self._by_host.items() if claim_name(k) in names}
            self._deaths = {k: v for k, v in self._deaths.items() if k in self._by_host}
        silent: dict[str, float] = {}
        for name, seconds in reply["silent"].items():
            silent[claim_name(name)] = max(seconds, silent.get(claim_name(name), 0))
        draining = frozenset(poll["draining"] if reply["accepted"] else ())
        if overview is None:
            return plan.Observation(True, silent=silent, draining=draining)
        state.loads = loads_of(overview)
        return plan.Observation(
            True, dict(state.loads), overview["drains"], silent, overview["demand"], draining
        )

    def follow(self, seen: plan.Observation) -> None:
        """For the leader."""
        for claim in self._state.claims():
            if claim.vm and not claim.launch:
                self._follow(claim, len(claim.vm.hosts) or 1, seen)

    def _follow(self, claim: Claim, hosts: int, seen: plan.Observation) -> None:
        state = self._state
        load = state.loads.get(claim.name)
        is_whole = claim.group == SCHEDULER or bool(load and load.hosts >= hosts)
        if seen.loads is not None and claim.joined is not None:
            claim.absent_since = None if is_whole else claim.absent_since or state.now
        if not claim.report:
            return
        trouble = claim.report.get("trouble")
        if trouble and trouble != self._noted.get(claim.name):
            self._noted[claim.name] = trouble
            state.note(plan.reported_error(claim, trouble))
        self._note_deaths(claim)
        stage = Stage(claim.report["stage"])
        # The scheduler has the last word on whether a worker has joined.
        if stage is Stage.JOINED and claim.stage is not Stage.JOINED and not is_whole:
            stage = Stage.STARTING
        if claim.stage is not Stage.DRAINING:
            state.advance(claim, stage)

    def _note_deaths(self, claim: Claim) -> None:
        for host in host_names(claim):
            deaths = self._by_host.get(host, {}).get("deaths")
            if deaths:
                for death in deaths:
                    if death["id"] in self._deaths.get(host, ()):
                        continue
                    error = plan.reported_error(claim, death)
                    if death.get("raised"):  # the exception has said it all
                        self._state.errors.append(error)
                    else:
                        self._state.note(error)
                self._deaths[host] = {death["id"] for death in deaths}
