"""A script or a command on a cluster of its own."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.agent.runner.results import NOT_BROUGHT_BACK
from dask_vmprovider.batch.settings import pull_patterns
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.manage import operations, warm
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import StartedScript
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.options import one_vm, parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.session import jobs, local_code, notices, programs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.jobs import AnyPath
from dask_vmprovider.session.mirror import Mirror, writable_folder
from dask_vmprovider.session.programs import Program


@dataclass(frozen=True)
class Request:
    """The arguments of ``run_script`` or ``run_command``, as they were given."""

    script: AnyPath | None
    words: Sequence[object]
    files: Iterable[AnyPath]
    pull: str | Iterable[str]
    results: AnyPath | None
    output: str | None
    adapt: tuple[int, int] | None
    options: Mapping[str, Any]


def run(account: Account, request: Request, keep_warm: float | str | None) -> int:
    seconds = None if keep_warm is None else checked("keep_warm", parse.duration, keep_warm)
    account, program = _checked(account, request)
    pull, url, folder = _destination(account, request, is_detached=False)
    output = storage_url(account, request.output, "`output`")
    may_stay = seconds or warm.is_kept(account)
    with local_code.of_script(program.source), contextlib.ExitStack() as held:
        if may_stay:
            session = held.enter_context(warm.cluster(account, request.adapt, seconds))
        else:
            session = held.enter_context(operations.started(account, request.adapt))._session
        mirror = Mirror(folder, notices.warn) if folder else None
        stays = bool(session.record.warm)
        job = jobs.submit(
            session,
            program,
            output=output,
            mirror=mirror,
            to_workers=has_workers(account, request.adapt) or account.options.worker_on_scheduler,
            pull=pull,
            results=url,
            keeps_folder=stays,
            in_image_folder=in_image_folder(account, program, pull),
        )
        try:
            status = job.wait()
        except BaseException:
            if stays:
                with contextlib.suppress(VMProviderError):
                    job._stop()
            raise
        finally:
            if stays and not session.control.ended:
                time_left = in_words(session.record.warm["seconds"])
                session.listener.say(f"The VM stays for {time_left}, for the next run.")
        if mirror and mirror.saved:
            plural = "s" * (mirror.saved > 1)
            session.listener.say(f"Saved {mirror.saved:,} file{plural} in {mirror.root}.")
        status = status or (NOT_BROUGHT_BACK if mirror and mirror.unsaved else 0)
        session.reason_to_close = f"its script exited with status {status}"
        return status


def start(account: Account, request: Request, keep_output: float | str) -> StartedScript:
    keep = checked("keep_output", parse.duration, keep_output)
    account, program = _checked(account, request)
    pull, results, _ = _destination(account, request, is_detached=True)
    account = operations.detached_for("start_script", account)
    url = storage_url(account, request.output, "`output`")
    with (
        local_code.of_script(program.source),
        operations.started(account, request.adapt) as cluster,
    ):
        jobs.submit(
            cluster._session,
            program,
            output=url,
            ends_cluster=True,
            keep_output=keep,
            pull=pull,
            results=results,
            in_image_folder=in_image_folder(account, program, pull),
        )
        summary = operations.leave_running(account, cluster)
    try:
        hourly = None if url else account.deadline().call(_scheduler_price, cluster._session)
    except VMProviderError as error:  # the script runs, so this must not look like a failure
        return StartedScript(summary, url, keep, None, error.cause)
    return StartedScript(summary, url, keep, None if hourly is None else hourly * keep / 3600)


def has_workers(account: Account, adapt: tuple[int, int] | None) -> bool:
    """Whether any worker VM is asked for."""
    return bool(adapt or account.options.n_workers or account.options.adapt_range)


def on_one_vm(account: Account, is_strict: bool = True) -> Account:
    """The machine that is asked for the workers goes to the only VM there is.

    Scripts have always been allowed options for workers that they lack, and so are not strict.
    """
    known = account.cloud.options_class
    stated = known.parsed(account.given)
    is_spot = stated.get("spot_policy", "on-demand") != "on-demand"
    if is_spot or account.options.needs_worker_vm:
        kind = "a spot VM" if is_spot else "reserved or queued"
        cause = f"With no workers there is only the scheduler's VM, which is never {kind}."
        remedy = "Drop the option, or use `dask-vm batch`, whose tasks run on the workers."
        if is_strict:
            raise ConfigurationError(cause, remedy)
        notices.warn(f"{cause} {remedy}")
    moved = one_vm.scheduler_like_workers(known, stated)
    if moved and not is_strict and one_vm.sizes_scheduler(known, stated):
        notices.warn("With no workers, only the options for the scheduler's machine have effect.")
        return account
    for name in moved.keys() & stated.keys():
        raise ConfigurationError(
            f"With no workers, {name} and its form for the workers both choose the one VM.",
            "Give only one.",
        )
    gone = {name.replace("scheduler_", "worker_", 1) for name in moved}
    gone |= {"gpu_type"} if "scheduler_gpu_type" in moved else set()
    kept = {k: v for k, v in account.given.items() if one_vm.target_of(known, k) not in gone}
    return Account(account.cloud.name, kept | moved)


def in_image_folder(account: Account, program: Program, pull: Sequence[str]) -> bool:
    """A command with no files of its own runs where its container's image would run it."""
    options = account.options
    return bool(options.docker_image) and not (
        program.script or program.files or options.files or pull
    )


def is_url(place: AnyPath) -> bool:
    return "://" in os.fspath(place)


def storage_url(account: Account, url: AnyPath | None, name: str) -> str | None:
    """For a place that the VMs write to."""
    if url is None:
        return None
    url = os.fspath(url)
    if is_url(url) and not url.startswith(("file:", "local:", "memory:")):
        return url.rstrip("/")
    if not account.options.runs_here:
        raise ConfigurationError(
            f"{name} is written by the cluster, and a path there goes with the VM.",
            "Give a URL, such as s3://bucket/run or gs://bucket/run.",
        )
    return url.rstrip("/") if is_url(url) else str(Path(url).resolve())


def results_place(
    account: Account, place: AnyPath, is_detached: bool
) -> tuple[str, None] | tuple[None, Path]:
    """The URL that the VMs write to, or else the folder that this process fills."""
    if not (is_detached or is_url(place)):
        return None, writable_folder(place)
    url = storage_url(account, place, "With --detach, `results`" if is_detached else "`results`")
    assert url
    options = account.options
    may_have_keys = options.forward_credentials or options.env_vars
    needs_identity = url.startswith(("s3:", "gs:", "gcs:")) and not may_have_keys
    if needs_identity and (hint := account.deadline().call(account.provider().site).identity_hint):
        raise ConfigurationError(
            f"The VMs would have no credentials with which to write to {url}.",
            f"Pass forward_credentials=True or {hint.rstrip('.')}.",
        )
    return url, None


def _checked(account: Account, request: Request) -> tuple[Account, Program]:
    """Checked now, before anything is billed."""
    account = account.with_options(request.options)
    if not has_workers(account, request.adapt):
        account = on_one_vm(account, is_strict=request.script is None)
    if request.script is not None:
        words = parse.many(lambda each: each, commas=False)(request.words)
        return account, programs.of_script(request.script, words, request.files, account.options)
    program = programs.of_command(request.words, request.files, account.options)
    if note := program.note_unsent(program.words[1:]):
        notices.warn(note)
    return account, program


def _destination(
    account: Account, request: Request, is_detached: bool
) -> tuple[tuple[str, ...], str | None, Path | None]:
    if pull := checked("pull", pull_patterns, request.pull):
        url, folder = results_place(account, request.results or "results", is_detached)
        return pull, url, folder
    if request.results is not None:
        raise ConfigurationError("`results` takes the files that --pull names.", "Name some.")
    return (), None, None


def _scheduler_price(session: Session) -> float | None:
    past = session.history().priced(session.provider, session.options)
    own = [each for each in past.billing if each.group == SCHEDULER]
    return past.cost(time.time(), own).hourly if own else None
