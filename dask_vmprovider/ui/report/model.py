"""The report's data. Times are seconds since the epoch, money is USD, and None is unknown."""

from __future__ import annotations

import html
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dask_vmprovider._support import codec
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.placement.cost import Cost, dollars

FORMAT = 1


@dataclass(frozen=True)
class Change:
    """The cluster, or one of its VMs, came into a state."""

    time: float
    vm: str | None
    """None for the cluster itself."""
    state: str
    reason: str


@dataclass(frozen=True)
class Life:
    """One VM's."""

    name: str
    group: str
    machine: str
    hours: float
    cost: float | None


class Sample(NamedTuple):
    """Added up over the workers."""

    time: float
    threads: float
    running: float
    cpu_percent: float
    memory: float
    memory_limit: float
    queued: float


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    id: str
    cloud: str
    location: dict[str, str]
    created: float
    until: float
    """When it ended, or when it was last seen."""
    ended: str | None
    """Why it ended."""
    is_complete: bool
    """False if the cluster went on after ``until`` with nobody here watching."""
    cost: Cost
    vms: list[Life]
    history: list[Change]
    errors: list[str]
    computations: list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    exceptions: list[dict[str, Any]]
    events: list[dict[str, Any]]
    samples: list[Sample]

    @property
    def utilization(self) -> float | None:
        """The share of the workers' threads that ran a task, over the cluster's life."""
        threads = sum(sample.threads for sample in self.samples)
        return sum(sample.running for sample in self.samples) / threads if threads else None

    def to_dict(self) -> dict[str, Any]:
        samples = [sample._asdict() for sample in self.samples]
        extras = {"samples": samples, "utilization": self.utilization}
        return {"format": FORMAT, **codec.encode(self), **extras}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self) -> str:
        """A page that runs no script and loads nothing."""
        from dask_vmprovider.ui.report.page import render

        return render(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON or HTML, as the file's suffix says."""
        target = Path(path)
        writers = {".json": self.to_json, ".html": self.to_html}
        if target.suffix.lower() not in writers:
            raise ConfigurationError(
                f"The format of {target.name!r} is unknown.", "End the name in .html or .json."
            )
        target.write_text(writers[target.suffix.lower()](), encoding="utf-8", errors="replace")
        return target

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        return f"<Report of {self.name!r}: {len(self.vms)} VMs, {dollars(self.cost.total)}>"
