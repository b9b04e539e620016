"""The flags that ``run``, ``batch`` and ``notebook`` share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from dask_vmprovider.batch.settings import secret_variables
from dask_vmprovider.cli.command import Invocation
from dask_vmprovider.options.one_vm import target_of

F = TypeVar("F", bound=Callable[..., Any])

files = click.option(
    "--file", "files", metavar="PATH", multiple=True, help="A file, folder or glob to send."
)
batch_results = click.option(
    "--results", metavar="URL", help="A batch's results, if this computer has no record of it."
)
secrets = click.option(
    "--secret",
    "secrets",
    metavar="NAME",
    multiple=True,
    help="Pass on this environment variable, and mask it in the logs.",
)


def machine(command: F) -> F:
    for flag in (
        click.option("--gpu", is_flag=True, help="Give that VM a GPU. --worker-gpu gives several."),
        click.option("--memory", metavar="SIZE", help='Its least memory, such as "64 GiB".'),
        click.option("--cpu", metavar="N", help="The fewest cores of the VM that does the work."),
    ):
        command = flag(command)
    return command


def take_machine(flags: dict[str, Any], role: str, call: Invocation) -> dict[str, Any]:
    """Take ``machine``'s flags out, and give them as options for the scheduler or the workers."""
    options = {}
    for word in ("cpu", "memory", "gpu"):
        if value := flags.pop(word):
            name = f"{role}_{word}"
            if name in {target_of(call.cloud.options_class, key) for key in call.given}:
                raise click.UsageError(f"--{word} sets {name}, which is given too. Give only one.")
            options[name] = 1 if value is True else value
    return options


def with_secrets(names: Iterable[str], call: Invocation) -> dict[str, Any]:
    variables = secret_variables(list(names))
    return {"env_vars": {**call.options.env_vars, **variables}} if variables else {}
