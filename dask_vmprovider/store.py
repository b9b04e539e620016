"""The only local state: each cluster's record and last logs, which only their owner can read."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import locket
import psutil

from dask_vmprovider._support import codec
from dask_vmprovider._support.folders import state_folder as state_folder
from dask_vmprovider._support.folders import state_path, unusable
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.tail import Entry
from dask_vmprovider.agent.wire import write_atomically
from dask_vmprovider.errors import RecordError
from dask_vmprovider.model import ClusterIdentity, slug
from dask_vmprovider.transport.tls import Keys

FORMAT = protocol.VERSION
_FOLDER = "clusters"
_LOGS_FOLDER = "logs"
"""Apart from the records, all of which most commands read."""
_MOST_LOGS = 200
_LOCK_SECONDS = 10

Logs = dict[str, list[Entry]]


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
    """Both are dropped when the cluster is gone."""
    expires: float | None = None
    created: float = field(default_factory=time.time)
    holder: list[float] | None = None
    """The process that will delete the cluster when it exits, if any."""
    ended: str | None = None
    """Why it ended."""
    ended_between: list[Any] | None = None
    """The earliest and the latest time at which it can have. The first release kept none."""
    last_seen: float | None = None
    """When its hub last answered a process on this computer, to within a minute."""
    limits: dict[str, float | None] = field(default_factory=dict)
    ends_with_script: bool = False
    """Both tell what may have ended it, if nobody saw that."""
    results: str | None = None
    """The folder or URL of its batch, if it runs one."""
    warm: dict[str, Any] = field(default_factory=dict, repr=False)
    """If it is kept for later runs, what it was given: see ``manage.warm``."""
    swept: bool = False
    """Whether nothing of it is left in the cloud."""
    past: dict[str, Any] = field(default_factory=dict, repr=False)
    """What outlasts the cluster: see ``session.history``."""
    format: int = FORMAT
    """The version of the protocol that the cluster started with, and speaks for life."""

    @property
    def has_ended(self) -> bool:
        return bool(self.ended) or (self.holder is not None and not is_running(self.holder))

    @property
    def is_held(self) -> bool:
        """Whether its founder is still there, and will note how it ends."""
        return self.holder is not None and not self.has_ended

    def goes_by(self, name: str) -> bool:
        return slug(name) in (slug(self.cluster.name), self.cluster.id)

    def mark_gone(self, swept: bool = True) -> None:
        """Note that the cluster has been torn down."""
        self.swept, self.boot_keys, self.dask_keys = swept, None, None
        self.warm = {}

    def dumps(self) -> str:
        return json.dumps(codec.encode(self))


def loads(text: str | bytes, what: str) -> Record:
    try:
        fields: dict[str, Any] = json.loads(text)
        if fields["format"] > FORMAT:
            raise RecordError(
                f"{what} has format {fields['format']}, and this version reads up to {FORMAT}.",
                "Upgrade dask_vmprovider.",
            )
        return codec.decode(Record, fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        # Not chained: a decoding error holds the text, and so the keys.
        raise RecordError(
            f"{what} is damaged or cut short ({type(error).__name__}).",
            "Restore it from a copy. Without it the cluster can still be listed and deleted.",
        ) from None


def read(path: Path) -> Record:
    return loads(path.read_bytes(), f"The cluster record {path}")


def find(cluster_id: str) -> Record | None:
    path = _path(cluster_id)
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unusable(path.parent, error) from error


def records() -> Iterator[Record]:
    """All that can be read."""
    with contextlib.suppress(OSError):
        for path in sorted(state_path(_FOLDER).glob("*.json")):
            with contextlib.suppress(RecordError, OSError):
                yield read(path)


def count() -> int:
    """Of all records, those that cannot be read too."""
    return len(list(state_path(_FOLDER).glob("*.json")))


def latest(cloud: str, name: str, live_first: bool = False) -> Record | None:
    """The newest record of this name or id."""
    named = [record for record in records() if record.cloud == cloud and record.goes_by(name)]
    return max(named, key=lambda each: (live_first and not each.ended, each.created), default=None)


def create(record: Record) -> None:
    """Save a record, unless this computer has one of that cluster already."""
    with _locked():
        if find(record.cluster.id) is None:
            write_atomically(_path(record.cluster.id), record.dumps())


def update(cluster_id: str, change: Callable[[Record], None]) -> None:
    """Change the saved record, if there is one, with no other process in between.

    An ending is never undone, and a damaged or newer record is never overwritten.
    """
    if find(cluster_id) is None:
        return
    with _locked():
        before = read(_path(cluster_id))
        record = copy.copy(before)
        change(record)
        if before.ended:
            record.ended, record.ended_between = before.ended, before.ended_between
        record.swept |= before.swept
        if before.boot_keys is None:
            record.boot_keys = record.dask_keys = None
        write_atomically(_path(cluster_id), record.dumps())


def logs(cluster_id: str) -> Logs:
    """By VM. Empty if there are none, or they are damaged."""
    try:
        saved = json.loads((state_path(_LOGS_FOLDER) / f"{cluster_id}.json").read_bytes())
        return {
            vm: [(float(at), str(source), bool(bad), str(text)) for at, source, bad, text in lines]
            for vm, lines in saved.items()
        }
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def update_logs(cluster_id: str, change: Callable[[Logs], Logs]) -> None:
    """For a cluster that has a record. Only the latest clusters' logs are kept."""
    if not os.path.exists(_path(cluster_id)):
        return
    with _locked():
        folder = state_folder(_LOGS_FOLDER)
        write_atomically(folder / f"{cluster_id}.json", json.dumps(change(logs(cluster_id))))
        for path in sorted(folder.glob("*.json"), key=os.path.getmtime)[:-_MOST_LOGS]:
            path.unlink()


def _path(cluster_id: str) -> Path:
    return state_path(_FOLDER) / f"{cluster_id}.json"


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    folder = state_folder(_FOLDER)
    try:
        with locket.lock_file(folder.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            yield
    except locket.LockError as error:
        raise RecordError(
            f"Another process has held the lock on {folder} for {_LOCK_SECONDS} s.",
            "Wake or end that process, and try again.",
        ) from error
    except RecordError:
        raise
    except OSError as error:
        raise unusable(folder, error) from error
