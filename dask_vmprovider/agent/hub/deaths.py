"""Joining a VM's word of why a worker died with the scheduler's word of what it was running."""

from __future__ import annotations

import collections
import contextlib
import threading
from typing import Any, Callable, cast

from ..process import DaskProcess
from ..protocol import Death, NodeState
from ..trouble import in_full

_REMEMBERED = 20_000
_ANSWER_SECONDS = 3


def needs_scheduler(state: NodeState) -> bool:
    """Whether ``complete`` may have to wait for its answer."""
    return not state.keys().isdisjoint(("notice", "deaths", "failure"))


class Deaths:
    def __init__(
        self, scheduler: Callable[[], DaskProcess | None], tell_scripts: Callable[[str], None]
    ) -> None:
        self._scheduler = scheduler
        self._tell_scripts = tell_scripts
        self._seen: collections.OrderedDict[str, dict[str, Any] | None] = collections.OrderedDict()
        """What there is to add to each death, or None if it was no failure."""
        self._lock = threading.Lock()

    def complete(self, vm: str, state: NodeState) -> NodeState:
        """A VM's state with the tasks added to each death, and without the orderly exits."""
        state = state.copy()
        if "notice" in state and f"{vm}/{state['notice']}" not in self._seen:
            self._remember(f"{vm}/{state['notice']}", None)
            self._ask("vm_is_going", vm=vm, notice=state["notice"])
            if state["notice"] == "preempted":
                self._tell_scripts(f"VM {vm} is being preempted. Its tasks will run elsewhere.")
        if "deaths" in state:
            deaths = (self._complete(vm, death) for death in state["deaths"])
            state["deaths"] = [death for death in deaths if death]
        if "id" in state.get("failure", ()):
            failure = cast(Death, state["failure"])
            state["failure"] = self._complete(vm, failure) or failure
        return state

    def _complete(self, vm: str, death: Death) -> Death | None:
        try:
            more = self._seen[death["id"]]
        except KeyError:
            more = self._inquire(vm, death)
            self._remember(death["id"], more)
        return None if more is None else cast(Death, {**death, **more})

    def _inquire(self, vm: str, death: Death) -> dict[str, Any] | None:
        cause, remedy, tail = death["cause"], death["remedy"], death["tail"]
        answer = self._ask(
            "worker_died",
            address=death["address"],
            status=death["status"],
            cause=cause,
            remedy=remedy,
            tail=tail,
        )
        if not (answer["is_failure"] if answer else death["status"]):
            return None
        if answer and answer["tasks"]:
            cause = f"{cause} {answer['tasks']}"
        self._tell_scripts(in_full(vm, cause, remedy, tail))
        return {"cause": cause, "raised": bool(answer and answer["raised"])}

    def _remember(self, key: str, more: dict[str, Any] | None) -> None:
        with self._lock:
            self._seen[key] = more
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)

    def _ask(self, operation: str, **arguments: Any) -> Any:
        scheduler = self._scheduler()
        with contextlib.suppress(OSError):
            return scheduler and scheduler.ask(operation, arguments, _ANSWER_SECONDS)
        return None
