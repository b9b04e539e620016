"""Commands that run a script on a cluster."""

from __future__ import annotations

import shlex
import sys
import time
from typing import TYPE_CHECKING

import click

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import TIMED_OUT, adapt_flag, command, json_flag
from dask_vmprovider.cli.lifecycle import detached_for
from dask_vmprovider.errors import VMProviderError, WaitTimeoutError
from dask_vmprovider.manage import operations
from dask_vmprovider.manage import scripts as job_output
from dask_vmprovider.manage.account import Account
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.session import jobs

if TYPE_CHECKING:
    from dask_vmprovider.cluster.core import VMCluster


@command(creates=True, runs_script=True, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--detach", is_flag=True, help="Return once the script has started.")
@click.option("--file", "files", multiple=True, help="A file or folder to put beside the script.")
@click.option("--output", "url", metavar="URL", help="Also store the output and the status here.")
@click.option(
    "--keep-output",
    metavar="TIME",
    help="With --detach and no --output: how long the scheduler's VM stays. [default: 1 hour]",
)
@adapt_flag
@json_flag
def run(
    account: Account,
    script: str,
    args: tuple[str, ...],
    detach: bool,
    files: tuple[str, ...],
    url: str | None,
    keep_output: str | None,
    adapt: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Run a script on a cluster of its own.

    It runs on the scheduler's VM, where Client() finds the cluster, and its exit status is this
    command's. Options go before SCRIPT: all that follows is the script's.
    """
    if (keep_output or as_json) and not detach:
        raise click.UsageError("--keep-output and --json need --detach.")
    keep = checked("--keep-output", parse.duration, keep_output or jobs.KEEP_OUTPUT)
    url = job_output.storage_url(account, url)
    jobs.gather_files(script, files)  # before anything is billed
    options = detached_for("--detach", account) if detach else {}
    if not (adapt or account.options.n_workers or account.options.worker_on_scheduler):
        output.say("The cluster has no workers. If the script needs some: --n-workers or --adapt.")
    with operations.started(account, options) as cluster:
        if adapt:
            cluster.adapt(minimum=adapt[0], maximum=adapt[1])
        job = cluster.submit_script(
            script, args, files=files, output=url, shutdown=detach, keep_output=keep
        )
        if not detach:
            sys.exit(job.wait())
        summary = operations.leave_running(account, cluster)
    again = ["--cloud", account.cloud.name, summary.name, *(["--output", url] if url else [])]
    output.say("The script has started, and the cluster removes itself when it ends.")
    if not url:
        output.say(
            f"With no --output, the scheduler's VM then stays for {in_words(keep)} so that the "
            f"output can be read, which costs {_price_of_staying(cluster, keep)}."
        )
    output.say(f"Pick it up with: dask-vm wait {shlex.join(again)}")
    return output.as_json(summary) if as_json else output.show(summary.name)


@command(runs_script=True)
@click.argument("cluster")
@click.option("--output", "url", metavar="URL", help="Where to look once the cluster is gone.")
@click.option("--timeout", metavar="TIME", help="Give up after this long, with status 124.")
def wait(account: Account, cluster: str, url: str | None, timeout: str | None) -> None:
    """Follow a script, and exit with its status."""
    seconds = checked("--timeout", parse.duration, timeout) if timeout else None
    began = time.monotonic()
    try:
        sys.exit(job_output.copy(account, cluster, url, follow=True, timeout=seconds))
    except WaitTimeoutError as error:
        if seconds is None or time.monotonic() - began < seconds:
            raise
        output.error(error)
        sys.exit(TIMED_OUT)


def _price_of_staying(cluster: VMCluster, seconds: float) -> str:
    session, hourly = cluster._session, None
    try:
        past = session.history().priced(session.provider, session.options)
        own = [each for each in past.billing if each.group == SCHEDULER]
        hourly = past.cost(time.time(), own).hourly if own else None
    except VMProviderError as error:
        output.say(f"Its price could not be looked up. {error.cause}")
    return "an unknown amount" if hourly is None else f"about {dollars(hourly * seconds / 3600)}"
