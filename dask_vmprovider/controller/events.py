"""What goes into ``Controller.step``, and the effects that come out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dask_vmprovider._support.clock import Instant
from dask_vmprovider.agent import protocol
from dask_vmprovider.controller.claims import Launch
from dask_vmprovider.controller.commands import Command
from dask_vmprovider.controller.state import GroupSpec
from dask_vmprovider.controller.state import Log as Log
from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import VM
from dask_vmprovider.provider import Launched

# Calls: effects that do I/O. Each is answered by exactly one outcome.


@dataclass(frozen=True, eq=False)
class PollHub:
    address: str
    message: protocol.Poll
    sent: Instant


@dataclass(frozen=True, eq=False)
class ListVMs:
    term: int | None
    began: Instant
    expected: frozenset[str]
    """The claims that had a VM by then. Of others the listing says nothing."""


@dataclass(frozen=True, eq=False)
class LaunchVMs:
    term: int
    launch: Launch
    spec: GroupSpec
    hub: str | None
    """The private address at which the VMs find their hub. None for the scheduler's."""


@dataclass(frozen=True, eq=False)
class DeleteVMs:
    term: int
    vms: Sequence[VM]


@dataclass(frozen=True, eq=False)
class ReadLog:
    vm: VM
    has_reported: bool


@dataclass(frozen=True, eq=False)
class Resolved:
    """One of this controller's commands has a result, which the hub holds."""

    id: str
    error: VMProviderError | None


Call = PollHub | ListVMs | LaunchVMs | DeleteVMs | ReadLog
Effect = Call | Resolved | Log


# Outcomes.


@dataclass(frozen=True, eq=False)
class PollDone:
    call: PollHub
    reply: protocol.PollReply | VMProviderError


@dataclass(frozen=True, eq=False)
class ListDone:
    call: ListVMs
    vms: Sequence[VM] | VMProviderError


@dataclass(frozen=True, eq=False)
class LaunchDone:
    call: LaunchVMs
    result: Launched
    is_unexpected: bool = False
    """The shortfall is a fault of ours or of the SDK, which may have struck after the launch."""


@dataclass(frozen=True, eq=False)
class DeleteDone:
    call: DeleteVMs
    error: VMProviderError | None


@dataclass(frozen=True, eq=False)
class LogRead:
    call: ReadLog
    lines: tuple[str, ...]


Outcome = PollDone | ListDone | LaunchDone | DeleteDone | LogRead


# From the timer and from the session.


@dataclass(frozen=True, eq=False)
class Tick:
    """Time has passed."""


@dataclass(frozen=True, eq=False)
class Refresh:
    """Somebody is waiting: poll now and, with ``listing``, list too."""

    listing: bool = False


@dataclass(frozen=True, eq=False)
class Found:
    """The founder's machines are chosen, and it may launch."""

    specs: Sequence[GroupSpec]
    expires: float | None
    most_workers: int | None = None
    """If the account has room for fewer than were asked for."""


@dataclass(frozen=True, eq=False)
class Suspend:
    """The founder, which has no hub yet, takes no round until the next ``Found``."""


@dataclass(frozen=True, eq=False)
class Relocate:
    """The founder has deleted its VMs, and will try another region."""

    reason: str


@dataclass(frozen=True, eq=False)
class Connect:
    """The hub is at this address. None while the scheduler's VM is stopped."""

    address: str | None
    is_paused: bool = False
    """What the VMs' labels say, until the hub has answered."""


@dataclass(frozen=True, eq=False)
class Submit:
    id: str
    command: Command


@dataclass(frozen=True, eq=False)
class Note:
    error: VMProviderError


@dataclass(frozen=True, eq=False)
class Resign:
    """Give up the lease, and do not ask for it again."""


@dataclass(frozen=True, eq=False)
class Stop:
    """Start no more calls, but for those that the next two events ask for."""


@dataclass(frozen=True, eq=False)
class LastPoll:
    """After ``Stop``: give up the lease, and learn what another leader has under way."""


@dataclass(frozen=True, eq=False)
class Settle:
    """After ``Stop``: repeat each launch whose outcome is unknown."""


@dataclass(frozen=True, eq=False)
class Swept:
    """Teardown has deleted the VMs."""


Input = (
    Tick
    | Refresh
    | Found
    | Suspend
    | Relocate
    | Connect
    | Submit
    | Note
    | Resign
    | Stop
    | LastPoll
    | Settle
    | Swept
)
