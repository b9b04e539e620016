"""The methods of ``Manager`` that run one command over many inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dask_vmprovider.batch.inputs import Source
from dask_vmprovider.manage import batch_status, batches
from dask_vmprovider.manage.manager.base import Base, IsAsync, sync_or_async
from dask_vmprovider.manage.views import BatchStatus
from dask_vmprovider.session.jobs import AnyPath


class BatchMethods(Base[IsAsync]):
    @sync_or_async
    def run_batch(
        self, /, command: Sequence[object], inputs: Source | None = None, **options: Any
    ) -> BatchStatus:
        """Run a command once for each input that has not succeeded yet, and delete the cluster.

        Parameters
        ----------
        command
            A program and its arguments. ``{}`` stands for the input, and ``{name}`` for a column.
        inputs
            Values, or dictionaries with the same keys: a million at most. Text or a path names a
            file of lines, a CSV file, a glob in a bucket, or with "-" standard input. With None,
            the script's header must give them.
        **options
            Cluster options, and the batch's own, which are named after the flags of ``dask-vm
            batch``: ``results``, ``files``, ``pull``, ``retries``, ``timeout`` (of one task),
            ``tasks_per_vm``, ``max_workers``, ``rerun`` and ``secrets``.

        Returns
        -------
        BatchStatus
            How it ended. A task that fails raises nothing: look at ``ok`` and ``failures``.

        Examples
        --------
        >>> manager.run_batch(["python", "fit.py", "{}"], range(1000), results="fits", retries=1)
        """
        return self._call(batches.run, command, _with_inputs(inputs, options))

    @sync_or_async
    def start_batch(
        self, /, command: Sequence[object], inputs: Source | None = None, **options: Any
    ) -> BatchStatus:
        """Start a batch on a new detached cluster, which removes itself when the batch ends.

        Parameters
        ----------
        command
            As for ``run_batch``.
        inputs
            The same.
        **options
            The same. ``results`` must be a URL that the VMs may write to.

        Returns
        -------
        BatchStatus
            How it stands, with the ``name`` to ask for later.
        """
        return self._call(batches.start, command, _with_inputs(inputs, options))

    @sync_or_async
    def has_batch(self, name: str) -> bool:
        """Say whether this computer has a record of a batch by this name. No cloud is asked.

        Parameters
        ----------
        name
            The cluster's name or id.

        Returns
        -------
        bool
            True if the latest cluster of that name runs a batch, or ran one.
        """
        return self._call(lambda account: bool(batch_status.results_of(account, name)))

    @sync_or_async
    def batch_status(self, name: str, *, results: AnyPath | None = None) -> BatchStatus:
        """Find out how a batch stands, or how it ended.

        Parameters
        ----------
        name
            The cluster's name or id.
        results
            Where the batch keeps its results, if this computer has no record of it.

        Returns
        -------
        BatchStatus
            Its counts and its failures.
        """
        return self._call(batch_status.get, name, results)

    @sync_or_async
    def wait_batch(
        self, name: str, *, results: AnyPath | None = None, timeout: float | str | None = None
    ) -> BatchStatus:
        """Wait until a batch is over.

        Parameters
        ----------
        name
            The cluster's name or id.
        results
            Where the batch keeps its results, if this computer has no record of it.
        timeout
            How long to wait at most.

        Returns
        -------
        BatchStatus
            How it ended.

        Raises
        ------
        WaitTimeoutError
            If it still runs after ``timeout``. It is left running.
        """
        return self._call(batch_status.wait, name, results, timeout)

    @sync_or_async
    def batch_log(self, name: str, *, results: AnyPath | None = None) -> str:
        """Read a batch's log: its counts each minute, and its first 1,000 failures and retries.

        Parameters
        ----------
        name
            The cluster's name or id.
        results
            Where the batch keeps its results, if this computer has no record of it.

        Returns
        -------
        str
            The log so far. Each task's own output is in the results.
        """
        return self._call(batch_status.log, name, results)


def _with_inputs(inputs: Source | None, options: dict[str, Any]) -> dict[str, Any]:
    return options if inputs is None else {"inputs": inputs, **options}
