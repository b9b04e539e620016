"""Every error that the library raises, classed by what the caller does next."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any


class VMProviderError(Exception):
    """The root of our errors: a cause, a remedy and, where one is to blame, the VM."""

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        *,
        vm: str | None = None,
        stage: str | None = None,
        log: Sequence[str] = (),
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.vm = vm
        self.stage = stage
        self.log = tuple(log)

    @property
    def summary(self) -> str:
        """The message without the log."""
        where = f"VM {self.vm} (stage: {self.stage}): " if self.vm else ""
        return f"{where}{self.cause} {self.remedy}".rstrip()

    def __str__(self) -> str:
        if not self.log:
            return self.summary
        lines = textwrap.indent("\n".join(self.log), "    ")
        return f"{self.summary}\nIts last lines:\n{lines}"


class ConfigurationError(VMProviderError, ValueError):
    """An option or the account must change. Trying again will not help."""


class APIDisabledError(ConfigurationError):
    """The cloud's API is not enabled for this project, account or region."""


class PermissionDeniedError(ConfigurationError):
    """The credentials are valid but lack a permission, which the message names."""


class ImageError(ConfigurationError):
    """The machine image does not exist, or does not suit the machine type."""


class MachineTypeError(ConfigurationError):
    """The machine type does not exist, or is not sold in the chosen zones."""


class NetworkError(ConfigurationError):
    """The network, subnet or security group does not exist or cannot be used."""


class PackageError(ConfigurationError):
    """The environment cannot be built for the VMs. Raised before any VM exists."""


class CredentialsError(VMProviderError):
    """There are no credentials, or they have expired. The remedy is the login command."""


class CapacityError(VMProviderError):
    """The cloud has no such VM to give now. Another offering may work."""


class QuotaError(VMProviderError):
    """The account may not have more. The message names the quota and its limit."""

    zone_prefix: str | None = None
    """What the names of the zones that share the quota begin with. None for the one zone."""


class AccountHoldError(VMProviderError):
    """The cloud is checking the account, and launches nothing until it has. It is tried again."""


class BudgetError(VMProviderError):
    """More VMs would take the cluster above ``max_hourly_cost``."""


class TransientError(VMProviderError):
    """Throttling, a server error or a lost reply. The call may or may not have taken effect."""


class PartialListingError(TransientError):
    """The cloud left some zones out of a listing, so what is not in it may still exist."""

    vms: Sequence[Any] = ()
    """The ``VM`` objects that it did list."""


class BootError(VMProviderError):
    """A VM was created but did not come to run Dask, or stopped doing so."""


class BootTimeoutError(BootError, TimeoutError):
    """A VM did not join within ``boot_timeout``."""


class UnreachableError(BootError):
    """The scheduler VM runs, but this computer cannot connect to it."""


class BootstrapError(BootError):
    """A line of ``extra_bootstrap`` failed."""


class InstallError(BootError):
    """Installing Python, the packages or the container image failed on a VM."""


class IndexUnreachableError(InstallError):
    """A VM has no route to the package index."""


class GPUError(BootError):
    """A VM's GPUs do not show."""


class CrashError(BootError):
    """The scheduler or a worker process exited."""


class OutOfMemoryError(BootError):
    """A VM ran out of memory."""


class OutOfDiskError(BootError):
    """A VM ran out of disk."""


class WaitTimeoutError(VMProviderError, TimeoutError):
    """The workers that were waited for did not all arrive in time."""


class ClusterEndedError(VMProviderError):
    """The cluster no longer exists. The message says when and why it ended.

    Attributes
    ----------
    reason
        Why it ended, such as "it was closed". Empty if this object has only been detached.
    earliest
        With ``latest``, when it ended, in seconds since the epoch. They differ if nobody saw it.
    latest
        See ``earliest``.
    """

    reason: str = ""
    earliest: float | None = None
    latest: float | None = None


class ClusterExistsError(ConfigurationError):
    """A live cluster already has this name."""


class ClusterNotFoundError(VMProviderError, LookupError):
    """No cluster has this name. The message lists those that are near it."""


class ClusterGoneError(ClusterEndedError, ClusterNotFoundError):
    """The cluster of this name has ended, and the cloud has no VM of it any more."""


class RecordError(VMProviderError):
    """A cluster's local record cannot be read."""


# Not a RuntimeError: distributed's synchronous close() swallows those.
class LeakError(VMProviderError):
    """Teardown could not finish. The message lists what is left and how to remove it."""


class VMProviderWarning(UserWarning):
    """The cluster works, but not quite as asked."""
