"""Starting a batch: one command over many inputs, on a cluster that follows the demand."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.agent import protocol
from dask_vmprovider.batch import header, inputs, template
from dask_vmprovider.batch.results import FORMAT, Results, write_tasks
from dask_vmprovider.batch.settings import SOURCES, BatchOptions, secret_variables, source_of
from dask_vmprovider.controller.demand import DEFAULT_MAXIMUM
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.manage import batch_status, operations, runs
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import BatchStatus
from dask_vmprovider.options.one_vm import target_of
from dask_vmprovider.session import groups, jobs, local_code, notices, programs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.jobs import Job
from dask_vmprovider.session.mirror import Mirror
from dask_vmprovider.session.programs import Program


@dataclass(frozen=True)
class _Batch:
    account: Account
    options: BatchOptions
    program: Program
    command: list[list[Any]]
    url: str | None
    folder: Path | None
    tasks: Path
    progress: protocol.BatchProgress

    @property
    def place(self) -> str:
        return self.url or str(self.folder)

    @property
    def to_run(self) -> int:
        return self.progress["total"] - self.progress["skipped"]


def run(account: Account, command: Sequence[object], given: Mapping[str, Any]) -> BatchStatus:
    with _prepared(account, command, given, is_detached=False) as batch:
        if not batch.to_run:
            return _already_done(batch)
        mirror = Mirror(batch.folder, notices.warn) if batch.folder else None
        with operations.started(_sized(batch), None) as cluster:
            job = _submit(cluster._session, batch, mirror, ends_cluster=False)
            status = batch_status.follow(batch.account, job, batch.progress, mirror, owns=True)
            cluster._session.reason_to_close = "its batch has finished"
        return dataclasses.replace(status, cost=batch_status.cost_of(cluster._session))


def start(account: Account, command: Sequence[object], given: Mapping[str, Any]) -> BatchStatus:
    with _prepared(account, command, given, is_detached=True) as batch:
        if not batch.to_run:
            return _already_done(batch)
        account = _sized(batch)
        with operations.started(account, None) as cluster:
            job = _submit(cluster._session, batch, None, ends_cluster=True)
            batch_status.await_driver(job)
            status = batch_status.of_job(job)
            operations.leave_running(account, cluster)
        return status


@contextlib.contextmanager
def _prepared(
    account: Account, command: Sequence[object], given: Mapping[str, Any], is_detached: bool
) -> Iterator[_Batch]:
    """All that can be refused is refused here, before anything is billed."""
    words = programs.words_of(command)
    account, options, source = _options(account, words, given)
    if is_detached:
        account = operations.detached_for("start_batch", account)
    program = programs.of_command(words, options.files, account.options)
    values = inputs.read(source)
    first = next(values, None)
    if first is None:
        raise ConfigurationError("There are no inputs.", "Check the file, or the glob.")
    parts = template.parts_of(program.words, None if isinstance(first, str) else first.keys())
    url, folder = runs.results_place(account, options.results, is_detached)
    results = Results(url or str(folder))
    earlier = results.summary()
    if earlier and earlier["command"] != program.words and not options.rerun:
        raise ConfigurationError(
            f"The results in {results.place} are those of another command.",
            "Choose another place for these. Or give --rerun failed to keep what has succeeded "
            "there, or --rerun all to replace it.",
        )
    with tempfile.TemporaryDirectory(prefix="dask-vm-") as scratch:
        tasks = Path(scratch, "tasks.jsonl")
        alike = _like(first, itertools.chain([first], values))
        generation = earlier["generation"] if earlier else 0
        generation = time.time_ns() // 1000 if options.rerun == "all" else generation
        work = write_tasks(alike, results, generation, tasks)
        if work.repeats:
            notices.warn(
                f"{work.repeats:,} of the inputs repeat an earlier one, and run only once."
            )
        examples = [first] if isinstance(first, str) else first.values()
        if note := program.note_unsent([*program.words[1:], *examples]):
            notices.warn(note)
        progress: protocol.BatchProgress = {
            "format": FORMAT,
            "command": program.words,
            "generation": generation,
            "total": work.total,
            "succeeded": work.skipped,
            "skipped": work.skipped,
            "failed": 0,
            "retried": 0,
            "running": 0,
            "seconds_left": None,
            "is_over": False,
            "stopped": None,
            "failures": [],
            "note": None,
        }
        with local_code.of_script(program.source):
            yield _Batch(account, options, program, parts, url, folder, tasks, progress)


def _options(
    account: Account, words: Sequence[str], given: Mapping[str, Any]
) -> tuple[Account, BatchOptions, inputs.Source]:
    """The call's options win over the manager's, and those over the script's header."""
    known = account.cloud.options_class

    def canonical(options: Mapping[str, Any]) -> dict[str, Any]:
        return {("env_vars" if k == "environ" else k): value for k, value in options.items()}

    # Of a cluster's `timeout`, which a task's has displaced, only the long name is left.
    managers = {("start_timeout" if k == "timeout" else k): v for k, v in account.given.items()}
    stated, written = canonical(managers) | canonical(given), canonical(header.read(words))
    written.pop("cloud", None)  # the manager has one
    taken = {target_of(known, key) for key in stated.keys() - {"timeout"}} - stated.keys()
    taken |= {*SOURCES} if stated.keys() & SOURCES else set()
    written = {
        key: value
        for key, value in written.items()
        if key not in taken
        and (key == "timeout" or key in stated or target_of(known, key) not in {*stated, *taken})
    }
    merged = header.overridden(written, stated)
    source = source_of({key: merged.pop(key) for key in SOURCES if key in merged})
    own = {key: merged.pop(key) for key in BatchOptions.declarations() if key in merged}
    options = BatchOptions.from_arguments(own)
    account = Account(account.cloud.name, merged)
    if options.secrets:
        variables = {**account.options.env_vars, **secret_variables(options.secrets)}
        account = account.with_options({"env_vars": variables})
    if options.max_workers and "n_workers" in merged:
        raise ConfigurationError("n_workers and max_workers both set the most VMs.", "Give one.")
    return account, options, source


def _like(first: inputs.Input, values: Iterator[inputs.Input]) -> Iterator[inputs.Input]:
    def columns(value: inputs.Input) -> object:
        return None if isinstance(value, str) else value.keys()

    for number, value in enumerate(values, 1):
        if columns(value) != columns(first):
            raise ConfigurationError(
                f"Input {number:,} has other columns than the first.", "Give all the same."
            )
        yield value


def _sized(batch: _Batch) -> Account:
    """``n_workers`` is the most, since VMs that have no task left should go."""
    account, asked = batch.account, batch.account.options
    least, most = asked.adapt_range or (0, asked.n_workers or DEFAULT_MAXIMUM)
    if batch.options.max_workers:
        least, most = 0, batch.options.max_workers
    if not most:
        raise ConfigurationError("A batch needs a worker.", "Raise n_workers.")
    spec = account.deadline().call(groups.spec_for, asked.worker_group(), account.provider(), asked)
    group, per_vm = spec.group, batch.options.tasks_per_vm
    if per_vm and "nthreads" in asked.worker_options:
        raise ConfigurationError("tasks_per_vm sets the workers' nthreads.", "Give only one.")
    if per_vm and per_vm % group.processes:
        raise ConfigurationError(
            f"Each VM has {group.processes} workers, which cannot share {per_vm} tasks evenly.",
            f"Make tasks_per_vm a multiple of {group.processes}.",
        )
    threads = per_vm // group.processes if per_vm else 1 if group.gpus else None
    keywords = {**({"nthreads": threads} if threads else {}), **asked.worker_options}
    first = max(least, min(asked.n_workers or 1, most, batch.to_run))
    # Tasks begin on the first VM that joins, and no VM is kept for the sake of the others.
    waits = {} if asked.is_stated("wait_for_workers") else {"wait_for_workers": 1}
    return account.with_options(
        {"n_workers": [least, first, most], "worker_options": keywords, **waits}
    )


def _submit(session: Session, batch: _Batch, mirror: Mirror | None, ends_cluster: bool) -> Job:
    options, digest = batch.options, sha256_of(batch.tasks)
    settings: protocol.BatchSettings = {
        "command": batch.command,
        "inputs": digest,
        "pull": list(options.pull),
        "results": batch.url,
        "retries": options.retries,
        "timeout": options.timeout,
        "processes": session.snapshot().worker_groups[0].spec.group.processes,
        "variables": list(session.options.env_vars),
        "in_image_folder": runs.in_image_folder(batch.account, batch.program, options.pull),
        "patience": session.options.start_timeout,
        "progress": batch.progress,
    }
    session.update_record(lambda record: setattr(record, "results", batch.place))
    if skipped := batch.progress["skipped"]:
        session.listener.say(f"{skipped:,} tasks have succeeded before, and do not run again.")
    return jobs.submit(
        session,
        batch.program,
        mirror=mirror,
        ends_cluster=ends_cluster,
        blobs={digest: batch.tasks},
        driver="batch",
        settings=settings,
    )


def _already_done(batch: _Batch) -> BatchStatus:
    progress: protocol.BatchProgress = {**batch.progress, "is_over": True}
    if batch.folder:
        with contextlib.suppress(VMProviderError):
            summary = json.dumps(progress, indent=1).encode()
            Mirror(batch.folder, notices.warn).write(protocol.BATCH_SUMMARY, [summary])
    return batch_status.view(progress, batch.account.options.name, batch.place)
