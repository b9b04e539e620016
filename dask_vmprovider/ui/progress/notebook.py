"""Progress as a widget, which stays live after the cell has finished."""

from __future__ import annotations

from dask_vmprovider.session.listener import Listener, Look
from dask_vmprovider.ui.progress import board
from dask_vmprovider.ui.rendering import render


class NotebookProgress(Listener):
    def __init__(self) -> None:
        import ipywidgets
        from IPython.display import display

        self._notes: list[str] = []
        self._board: dict[str, object] = {"headline": None}
        self.widget = ipywidgets.HTML()
        display(self.widget)  # type: ignore[no-untyped-call]

    def say(self, line: str) -> None:
        self._notes.append(line)
        self._draw()

    def update(self, look: Look) -> None:
        now = look()
        self._board = {
            "name": now.cluster.name,
            "headline": board.headline(now),
            "rows": board.rows(now),
        }
        self._draw()

    def _draw(self) -> None:
        self.widget.value = render("progress.html", notes=self._notes, **self._board)
