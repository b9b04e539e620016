"""JupyterLab on a VM, with what is saved there coming back to this computer."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import secrets
import shlex
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider._support.threads import in_thread
from dask_vmprovider.batch.settings import pull_patterns
from dask_vmprovider.environment import sources
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError, CrashError
from dask_vmprovider.manage import operations, runs
from dask_vmprovider.manage.account import Account
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.options.environment import EXTRA_PIP
from dask_vmprovider.options.one_vm import target_of
from dask_vmprovider.session import jobs, local_code, notices, programs
from dask_vmprovider.session.jobs import AnyPath, Job
from dask_vmprovider.session.mirror import CarefulMirror, writable_folder

_EDITED = (".ipynb", ".py")
_LAST_SAVES_SECONDS = 120


class Notebook:
    """JupyterLab on a VM. It runs until it is closed, its ``with`` block ends or Python exits.

    Attributes
    ----------
    url
        The address to open, on this computer's loopback. It holds the token, and is a secret.
    name
        The cluster's name.
    """

    def __init__(self, url: str, job: Job, held: contextlib.ExitStack) -> None:
        self.url = url
        self.name: str = job._session.record.cluster.name
        self._job = job
        self._held = held
        self._saving = in_thread(self._save_until_it_ends)

    def wait(self) -> None:
        """Block until JupyterLab is shut down from its menu.

        Raises
        ------
        ClusterEndedError
            If the cluster ends first, as it does when it has been idle.
        """
        while not self._saving.done():
            with contextlib.suppress(TimeoutError):  # a wait with no limit is deaf to Ctrl-C
                self._saving.result(1)
        self._saving.result()

    def close(self) -> None:
        """Bring back the last saves, and delete the VMs."""
        with self._held:
            if not self._saving.done():
                with contextlib.suppress(ClusterEndedError):
                    self._job._stop()
                    self._saving.result(_LAST_SAVES_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Notebook {self.name}>"

    def _save_until_it_ends(self) -> None:
        said = ""
        for _, errors in self._job._follow():
            said = (said + errors)[-10_000:]
        if self._job.status:
            raise _crash(said)


def start(
    account: Account,
    files: Iterable[AnyPath],
    pull: str | Iterable[str],
    port: int,
    adapt: tuple[int, int] | None,
    options: Mapping[str, Any],
) -> Notebook:
    port, patterns = (
        checked("port", parse.integer(0, 65535), port),
        checked("pull", pull_patterns, pull),
    )
    _check_port(port)
    account = _with_jupyter(account.with_options(options))
    if not runs.has_workers(account, adapt):
        account = runs.on_one_vm(account)
        if not account.options.is_stated("worker_on_scheduler"):
            account = account.with_options({"worker_on_scheduler": True})
    root = writable_folder(Path.cwd())
    edited = (
        path.relative_to(root)
        for path in sources.walk(root)
        if path.suffix in _EDITED and not sources.SECRET.search(path.name)
    )
    named = [files] if isinstance(files, str | Path) else files
    program = programs.of_command(["jupyter"], itertools.chain(edited, named), account.options)
    with contextlib.ExitStack() as held:
        with local_code.of_script(program.source):
            session = held.enter_context(operations.started(account, adapt))._session
        sent = {name: sha256_of(path) for name, path in program.files.items()}
        token = secrets.token_hex(24)
        job = jobs.submit(
            session,
            program,
            mirror=CarefulMirror(root, notices.warn, sent),
            pull=[*(f"**/*{suffix}" for suffix in _EDITED), *patterns],
            driver="notebook",
            settings={"token": token},
        )
        said = ""
        for _, errors in job._follow(session.options.boot_timeout):
            said += errors
            if job._progress:
                break
        else:
            raise _crash(said)
        with session.hub() as hub:
            url = f"http://127.0.0.1:{hub.tunnel('notebook', port)}/lab?token={token}"
        return Notebook(url, job, held.pop_all())


def _check_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        cause = f"Port {port} cannot be used: {error.strerror}."
        raise ConfigurationError(cause, "Choose another `port`.") from None


def _with_jupyter(account: Account) -> Account:
    options, known = account.options, account.cloud.options_class
    syncs_all = options.syncs_packages and not options.package_sync_only
    is_synced = syncs_all and not options.package_sync_ignore
    if not options.bootstrap or (is_synced and importlib.util.find_spec("jupyterlab")):
        return account
    extras = shlex.join([*options.extra_packages(EXTRA_PIP), "jupyterlab"])
    others = {k: v for k, v in account.given.items() if target_of(known, k) != "env_vars"}
    variables = {**options.env_vars, EXTRA_PIP: extras}
    return Account(account.cloud.name, {**others, "env_vars": variables})


def _crash(stderr: str) -> CrashError:
    return CrashError(
        "JupyterLab has exited.", "Its last lines say why.", log=stderr.splitlines()[-15:]
    )
