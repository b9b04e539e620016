"""The flags of Coiled's command line, which ``--help`` does not show.

One that means the same as an option of ours sets it. Any other says what to write instead.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import click

from dask_vmprovider.errors import ConfigurationError

_SAME = ("container", "scheduler_vm_types", "worker_vm_types", "disk_size")
_ENTRIES = {"env": "env_vars", "tag": "tags"}
ACCEPTED = (*_SAME, *_ENTRIES)

_NONE = "There is nothing like it here."
_ADVICE = {
    "vm-type": "Use --instance-type on EC2, or --machine-type on Compute Engine, for every VM.",
    "scheduler-vm-type": "Use --scheduler-vm-types.",
    "cpu": "Use --worker-cpu.",
    "memory": "Use --worker-memory.",
    "gpu": "Use --worker-gpu 1.",
    "software": "Leave it out to get this computer's packages, or use --pip or --conda.",
    "keepalive": "Use --name with --keep-warm on `run`, or --idle-timeout on `up`.",
    "job-timeout": "Use --max-lifetime, which counts the boot too.",
    "max-workers": "Use a range, such as --n-workers 0:20.",
    "secret-env": "Use --secret NAME or --env. Every variable travels over mutual TLS only.",
    "host-setup-script": "Use -o extra_bootstrap=LINE.",
    "allow-ssh-from": "Use -o extra_ports=22 with -o allow_ingress_from=RANGE.",
    "allow-cross-zone": "Use -o multizone=true.",
    "port": "Use -o extra_ports=PORT. `dask-vm dashboard` needs no open port.",
    "interactive": f"{_NONE} `dask-vm ssh` opens a shell on a VM.",
    "sync": f"{_NONE} --file sends files to the VMs, and --pull brings files back.",
    "mount-bucket": f"{_NONE} Read buckets by URL, with --forward-credentials.",
    **dict.fromkeys(("env-file", "secret-env-file"), "Use --env KEY=VALUE for each variable."),
    **dict.fromkeys(("forward-aws-credentials", "forward-gcp-adc"), "Use --forward-credentials."),
    **dict.fromkeys(("workspace", "account"), "Clusters run in your own cloud account."),
    **dict.fromkeys(("ntasks", "array"), "Use `dask-vm batch --range 0-99`."),
    "map-over-values": "Use `dask-vm batch --values A,B`.",
    "map-over-file": "Use `dask-vm batch --inputs FILE`.",
    "max-retries": "Use `dask-vm batch --retries N`.",
}


def accepted(name: str) -> click.Option:
    is_repeated = name in _ENTRIES or name.endswith("_types")
    return click.Option([f"--{name.replace('_', '-')}"], multiple=is_repeated, hidden=True)


def take_entries(options: dict[str, Any]) -> list[str]:
    """Take ``--env A=1`` and ``--tag a=1`` out, and give them as ``--option`` would have them."""
    pairs = []
    for flag, option in _ENTRIES.items():
        for entry in options.pop(flag, ()):
            if not all(entry.partition("=")[:2]):
                raise ConfigurationError(f"--{flag} takes KEY=VALUE.", "One has no key, or no '='.")
            pairs.append(f"{option}.{entry}")
    return pairs


def refused(own: Collection[str]) -> list[click.Option]:
    return [
        # With or without a value, so that the advice comes first either way.
        click.Option(
            [f"--{word}"],
            is_flag=False,
            flag_value="",
            hidden=True,
            expose_value=False,
            is_eager=True,
            callback=_refuse,
        )
        for word in _ADVICE
        if word.replace("-", "_") not in own
    ]


def _refuse(ctx: click.Context, flag: click.Parameter, value: str | None) -> None:
    if value is not None:
        word = flag.opts[0]
        raise click.UsageError(f"There is no flag {word}. {_ADVICE[word[2:]]}", ctx)
