"""The user's process. It starts a cluster, closes it when told to, and writes down what happens.

It also runs in the peer's environment, so it imports nothing of this project's.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import signal
import sys
import time

BEAT = 0.005
PULSE = 0.5
"""How often it shows that the loop is alive, so that a stall that never ends is seen too."""


class Collections:
    """The processor time that garbage collection has taken."""

    def __init__(self) -> None:
        self.finished = 0.0
        self._began: float | None = None
        gc.callbacks.append(self._note)

    def seconds(self) -> float:
        # A loop that has waited takes the GIL before another thread can note the end.
        began = self._began
        return self.finished + (0 if began is None else time.process_time() - began)

    def _note(self, phase: str, _: object) -> None:
        began = time.process_time() if phase == "start" else None
        self.finished, self._began = self.seconds(), began


async def watch_loop(note, collections):
    """Note each record stall, and the processor time spent in it, which load does not inflate."""
    records = {"stall": 0.0, "busy_stall": 0.0, "own_stall": 0.0}
    next_pulse = 0.0
    while True:
        began, used = time.monotonic(), time.process_time()
        collected = collections.seconds()
        if began > next_pulse:
            next_pulse = began + PULSE
            note(pulse=[time.time(), used])
        await asyncio.sleep(BEAT)
        stall = time.monotonic() - began - BEAT
        busy = min(stall, time.process_time() - used)
        own = busy - max(0, collections.seconds() - collected)
        for name, seconds in (("stall", stall), ("busy_stall", busy), ("own_stall", own)):
            if seconds > records[name]:
                records[name] = seconds
                note(**{name: seconds})


async def live(cluster_class, options, note):
    told_to_close = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, told_to_close.set)
    collections = Collections()
    watcher = asyncio.create_task(watch_loop(note, collections))
    await asyncio.sleep(0)

    @contextlib.contextmanager
    def step(name):
        try:
            yield
        except Exception as error:
            note(**{f"{name}_error": f"{type(error).__name__}: {error}"})
        note(**{name: time.time()})

    async def start():
        with step("started"):
            await cluster

    note(began=time.time())
    used = time.process_time()
    cluster = cluster_class(asynchronous=True, **options)
    used = time.process_time() - used
    note(constructor_stall=used)
    collections.finished += used  # it has a column of its own
    starting = asyncio.create_task(start())
    await told_to_close.wait()
    starting.cancel()
    with step("closed"):
        await cluster.close()
    await watcher  # until it is killed, so that its memory can still be read


def main(module, name, options, notes):
    cluster_class = getattr(importlib.import_module(module), name)
    with open(notes, "a", buffering=1) as file:
        asyncio.run(
            live(cluster_class, json.loads(options), lambda **n: print(json.dumps(n), file=file))
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
