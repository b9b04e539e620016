"""Progress as a live table. Between waits it is plain lines, which leave a prompt alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.model import Stage
from dask_vmprovider.session.listener import Look, PlainListener
from dask_vmprovider.ui.progress import board

_COLOURS = {Stage.REQUESTED: "dim", Stage.JOINED: "green", Stage.DRAINING: "magenta"}
_SCREEN = threading.Lock()


def render(now: Snapshot) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for row in board.rows(now):
        colour = _COLOURS.get(row.stage, "yellow")
        to_do = len(board.STEPS) - row.steps_done
        table.add_row(
            Text(f"  {row.vms}"),
            Text.assemble(("━━" * row.steps_done, colour), ("──" * to_do, "dim")),
            Text(f"{row.stage:<10}", colour),
            Text(row.clock),
            Text(row.machine, "dim"),
        )
    title = Text.assemble((printable(now.cluster.name), "bold"), f"  {board.headline(now)}")
    return Group(title, table)


class TerminalProgress(PlainListener):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True)
        self._is_live = False

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line), "dim"))

    def update(self, look: Look) -> None:
        if self._is_live:
            self.news(look)
        else:
            super().update(look)

    @contextlib.contextmanager
    def waiting(self, look: Look) -> Iterator[None]:
        with self.live(lambda: render(look())) as is_live:
            self._is_live |= is_live
            try:
                yield
            finally:
                if is_live:
                    self.news(look)
                    self._is_live = False

    @contextlib.contextmanager
    def live(self, draw: Callable[[], RenderableType]) -> Iterator[bool]:
        """A terminal has room for one live display. A second cluster gets False, and lines."""
        if not _SCREEN.acquire(blocking=False):
            yield False
            return
        try:
            with Live(console=self._console, get_renderable=draw, redirect_stdout=False):
                yield True
        finally:
            _SCREEN.release()
