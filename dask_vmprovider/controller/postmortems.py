"""Getting a failed VM's last lines into its error, before the VM is deleted."""

from __future__ import annotations

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.controller.claims import Claim
from dask_vmprovider.controller.events import LogRead, ReadLog
from dask_vmprovider.controller.plan import Verdict

READ_SECONDS = 10.0
"""How long a failure waits for its log."""
_MOST_AT_ONCE = 3
"""When a whole batch fails, a few logs say as much as all of them."""
_STALE_AFTER = 60.0


class Postmortems:
    def __init__(self) -> None:
        self._asked: dict[str, Instant] = {}
        self._lines: dict[str, tuple[str, ...]] = {}

    def done(self, event: LogRead) -> None:
        if event.call.vm.name in self._asked:
            self._lines[event.call.vm.name] = event.lines

    def complete(
        self, verdicts: list[tuple[Claim, Verdict]], now: Instant
    ) -> tuple[list[tuple[Claim, Verdict]], list[ReadLog]]:
        """The verdicts to act on now, and the logs to read. The others will be reached again."""
        for name in [name for name, at in self._asked.items() if now.since(at) > _STALE_AFTER]:
            del self._asked[name]
            self._lines.pop(name, None)
        mute = [(claim, v.error) for claim, v in verdicts if v.error and not v.error.log]
        reads, is_waiting = [], False
        for claim, error in mute[:_MOST_AT_ONCE]:
            assert claim.vm
            if claim.name not in self._asked:
                self._asked[claim.name] = now
                reads.append(ReadLog(claim.vm, bool(claim.report)))
            if claim.name in self._lines:
                error.log = self._lines[claim.name]
            else:
                is_waiting |= now.since(self._asked[claim.name]) < READ_SECONDS
        # Those with a log last, since the last error is the one that a wait raises.
        return [(c, v) for c, v in reversed(verdicts) if not (is_waiting and v.error)], reads
