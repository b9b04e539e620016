"""What the tests of the runner share. Its workers are in the test's process, and see these."""

import asyncio
import time
from pathlib import Path


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        await asyncio.sleep(0.02)
    return value


class Gate:
    """Work that notes each start, and lasts until the test opens the gate."""

    def __init__(self, folder):
        self._starts = Path(folder, "starts")
        self._open = Path(folder, "open")
        self._starts.touch()

    @property
    def starts(self):
        return len(self._starts.read_text())

    def open(self):
        self._open.touch()

    def block(self):
        self._note_start()
        deadline = time.monotonic() + 30
        while not self._open.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return "done"

    async def wait(self):
        self._note_start()
        await until(self._open.exists)
        return "done"

    def _note_start(self):
        with self._starts.open("a") as file:
            file.write("x")


class Actor:
    size = 3

    def ping(self):
        return "pong"

    def block(self, gate):
        return gate.block()

    async def wait(self, gate):
        return await gate.wait()
