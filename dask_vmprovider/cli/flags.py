"""Flags made from the options' declarations, and the way back from flags to options."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import click
import dask.config

from dask_vmprovider import clouds, store
from dask_vmprovider.cli import coiled_flags
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import slug
from dask_vmprovider.options import parse
from dask_vmprovider.options.declare import Declaration
from dask_vmprovider.options.one_vm import target_of
from dask_vmprovider.options.pairs import entry_value, whole_value
from dask_vmprovider.options.sources import NAMESPACE

_ROUTE = ("proxy", "proxy_command")
WHERE = (*(name for cloud in clouds.CLOUDS for name in cloud.account_flags), *_ROUTE)
WHAT = (
    *("name", "n_workers"),
    *(name for cloud in clouds.CLOUDS for name in cloud.creation_flags),
    *("worker_cpu", "worker_memory", "worker_gpu", "gpu_type", "arm", "spot", "spot_policy"),
    *("filesystem_size", "processes", "pip", "conda", "docker_image", "files"),
    "forward_credentials",
    *("idle_timeout", "max_lifetime", "max_cost", "max_hourly_cost", "detached", "progress"),
    *coiled_flags.ACCEPTED,
)
_OWN_HELP = {"spot": "Use spot VMs for the workers."}


def cloud_flag() -> click.Option:
    return click.Option(
        ["--cloud"],
        metavar="|".join(clouds.NAMES),
        envvar="DASK_VM_CLOUD",
        show_envvar=True,
        help="By default the named cluster's, or the only one that you have configured or used.",
    )


def generated(names: Iterable[str], own: Collection[str] = ()) -> list[click.Option]:
    """``own`` are the names of the flags that the command has already."""
    rest = click.Option(
        ["-o", "--option", "pairs"],
        metavar="KEY=VALUE",
        multiple=True,
        help="Any other option. KEY.ENTRY=VALUE sets an entry of a mapping, such as env_vars.",
    )
    flags = [coiled_flags.accepted(n) if n in coiled_flags.ACCEPTED else _flag(n) for n in names]
    creates = any(flag.name == "n_workers" for flag in flags)
    return [*flags, rest, *(coiled_flags.refused(own) if creates else ())]


def options_from(flagged: Mapping[str, Any], pairs: Iterable[str], creates: bool) -> dict[str, Any]:
    """Values stay text, which the options' own parsers read as they read variables."""
    options = {name: value for name, value in flagged.items() if value not in (None, ())}
    for pair in [*coiled_flags.take_entries(options), *pairs]:
        key, equals, text = pair.partition("=")
        name, _, entry = key.partition(".")
        name = name.replace("-", "_")
        if not (equals and name):
            raise ConfigurationError("--option takes KEY=VALUE.", "One has no key, or no '='.")
        if not (creates or _finds_clusters(name)):
            raise ConfigurationError(
                f"The option {name!r} has no effect on this command.",
                "It takes only those that say where to look, and with which credentials.",
            )
        if name in options and not (entry and isinstance(options[name], dict)):
            raise ConfigurationError(f"The option {name!r} is given twice.", "Give it once.")
        if not entry:
            options[name] = whole_value(name, text)
        else:
            options.setdefault(name, {})[entry] = entry_value(name, text)
    return options


def choose_cloud(asked: str | None, names: Iterable[str]) -> str:
    if asked:
        return asked
    wanted = set(map(slug, names))
    records = list(store.records())
    named = [r for r in records if wanted & {slug(r.cluster.name), r.cluster.id}]
    sections = dask.config.get(NAMESPACE, None) or {}
    clues = (
        {record.cloud for record in named if not record.has_ended},
        {record.cloud for record in named},
        {
            c.section
            for c in clouds.CLOUDS
            if isinstance(sections, dict) and sections.get(c.section)
        },
        {record.cloud for record in records},
    )
    candidates = next(filter(None, clues), set())
    if len(candidates) != 1:
        raise ConfigurationError(
            "It is not clear which cloud is meant.",
            f"Pass --cloud {clouds.one_of(clouds.NAMES)}, or set DASK_VM_CLOUD.",
        )
    return candidates.pop()


def _finds_clusters(name: str) -> bool:
    """Whether on some cloud the option says where to look, or with which credentials."""
    return name in _ROUTE or any(
        target_of(known, name) in known.having("locates") + known.having("credentials")
        for known in (cloud.options_class for cloud in clouds.CLOUDS)
    )


def _flag(name: str) -> click.Option:
    declared: dict[str, Declaration] = {}
    for cloud in clouds.CLOUDS:
        known = cloud.options_class
        target = target_of(known, name)
        if target in known.declarations():
            declared[cloud.name] = known.declarations()[target]
    first = next(iter(declared.values()))
    text = _OWN_HELP.get(name) or " ".join(first.doc.replace("`", "").split())
    if first.default and isinstance(first.default, str | int) and name not in _OWN_HELP:
        text += f" [default: {first.default}]"
    if len(declared) == 1:
        text += f" [{next(iter(declared))}]"
    word = name.replace("_", "-")
    if name == "files":
        return click.Option(["--file", name], metavar="PATH", multiple=True, help=text)
    if first.parse is parse.boolean or name in _OWN_HELP:
        return click.Option([f"--{word}/--no-{word}"], default=None, help=text)
    return click.Option([f"--{word}"], metavar=re.split("[-_]", name)[-1].upper(), help=text)
