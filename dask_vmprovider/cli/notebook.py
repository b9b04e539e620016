"""``notebook``."""

from __future__ import annotations

import contextlib
import webbrowser
from typing import Any

import click

from dask_vmprovider.cli import job_flags, output
from dask_vmprovider.cli.command import Invocation, adapt_flag, command, naming_flag


@command(creates=True)
@job_flags.files
@click.option(
    "--pull", metavar="GLOB", multiple=True, help="More files to bring back as they change."
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--open/--no-open", "browse", default=True, help="Whether to open a browser.")
@job_flags.secrets
@job_flags.machine
@adapt_flag
def notebook(call: Invocation, browse: bool, secrets: tuple[str, ...], **flags: Any) -> None:
    """Open JupyterLab on a VM.

    It gets your packages, and the notebooks and Python files under this folder. Those that you
    save there come back here. Ctrl-C deletes the VM.
    """
    options = job_flags.take_machine(flags, "scheduler", call)
    options |= job_flags.with_secrets(secrets, call)
    with naming_flag("`port`", "--port"):
        started = call.manager.notebook(**flags, **options)
    with started, contextlib.suppress(KeyboardInterrupt):
        output.show(started.url)
        output.say("Saved notebooks come back to this folder. Ctrl-C deletes the VM.")
        if browse:
            webbrowser.open(started.url)
        started.wait()
    output.say("The VM has been deleted.")
