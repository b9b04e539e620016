"""A cluster that is kept between runs, and brought up to date for each."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dask_vmprovider import store
from dask_vmprovider.errors import (
    ClusterEndedError,
    ClusterExistsError,
    ClusterNotFoundError,
    ConfigurationError,
)
from dask_vmprovider.manage import operations
from dask_vmprovider.manage.account import Account
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.session import changes
from dask_vmprovider.session.core import Session


def is_kept(account: Account) -> bool:
    """Whether this computer has kept a cluster of that name. It may have ended since."""
    name = account.options.name
    record = store.latest(account.cloud.section, name, live_first=True) if name else None
    return bool(record and record.warm and not record.ended)


@contextlib.contextmanager
def cluster(
    account: Account, adapt: tuple[int, int] | None, seconds: float | None
) -> Iterator[Session]:
    """The one that was kept, or else a new one. With no ``seconds``, a new one is not kept."""
    name = account.options.name
    if not name:
        raise ConfigurationError("`keep_warm` needs a name to find the VM by.", "Give --name.")
    if seconds and "idle_timeout" in account.given:
        raise ConfigurationError("`keep_warm` sets the idle timeout.", "Drop idle_timeout.")
    with contextlib.ExitStack() as held:
        session = None
        if is_kept(account):
            with contextlib.suppress(ClusterNotFoundError, ClusterEndedError):
                session = held.enter_context(account.control(name))
        if session:
            _bring_up_to_date(session, account.options, adapt, seconds)
        elif seconds:
            session = held.enter_context(_new(account, adapt, seconds))
        else:
            session = held.enter_context(operations.started(account, adapt))._session
        yield session


@contextlib.contextmanager
def _new(account: Account, adapt: tuple[int, int] | None, seconds: float) -> Iterator[Session]:
    asked, account = account.options, account.with_options({"idle_timeout": seconds})
    if adapt or asked.adapt_range:
        account = operations.detached_for("Adapting between runs", account)
    with operations.started(account, adapt) as started:
        session = started._session
        _note(session, _digests(session, asked, adapt), seconds)
        try:
            yield session
        finally:
            if not session.control.ended:
                started.detach()


def _bring_up_to_date(
    session: Session, asked: Options, adapt: tuple[int, int] | None, seconds: float | None
) -> None:
    known, name = session.record.warm, session.record.cluster.name
    digests = _digests(session, asked, adapt)
    before = known.get("options", {})
    if differing := sorted(n for n in {*digests, *before} if digests.get(n) != before.get(n)):
        raise ClusterExistsError(
            f"{name!r} is being kept warm, and was started with another {', '.join(differing)}.",
            "Give the same options, choose another name, or delete it with `dask-vm down`.",
        )
    seconds = seconds or known["seconds"]
    # The record has no secret option, but these are the ones that it was started with.
    declared = asked.declarations()
    secrets = {n: getattr(asked, n) for n in declared if declared[n].secret}
    session.options = dataclasses.replace(session.options, **secrets, idle_timeout=seconds)
    session.lift_client_timeout()  # which sends the idle timeout, and starts it anew
    if _stamp(session, known["folders"], known["files"]) != known["stamp"]:
        changes.sync(session)
        _note(session, digests, seconds)
    elif seconds != known["seconds"]:
        session.update_record(lambda record: setattr(record, "warm", known | {"seconds": seconds}))


def _digests(session: Session, options: Options, adapt: tuple[int, int] | None) -> dict[str, str]:
    """Of the options that differ from their defaults. Some are secret, so no value is kept."""
    passed_over = {"name", "hub_port", "scheduler_port"} if options.runs_here else {"name"}
    passed_over |= {*options.having("of_this_computer"), *options.having("credentials")}
    values: dict[str, Any] = {
        name: getattr(options, name)
        for name, declared in options.declarations().items()
        if name not in passed_over and getattr(options, name) != declared.parsed_default()
    }
    values |= {"adapt": adapt or options.adapt_range}
    return {name: _digest([session.record.cluster.id, value]) for name, value in values.items()}


def _note(session: Session, digests: dict[str, str], seconds: float) -> None:
    sent = session.code.sent
    assert sent
    paths = [*sent.sources.values(), *sent.working_files.values()]
    folders = sorted({str(path.parent) for path in paths})
    files = sorted({str(path) for path in paths if path.suffix != ".py"})
    # A file that was edited during the start may or may not have been sent.
    stamp = "" if session.code.changes() else _stamp(session, folders, files)
    warm = {"options": digests, "folders": folders, "files": files, "stamp": stamp}
    session.update_record(lambda record: setattr(record, "warm", warm | {"seconds": seconds}))


def _stamp(session: Session, folders: Iterable[str], files: Iterable[str]) -> str:
    """Changes with the installed packages and the user's code, and costs no resolving."""
    options, source = session.options, session.code.script
    paths = [*map(Path, files), Path(sys.prefix, "conda-meta", "history")]
    for listed in (options.pip, options.conda):
        paths += map(Path, [listed] if isinstance(listed, str) else map(_last_word, listed))
    if options.bootstrap and not options.docker_image:
        for entry in sys.path:
            paths += Path(entry).glob("*.*-info")
        for folder in {*map(Path, folders), source.parent if source else Path.cwd()}:
            paths += (
                p for p in (*folder.glob("*.py"), *folder.glob("*/__init__.py")) if p != source
            )
    stamps = []
    for path in sorted(set(paths)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps.append([str(path.absolute()), status.st_mtime_ns, status.st_size])
    return _digest([stamps, sys.prefix])


def _last_word(requirement: str) -> str:
    """A file, in a line such as "-r base.txt"."""
    return requirement.rpartition(" ")[2]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()
