"""The methods of ``Manager`` that run a script, a command or a notebook."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import (
    Any,
    TextIO,
)

from dask_vmprovider.manage import notebooks, runs, scripts
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import (
    StartedScript,
)
from dask_vmprovider.options.values import KEEP_OUTPUT
from dask_vmprovider.session.jobs import AnyPath


class ScriptMethods(Base[IsAsync]):
    @sync_or_async
    def run_script(
        self,
        /,
        script: AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[AnyPath] = (),
        pull: str | Iterable[str] = (),
        results: AnyPath | None = None,
        output: str | None = None,
        keep_warm: float | str | None = None,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> int:
        """Run a script on a new cluster, print its output, and delete the cluster.

        Parameters
        ----------
        script
            The path of a Python script. It runs on the scheduler's VM, where ``Client()`` finds
            the cluster.
        args
            Its command-line arguments.
        files
            Files, folders and globs to put beside it, and into every worker's working folder. The
            modules that it imports go without being named.
        pull
            Globs of result files, relative to its working folder.
        results
            The folder or URL that they go to. By default "results".
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        keep_warm
            Leave the cluster running for this long, for the next run with the same ``name``.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
        **options
            Cluster options, which override the manager's. With no workers, those that choose the
            workers' machine choose the one VM.

        Returns
        -------
        int
            The script's exit status.
        """
        request = runs.Request(script, args, files, pull, results, output, adapt, options)
        return self._call(runs.run, request, keep_warm)

    @sync_or_async
    def start_script(
        self,
        /,
        script: AnyPath,
        args: Sequence[object] = (),
        *,
        files: Iterable[AnyPath] = (),
        pull: str | Iterable[str] = (),
        results: AnyPath | None = None,
        output: str | None = None,
        keep_output: float | str = KEEP_OUTPUT,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> StartedScript:
        """Start a script on a new detached cluster, which removes itself when the script ends.

        Parameters
        ----------
        script
            The path of a Python script. It runs on the scheduler's VM, where ``Client()`` finds
            the cluster.
        args
            Its command-line arguments.
        files
            Files, folders and globs to put beside it, and into every worker's working folder. The
            modules that it imports go without being named.
        pull
            Globs of result files, relative to its working folder.
        results
            The URL that they go to.
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        keep_output
            With no ``output``, how long the scheduler's VM then stays for ``script_output``.
        adapt
            The fewest and the most worker VMs, between which the cluster follows the demand.
        **options
            Cluster options, which override the manager's. With no workers, those that choose the
            workers' machine choose the one VM.

        Returns
        -------
        StartedScript
            The cluster, and what it costs to keep the output on it.
        """
        request = runs.Request(script, args, files, pull, results, output, adapt, options)
        return self._call(runs.start, request, keep_output)

    @sync_or_async
    def run_command(
        self,
        /,
        command: Sequence[object],
        *,
        files: Iterable[AnyPath] = (),
        pull: str | Iterable[str] = (),
        results: AnyPath | None = None,
        output: str | None = None,
        keep_warm: float | str | None = None,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> int:
        """Run any command on a VM, print its output, and delete the cluster.

        Parameters
        ----------
        command
            A program and its arguments, which no shell reads. A local script that it runs is sent.
        files
            Files, folders and globs to put into its working folder.
        pull
            Globs of result files, relative to that folder.
        results
            The folder or URL that they go to. By default "results".
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        keep_warm
            As for ``run_script``.
        adapt
            The fewest and the most worker VMs, for a command that uses Dask.
        **options
            Cluster options, as for ``run_script``.

        Returns
        -------
        int
            The command's exit status.
        """
        request = runs.Request(None, command, files, pull, results, output, adapt, options)
        return self._call(runs.run, request, keep_warm)

    @sync_or_async
    def start_command(
        self,
        /,
        command: Sequence[object],
        *,
        files: Iterable[AnyPath] = (),
        pull: str | Iterable[str] = (),
        results: AnyPath | None = None,
        output: str | None = None,
        keep_output: float | str = KEEP_OUTPUT,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> StartedScript:
        """Start any command on a new detached cluster, which removes itself when it ends.

        Parameters
        ----------
        command
            A program and its arguments, which no shell reads. A local script that it runs is sent.
        files
            Files, folders and globs to put into its working folder.
        pull
            Globs of result files, relative to that folder.
        results
            The URL that they go to.
        output
            An fsspec URL, under which ``stdout``, ``stderr`` and ``status`` are stored too.
        keep_output
            As for ``start_script``.
        adapt
            The fewest and the most worker VMs, for a command that uses Dask.
        **options
            Cluster options, as for ``start_script``.

        Returns
        -------
        StartedScript
            The cluster, and what it costs to keep the output on it.
        """
        request = runs.Request(None, command, files, pull, results, output, adapt, options)
        return self._call(runs.start, request, keep_output)

    @sync_or_async
    def notebook(
        self,
        /,
        *,
        files: Iterable[AnyPath] = (),
        pull: str | Iterable[str] = (),
        port: int = 0,
        adapt: tuple[int, int] | None = None,
        **options: Any,
    ) -> notebooks.Notebook:
        """Start JupyterLab on a VM, with the notebooks and Python files under the working folder.

        Parameters
        ----------
        files
            More files, folders and globs to send.
        pull
            Globs of more files to bring back as they change. Notebooks and Python files always are.
        port
            The port on this computer's loopback. By default a free one.
        adapt
            The fewest and the most worker VMs. By default the one VM has the only worker.
        **options
            Cluster options, as for ``run_script``.

        Returns
        -------
        Notebook
            Its address, and a way to end it.
        """
        return self._call(notebooks.start, files, pull, port, adapt, options)

    @sync_or_async
    def has_script(self, name: str) -> bool:
        """Ask a running cluster whether it has been given a script.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        bool
            True if a script runs on it, or has run.
        """
        return self._call(scripts.exists, name)

    @sync_or_async
    def script_output(
        self,
        name: str,
        *,
        follow: bool = False,
        timeout: float | str | None = None,
        output: str | None = None,
        out: TextIO | None = None,
        err: TextIO | None = None,
    ) -> int | None:
        """Print the output of a cluster's latest script, from its beginning.

        Parameters
        ----------
        name
            The cluster's name or id.
        follow
            Go on until the script ends.
        timeout
            How long to follow at most.
        output
            The URL that the script was started with. It is read if the cluster has gone, or if this
            computer lacks its keys.
        out
            Where its standard output goes. By default ``sys.stdout``.
        err
            Where its standard error goes. By default ``sys.stderr``.

        Returns
        -------
        int or None
            Its exit status, or None if it still runs.

        Raises
        ------
        WaitTimeoutError
            If it still runs after ``timeout``. It is left running.
        """
        return self._call(scripts.copy_output, name, follow, timeout, output, out, err)
