"""The report as one page. All that comes from a cluster goes through ``text``."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui.progress.board import clock
from dask_vmprovider.ui.report import charts
from dask_vmprovider.ui.report.charts import text
from dask_vmprovider.ui.report.model import ReportData

_MOST_ROWS = 500
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root{color-scheme:light dark}
body{font:14px/1.5 system-ui,sans-serif;max-width:980px;margin:28px auto;padding:0 24px}
h1{font-size:24px;margin:0;overflow-wrap:anywhere} h2{font-size:16px;margin:26px 0 8px}
p{margin:4px 0} small,.soft,th{color:#80868b} summary{cursor:pointer}
.figures{display:flex;flex-wrap:wrap;gap:10px;margin-top:18px}
.figures div{flex:1;min-width:110px;padding:10px 14px;border-radius:8px;background:#8881}
.figures b{display:block;font-size:21px}
.lane{display:grid;grid-template-columns:120px 1fr 76px;gap:10px;align-items:center}
.lane>div{font-size:13px;overflow-wrap:anywhere} .lane small{text-align:right}
.track{position:relative;height:14px;background:#8881}
.track i{position:absolute;height:100%;min-width:2px}
.chart{margin-bottom:6px} .chart .track{height:40px} .chart small{align-self:start}
svg{display:block;width:100%;height:100%}
.axis .track{background:none;height:20px}
.axis span{position:absolute;transform:translateX(-50%);font-size:11px;color:#80868b}
.legend{margin-left:130px;font-size:12px} .legend span{margin-right:14px}
.legend b{display:inline-block;width:9px;height:9px;margin-right:5px;border-radius:2px}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
th,td{text-align:left;padding:3px 14px 3px 0;border-bottom:1px solid #8882}
th{font-weight:500} td:last-child{overflow-wrap:anywhere}
pre{overflow:auto;padding:10px;border-radius:6px;background:#8881;font-size:12px}
code{color:#d93025} details{margin:4px 0}
"""


def render(report: ReportData) -> str:
    sections = {
        "Timeline": charts.timeline(report),
        "Utilization": charts.load(report) if report.samples else "",
        "Exceptions in tasks": _exceptions(report),
        "Errors of the cluster": "".join(f"<p>{text(error)}</p>" for error in report.errors),
        "Tasks": _table(
            ("Name", "Finished", "Failed", "Computing"),
            [
                (t["name"], f"{t['finished']:,}", f"{t['failed']:,}", f"{t['seconds']:,.1f} s")
                for t in report.tasks
            ],
        ),
        "Computations": _table(
            ("Start", "Lasted", "Tasks", "Of"),
            [
                (
                    clock(each["start"] - report.created),
                    f"{each['stop'] - each['start']:,.1f} s" if each["stop"] else "",
                    f"{each['tasks']:,}",
                    ", ".join(each["names"]),
                )
                for each in report.computations
            ],
        ),
        "VMs": _table(
            ("Name", "Machine", "Billed for", "Cost"),
            [(vm.name, vm.machine, clock(vm.hours * 3600), dollars(vm.cost)) for vm in report.vms],
        ),
        "Events": _events(report),
    }
    body = "".join(f"<h2>{title}</h2>{part}" for title, part in sections.items() if part)
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{text(report.name)}</title><style>{_STYLE}</style></head>"
        f"<body>{_heading(report)}{_figures(report)}{body}</body></html>\n"
    )


def _heading(report: ReportData) -> str:
    started = f"started {datetime.fromtimestamp(report.created, UTC):%Y-%m-%d %H:%M} UTC"
    facts = " · ".join([report.cloud, *report.location.values(), report.id, started])
    notes = [report.ended or ""]
    if not report.is_complete:
        notes.append("This computer did not watch to the end, so the figures stop short of it.")
    lines = (f'<p class="soft">{text(line)}</p>' for line in (facts, " ".join(notes)))
    return f"<h1>{text(report.name)}</h1>{''.join(lines)}"


def _figures(report: ReportData) -> str:
    busy = report.utilization
    figures = {
        "duration": clock(report.until - report.created),
        "cost": dollars(report.cost.total),
        "VMs": f"{sum(bool(vm.machine) for vm in report.vms):,}",
        "tasks finished": f"{sum(kind['finished'] for kind in report.tasks):,}",
        "tasks failed": f"{sum(kind['failed'] for kind in report.tasks):,}",
        "threads busy": "unknown" if busy is None else f"{busy:.0%}",
    }
    cards = (f"<div><b>{value}</b><small>{name}</small></div>" for name, value in figures.items())
    return f'<div class="figures">{"".join(cards)}</div>'


def _exceptions(report: ReportData) -> str:
    counts = collections.Counter(each["exception"] for each in report.exceptions)
    first = {each["exception"]: each for each in reversed(report.exceptions)}
    return "".join(
        f"<details><summary><code>{text(exception)}</code> <small>in "
        f"{text(first[exception]['task'])}{f' and {count - 1} more' if count > 1 else ''}</small>"
        f"</summary><pre>{text(first[exception]['traceback'])}</pre></details>"
        for exception, count in counts.most_common()
    )


def _events(report: ReportData) -> str:
    rows = [(c.time, c.vm or "cluster", c.state, c.reason) for c in report.history]
    rows += [(e["time"], "Dask", e["action"], e["worker"]) for e in report.events]
    rows.sort(key=lambda row: row[0])
    table = _table(
        ("Time", "Who", "What", "Why or where"),
        [(clock(at - report.created), *rest) for at, *rest in rows],
    )
    return f"<details><summary>{len(rows):,} events</summary>{table}</details>"


def _table(heads: Iterable[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    lines = ["".join(f"<th>{head}</th>" for head in heads)]
    lines += ["".join(f"<td>{text(cell)}</td>" for cell in row) for row in rows[:_MOST_ROWS]]
    more = len(rows) - _MOST_ROWS
    table = f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
    return table + (f"<p>And {more:,} more, which the JSON has.</p>" if more > 0 else "")
