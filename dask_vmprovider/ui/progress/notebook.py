"""Progress as a widget, which stays live after the cell has finished."""

from __future__ import annotations

from html import escape

from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.session.listener import Listener, Look
from dask_vmprovider.ui.progress import board

_CELL = '<td style="padding:1px 14px 1px 0;text-align:left;{}">{}</td>'


def table_html(now: Snapshot) -> str:
    lines = []
    for row in board.rows(now):
        colour = board.COLOURS.get(row.stage, "inherit")
        done = 100 * row.steps_done // len(board.STEPS)
        bar = (
            '<div style="width:110px;height:6px;border-radius:3px;background:#8883">'
            f'<div style="width:{done}%;height:6px;border-radius:3px;background:{colour}"></div>'
            "</div>"
        )
        cells = (
            _CELL.format("", escape(row.vms)),
            _CELL.format("", bar),
            _CELL.format(f"color:{colour}", row.stage),
            _CELL.format("", row.clock),
            _CELL.format("opacity:.65", escape(row.machine)),
        )
        lines.append(f'<tr style="background:none">{"".join(cells)}</tr>')
    style = "border-collapse:collapse;line-height:1.6;margin:8px 0"
    return f'<table style="{style}">{"".join(lines)}</table>'


class NotebookProgress(Listener):
    def __init__(self) -> None:
        import ipywidgets
        from IPython.display import display

        self._notes: list[str] = []
        self._board = ""
        self.widget = ipywidgets.HTML()
        display(self.widget)  # type: ignore[no-untyped-call]

    def say(self, line: str) -> None:
        self._notes.append(f'<div style="opacity:.65;line-height:1.5">{escape(line)}</div>')
        self._draw()

    def update(self, look: Look) -> None:
        now = look()
        title = f"<b>{escape(now.cluster.name)}</b> &nbsp; {board.headline(now)}"
        self._board = title + table_html(now)
        self._draw()

    def _draw(self) -> None:
        self.widget.value = "".join(self._notes) + self._board
