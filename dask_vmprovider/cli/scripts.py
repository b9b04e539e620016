"""Commands that run a script on a cluster."""

from __future__ import annotations

import os
import shlex
import sys
import time
from typing import Any

import click

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import (
    TIMED_OUT,
    Invocation,
    adapt_flag,
    command,
    json_flag,
    naming_flag,
)
from dask_vmprovider.errors import WaitTimeoutError
from dask_vmprovider.manage.views import StartedScript
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.placement.cost import dollars


@command(creates=True, runs_script=True, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--detach", is_flag=True, help="Return once the script has started.")
@click.option(
    "--file", "files", multiple=True, help="A file, folder or glob for the script and its tasks."
)
@click.option("--output", "url", metavar="URL", help="Also store the output and the status here.")
@click.option(
    "--keep-output",
    metavar="TIME",
    help="With --detach and no --output: how long the scheduler's VM stays. [default: 1 hour]",
)
@adapt_flag
@json_flag
def run(
    call: Invocation,
    script: str,
    args: tuple[str, ...],
    detach: bool,
    files: tuple[str, ...],
    url: str | None,
    keep_output: str | None,
    adapt: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Run a Python script on a cluster of its own.

    It runs on the scheduler's VM, where Client() finds the cluster, and its exit status is this
    command's. Options go before SCRIPT: all that follows is the script's.
    """
    if (keep_output or as_json) and not detach:
        raise click.UsageError("--keep-output and --json need --detach.")
    keep = checked("--keep-output", parse.duration, keep_output) if keep_output else None
    if detach:
        call.require_detached("--detach")
    has_workers = adapt or call.options.n_workers or call.options.worker_on_scheduler
    if not has_workers and os.path.isfile(script):  # otherwise there will be no cluster
        output.say("The cluster has no workers. If the script needs some: --n-workers or --adapt.")
    settings: dict[str, Any] = {"files": files, "output": url, "adapt": adapt}
    settings |= {"keep_output": keep} if keep else {}
    with naming_flag("`output`", "--output"):
        if not detach:
            sys.exit(call.manager.run_script(script, args, **settings))
        started = call.manager.start_script(script, args, **settings)
    _say_what_follows(call, started)
    return output.as_json(started.cluster) if as_json else output.show(started.cluster.name)


@command(runs_script=True)
@click.argument("cluster")
@click.option("--output", "url", metavar="URL", help="Where to look once the cluster is gone.")
@click.option("--timeout", metavar="TIME", help="Give up after this long, with status 124.")
def wait(call: Invocation, cluster: str, url: str | None, timeout: str | None) -> None:
    """Follow a script, and exit with its status."""
    seconds = checked("--timeout", parse.duration, timeout) if timeout else None
    began = time.monotonic()
    try:
        with naming_flag("`output`", "--output"):
            sys.exit(call.manager.script_output(cluster, follow=True, timeout=seconds, output=url))
    except WaitTimeoutError as error:
        if seconds is None or time.monotonic() - began < seconds:
            raise
        output.error(error)
        sys.exit(TIMED_OUT)


def _say_what_follows(call: Invocation, started: StartedScript) -> None:
    output.say("The script has started, and the cluster removes itself when it ends.")
    if started.note:
        output.say(f"Its price could not be looked up. {started.note}")
    again = ["--cloud", call.cloud.name, started.cluster.name]
    if started.output:
        again += ["--output", started.output]
    else:
        cost = started.keep_output_cost
        price = "an unknown amount" if cost is None else f"about {dollars(cost)}"
        output.say(
            f"With no --output, the scheduler's VM then stays for {in_words(started.keep_output)} "
            f"so that the output can be read, which costs {price}."
        )
    output.say(f"Pick it up with: dask-vm wait {shlex.join(again)}")
