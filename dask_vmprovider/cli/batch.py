"""``batch``, and how other commands show one."""

from __future__ import annotations

import shlex
import sys
from typing import Any

import click

from dask_vmprovider.batch import header
from dask_vmprovider.cli import job_flags, output
from dask_vmprovider.cli.command import Command, Invocation, json_flag, naming_flag
from dask_vmprovider.manage.views import BatchStatus
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui.progress.board import clock

_SHOWN_FAILURES = 20


class _BatchCommand(Command):
    def _invocation(self, ctx: click.Context) -> Invocation:
        """The header may name the cloud, and so must be read before there is a manager."""
        if ctx.params["words"] and not ctx.params["cloud"]:
            written = header.read(ctx.params["words"]).get("cloud")
            ctx.params["cloud"] = None if written is None else str(written)
        return super()._invocation(ctx)


@click.command(
    cls=_BatchCommand,
    creates=True,
    runs_script=True,
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--inputs",
    metavar="FILE",
    help="A file with an input on each line, a CSV file, a glob in a bucket, or - for stdin.",
)
@click.option("--values", metavar="A,B,C", help="The inputs themselves.")
@click.option("--range", metavar="1-100", help="Numbers as inputs, with both ends included.")
@click.option("--results", metavar="DIR", help="A folder or a bucket's URL. [default: results]")
@job_flags.files
@click.option("--pull", metavar="GLOB", multiple=True, help="Result files of each task.")
@click.option("--retries", metavar="N", help="Try a failed task this many times more.")
@click.option("--timeout", metavar="TIME", help="End a task that runs longer.")
@click.option("--tasks-per-vm", metavar="N", help="By default one for each core, or each GPU.")
@click.option("--max-workers", metavar="N", help="The most VMs for tasks. [default: 20]")
@click.option(
    "--rerun",
    type=click.Choice(["failed", "all"]),
    help="all repeats the successes too. failed keeps them even if the command has changed.",
)
@job_flags.secrets
@job_flags.machine
@click.option("--detach", is_flag=True, help="Return once the batch has started.")
@json_flag
def batch(
    call: Invocation, words: tuple[str, ...], detach: bool, as_json: bool, **flags: Any
) -> None:
    """Run a command once for each input.

    {} in COMMAND stands for the input, and {name} for a column of a CSV file. Each task's output,
    status and pulled files land in --results. The same command again runs only what has not
    succeeded. The exit status is 0 only if all have.
    """
    given = job_flags.take_machine(flags, "worker", call)
    given |= {name: value for name, value in flags.items() if value not in (None, ())}
    if detach:
        call.require_detached("--detach")
    with naming_flag("`results`", "--results"):
        status = (call.manager.start_batch if detach else call.manager.run_batch)(words, **given)
    if status.is_over:
        return finish(status, as_json)
    again = ["--cloud", call.cloud.name, str(status.name), "--results", status.results]
    output.say("The batch has started, and its VMs are removed when it ends.")
    output.say(f"Pick it up on any computer with: dask-vm wait {shlex.join(again)}")
    return output.as_json(status) if as_json else output.show(status.name)


def finish(status: BatchStatus, as_json: bool = False) -> None:
    if as_json:
        output.as_json(status)
    else:
        show(status)
    if not status.ok:
        output.say("The same `dask-vm batch` command runs only what has not succeeded.")
    sys.exit(0 if status.ok else 1)


def show(status: BatchStatus) -> None:
    if status.failures:
        rows = []
        for each in status.failures[:_SHOWN_FAILURES]:
            row = each.input if isinstance(each.input, dict) else {}
            named = " ".join(f"{key}={value}" for key, value in row.items()) or str(each.input)
            first, *rest = each.last_lines[-3:] or [""]
            rows += [(named[:100], each.error, first[:200]), *(('"', '"', r[:200]) for r in rest)]
        output.table(("FAILED INPUT", "WHY", "END OF ITS OUTPUT"), rows)
        if (more := status.failed - _SHOWN_FAILURES) > 0:
            output.show(f"and {more:,} more, each with a status.json in the results")
        output.show()
    counts = [f"{status.succeeded:,} of {status.total:,} tasks succeeded"]
    counts[0] += f" ({status.skipped:,} in earlier runs)" * bool(status.skipped)
    counts += [f"{status.failed:,} failed"] * bool(status.failed)
    left = status.total - status.succeeded - status.failed
    if status.is_over:
        counts += [f"{left:,} did not run"] * bool(left)
    else:
        counts.append(f"{status.running:,} are running")
        counts += [f"about {clock(status.seconds_left or 0)} is left"] * bool(status.seconds_left)
    cost = "" if status.cost is None else f" It has cost {dollars(status.cost)}."
    output.show(f"{', '.join(counts)}.{cost}")
    for line in (status.waiting, status.stopped and f"It stopped early: {status.stopped}."):
        if line:
            output.show(line)
    output.show(f"The results are in {status.results}")
