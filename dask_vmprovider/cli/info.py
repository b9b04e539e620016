"""Commands that describe clusters."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import click

from dask_vmprovider._support import codec
from dask_vmprovider.cli import batch, job_flags, output
from dask_vmprovider.cli.command import Invocation, command, json_flag, naming_flag
from dask_vmprovider.errors import ClusterEndedError, ClusterNotFoundError
from dask_vmprovider.manage.views import Details, Spend, Subtotal, Usage, WorkerGroup
from dask_vmprovider.placement.cost import dollars
from dask_vmprovider.ui.progress.board import clock


@command()
@click.option("--ended", is_flag=True, help="Also the ended ones that are on record here.")
@click.option("--owner", help="Only this user's.")
@json_flag
def ls(call: Invocation, ended: bool, owner: str | None, as_json: bool) -> None:
    """List the clusters of a project or region."""
    found = call.manager.list(owner=owner, ended=ended, page_size=sys.maxsize).clusters
    if as_json:
        output.as_json(found)
    elif found:
        output.clusters(found)
    else:
        output.say(f"There is no cluster on {call.manager.site().description}.")
    for each in call.manager.list_elsewhere():
        place = ", ".join(each.location.values())
        output.say(f"{each.name!r} was started elsewhere ({place}), and may still run.")


@command()
@click.argument("cluster")
@click.option("--history", is_flag=True, help="Every change of state, of an ended cluster too.")
@job_flags.batch_results
@json_flag
def status(
    call: Invocation, cluster: str, history: bool, results: str | None, as_json: bool
) -> None:
    """Show a cluster's nodes, load and cost, and how its batch stands."""
    if history and results:
        raise click.UsageError("Give either --history or --results.")
    if history:
        changes = call.manager.history(cluster)
        rows = [(_when(c.time), c.vm or "cluster", c.state, c.reason) for c in changes]
        heads = ("TIME", "WHO", "STATE", "REASON")
        return output.as_json(changes) if as_json else output.table(heads, rows)
    found = None
    if results or call.manager.has_batch(cluster):
        with naming_flag("`results`", "--results"):
            found = call.manager.batch_status(cluster, results=results)
        if not as_json:
            batch.show(found)
    try:
        details = call.manager.details(cluster)
    except (ClusterEndedError, ClusterNotFoundError):
        if found is None:
            raise
        return output.as_json({"batch": found}) if as_json else None
    if as_json:
        return output.as_json(codec.encode(details) | ({"batch": found} if found else {}))
    if found:
        output.show()
    output.table((), _facts(details))
    output.show()
    return output.table(
        ("NODE", "STATE", "MACHINE", "ZONE", "ADDRESS", "CPU", "MEMORY", "GPU"),
        (
            (
                node.name.removeprefix(f"dask-{details.cluster.id}-"),
                node.state,
                f"{node.machine_type}(spot)" if node.spot else node.machine_type,
                node.zone,
                node.address,
                *_used(node.usage),
            )
            for node in details.nodes
        ),
    )


@command()
@click.argument("cluster", required=False)
@click.option("--since", metavar="TIME", help='An ISO date or time, or an age such as "30 days".')
@click.option("--until", metavar="TIME", help="The same.")
@json_flag
def cost(
    call: Invocation, cluster: str | None, since: str | None, until: str | None, as_json: bool
) -> None:
    """Show what clusters have cost.

    With CLUSTER, by VM. Without, all that are on record on this computer, by day and by name.
    """
    if cluster is None:
        with naming_flag("since=", "--since="), naming_flag("until=", "--until="):
            spend = call.manager.spend(since=since, until=until)
        return output.as_json(spend) if as_json else _show_spend(spend)
    if since or until:
        raise click.UsageError("--since and --until are for all clusters. Leave out CLUSTER.")
    found = call.manager.report(cluster)
    if as_json:
        figures = {"is_complete": found.is_complete, "vms": found.vms}
        return output.as_json(codec.encode(found.cost) | figures)
    output.table(
        ("VM", "MACHINE", "BILLED", "COST"),
        ((vm.name, vm.machine, clock(vm.hours * 3600), dollars(vm.cost)) for vm in found.vms),
    )
    if found.ended:
        output.say(found.ended)
        output.say(f"This counts up to {_when(found.until)}.")
    if not found.is_complete:
        output.say("This computer did not see its end, so it counts the VMs that it last saw.")
    return output.show(f"In all: {dollars(found.cost.total) if found.ended else found.cost}")


@command(creates=True)
@json_flag
def plan(call: Invocation, as_json: bool) -> None:
    """Show what `up` would create, and its price."""
    planned = call.manager.plan()
    if as_json:
        return output.as_json({"hourly": planned.hourly, **vars(planned)})
    return output.show(planned)


@command()
@click.argument("cluster")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@json_flag
def report(call: Invocation, cluster: str, file: Path | None, as_json: bool) -> None:
    """Save what a cluster did, as HTML or JSON.

    The suffix of FILE chooses the format. By default it is dask-ID.html.
    """
    if file and as_json:
        raise click.UsageError("Give either FILE or --json.")
    found = call.manager.report(cluster)
    if as_json:
        return click.echo(found.to_json())
    return output.show(found.save(file or f"dask-{found.id}.html"))


def _show_spend(spend: Spend) -> None:
    for head, subtotals in (("DAY", spend.by_day), ("NAME", spend.by_name)):
        rows = [
            (key or "(no name)", len(each.clusters), f"{each.hours:.2f}", _amount(each))
            for key, each in subtotals.items()
        ]
        if rows:
            output.table((head, "CLUSTERS", "VM-HOURS", "COST"), rows)
            output.show()
    output.show(f"In all: {_amount(spend.total)}")
    for note in spend.notes:
        output.say(note)


def _amount(subtotal: Subtotal) -> str:
    is_floor = subtotal.cost is not None and not subtotal.is_complete
    return dollars(subtotal.cost) + (" or more" if is_floor else "")


def _facts(details: Details) -> list[tuple[str, object]]:
    cluster, load = details.cluster, details.utilization
    age = output.span(time.time() - cluster.created)
    facts: list[tuple[str, object]] = [
        ("name", f"{cluster.name} ({cluster.cloud}, id {cluster.id})"),
        ("state", cluster.state),
        ("started", f"{age} ago by {cluster.owner}{', detached' if details.detached else ''}"),
        ("expires", details.expires and f"in {output.span(details.expires - time.time())}"),
        *(("group", _group(group)) for group in details.groups),
        ("tasks", load and f"{load.running_tasks} running, {load.queued_tasks} queued"),
        ("cost", details.cost),
        ("console", details.console_url),
        *(("error", error) for error in details.errors[-3:]),
        ("note", details.note),
    ]
    return [(name, value) for name, value in facts if value]


def _group(group: WorkerGroup) -> str:
    adapts = "" if group.maximum is None else f", adapts from {group.minimum} to {group.maximum}"
    size = f"{group.joined} of {group.size} joined"
    return f"{group.name}: {size}, {group.spot_policy}{adapts}. {group.obstacle or ''}".rstrip(". ")


def _used(usage: Usage | None) -> tuple[str | None, ...]:
    if usage is None:
        return None, None, None
    return (
        f"{usage.cpu.used:g}/{usage.cpu.total:g}",
        f"{usage.memory.used / 2**30:.1f}/{usage.memory.total / 2**30:.1f}GiB",
        f"{usage.gpu.used:g}/{usage.gpu.total:g}" if usage.gpu.total else None,
    )


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
