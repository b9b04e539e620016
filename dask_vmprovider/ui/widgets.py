"""A cluster in a notebook. Nothing here waits for the cloud on the kernel's thread."""

from __future__ import annotations

import dataclasses
import importlib.util
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.abilities import PriceList
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import WORKER, Stage
from dask_vmprovider.options.values import MOST_VMS
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.history import History
from dask_vmprovider.session.phase import Phase
from dask_vmprovider.ui.progress import board
from dask_vmprovider.ui.rendering import render

_REFRESH_SECONDS = 1.0
_MOST_ERRORS = 3
_STATE_COLOURS = {"running": Stage.JOINED, "starting": Stage.BOOTING, "paused": Stage.PAUSED}
_lookups: weakref.WeakKeyDictionary[Session, Future[History]] = weakref.WeakKeyDictionary()


class Cluster(Protocol):
    """What the view needs of a ``VMCluster``."""

    _session: Session

    @property
    def dashboard_link(self) -> str: ...

    def scale(self, n: int, *, group: str) -> object: ...

    def adapt(self, *, group: str, minimum: int, maximum: int) -> object: ...


def summary_html(cluster: Cluster) -> str:
    session = cluster._session
    now, state = session.snapshot(), _state(session)
    is_detached = session.phase is Phase.DETACHED
    return render(
        "cluster.html",
        name=now.cluster.name,
        kind=type(cluster).__name__,
        state=state,
        colour=board.COLOURS[_STATE_COLOURS.get(state, Stage.REQUESTED)],
        link=cluster.dashboard_link,
        ended=session.control.ended,
        headline=board.headline(now),
        threads=sum(load.threads for load in now.loads.values()),
        memory=sum(load.memory_limit for load in now.loads.values()),
        groups=now.worker_groups,
        is_detached=is_detached,
        cost=None if is_detached else _cost(session),
        rows=board.rows(now),
        errors=now.errors[-_MOST_ERRORS:],
    )


def cluster_widget(cluster: Cluster) -> Any:
    """The live view with its scaling controls, or None without ipywidgets."""
    if not importlib.util.find_spec("ipywidgets"):
        return None
    # Under upstream's name. One view for each cluster, however often it is shown.
    if "_cached_widget" not in vars(cluster):
        vars(cluster)["_cached_widget"] = _View(cluster).widget
    return vars(cluster)["_cached_widget"]


class _View:
    def __init__(self, cluster: Cluster) -> None:
        import ipywidgets

        def number(label: str, value: int) -> Any:
            return ipywidgets.BoundedIntText(
                value,
                min=0,
                max=MOST_VMS,
                description=label,
                style={"description_width": "initial"},
                layout={"width": "135px"},
            )

        def button(label: str, action: Callable[[], object]) -> Any:
            made = ipywidgets.Button(description=label, layout={"width": "72px"})
            made.on_click(lambda _: self._act(action))
            return made

        self._cluster = cluster
        usual = cluster._session.snapshot().groups.get(WORKER)
        target, policy = (usual.target, usual.policy) if usual else (0, None)
        size = number("Workers", target)
        least = number("Minimum", policy.minimum if policy else 0)
        most = number("Maximum", policy.maximum if policy else max(target, 4))
        group = self._group = ipywidgets.Dropdown(options=[WORKER], layout={"width": "110px"})
        scale = button("Scale", lambda: cluster.scale(size.value, group=group.value))
        scale.layout.margin = "2px 32px 2px 2px"
        least.layout.margin = "2px 10px 2px 2px"
        adapt = button(
            "Adapt",
            lambda: cluster.adapt(group=group.value, minimum=least.value, maximum=most.value),
        )
        self._controls = ipywidgets.HBox([group, size, scale, least, most, adapt])
        self._summary, self._refusal = ipywidgets.HTML(), ipywidgets.HTML()
        self.widget = ipywidgets.VBox([self._summary, self._controls, self._refusal])
        self._draw()
        threading.Thread(target=self._keep_fresh, name="dask-vm-widget", daemon=True).start()

    def _act(self, action: Callable[[], object]) -> None:
        # What a callback raises goes to a log that nobody sees.
        try:
            action()
            self._refusal.value = ""
        except VMProviderError as error:
            self._refusal.value = render("error.html", error=error)
        self._draw()

    def _draw(self) -> None:
        session = self._cluster._session
        now = session.snapshot()
        groups = tuple(group.name for group in now.worker_groups) or (WORKER,)
        if groups != self._group.options:
            self._group.options = groups
        self._group.layout.display = None if len(groups) > 1 else "none"
        for control in self._controls.children:
            control.disabled = bool(session.control.ended or now.status.paused)
        self._summary.value = summary_html(self._cluster)

    def _keep_fresh(self) -> None:
        session = self._cluster._session
        while not session.control.stopped.wait(_REFRESH_SECONDS):
            self._draw()
        patience = time.monotonic() + session.options.close_timeout
        while _state(session) == "closing" and time.monotonic() < patience:
            self._draw()
            time.sleep(_REFRESH_SECONDS)
        self._draw()


def _state(session: Session) -> str:
    return {Phase.NEW: "starting", Phase.CLOSED: "ended"}.get(session.phase, str(session.phase))


def _cost(session: Session) -> str:
    """From the prices at hand. Those that are lacking are looked up for the next time."""
    history, provider = session.history(), session.provider
    lookup = _lookups.get(session)
    if lookup and lookup.done():
        if lookup.exception():
            return "Cost unknown"
        found = lookup.result().prices
        prices = {name: {**found.get(name, {}), **own} for name, own in history.prices.items()}
        history = dataclasses.replace(history, prices=prices)
    if history.unpriced and isinstance(provider, PriceList):
        if lookup is None or lookup.done():
            _lookups[session] = in_thread(history.priced, provider, session.options)
        return "Looking up prices…"
    cost = history.priced(provider, session.options).cost(time.time())
    return "Cost unknown" if cost.total is None else f"Cost: {cost}"
