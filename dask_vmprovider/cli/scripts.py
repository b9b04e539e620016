"""Commands that run a script or a command on a cluster."""

from __future__ import annotations

import os
import shlex
import sys
import time
from typing import Any

import click

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.cli import batch, job_flags, output
from dask_vmprovider.cli.command import (
    TIMED_OUT,
    Command,
    Invocation,
    adapt_flag,
    command,
    json_flag,
    naming_flag,
)
from dask_vmprovider.environment.scripts import is_command
from dask_vmprovider.errors import WaitTimeoutError
from dask_vmprovider.manage.views import StartedScript
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import checked
from dask_vmprovider.placement.cost import dollars


class _RunCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click drops the ``--`` that tells a command from a misspelt script."""
        line = list(args)
        rest = super().parse_args(ctx, args)
        before = line[: -1 - len(ctx.params.get("args") or ())]
        ctx.params["is_after_dashes"] = before[-1:] == ["--"]
        return rest


@click.command(
    cls=_RunCommand,
    creates=True,
    runs_script=True,
    context_settings={"allow_interspersed_args": False},
)
@click.argument("script", metavar="SCRIPT | -- COMMAND")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--detach", is_flag=True, help="Return once the script has started.")
@job_flags.files
@click.option("--pull", metavar="GLOB", multiple=True, help="Result files to bring back.")
@click.option("--results", metavar="DIR", help="The folder or URL for them. [default: results]")
@click.option("--keep-warm", metavar="TIME", help="Keep the VM for the next run of this --name.")
@click.option("--output", "url", metavar="URL", help="Also store the output and the status here.")
@click.option(
    "--keep-output",
    metavar="TIME",
    help="With --detach and no --output: how long the scheduler's VM stays. [default: 1 hour]",
)
@job_flags.secrets
@job_flags.machine
@adapt_flag
@json_flag
def run(
    call: Invocation,
    script: str,
    args: tuple[str, ...],
    is_after_dashes: bool,
    detach: bool,
    url: str | None,
    keep_output: str | None,
    keep_warm: str | None,
    secrets: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a script or any command on a VM.

    With no workers asked for, there is one VM. With workers, Client() finds them. The exit status
    is the command's. Options go first: all that follows SCRIPT or COMMAND is its own.
    """
    if (keep_output or as_json) and not detach:
        raise click.UsageError("--keep-output and --json need --detach.")
    if keep_warm and detach:
        raise click.UsageError("With --detach the cluster removes itself. Drop --keep-warm.")
    settings |= job_flags.take_machine(settings, "scheduler", call)
    settings |= job_flags.with_secrets(secrets, call) | {"output": url}
    for name, value in (("keep_output", keep_output), ("keep_warm", keep_warm)):
        if value:
            settings[name] = checked(f"--{name.replace('_', '-')}", parse.duration, value)
    if detach:
        call.require_detached("--detach")
    manager, options, words = call.manager, call.options, [script, *args]
    as_command = is_command(script, is_after_dashes)
    has_workers = settings["adapt"] or options.n_workers or options.adapt_range
    if not (has_workers or options.worker_on_scheduler or as_command) and os.path.isfile(script):
        output.say("The cluster has no workers. If the script needs some: --n-workers or --adapt.")
    with (
        naming_flag("`output`", "--output"),
        naming_flag("`results`", "--results"),
        naming_flag("`keep_warm`", "--keep-warm"),
    ):
        if not detach and as_command:
            sys.exit(manager.run_command(words, **settings))
        if not detach:
            sys.exit(manager.run_script(script, args, **settings))
        if as_command:
            started = manager.start_command(words, **settings)
        else:
            started = manager.start_script(script, args, **settings)
    _say_what_follows(call, started)
    return output.as_json(started.cluster) if as_json else output.show(started.cluster.name)


@command(runs_script=True)
@click.argument("cluster")
@click.option("--output", "url", metavar="URL", help="Where to look once the cluster is gone.")
@job_flags.batch_results
@click.option("--timeout", metavar="TIME", help="Give up after this long, with status 124.")
def wait(
    call: Invocation, cluster: str, url: str | None, results: str | None, timeout: str | None
) -> None:
    """Follow a script or a batch, and exit with its status."""
    if url and results:
        raise click.UsageError("--output is for a script, and --results for a batch. Give one.")
    seconds = checked("--timeout", parse.duration, timeout) if timeout else None
    began = time.monotonic()
    try:
        with naming_flag("`output`", "--output"), naming_flag("`results`", "--results"):
            if results or (not url and call.manager.has_batch(cluster)):
                batch.finish(call.manager.wait_batch(cluster, results=results, timeout=seconds))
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
