"""What a start tells the user."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Mapping
from importlib.metadata import version

from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.errors import ConfigurationError, VMProviderWarning
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Site


def opening(name: str, options: Options, site: Site) -> list[str]:
    lines = [f"Starting {name} on {site.description}.", _limits(options)]
    if site.identity_hint and not options.forward_credentials:
        lines.append(
            "Tasks have no cloud credentials: for private buckets, pass forward_credentials=True "
            f"or {site.identity_hint.rstrip('.')}."
        )
    return lines


def _limits(options: Options) -> str:
    limits, ends = options.limits, []
    if limits["no_client"] and not options.detached:
        ends.append(f"{in_words(limits['no_client'])} with no client")
    if limits["idle"]:
        ends.append(f"{in_words(limits['idle'])} idle")
    if limits["idle_with_results"] and limits["idle_with_results"] != limits["idle"]:
        ends[-1] += f" ({in_words(limits['idle_with_results'])} with results)"
    if options.max_lifetime:
        ends.append(f"{in_words(options.max_lifetime)} in all")
    if options.max_cost:
        ends.append(f"spending ${options.max_cost:g}")
    if not ends:
        return "It never ends by itself: close it, or it is billed for good."
    return f"It ends by itself after {', or '.join(ends)}."


def warn(message: str) -> None:
    warnings.warn(message, VMProviderWarning, stacklevel=2)


def check_versions(theirs: Mapping[str, str]) -> None:
    """Pickled tasks do not survive another minor version of Python, nor often another Dask."""
    ours = {"python": platform.python_version()}
    ours |= {name: version(name) for name in ("dask", "distributed")}

    def relevant(versions: Mapping[str, str], name: str) -> list[str]:
        return versions[name].partition("+")[0].split(".")[:2]

    differing = [name for name in ours if relevant(ours, name) != relevant(theirs, name)]
    if differing:
        pairs = ", ".join(f"{name} {theirs[name]} (here {ours[name]})" for name in differing)
        raise ConfigurationError(
            f"The VMs run {pairs}.",
            "Use an image with your versions, or leave out docker_image and bootstrap=False so "
            "that they are installed.",
        )
