"""The geometry of the report's charts, in percent of their size. All share one axis of time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dask_vmprovider.ui.progress.board import COLOURS, clock
from dask_vmprovider.ui.report.model import Change, Life, ReportData, Sample

_TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_BLUE = "#3b7dd8"
_GREY = "#8884"
LOAD_COLOURS = {"used": _BLUE, "available": _GREY}


class Bar(NamedTuple):
    left: float
    width: float
    colour: str
    title: str


class Tick(NamedTuple):
    left: float
    label: str


class Area(NamedTuple):
    colour: str
    points: str


class AreaChart(NamedTuple):
    label: str
    areas: list[Area]
    top: str
    """What its full height stands for."""


class Axis:
    def __init__(self, report: ReportData) -> None:
        self.start = report.created
        self.length = max(report.until - report.created, 1)

    def at(self, time: float) -> float:
        return round(min(100, max(0, 100 * (time - self.start) / self.length)), 3)

    def bar(self, start: float, end: float, colour: str, title: str) -> Bar:
        return Bar(self.at(start), self.at(end) - self.at(start), colour, title)

    def ticks(self) -> list[Tick]:
        days = 86400 * (int(self.length / 8 / 86400) + 1)
        step = next((each for each in _TICK_STEPS if self.length / each <= 8), days)
        times = range(0, int(self.length) + 1, step)
        return [Tick(self.at(self.start + at), clock(at)) for at in times]


def stage_bars(report: ReportData, vms: Sequence[Life]) -> dict[str, list[Bar]]:
    """By VM, a bar for each stage that it went through."""
    changes: dict[str | None, list[Change]] = {}
    for change in report.history:
        changes.setdefault(change.vm, []).append(change)
    axis, bars = Axis(report), {}
    for vm in vms:
        own = changes.get(vm.name, [])
        ends = [change.time for change in own[1:]] + [report.until]
        bars[vm.name] = [
            axis.bar(c.time, end, COLOURS[c.state], f"{c.state} {clock(end - c.time)} {c.reason}")
            for c, end in zip(own, ends, strict=False)
            if c.state in COLOURS
        ]
    return bars


def stage_colours(report: ReportData) -> dict[str, str]:
    used = {change.state for change in report.history if change.vm}
    return {stage: colour for stage, colour in COLOURS.items() if stage in used}


def computation_bars(report: ReportData) -> list[Bar]:
    axis = Axis(report)
    return [
        axis.bar(each["start"], each["stop"] or each["start"], _BLUE, ", ".join(each["names"]))
        for each in report.computations
    ]


def load(report: ReportData) -> list[AreaChart]:
    axis, samples = Axis(report), report.samples
    if not samples:
        return []
    threads = max(sample.threads for sample in samples)
    memory = max(sample.memory_limit for sample in samples)
    charts = (
        ("busy threads", lambda s: s.running, lambda s: s.threads, f"{threads:.0f}"),
        ("processor", lambda s: s.cpu_percent / 100, lambda s: s.threads, f"{threads:.0f} cores"),
        ("memory", lambda s: s.memory, lambda s: s.memory_limit, f"{memory / 2**30:,.1f} GiB"),
        ("queued tasks", lambda s: s.queued, lambda s: 0, f"{max(s.queued for s in samples):,.0f}"),
    )
    return [
        AreaChart(label, _areas(axis, samples, used, offered), top)
        for label, used, offered, top in charts
    ]


def _areas(
    axis: Axis,
    samples: Sequence[Sample],
    used: Callable[[Sample], float],
    offered: Callable[[Sample], float],
) -> list[Area]:
    top = max(max(used(sample), offered(sample)) for sample in samples) or 1
    first, last = axis.at(samples[0].time), axis.at(samples[-1].time)
    areas = []
    for value, colour in ((offered, _GREY), (used, _BLUE)):
        points = " ".join(f"{axis.at(s.time)},{100 - 100 * value(s) / top:.1f}" for s in samples)
        areas.append(Area(colour, f"{first},100 {points} {last},100"))
    return areas
