"""``logs``."""

from __future__ import annotations

import dataclasses
import io
import json
import sys
import time
from typing import Any, TextIO, cast

import click

from dask_vmprovider.agent.journal import printable
from dask_vmprovider.cli import job_flags, output
from dask_vmprovider.cli.command import Invocation, command, naming_flag
from dask_vmprovider.errors import ClusterEndedError
from dask_vmprovider.manage.views import LogLine

_BATCH_PAUSE = 5


@command()
@click.argument("cluster")
@click.option("-f", "--follow", is_flag=True, help="Go on until the cluster or the script ends.")
@click.option(
    "--source",
    type=click.Choice(["script", "vms", "system", "dask"]),
    help="vms is system and dask. By default the script, if there is one and no filter is given.",
)
@click.option(
    "--node", "nodes", multiple=True, help="Only this VM (worker-0), group or worker's address."
)
@click.option("--since", metavar="TIME", help='An ISO time, or an age such as "10 minutes".')
@click.option("--until", metavar="TIME", help="The same.")
@click.option("--errors-only", is_flag=True, help="Only errors and tracebacks.")
@click.option("--output", "url", metavar="URL", help="The script's, for once the cluster is gone.")
@job_flags.batch_results
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def logs(
    call: Invocation,
    cluster: str,
    follow: bool,
    source: str | None,
    url: str | None,
    results: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Print the VMs' logs, a script's output or a batch's log.

    Of a cluster that has ended, it prints the last lines, which this computer has kept.
    """
    of_vms = as_json or any(filters.values()) or source not in (None, "script")
    if of_vms and (url or results or source == "script"):
        raise click.UsageError("A script's output takes no filter, and no --json.")
    if follow and filters["until"]:
        raise click.UsageError("Give either --follow or --until.")
    if url and results:
        raise click.UsageError("--output is for a script, and --results for a batch. Give one.")
    if results or (not (url or of_vms) and call.manager.has_batch(cluster)):
        with naming_flag("`results`", "--results"):
            return _print_batch_log(call, cluster, results, follow)
    if not (url or source == "script"):
        if of_vms or not _has_script(call, cluster):
            filters["source"] = None if source == "vms" else source
            return _print_lines(call, cluster, follow, as_json, filters)
        output.say("This is its script's output. --source vms gives the VMs' logs.")
    out, err = (cast(TextIO, _Printable(stream)) for stream in (sys.stdout, sys.stderr))
    with naming_flag("`output`", "--output"):
        call.manager.script_output(cluster, follow=follow, output=url, out=out, err=err)
    return None


def _print_batch_log(call: Invocation, cluster: str, results: str | None, follow: bool) -> None:
    shown = 0
    while True:
        is_last = not follow or call.manager.batch_status(cluster, results=results).is_over
        text = call.manager.batch_log(cluster, results=results)
        _Printable(sys.stdout).write(text[shown:])
        shown = max(shown, len(text))
        if is_last:
            return
        time.sleep(_BATCH_PAUSE)


def _has_script(call: Invocation, cluster: str) -> bool:
    try:
        return call.manager.has_script(cluster)
    except ClusterEndedError:  # its output has gone with it, but the VMs' last logs have not
        return False


class _Printable(io.TextIOBase):
    """Passes text on without its terminal escapes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        self._stream.flush()
        return len(text)


def _print_lines(
    call: Invocation, cluster: str, follow: bool, as_json: bool, filters: dict[str, Any]
) -> None:
    with naming_flag("since=", "--since="):
        lines = call.manager.logs(cluster, follow=follow, **filters)
    with lines:
        for line in lines:
            output.show(json.dumps(dataclasses.asdict(line)) if as_json else _format(line))
    output.say_ending(lines.ending)


def _format(line: LogLine) -> str:
    at = time.strftime("%H:%M:%S", time.localtime(line.time))
    return f"{at} {line.vm.split('-', 2)[-1]} | {line.text}"
