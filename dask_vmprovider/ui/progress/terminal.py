"""Progress as a live table. Between waits it is plain lines, which leave a prompt alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.controller.state import Roll
from dask_vmprovider.model import Stage
from dask_vmprovider.ui.progress import board
from dask_vmprovider.ui.progress.plain import PlainProgress

_COLOURS = {Stage.REQUESTED: "dim", Stage.JOINED: "green", Stage.DRAINING: "magenta"}
_SCREEN = threading.Lock()


def render(roll: Roll) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for row in board.rows(roll):
        colour = _COLOURS.get(row.stage, "yellow")
        to_do = len(board.STEPS) - row.steps_done
        table.add_row(
            Text(f"  {row.vms}"),
            Text.assemble(("━━" * row.steps_done, colour), ("──" * to_do, "dim")),
            Text(f"{row.stage:<10}", colour),
            Text(row.clock),
            Text(row.machine, "dim"),
        )
    title = Text.assemble((printable(roll.cluster.name), "bold"), f"  {board.headline(roll)}")
    return Group(title, table)


class TerminalProgress(PlainProgress):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True)
        self._is_live = False

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line), "dim"))

    def update(self, roll: Roll) -> None:
        if self._is_live:
            self.news(roll)
        else:
            super().update(roll)

    @contextlib.contextmanager
    def waiting(self, roll: Roll) -> Iterator[None]:
        # A terminal has room for one live table. A second cluster gets lines.
        if not _SCREEN.acquire(blocking=False):
            yield
            return
        self._is_live = True
        try:
            with Live(
                console=self._console, get_renderable=lambda: render(roll), redirect_stdout=False
            ):
                yield
        finally:
            self.news(roll)
            self._is_live = False
            _SCREEN.release()
