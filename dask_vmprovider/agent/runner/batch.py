"""The driver of a batch: it gives Dask a task for each input, and saves each outcome."""

from __future__ import annotations

import asyncio
import collections
import functools
import itertools
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from distributed import Client, Future, KilledWorker

from .. import protocol
from ..hub.watchdog import in_words
from ..journal import Journal
from ..protocol import BatchProgress, BatchSettings, TaskStatus
from . import results, task
from .killed import PREEMPTED

_WINDOW = 10_000
"""Tasks that Dask knows of at a time. It shows the demand, and bounds the scheduler's memory."""
_CHUNK = 250
_LISTED_FAILURES, _LOGGED_FAILURES = 100, 1000
_SAVE_SECONDS, _LOG_SECONDS, _RATE_SECONDS = 10, 60, 60


class _Pending(NamedTuple):
    future: Future[None]
    task: tuple[str, Any, bool, int]


class Driver:
    def __init__(self, spec: Mapping[str, Any], client: Client) -> None:
        self._id, self._folder = spec["id"], Path(spec["folder"])
        self._settings: BatchSettings = spec["settings"]
        self._client = client
        journal = Journal()
        journal.hide(spec["secrets"])
        self._mask = journal.mask
        self._outbox = results.Outbox(self._folder)
        self._inputs = _tasks(self._folder.parents[1] / "blobs" / self._settings["inputs"])
        self._has_more = True
        self._again: list[tuple[str, Any, bool, int]] = []
        self._pending: dict[str, _Pending] = {}
        self._numbers = itertools.count()
        self._submit_one = functools.partial(task.run, job=self._id, settings=self._settings)
        self._progress: BatchProgress = self._settings["progress"]
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._had_workers = time.monotonic()
        self._threads = 0
        self._news = asyncio.Event()
        self._trial: Future[None] | None = None

    async def run(self) -> bool:
        """Whether every task has succeeded."""
        if sys.platform != "win32":
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGTERM, self._stop, protocol.CLUSTER_ENDED)
        self._client.subscribe_topic(self._id, self._on_event)
        await self._save()  # a bucket that cannot be written must not cost any work
        self._outbox.show(self._progress)
        if url := self._settings["results"]:  # the workers may have other rights than this VM
            trial = functools.partial(results.store, url, {protocol.BATCH_LOG: b""})
            self._trial = self._client.submit(trial, key="write-to-the-results", retries=2)
        looked = saved = logged = time.monotonic()
        while not self._progress["stopped"]:
            await self._fill()
            if not (self._pending or self._again or self._has_more):
                break
            await asyncio.wait([waiter := asyncio.ensure_future(self._news.wait())], timeout=0.2)
            waiter.cancel()
            self._news.clear()
            if (now := time.monotonic()) - looked > 1:
                looked = now
                await self._look(now)
            if now - logged > _LOG_SECONDS:
                logged = now
                self._log(self._counts())
            if now - saved > _SAVE_SECONDS:
                saved = now
                await asyncio.gather(self._save(), return_exceptions=True)  # the last one counts
        progress = self._progress
        progress.update({"is_over": True, "running": 0, "seconds_left": None})
        stopped = f" It stopped early: {progress['stopped']}." if progress["stopped"] else ""
        self._log(self._counts() + stopped)
        self._outbox.show(progress)
        await self._save()
        if self._settings["results"]:
            (self._folder / "stored").touch()
        return progress["succeeded"] == progress["total"]

    def _stop(self, reason: str) -> None:
        self._progress["stopped"] = reason

    async def _fill(self) -> None:
        if self._trial:
            if self._trial.status == "error":
                error = self._mask(repr(await self._trial.exception()))
                self._stop(f"the workers cannot write to the results: {error}")
            if self._trial.status != "finished":
                return
            self._trial = None
        tasks, self._again = self._again, []
        if self._has_more and len(self._pending) + _CHUNK <= max(_WINDOW, 2 * self._threads):
            fresh = list(itertools.islice(self._inputs, _CHUNK))
            self._has_more = len(fresh) == _CHUNK
            tasks += fresh
            self._news.set()
        if tasks:
            # One group of keys, which Dask holds in its queue until a thread is free.
            keys = [("command", each[0], next(self._numbers)) for each in tasks]
            # As text, since Dask would search a tuple for keys and futures.
            futures = self._client.map(self._submit_one, list(map(json.dumps, tasks)), key=keys)
            self._pending.update({t[0]: _Pending(f, t) for f, t in zip(futures, tasks)})

    def _on_event(self, event: tuple[float, str]) -> None:
        outcome = json.loads(event[1])
        pending = self._pending.pop(outcome["name"], None)
        if pending is None:  # its VM went before Dask heard that it was done, so it ran twice
            return
        try:
            if "delivery" not in outcome:
                self._retry(pending.task, outcome["status"])
                return
            if delivery := outcome["delivery"]:
                delivery["replaces"] = outcome["name"]
                self._outbox.add(delivery)
            self._count(outcome["name"], outcome["status"])
            if "discarded" in outcome and not self._progress["note"]:
                self._note_lack_of_files(outcome["discarded"])
        except OSError as error:
            self._stop(f"the scheduler's VM cannot save a result: {error}")
        if not self._pending:
            self._news.set()

    def _note_lack_of_files(self, discarded: list[str]) -> None:
        if discarded:
            note = f"A task wrote {', '.join(discarded)}, and --pull names none of that to keep."
        elif self._settings["pull"]:
            note = "A task succeeded, and wrote no file that --pull names."
        else:
            return
        self._progress["note"] = self._mask(note)
        self._log(note)

    def _retry(self, failed: tuple[str, Any, bool, int], status: TaskStatus) -> None:
        self._progress["retried"] += 1
        if self._progress["retried"] <= _LOGGED_FAILURES:
            self._log(f"{status['input']!r} is tried again: {status['error']}")
        self._again.append((*failed[:3], failed[3] + 1))

    def _count(self, name: str, status: TaskStatus) -> None:
        progress = self._progress
        if not status["error"]:
            progress["succeeded"] += 1
            return
        progress["failed"] += 1
        error, lines = self._mask(status["error"]), list(map(self._mask, status["last_lines"]))
        if progress["failed"] <= _LISTED_FAILURES:
            progress["failures"].append(
                {"name": name, "input": status["input"], "error": error, "last_lines": lines}
            )
        if progress["failed"] <= _LOGGED_FAILURES:
            self._log(f"{status['input']!r} failed: {error}", *lines)

    async def _look(self, now: float) -> None:
        for name, pending in list(self._pending.items()):
            if pending.future.status in ("error", "cancelled") and name in self._pending:
                del self._pending[name]
                await self._explain(pending)
        assert self._client.scheduler
        totals = await self._client.scheduler.identity(n_workers=0)
        self._threads = totals["total_threads"]
        if self._threads:
            self._had_workers = now
        elif now - self._had_workers > self._settings["patience"]:
            self._stop(
                f"it had no worker for {in_words(self._settings['patience'])} (start_timeout)"
            )
        progress = self._progress
        done = progress["succeeded"] + progress["failed"]
        if self._threads and (not self._samples or self._samples[-1][1] != done):
            self._samples.append((now, done))
        while len(self._samples) > 10 and now - self._samples[0][0] > _RATE_SECONDS:
            self._samples.popleft()
        if self._samples and done > self._samples[0][1]:
            each = (now - self._samples[0][0]) / (done - self._samples[0][1])
            progress["seconds_left"] = round(each * (progress["total"] - done))
        progress["running"] = min(self._threads, len(self._pending))
        self._outbox.show(progress)

    async def _explain(self, pending: _Pending) -> None:
        """For a task that gave no outcome: it lost its workers, or could not save its files."""
        name, value, has_run_before, attempt = pending.task
        if pending.future.status == "cancelled":
            self._stop("its tasks were cancelled")
            return
        error = await pending.future.exception()
        if isinstance(error, KilledWorker) and PREEMPTED in str(error):
            self._again.append(pending.task)
            return
        said = str(error) if isinstance(error, KilledWorker) else f"it could not finish: {error}"
        first, *rest = map(self._mask, said.splitlines())
        status: TaskStatus = {
            "input": value,
            "generation": self._progress["generation"],
            "exit_status": None,
            "error": first,
            "attempts": attempt,
            "seconds": None,
            "vm": None,
            "last_lines": rest[-5:],
        }
        if attempt <= self._settings["retries"]:
            self._retry(pending.task, status)
            return
        files, url = task.with_status(name, status, {}), self._settings["results"]
        if url:
            storing = _in_thread(results.store, url, files, name if has_run_before else None)
            await asyncio.gather(storing, return_exceptions=True)  # no status is no success either
        else:
            self._outbox.add({**results.pack(files, lambda *_: None), "replaces": name})
        self._count(name, status)

    def _counts(self) -> str:
        return "{succeeded:,} of {total:,} succeeded, and {failed:,} failed.".format(
            **self._progress
        )

    def _log(self, *lines: str) -> None:
        text = "\n    ".join(map(self._mask, lines))
        print(time.strftime("%H:%M:%S", time.gmtime()), text, flush=True)

    async def _save(self) -> None:
        if not self._settings["results"]:  # the client writes them into its folder
            return
        files: results.Files = {
            protocol.BATCH_LOG: (self._folder / "stdout").read_bytes(),
            protocol.BATCH_SUMMARY: json.dumps(self._progress, indent=1).encode(),
        }
        await _in_thread(results.store, self._settings["results"], files)


def _in_thread(*call: Any) -> asyncio.Future[Any]:
    return asyncio.get_running_loop().run_in_executor(None, *call)


def _tasks(path: Path) -> Iterator[tuple[str, Any, bool, int]]:
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            name, value, has_run_before = json.loads(line)
            yield name, value, has_run_before, 1


async def _drive(spec: Mapping[str, Any]) -> bool:
    # Named as a task's own, since it is no user who waits.
    async with Client(asynchronous=True, name="worker-batch") as client:
        return await Driver(spec, client).run()


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(0 if asyncio.run(_drive(json.loads(Path(sys.argv[1]).read_text()))) else 1)
