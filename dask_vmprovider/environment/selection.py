"""Which of the client's packages a VM gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dask_vmprovider.environment.client import OURS, Client, Package
from dask_vmprovider.environment.target import Target
from dask_vmprovider.errors import PackageError
from dask_vmprovider.options.declare import nearest
from dask_vmprovider.options.environment import EnvironmentOptions

DASK = ("dask", "distributed")
CORE = (*DASK, "numpy")

# These have sources or pure wheels on PyPI, so the index does not show that they are not for Linux.
_NOT_FOR_LINUX = (
    *("appnope", "appscript", "pyobjc", "pyobjc-*", "tensorflow-macos", "tensorflow-metal"),
    *("pywin32", "pywin32-ctypes", "pypiwin32", "pywinpty", "win32-setctime", "wincertstore"),
    *("win-inet-pton", "windows-curses", "pyreadline", "pyreadline3", "comtypes", "wmi"),
)


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def closure(client: Client, roots: Iterable[str], markers: Mapping[str, str]) -> set[str]:
    """The installed packages among ``roots``, and those that they need on a platform."""
    seen: set[tuple[str, frozenset[str]]] = set()
    queue = [(name, frozenset[str]()) for name in roots]
    while queue:
        name, extras = item = queue.pop()
        if name in client.packages and item not in seen:
            seen.add(item)
            needs = client.packages[name].needs(markers, extras)
            queue += [(name_of(need), frozenset(need.extras)) for need in needs]
    return {name for name, _ in seen}


def choose(
    options: EnvironmentOptions, client: Client, others: Iterable[str], runs_library: bool
) -> set[str]:
    """The packages that the options ask for. ``others`` are the installed conda packages."""
    installed = client.packages
    if not options.syncs_packages:
        names = closure(client, CORE, client.markers)
    elif options.package_sync_only:
        roots = list(CORE)
        for pattern in options.package_sync_only:
            matches = [name for name in (*installed, *others) if fnmatchcase(name, pattern)]
            if not matches:
                raise PackageError(
                    f"package_sync_only names {pattern!r}, which is not installed here.",
                    f"{nearest(pattern, installed)}Install it, or take it off the list.",
                )
            roots += matches
        names = closure(client, roots, client.markers)
    else:
        names = set(installed)
    if runs_library:
        names |= closure(client, [OURS], client.markers)
    return {name for name in names | ({OURS} & set(installed)) if not options.ignores(name)}


def only_for_library(client: Client, names: set[str]) -> set[str]:
    """Those of the packages that are here only because this library needs them."""
    ours = closure(client, [OURS], client.markers)
    # SciPy, scikit-learn and others try to import these small ones, or what they depend on.
    others = {*CORE, "requests", "rich", *names - ours}
    return names & ours - {OURS} - closure(client, others, client.markers)


def only_for_client(names: Iterable[str], target: Target) -> set[str]:
    """The packages that exist for the sake of the client's platform."""
    if not target.foreign:
        return set()
    packages = [target.client.packages[name] for name in names]
    here = _needed(packages, target.client.markers)
    there = _needed(packages, target.markers)
    # A pure package such as colorama costs little, and the user's code may import it.
    return {
        package.name
        for package in packages
        if any(fnmatchcase(package.name, pattern) for pattern in _NOT_FOR_LINUX)
        or (package.name in here - there and not package.pure and not package.origin)
    }


def _needed(packages: Iterable[Package], markers: Mapping[str, str]) -> set[str]:
    return {name_of(need) for package in packages for need in package.needs(markers)}


def broken_requirements(names: Iterable[str], client: Client) -> tuple[set[str], set[str]]:
    """The dependencies that the client does without, and those it has at a forbidden version.

    Environments like this are common and work, so the VMs copy them as they are.
    """
    missing, forbidden = set(), set()
    for name in names:
        for need in client.packages[name].needs(client.markers):
            have = client.packages.get(name_of(need))
            if have is None:
                missing.add(name_of(need))
            elif need.url or not need.specifier.contains(have.version, prereleases=True):
                forbidden.add(have.name)
    return missing, forbidden
