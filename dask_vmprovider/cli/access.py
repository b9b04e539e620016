"""Commands that open a way into a cluster."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
import webbrowser
from typing import TextIO

import click

from dask_vmprovider._support.files import LARGEST_TEXT
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import Invocation, command, naming_flag
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER


@command()
@click.argument("cluster")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--open/--no-open", "browse", default=True, help="Whether to open a browser.")
def dashboard(call: Invocation, cluster: str, port: int, browse: bool) -> None:
    """Tunnel the dashboard to this computer."""
    with naming_flag("`port`", "--port"):
        tunnel = call.manager.dashboard(cluster, port=port)
    with tunnel:
        output.show(f"{tunnel.url}/status")
        output.say(f"Prometheus can read {tunnel.url}/metrics. Ctrl-C closes the tunnel.")
        if browse:
            webbrowser.open(f"{tunnel.url}/status")
        tunnel.wait()
    output.say_ending(tunnel.ending)


@command()
@click.argument("cluster")
@click.argument("node", default=SCHEDULER)
@click.option("--print", "only_print", is_flag=True, help="Print the command, and do not run it.")
def ssh(call: Invocation, cluster: str, node: str, only_print: bool) -> None:
    """Open a shell on a VM, by default the scheduler's."""
    words = call.manager.ssh_command(cluster, node)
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
    type=click.File(errors="replace"),
    metavar="FILE",
    help="The other end: save the secret in FILE (or - for standard input) on this computer.",
)
def export(call: Invocation, cluster: str, adopt: TextIO | None) -> None:
    """Print the secret that lets another computer attach."""
    if adopt:
        found = call.manager.adopt(cluster, _read_secret(adopt))
        return output.say(f"This computer now has the keys of {found.name!r}.")
    secret = call.manager.export(cluster)
    output.say("This is a secret: whoever has it can run code on the cluster.")
    return output.show(secret)


def _read_secret(file: TextIO) -> str:
    """From a stream and not a path, since it may be standard input."""
    text = file.read(LARGEST_TEXT + 1)
    if len(text) > LARGEST_TEXT:
        raise ConfigurationError(
            f"The file for --adopt is larger than {LARGEST_TEXT >> 20} MiB, so it is no record.",
            "Give what `dask-vm export` printed.",
        )
    return text
