"""What ``templates/report.html`` shows."""

from __future__ import annotations

import collections
from datetime import UTC, datetime
from typing import Any

from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui import rendering
from dask_vmprovider.ui.progress.board import clock
from dask_vmprovider.ui.report import charts
from dask_vmprovider.ui.report.model import ReportData

_MOST_LANES = 300
_Row = tuple[str, str, str, str]


def render(report: ReportData) -> str:
    drawn = report.vms[:_MOST_LANES]
    return rendering.render(
        "report.html",
        report=report,
        started=datetime.fromtimestamp(report.created, UTC),
        figures=_figures(report),
        ticks=charts.Axis(report).ticks(),
        drawn_vms=drawn,
        stage_bars=charts.stage_bars(report, drawn),
        stage_colours=charts.stage_colours(report),
        computation_bars=charts.computation_bars(report),
        load=charts.load(report),
        load_colours=charts.LOAD_COLOURS,
        exceptions=_exceptions(report),
        tasks=_tasks(report),
        computations=_computations(report),
        vms=[(vm.name, vm.machine, clock(vm.hours * 3600), dollars(vm.cost)) for vm in report.vms],
        stage_times=[
            (
                each.group,
                each.stage,
                f"{each.vms:,}",
                f"{each.median:.1f} s",
                f"{each.longest:.1f} s",
            )
            for each in report.stage_times
        ],
        events=_events(report),
        dollars=dollars,
    )


def _figures(report: ReportData) -> dict[str, str]:
    busy = report.utilization
    return {
        "duration": clock(report.until - report.created),
        "cost": dollars(report.cost.total),
        "VMs": f"{sum(bool(vm.machine) for vm in report.vms):,}",
        "tasks finished": f"{sum(kind['finished'] for kind in report.tasks):,}",
        "tasks failed": f"{sum(kind['failed'] for kind in report.tasks):,}",
        "threads busy": "unknown" if busy is None else f"{busy:.0%}",
    }


def _exceptions(report: ReportData) -> list[tuple[dict[str, Any], int]]:
    """The first of each kind, and how many there were. The commonest comes first."""
    counts = collections.Counter(each["exception"] for each in report.exceptions)
    first = {each["exception"]: each for each in reversed(report.exceptions)}
    return [(first[exception], count) for exception, count in counts.most_common()]


def _tasks(report: ReportData) -> list[_Row]:
    return [
        (each["name"], f"{each['finished']:,}", f"{each['failed']:,}", f"{each['seconds']:,.1f} s")
        for each in report.tasks
    ]


def _computations(report: ReportData) -> list[_Row]:
    return [
        (
            clock(each["start"] - report.created),
            f"{each['stop'] - each['start']:,.1f} s" if each["stop"] else "",
            f"{each['tasks']:,}",
            ", ".join(each["names"]),
        )
        for each in report.computations
    ]


def _events(report: ReportData) -> list[_Row]:
    rows = [(c.time, c.vm or "cluster", c.state, c.reason) for c in report.history]
    rows += [(e["time"], "Dask", e["action"], e["worker"]) for e in report.events]
    rows.sort(key=lambda row: row[0])
    return [(clock(at - report.created), who, what, why) for at, who, what, why in rows]
