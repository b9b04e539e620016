"""The report's pictures, as HTML and inline SVG on one axis of time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui.progress.board import COLOURS, clock
from dask_vmprovider.ui.report.model import Change, ReportData, Sample

_MOST_LANES = 300
_TICK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_BLUE = "#3b7dd8"
_GREY = "#8884"


def text(value: object) -> str:
    """Anything as inert HTML, with its line breaks."""
    return escape("\n".join(map(printable, str(value).splitlines())))


class Axis:
    def __init__(self, report: ReportData) -> None:
        self.start = report.created
        self.length = max(report.until - report.created, 1)

    def at(self, time: float) -> float:
        """In percent of the width."""
        return round(min(100, max(0, 100 * (time - self.start) / self.length)), 3)

    def bar(self, start: float, end: float, colour: str, title: str) -> str:
        left = self.at(start)
        style = f"left:{left}%;width:{self.at(end) - left:.3f}%;background:{colour}"
        return f'<i style="{style}" title="{text(title)}"></i>'

    def ticks(self) -> str:
        days = 86400 * (int(self.length / 8 / 86400) + 1)
        step = next((each for each in _TICK_STEPS if self.length / each <= 8), days)
        marks = (
            f'<span style="left:{self.at(self.start + at)}%">{clock(at)}</span>'
            for at in range(0, int(self.length) + 1, step)
        )
        return _lane("", "".join(marks), "", "axis")


def timeline(report: ReportData) -> str:
    axis, lanes = Axis(report), []
    changes: dict[str | None, list[Change]] = {}
    for change in report.history:
        changes.setdefault(change.vm, []).append(change)
    for vm in report.vms[:_MOST_LANES]:
        own = changes.get(vm.name, [])
        ends = [change.time for change in own[1:]] + [report.until]
        bars = [
            axis.bar(c.time, end, COLOURS[c.state], f"{c.state} {clock(end - c.time)} {c.reason}")
            for c, end in zip(own, ends, strict=False)
            if c.state in COLOURS
        ]
        label = vm.name.removeprefix(f"dask-{report.id}-")
        lanes.append(_lane(text(label), "".join(bars), "" if vm.cost is None else dollars(vm.cost)))
    if len(report.vms) > _MOST_LANES:
        lanes.append(f"<p>And {len(report.vms) - _MOST_LANES} more, which the JSON has.</p>")
    if report.computations:
        bars = [
            axis.bar(each["start"], each["stop"] or each["start"], _BLUE, ", ".join(each["names"]))
            for each in report.computations
        ]
        lanes.append(_lane("computations", "".join(bars), ""))
    used = {change.state for change in report.history if change.vm}
    legend = _legend({stage: colour for stage, colour in COLOURS.items() if stage in used})
    return "".join(lanes) + axis.ticks() + legend


def load(report: ReportData) -> str:
    axis, samples = Axis(report), report.samples
    threads = max(sample.threads for sample in samples)
    memory = max(sample.memory_limit for sample in samples)
    charts = (
        ("busy threads", lambda s: s.running, lambda s: s.threads, f"{threads:.0f}"),
        ("processor", lambda s: s.cpu_percent / 100, lambda s: s.threads, f"{threads:.0f} cores"),
        ("memory", lambda s: s.memory, lambda s: s.memory_limit, f"{memory / 2**30:,.1f} GiB"),
        ("queued tasks", lambda s: s.queued, lambda s: 0, f"{max(s.queued for s in samples):,.0f}"),
    )
    lanes = (
        _lane(label, _areas(axis, samples, used, offered), top, "chart")
        for label, used, offered, top in charts
    )
    return "".join(lanes) + axis.ticks() + _legend({"used": _BLUE, "available": _GREY})


def _areas(
    axis: Axis,
    samples: Sequence[Sample],
    used: Callable[[Sample], float],
    offered: Callable[[Sample], float],
) -> str:
    top = max(max(used(sample), offered(sample)) for sample in samples) or 1
    first, last = axis.at(samples[0].time), axis.at(samples[-1].time)
    shapes = []
    for value, fill in ((offered, _GREY), (used, _BLUE)):
        points = " ".join(f"{axis.at(s.time)},{100 - 100 * value(s) / top:.1f}" for s in samples)
        shapes.append(f'<polygon fill="{fill}" points="{first},100 {points} {last},100"/>')
    return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'


def _lane(label: str, drawing: str, note: str, kind: str = "") -> str:
    parts = f'<div>{label}</div><div class="track">{drawing}</div><small>{note}</small>'
    return f'<div class="lane {kind}">{parts}</div>'


def _legend(colours: dict[str, str]) -> str:
    keys = (f'<span><b style="background:{c}"></b>{name}</span>' for name, c in colours.items())
    return f'<p class="legend">{"".join(keys)}</p>'
