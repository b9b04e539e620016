"""The progress of a batch: a bar in a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.session.listener import Listener
from dask_vmprovider.ui.progress.terminal import TerminalProgress

_PAUSE = 15


@contextlib.contextmanager
def shown(listener: Listener) -> Iterator[Callable[[int, int, str], None]]:
    """Gives a function that takes how many are done, how many there are, and a line of text."""
    latest, said, said_at = (0, 1, ""), "", -math.inf

    def render() -> Group:
        done, total, line = latest
        return Group(ProgressBar(total, done, width=60), Text("\n" + printable(line)))

    def show(done: int, total: int, line: str) -> None:
        nonlocal latest, said, said_at
        latest = done, total, line
        if not is_live and line != said and time.monotonic() - said_at > _PAUSE:
            said, said_at = line, time.monotonic()
            listener.say(line)

    live = listener.live(render) if isinstance(listener, TerminalProgress) else None
    with live or contextlib.nullcontext(False) as is_live:
        yield show
