"""Commands for machine images."""

from __future__ import annotations

import time
from collections.abc import Sequence

import click

from dask_vmprovider.abilities import Image
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import Invocation, command, confirm, json_flag, yes_flag
from dask_vmprovider.placement.cost import dollars


@command(creates=True)
@click.argument("name", required=False)
@json_flag
def bake(call: Invocation, name: str | None, as_json: bool) -> None:
    """Make a machine image of this computer's packages.

    Clusters that start from it install only what has changed since, so they need no way out.
    """
    image = call.manager.bake(name)
    if as_json:
        output.as_json(image)
    else:
        _show([image])
    (key, value), *_ = image.option.items()
    output.say(f"Start from it with {call.cloud.cluster_class.__name__}({key}={value!r}).")


@command()
@click.option("--delete", "doomed", metavar="NAME", multiple=True, help="With its snapshots.")
@yes_flag
@json_flag
def images(call: Invocation, doomed: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """List the baked images and their cost, or delete some."""
    if doomed:
        confirm(f"Delete {', '.join(doomed)}?", yes)
        deleted = [call.manager.delete_image(name) for name in dict.fromkeys(doomed)]
        return output.as_json(deleted) if as_json else output.say("Deleted.")
    if yes:
        raise click.UsageError("--yes goes with --delete.")
    found = call.manager.images()
    if as_json:
        return output.as_json(found)
    return _show(found) if found else output.say("No image has been baked here.")


def _show(found: Sequence[Image]) -> None:
    rows = (
        (
            *(each.name, each.state, each.architecture, output.span(time.time() - each.created)),
            each.size and f"{each.size / 2**30:.1f}GiB",
            *(dollars(each.monthly_cost), each.owner, each.id),
        )
        for each in found
    )
    output.table(("NAME", "STATE", "ARCH", "AGE", "SIZE", "MONTHLY", "OWNER", "ID"), rows)
