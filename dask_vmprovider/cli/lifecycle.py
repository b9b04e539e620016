"""Commands that start, change and delete clusters."""

from __future__ import annotations

from typing import Any

import click

from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import adapt_flag, command, confirm, json_flag, yes_flag
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.manage import operations, queries
from dask_vmprovider.manage.account import Account
from dask_vmprovider.manage.views import Summary
from dask_vmprovider.model import VM, WORKER, ClusterIdentity
from dask_vmprovider.session import reaper, teardown


def detached_for(flag: str, account: Account) -> dict[str, Any]:
    """The option that a flag implies, unless the user has said otherwise."""
    if "detached" in account.given and not account.options.detached:
        raise ConfigurationError(f"{flag} needs a detached cluster.", "Drop --no-detached.")
    return {"detached": True}


def _with_progress(account: Account) -> Account:
    return Account(account.cloud.name, {"progress": account.options.progress, **account.given})


@command(creates=True)
@adapt_flag
@json_flag
def up(account: Account, adapt: tuple[int, int] | None, as_json: bool) -> None:
    """Start a cluster and leave it running.

    It ends by itself when it has been idle for long enough. --adapt implies --detached.
    """
    with operations.started(account, detached_for("--adapt", account) if adapt else {}) as cluster:
        if adapt:
            cluster.adapt(minimum=adapt[0], maximum=adapt[1])
        summary = operations.leave_running(account, cluster)
    if cluster.options.no_client_timeout and not cluster.options.detached:
        output.say("From now on it needs no client. Its other limits stay.")
    if as_json:
        return output.as_json(summary)
    output.say(f"Attach from Python with {type(cluster).__name__}.from_name({summary.name!r}).")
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
    account: Account,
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
    operations.update(_with_progress(account), cluster, group, least, most, spot, wait, force)
    _show(account, cluster, as_json)


@command(shows_progress=True)
@click.argument("cluster")
@json_flag
def pause(account: Account, cluster: str, as_json: bool) -> None:
    """Stop a cluster's VMs and keep their disks."""
    operations.pause(_with_progress(account), cluster)
    _show(account, cluster, as_json)


@command(shows_progress=True)
@click.argument("cluster")
@json_flag
def resume(account: Account, cluster: str, as_json: bool) -> None:
    """Start a paused cluster again."""
    operations.resume(_with_progress(account), cluster)
    _show(account, cluster, as_json)


@command()
@click.argument("clusters", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="All of yours in the project or region.")
@click.option("--owner", help="With --all: this user's, in place of yours.")
@yes_flag
@json_flag
def down(
    account: Account,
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
        doomed = queries.summaries(account, owner or ClusterIdentity.new().owner)
    else:
        doomed = [queries.get(account, name) for name in clusters]
    # A label holds no punctuation, so "run*" finds "run", which its writer may not have meant.
    is_pattern = any(set(name) & set("*?[") for name in {*clusters} - {c.name for c in doomed})
    doomed = list({each.id: each for each in doomed}.values())
    if doomed and (everything or is_pattern):
        output.say("\n".join(f"{c.name!r} ({c.state}, {c.workers} workers)" for c in doomed))
        confirm(f"Delete {'this cluster' if len(doomed) == 1 else 'these clusters'}?", yes)
    deleted: list[Summary] = []
    failures: list[VMProviderError] = []
    for each in doomed:
        try:
            deleted.append(operations.delete(account, each.id))
            output.say(f"Deleted {each.name!r}.")
        except VMProviderError as error:
            failures.append(error)  # the others cost money too
    if as_json:
        output.as_json(deleted)
    elif not doomed:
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
def reap(account: Account, dry_run: bool, firewalls: bool, yes: bool, as_json: bool) -> None:
    """Delete what ended clusters have left behind."""
    provider = account.provider()
    found = reaper.reap(provider, dry_run=True, firewalls=firewalls)
    if found and not dry_run:
        output.say("\n".join(map(str, found)))
        confirm("Delete all of this?", yes)
        # The question may have stood for long: only what was shown and is still left goes.
        shown = {each.id for each in found}
        found = [each for each in reaper.reap(provider, True, firewalls) if each.id in shown]
        teardown.remove_all(provider, found, account.options.close_timeout)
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


def _show(account: Account, cluster: str, as_json: bool) -> None:
    summary = queries.get(account, cluster)
    return output.as_json(summary) if as_json else output.clusters([summary])
