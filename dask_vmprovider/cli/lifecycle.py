"""Commands that start, change and delete clusters."""

from __future__ import annotations

import sys

import click

from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import (
    Invocation,
    adapt_flag,
    command,
    confirm,
    json_flag,
    yes_flag,
)
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.manage.views import Summary
from dask_vmprovider.model import VM, WORKER, ClusterIdentity


@command(creates=True)
@adapt_flag
@json_flag
def up(call: Invocation, adapt: tuple[int, int] | None, as_json: bool) -> None:
    """Start a cluster and leave it running.

    It ends by itself when it has been idle for long enough. --adapt implies --detached.
    """
    adapts = adapt or call.options.adapt_range
    if adapts:
        call.require_detached("--adapt" if adapt else "A range in --n-workers")
    summary = call.manager.create(adapt=adapt)
    if call.options.no_client_timeout and not (adapts or call.options.detached):
        output.say("From now on it needs no client. Its other limits stay.")
    if as_json:
        return output.as_json(summary)
    kind = call.cloud.cluster_class.__name__
    output.say(f"Attach from Python with {kind}.from_name({summary.name!r}).")
    return output.clusters([summary])


@command(shows_progress=True)
@click.argument("cluster")
@click.argument("size", type=click.IntRange(0), required=False)
@adapt_flag
@click.option("--group", default=WORKER, show_default=True, help="The group of workers.")
@click.option("--spot/--no-spot", default=None, help="The market of the VMs launched from now on.")
@click.option("--force", is_flag=True, help="Delete surplus VMs without draining them.")
@click.option("--wait/--no-wait", default=True, help="Whether to wait for the workers to join.")
@json_flag
def scale(
    call: Invocation,
    cluster: str,
    size: int | None,
    adapt: tuple[int, int] | None,
    group: str,
    spot: bool | None,
    force: bool,
    wait: bool,
    as_json: bool,
) -> None:
    """Set the number of worker VMs."""
    if (size is None and not adapt and spot is None) or (size is not None and adapt):
        raise click.UsageError("Give either SIZE or --adapt.")
    if force and size is None:
        raise click.UsageError("--force needs SIZE.")
    least, most = adapt or (size, None)
    call.manager.update(
        cluster, size=least, maximum=most, spot=spot, group=group, wait=wait, force=force
    )
    _show(call, cluster, as_json)


@command(shows_progress=True)
@click.argument("cluster")
@json_flag
def pause(call: Invocation, cluster: str, as_json: bool) -> None:
    """Stop a cluster's VMs and keep their disks."""
    call.manager.pause(cluster)
    _show(call, cluster, as_json)


@command(shows_progress=True)
@click.argument("cluster")
@json_flag
def resume(call: Invocation, cluster: str, as_json: bool) -> None:
    """Start a paused cluster again."""
    call.manager.resume(cluster)
    _show(call, cluster, as_json)


@command()
@click.argument("clusters", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All of yours in the project or region.")
@click.option("--owner", help="With --all: this user's, in place of yours.")
@yes_flag
@json_flag
def down(
    call: Invocation,
    clusters: tuple[str, ...],
    everything: bool,
    owner: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete clusters. It needs no record of them."""
    if bool(clusters) == everything or (owner and not everything):
        raise click.UsageError("Give either names, or --all with or without --owner.")
    if everything:
        owner = owner or ClusterIdentity.new().owner
        chosen = call.manager.list(owner=owner, page_size=sys.maxsize).clusters
    else:
        chosen = [call.manager.get(name) for name in clusters]
    # A label holds no punctuation, so "run*" finds "run", which its writer may not have meant.
    is_pattern = any(set(name) & set("*?[") for name in {*clusters} - {c.name for c in chosen})
    chosen = list({each.id: each for each in chosen}.values())
    if chosen and (everything or is_pattern):
        output.say("\n".join(f"{c.name!r} ({c.state}, {c.workers} workers)" for c in chosen))
        confirm(f"Delete {'this cluster' if len(chosen) == 1 else 'these clusters'}?", yes)
    deleted: list[Summary] = []
    failures: list[VMProviderError] = []
    for each in chosen:
        try:
            deleted.append(call.manager.delete(each.id))
            output.say(f"Deleted {each.name!r}.")
        except VMProviderError as error:
            failures.append(error)  # the others cost money too
    if as_json:
        output.as_json(deleted)
    elif not chosen:
        output.say("There is nothing to delete.")
    for failure in failures[1:]:
        output.error(failure)
    if failures:
        raise failures[0]


@command()
@click.option("--dry-run", is_flag=True, help="Only list it.")
@click.option("--firewalls", is_flag=True, help="Also the shared rules that no VM uses.")
@yes_flag
@json_flag
def reap(call: Invocation, dry_run: bool, firewalls: bool, yes: bool, as_json: bool) -> None:
    """Delete what ended clusters have left behind."""
    found = call.manager.reap(dry_run=True, firewalls=firewalls)
    if found and not dry_run:
        output.say("\n".join(map(str, found)))
        confirm("Delete all of this?", yes)
        # The question may have stood for long: only what was shown and is still left goes.
        found = call.manager.reap(firewalls=firewalls, only=found)
    rows = [
        ("VM" if isinstance(each, VM) else each.kind, each.id, each.zone, each.cluster_id)
        for each in found
    ]
    if as_json:
        output.as_json([dict(zip(("kind", "id", "zone", "cluster"), r, strict=True)) for r in rows])
    elif found and dry_run:
        output.table(("KIND", "ID", "ZONE", "CLUSTER"), rows)
    else:
        output.say("Deleted." if found else "Nothing is left behind.")


def _show(call: Invocation, cluster: str, as_json: bool) -> None:
    summary = call.manager.get(cluster)
    return output.as_json(summary) if as_json else output.clusters([summary])
