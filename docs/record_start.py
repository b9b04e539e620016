"""Record the picture of a start, from the README's own example on a test cloud: `make picture`."""

import contextlib
import io
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).parent
WIDTH = 100
# What rich writes before it draws the live table again: one erasure for each of its lines.
REDRAW = re.compile(r"(\r\x1b\[2K(?:\x1b\[1A\x1b\[2K)*)")


def run_in_terminal(code: str) -> str:
    ours, theirs = pty.openpty()
    environ = {**os.environ, "TERM": "xterm-256color", "COLUMNS": str(WIDTH), "LINES": "40"}
    environ.pop("NO_COLOR", None)
    written = b""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first.py").write_text(code)
        command = [sys.executable, "first.py"]
        process = subprocess.Popen(command, cwd=folder, env=environ, stdout=theirs, stderr=theirs)
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 65536):
                written += chunk
        if process.wait():
            sys.exit(written.decode())
    return written.decode().replace("\r\n", "\n")


def screens(output: str) -> list[str]:
    """What the terminal showed before each redrawing."""
    shown, screen = [], ""
    for piece in REDRAW.split(output):
        if REDRAW.fullmatch(piece):
            shown.append(screen)
            screen = "".join(f"{line}\n" for line in screen.split("\n")[: -piece.count("[2K")])
        else:
            screen += piece
    return shown


def liveliness(screen: str) -> tuple[int, int]:
    stages = re.findall(r"(requested|booting|installing|starting|joined) +\x1b", screen)
    return len(set(stages)), stages.count("joined")


if __name__ == "__main__":
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(from dask_vmprovider import GCP.*?)```", readme, re.S)
    screen = max(screens(run_in_terminal(example)), key=liveliness)
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(f"$ python first.py\n{screen}"))
    picture = console.export_svg(title="")
    # The reader's own monospace font will do, and then the picture loads nothing.
    picture = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.S)
    (DOCS / "images" / "start.svg").write_text(picture, encoding="utf-8")
