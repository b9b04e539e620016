"""The only local state: one record for each cluster, which only its owner can read."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from dask_vmprovider._support import codec
from dask_vmprovider._support.folders import state_folder as state_folder
from dask_vmprovider.agent.wire import write_atomically
from dask_vmprovider.errors import RecordError
from dask_vmprovider.model import ClusterIdentity
from dask_vmprovider.transport.tls import Keys

FORMAT = 1


def process_stamp(pid: int | None = None) -> list[float]:
    """Names a process for good: its id alone could come to name another."""
    process = psutil.Process(pid)
    return [process.pid, process.create_time()]


def is_running(stamp: list[float]) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(stamp[0]))
        same = abs(process.create_time() - stamp[1]) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    return False


@dataclass
class Record:
    cluster: ClusterIdentity
    cloud: str
    location: dict[str, str]
    provider: str
    """The provider's class, as ``MODULE:NAME``."""
    options_class: str
    options: dict[str, Any]
    """Those that differ from their defaults and are no secret."""
    withheld: list[str] = field(default_factory=list)
    """The secret options that shape the environment, and that only the founder knows."""
    boot_keys: Keys | None = None
    dask_keys: Keys | None = None
    """Both are dropped when the cluster ends."""
    expires: float | None = None
    created: float = field(default_factory=time.time)
    holder: list[float] | None = None
    """The process that will delete the cluster when it exits, if any."""
    ended: str | None = None
    """Why it ended."""
    swept: bool = False
    """Whether nothing of it is left in the cloud."""
    past: dict[str, Any] = field(default_factory=dict, repr=False)
    """What outlasts the cluster: see ``deployment.past``."""

    @property
    def has_ended(self) -> bool:
        return bool(self.ended) or (self.holder is not None and not is_running(self.holder))

    @property
    def path(self) -> Path:
        return state_folder("clusters") / f"{self.cluster.id}.json"

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **codec.encode(self)})

    def save(self) -> None:
        if self.path.exists():
            read(self.path)  # a damaged or newer record is never overwritten
        write_atomically(self.path, self.dumps())


def loads(text: str | bytes, what: str) -> Record:
    try:
        fields: dict[str, Any] = json.loads(text)
        if fields["format"] > FORMAT:
            raise RecordError(
                f"{what} has format {fields['format']}, and this version reads up to {FORMAT}.",
                "Upgrade dask_vmprovider.",
            )
        return codec.decode(Record, fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # Not chained: a decoding error holds the text, and so the keys.
        raise RecordError(
            f"{what} is damaged or cut short ({type(error).__name__}).",
            "Restore it from a copy. Without it the cluster can still be listed and deleted.",
        ) from None


def read(path: Path) -> Record:
    return loads(path.read_bytes(), f"The cluster record {path}")


def find(cluster_id: str) -> Record | None:
    path = state_folder("clusters") / f"{cluster_id}.json"
    return read(path) if path.exists() else None


def records() -> Iterator[Record]:
    """All that can be read."""
    for path in sorted(state_folder("clusters").glob("*.json")):
        with contextlib.suppress(RecordError, OSError):
            yield read(path)
