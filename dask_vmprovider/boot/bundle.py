"""The bundle: all that a VM needs beyond its user-data. It travels only over mutual TLS."""

from __future__ import annotations

import hashlib
import io
import json
import stat
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import dask.config
from dask.utils import format_bytes

from dask_vmprovider._support.files import sha256_of
from dask_vmprovider.agent.protocol import GroupSettings, Limits, Manifest, WorkingFile
from dask_vmprovider.boot import cloudinit
from dask_vmprovider.environment import Environment
from dask_vmprovider.environment.programs import secrets_in
from dask_vmprovider.errors import PackageError
from dask_vmprovider.model import SCHEDULER, VM, WORKER, Group
from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Site
from dask_vmprovider.transport.tls import Keys

_SHORTEST_SECRET = 8  # masking "1" or "true" would only ruin the logs
_FORWARDED = ("distributed.", "array.", "dataframe.", "optimization.", "tokenize.", "admin.")
_THIS_COMPUTERS = (
    "distributed.comm.tls.",
    "distributed.comm.default-scheme",
    "distributed.comm.require-encryption",
    "distributed.client.",
    "distributed.scheduler.contact-address",
    "distributed.scheduler.dashboard.tls.",
    "distributed.dashboard.link",
)


def agent_zip() -> bytes:
    return _zipped({"dask_vm_agent": Path(__file__).parents[1] / "agent"})


def library_zip() -> bytes:
    """This very package, for the controller of a detached cluster."""
    package = Path(__file__).parents[1]
    return _zipped({package.name: package, f"{package.name}/cloud-init": cloudinit.templates()})


def _zipped(folders: Mapping[str, Path]) -> bytes:
    files = {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in folder.rglob("*.*")
        if path.suffix != ".pyc"
    }
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, path in sorted(files.items()):
            zipped.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def refuse_large(files: Mapping[str, Path], limit: int, remedy: str) -> None:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > limit:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise PackageError(
            f"The files for the VMs weigh {format_bytes(sum(sizes.values()))}, and "
            f"max_bundle_size is {format_bytes(limit)}. The largest are "
            + ", ".join(f"{name} ({format_bytes(sizes[name])})" for name in largest)
            + ".",
            f"{remedy}, or raise the limit.",
        )


def digests(files: Mapping[str, Path], limit: int, remedy: str) -> dict[str, str]:
    """Each file's hash, by name. Refuses more than ``limit`` bytes before it reads any."""
    refuse_large(files, limit, remedy)
    return {name: sha256_of(path) for name, path in files.items()}


@dataclass(frozen=True)
class Payload:
    """The part of the bundle that ``sync()`` renews."""

    section: Manifest = field(repr=False)
    blobs: Mapping[str, Path]
    """By hash."""
    environment: Environment

    @classmethod
    def of(cls, environment: Environment, limit: int) -> Payload:
        remedy = "Name some in package_sync_ignore, move data out of them and out of files="
        work = {f"./{name}": path for name, path in environment.working_files.items()}
        paths = {**environment.files, **work}
        hashes = digests(paths, limit, remedy)
        listing = working_files(environment.working_files, {n[2:]: hashes[n] for n in work})
        section: Manifest = {
            "environment": dict(environment.spec),
            "files": {name: hashes[name] for name in environment.files},
            "working_files": listing,
            "generation": _digest([environment.spec, hashes, listing]),
            "environment_secrets": list(environment.secrets),
        }
        return cls(section, {hashes[name]: path for name, path in paths.items()}, environment)


def working_files(
    files: Mapping[str, Path], hashes: Mapping[str, str], is_batch: bool = False
) -> dict[str, WorkingFile]:
    runnable = {name for name, path in files.items() if path.stat().st_mode & stat.S_IXUSR}
    batch = _digest([dict(hashes), sorted(runnable)])[:16] if is_batch else ""
    return {
        name: {"sha256": hashes[name], "executable": name in runnable, "batch": batch}
        for name in files
    }


def settings(options: Options, site: Site, keys: Keys, scheduler: VM) -> Manifest:
    """The part of the bundle that never changes."""
    host, port = scheduler.private_address, options.inner_scheduler_port
    network = options.vm_network
    return {
        "cloud": dict(site.guest),
        "tls": {role: dict(each) for role, each in keys.roles.items() if role != "client"},
        "scheduler": {
            "name": scheduler.name,
            "host": host,
            "port": port,
            "options": options.scheduler_options,
            "boot_timeout": options.boot_timeout,
        },
        "scheduler_address": f"{'tls' if keys.roles else 'tcp'}://{host}:{port}",
        "env_vars": dict(options.env_vars),
        "secrets": [
            value
            for name, value in options.env_vars.items()
            if len(value) >= _SHORTEST_SECRET and not name.endswith("_PACKAGES")
        ]
        + secrets_in(network.get("proxy", "")),
        "network": network,
        "dask_config": {**changed_dask_config(), **dict(_flatten(options.dask_config))},
        "extra_bootstrap": list(options.extra_bootstrap),
        "forward_credentials": options.forward_credentials,
        "limits": limits(options),
    }


def limits(options: Options) -> Limits:
    return cast(Limits, {**options.limits, "boot": options.boot_timeout})


def group_sections(groups: Sequence[Group], worker_on_scheduler: bool) -> dict[str, GroupSettings]:
    """How each group's VMs run their workers."""
    sections: dict[str, GroupSettings] = {
        group.name: {
            "processes": group.processes,
            "worker_class": group.worker_class,
            "worker_options": dict(group.worker_options),
            "gpus": group.gpus,
        }
        for group in groups
    }
    for group in groups:
        if group.shape.local_ssd is not None:
            sections[group.name]["local_ssd"] = group.shape.local_ssd
    if SCHEDULER in sections:
        gpus, keywords = sections[SCHEDULER]["gpus"], dict(sections[WORKER]["worker_options"])
        if not gpus and "resources" in keywords:
            keywords["resources"] = {k: v for k, v in keywords["resources"].items() if k != "GPU"}
        sections[SCHEDULER] = {
            **sections[SCHEDULER],
            "worker_class": sections[WORKER]["worker_class"],
            "processes": int(worker_on_scheduler),
            "worker_options": keywords,
        }
    return sections


def changed_dask_config() -> dict[str, Any]:
    """The settings that the user has changed, as far as they mean anything on another machine."""
    defaults = dict(_flatten(dask.config.merge(*dask.config.defaults)))
    changed = {}
    for key, value in _flatten(dask.config.config):
        travels = key.startswith(_FORWARDED) and not key.startswith(_THIS_COMPUTERS)
        if travels and (key not in defaults or defaults[key] != value):
            try:
                changed[key] = parse.plain(value)
            except ValueError:
                continue  # an object of this process
    return changed


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        # A dot in an inner key, such as a logger's name, would be taken for a level.
        if isinstance(value, Mapping) and value and not any("." in str(k) for k in value):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
