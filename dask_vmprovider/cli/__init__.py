"""``dask-vm``, which is also ``dask vm``.

Every ``dask`` command imports this module, so the commands are loaded only when they are named.
"""

from __future__ import annotations

import pkgutil

import click

from dask_vmprovider import clouds
from dask_vmprovider._support.dask_import import import_dask
from dask_vmprovider.errors import ConfigurationError

_HOMES = {
    "lifecycle": ("up", "scale", "pause", "resume", "down", "reap"),
    "scripts": ("run", "wait"),
    "batch": ("batch",),
    "notebook": ("notebook",),
    "info": ("ls", "status", "cost", "plan", "report"),
    "logs": ("logs",),
    "access": ("dashboard", "ssh", "export"),
    "images": ("bake", "images"),
    "doctor": ("doctor",),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _HOMES.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _HOMES.items():
            if cmd_name in names:
                try:
                    import_dask()
                except ConfigurationError as error:
                    raise click.UsageError(str(error)) from None
                command: click.Command = pkgutil.resolve_name(f"{__name__}.{module}:{cmd_name}")
                return command
        return None


@click.group("vm", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--cloud", metavar="|".join(clouds.NAMES), help="The cloud. Every command takes it too."
)
@click.version_option(package_name="dask-vmprovider")
@click.pass_context
def main(ctx: click.Context, cloud: str | None) -> None:
    """Dask clusters on cloud VMs."""
    ctx.meta["dask-vm.cloud"] = cloud
