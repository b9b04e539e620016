"""The last lines of a cluster's logs, which are kept beside its record and outlast it.

The agents have masked the secrets in them.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence

from dask_vmprovider import store
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.tail import Entry, tail
from dask_vmprovider.agent.journal import LONGEST_LINE, printable
from dask_vmprovider.controller.snapshot import Snapshot
from dask_vmprovider.errors import RecordError, VMProviderError
from dask_vmprovider.session.core import Session

SIZE = 256 << 10
SECONDS = 2.0
"""The longest that fetching them may hold anything up."""
_VMS_IN_VERSION_1 = 3
_CONSOLE_LINES = 200


def fetch(session: Session, seconds: float = SECONDS) -> None:
    """Add what the hub has, if it gives it in time."""
    control, now = session.control, session.snapshot()
    if not (now.status.hub_answers and (hub := control.hub())):
        return
    request = protocol.LogFilter(size=SIZE)
    if session.record.format == 1:  # its hub sends each log whole
        request = protocol.LogFilter(names=_most_telling(now))
    with contextlib.suppress(OSError):
        logs = control.clock.run_within(seconds, lambda: hub.call(protocol.LOGS, request, seconds))
        add(session.record, logs)


def fetch_at_end(session: Session, seconds: float, why: VMProviderError) -> None:
    """With no hub to ask, the scheduler's console and the errors' lines are all there is."""
    deadline, now = Deadline(seconds, session.control.clock), session.snapshot()
    fetch(session, seconds)
    have = read(session.record)
    vm = now.scheduler and now.scheduler.vm
    if vm and vm.name not in have and not (now.status.paused or deadline.has_passed):
        with contextlib.suppress(TimeoutError, VMProviderError):
            text = deadline.clock.run_within(deadline.left, lambda: session.provider.console(vm))
            add_console(session.record, vm.name, text, time.time())
            have = read(session.record)
    of_errors = {
        error.vm: _entries(error.log, time.time())
        for error in (*now.errors, why)
        if error.vm and error.vm not in have
    }
    add(session.record, of_errors)


def add_console(record: store.Record, vm: str, text: str, at: float) -> None:
    """A console's lines have no times, so all get ``at``. Those that the hub gave are left out."""
    known = {entry[3] for entry in read(record).get(vm, ())}
    lines = (line.split("dask-vm: ", 1)[-1] for line in text.splitlines()[-_CONSOLE_LINES:])
    add(record, {vm: _entries((line for line in lines if line not in known), at)})


def add(record: store.Record, logs: Mapping[str, Sequence[Entry]]) -> None:
    """Older lines stay while there is room, since a hub that restarts forgets them."""

    def merged(saved: store.Logs) -> store.Logs:
        for vm, entries in logs.items():
            old = saved.get(vm, [])
            known = set(old)
            new = (entry for entry in entries if tuple(entry) not in known)
            saved[vm] = sorted([*old, *new], key=lambda entry: entry[0])
        return tail(saved, SIZE)

    if any(logs.values()):
        with contextlib.suppress(RecordError):  # saving the record has warned of the folder
            store.update_logs(record.cluster.id, merged)


def read(record: store.Record) -> store.Logs:
    return store.logs(record.cluster.id)


def _entries(lines: Iterable[str], at: float) -> list[Entry]:
    texts = (printable(line)[:LONGEST_LINE] for line in lines)
    return [(at, "system", "error" in text.lower(), text) for text in texts if text]


def _most_telling(now: Snapshot) -> list[str]:
    first = [now.scheduler.name] if now.scheduler else []
    failed = [error.vm for error in reversed(now.errors) if error.vm]
    return list(dict.fromkeys([*first, *failed, *now.claims]))[:_VMS_IN_VERSION_1]
