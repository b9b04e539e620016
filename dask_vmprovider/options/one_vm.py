"""Sizing the scheduler's VM as the workers' would be, for work that needs only one VM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_vmprovider.options import parse
from dask_vmprovider.options.cluster import Options


def target_of(known: type[Options], key: str) -> str:
    """The option that a keyword sets."""
    word = key.replace("-", "_")
    return known.aliases[word].target if word in known.aliases else word


def scheduler_like_workers(known: type[Options], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The scheduler's form of each of these parsed options that chooses the workers' machine."""
    choosers = known.having("chooses_machine")
    mapped = {
        f"scheduler_{name.removeprefix('worker_')}": parse.plain(value)
        for name, value in stated.items()
        if name in choosers and name.startswith("worker_") and value
    }
    if stated.get("gpu_type") and "ngpus" not in stated:  # alone, it is the workers'
        mapped.setdefault("scheduler_gpu_type", stated["gpu_type"])
    return {name: value for name, value in mapped.items() if name in choosers}


def sizes_scheduler(known: type[Options], stated: Mapping[str, Any]) -> bool:
    choosers = known.having("chooses_machine")
    return any(name in choosers and name.startswith("scheduler_") for name in stated)
