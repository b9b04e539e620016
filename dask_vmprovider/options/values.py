"""Parsers that know what a particular option of a cluster means."""

from __future__ import annotations

import logging
import re
from typing import Any

from dask_vmprovider.options import parse

_WORKER_MODULES = {
    "distributed.cli.dask_worker": "distributed.Nanny",
    "dask_cuda.cli.dask_cuda_worker": "dask_cuda.CUDAWorker",
}
_OURS_TO_SET = {
    "name": "Workers are named after their VMs.",
    "host": "Dask listens on the VM's private address.",
    "interface": "Dask listens on the VM's private address.",
    "security": "Pass security= to the cluster.",
    "protocol": "Pass security= to the cluster.",
    "nprocs": "Pass processes= to the cluster.",
    "nworkers": "Pass processes= to the cluster.",
}

KEEP_OUTPUT = 3600.0
"""The default seconds for which a cluster that a script has ended stays to be read."""
MOST_VMS = 10_000
"""In one group: the most that the controller has been measured with."""
vm_count = parse.integer(0, MOST_VMS)

# Each is above what any one VM has, so that only a slip is refused.
processes = parse.integer(1, 2048)
threads = parse.integer(1, 100_000)
_gpu_count = parse.integer(0, 256)
_LARGEST_DISK_GB = 65_536


def vm_count_or_range(value: Any) -> int | tuple[int, ...]:
    """A count, ``[minimum, maximum]`` or ``[minimum, initial, maximum]``. Text may be "2:20"."""
    if isinstance(value, str) and (listed := re.fullmatch(r"\s*\[(.*)\]\s*", value)):
        value = listed[1].split(",")
    elif isinstance(value, str) and ":" in value:
        value = value.split(":")
    if not isinstance(value, list | tuple):
        return vm_count(value)
    if len(value) not in (2, 3):
        raise ValueError("must be a count, or a minimum and a maximum to adapt between: [2, 20]")
    counts = tuple(map(vm_count, value))
    if list(counts) != sorted(counts):
        raise ValueError("must give the minimum first and the maximum last, as in [2, 20]")
    return (counts[0], counts[-1]) if counts[0] == counts[-2] else counts


def gpus(value: Any) -> int:
    """True is one GPU, as in Coiled."""
    return int(parse.typed(value)) if isinstance(parse.typed(value), bool) else _gpu_count(value)


def disk_size(value: Any) -> int:
    size = parse.gigabytes(value)
    if size > _LARGEST_DISK_GB:
        raise ValueError(f"must be a size in GB, {_LARGEST_DISK_GB} at most")
    return size


def throughput(least: int, most: int) -> parse.Parser[int]:
    """In MiB/s. As with sizes, the clouds say MB and mean MiB."""

    def read(value: Any) -> int:
        try:
            return parse.integer(least, most)(re.sub(r"(?i)\s*mi?b/s\s*$", "", str(value)))
        except ValueError:
            raise ValueError(f"must be a whole number of MiB/s, from {least} to {most}") from None

    return read


def security(value: Any) -> Any:
    return value if hasattr(value, "get_tls_config_for_role") else parse.boolean(value)


def share_of_workers(value: Any) -> bool | int | float:
    if isinstance(value, bool) or str(value).strip().isalpha():
        return parse.boolean(value)
    share = parse.number(value)
    is_fraction = "." in str(value) and share <= 1
    return share if is_fraction else parse.count(value)


def keep_time(value: Any) -> float | None:
    if isinstance(value, bool) or str(value).strip().isalpha():
        return 3600.0 if parse.boolean(value) else None
    return parse.duration(value)


def progress(value: Any) -> str:
    if isinstance(parse.typed(value), bool):
        return "auto" if parse.typed(value) else "none"
    return parse.choice("auto", "rich", "widget", "plain", "none")(value)


def log_level(value: Any) -> int:
    levels = logging.getLevelNamesMapping()
    if str(value).upper() in levels:
        return levels[str(value).upper()]
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    return logging.ERROR if parse.boolean(value) else logging.NOTSET


def dollars(value: Any) -> float:
    amount = parse.number(value.strip().removeprefix("$") if isinstance(value, str) else value)
    if not amount:
        raise ValueError("must be above zero")
    return amount


def idle_limit(value: Any) -> str | float | None:
    return "auto" if value == "auto" else parse.limit(value)


def resources(value: Any) -> dict[str, float]:
    """A mapping, or "GPU=1 MEMORY=1e9" as on Dask's command line."""
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.replace(",", " ").split())
    return parse.mapping(parse.number)(value)


def dask_keywords(value: Any) -> dict[str, Any]:
    """Keywords for a scheduler or a worker."""
    keywords = {key.replace("-", "_"): each for key, each in parse.keywords(value).items()}
    for key in keywords.keys() & _OURS_TO_SET.keys():
        raise ValueError(f"cannot set {key!r}. {_OURS_TO_SET[key].rstrip('.')}")
    if keywords.get("resources"):
        keywords["resources"] = resources(keywords["resources"])
    if keywords.get("nthreads"):
        keywords["nthreads"] = threads(keywords["nthreads"])
    return keywords


def group_name(value: Any) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", str(value)):
        raise ValueError("must be up to 30 lower-case letters, digits and dashes, from a letter")
    return str(value)


def worker_module(value: Any) -> str:
    return _WORKER_MODULES[parse.choice(*_WORKER_MODULES)(value)]
