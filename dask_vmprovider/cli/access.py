"""Commands that reach into a cluster."""

from __future__ import annotations

import json
import shlex
import shutil
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from typing import Any

import click

from dask_vmprovider.abilities import Helpdesk
from dask_vmprovider.agent.journal import printable
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import command
from dask_vmprovider.errors import ClusterEndedError, ConfigurationError, UnreachableError
from dask_vmprovider.manage import describe
from dask_vmprovider.manage import scripts as job_output
from dask_vmprovider.manage.account import Account
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.session import attach, recorded_options
from dask_vmprovider.session import logs as vm_logs
from dask_vmprovider.session.core import Session
from dask_vmprovider.session.jobs import Job

_LATEST = 120
"""Seconds by which a VM's lines may reach the hub after another's, clock skew included."""


@command()
@click.argument("cluster")
@click.option("-f", "--follow", is_flag=True, help="Go on until the cluster or the script ends.")
@click.option(
    "--source",
    type=click.Choice(["script", "vms", "system", "dask"]),
    help="vms is system and dask. By default the script, if there is one and no filter is given.",
)
@click.option("--node", "nodes", multiple=True, help="Only this VM or group, such as worker-0.")
@click.option("--since", metavar="TIME", help='An ISO time, or an age such as "10 minutes".')
@click.option("--until", metavar="TIME", help="The same.")
@click.option("--errors-only", is_flag=True, help="Only errors and tracebacks.")
@click.option("--output", "url", metavar="URL", help="The script's, for once the cluster is gone.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def logs(
    account: Account,
    cluster: str,
    follow: bool,
    source: str | None,
    url: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Print the VMs' logs, or a script's output."""
    of_vms = as_json or any(filters.values()) or source not in (None, "script")
    if of_vms and (url or source == "script"):
        raise click.UsageError("A script's output takes no filter, and no --json.")
    if follow and filters["until"]:
        raise click.UsageError("Give either --follow or --until.")
    if not (url or source == "script"):
        with account.watch(cluster) as session:
            if of_vms or not _has_script(session):
                kind = None if source == "vms" else source
                for line in _lines(session, follow, kind, **filters):
                    output.show(json.dumps(line._asdict()) if as_json else _format(line))
                return
        output.say("This is its script's output. --source vms gives the VMs' logs.")
    job_output.copy(account, cluster, url, follow=follow, clean=printable)


@command()
@click.argument("cluster")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--open/--no-open", "browse", default=True, help="Whether to open a browser.")
def dashboard(account: Account, cluster: str, port: int, browse: bool) -> None:
    """Tunnel the dashboard to this computer."""
    with account.watch(cluster) as session:
        with session.hub() as hub:
            try:
                address = f"http://127.0.0.1:{hub.tunnel('dashboard', port)}"
            except OSError as error:
                raise ConfigurationError(
                    f"Port {port} cannot be used: {error.strerror}.", "Choose another --port."
                ) from error
        output.show(f"{address}/status")
        output.say(f"Prometheus can read {address}/metrics. Ctrl-C closes the tunnel.")
        if browse:
            webbrowser.open(f"{address}/status")
        try:
            while True:
                session.sleep(1)
        except ClusterEndedError:
            output.say("The cluster has ended.")


@command()
@click.argument("cluster")
@click.argument("node", default=SCHEDULER)
@click.option("--print", "only_print", is_flag=True, help="Print the command, and do not run it.")
def ssh(account: Account, cluster: str, node: str, only_print: bool) -> None:
    """Open a shell on a VM, by default the scheduler's."""
    provider, vms = account.find(cluster)
    if not isinstance(provider, Helpdesk):
        raise ConfigurationError(
            "The VMs of a local cluster are processes on this computer, which take no login.",
            "`dask-vm logs` shows what they do.",
        )
    by_name = {vm.name: vm for vm in vms}
    words = provider.ssh_command(by_name[describe.pick(list(by_name), node)])
    if only_print:
        return output.show(shlex.join(words))
    program = shutil.which(words[0])
    if program is None:
        raise ConfigurationError(
            f"{words[0]} is not on this computer's PATH.", f"Install it, for: {shlex.join(words)}"
        )
    sys.exit(subprocess.call([program, *words[1:]]))


@command()
@click.argument("cluster")
@click.option(
    "--adopt",
    type=click.File(),
    metavar="FILE",
    help="The other end: save the secret in FILE (or - for standard input) on this computer.",
)
def export(account: Account, cluster: str, adopt: Any) -> None:
    """Print the secret that lets another computer attach."""
    if adopt:
        recorded_options.adopt(adopt.read())
    cloud = account.cloud
    found = attach.by_name(cloud.options_class, cloud.provider_class, cluster, account.given)
    if adopt:
        return output.say(f"This computer now has the keys of {found.record.cluster.name!r}.")
    output.say("This is a secret: whoever has it can run code on the cluster.")
    return output.show(recorded_options.export(found.record))


def _has_script(session: Session) -> bool:
    with session.hub():
        try:
            Job(session).read()
        except ConfigurationError:
            return False
    return True


def _lines(
    session: Session,
    follow: bool,
    source: str | None,
    nodes: tuple[str, ...],
    since: str | None,
    until: str | None,
    errors_only: bool,
) -> Iterator[vm_logs.Line]:
    first = vm_logs.moment(since, "--since")
    seen: dict[str, float] = {}

    def news() -> list[vm_logs.Line]:
        known = dict.fromkeys(event.vm for event in session.snapshot().history)
        names = vm_logs.choose(known, not nodes, nodes or True)
        recent = max(seen.values(), default=0) - _LATEST
        asks = ([n for n in names if n not in seen], first), ([*seen], recent)
        with session.hub() as hub:
            lines = [
                line
                for some, start in asks
                if some
                for line in vm_logs.read(hub, some, source, start, until, errors_only)
                if line.time > seen.get(line.vm, 0)
            ]
        seen.update({line.vm: line.time for line in lines})
        return sorted(lines, key=lambda line: line.time)

    yield from news()
    while follow:
        try:
            session.sleep(1)
            yield from news()
        except UnreachableError:
            continue  # the controller finds out whether it has ended
        except ClusterEndedError:
            output.say("The cluster has ended.")
            return


def _format(line: vm_logs.Line) -> str:
    at = time.strftime("%H:%M:%S", time.localtime(line.time))
    return f"{at} {line.vm.split('-', 2)[-1]} | {line.text}"
