"""What a provider may do beyond ``Provider``. An option that needs a missing one is refused."""

from __future__ import annotations

import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.model import VM, ClusterIdentity, Group, Offering, Price, Shape

T = TypeVar("T")


@runtime_checkable
class Catalogue(Protocol):
    def catalogue(self, shape: Shape) -> list[Offering]:
        """Every on-demand offering in the permitted zones, fitting or not, best zone first.

        Where GPUs are attached and not built in, also the machines that can take the shape's.
        Each must be fit for ``prepare`` and ``launch``. Leaves out what plain VMs cannot use.
        """


@runtime_checkable
class PriceList(Protocol):
    def prices(self, offerings: Sequence[Offering], shape: Shape) -> dict[Offering, Price]:
        """The prices of these, spot ones too, with the shape's boot disk. Needs no ``prepare``.

        What the credentials or the price service do not give is unknown: it never raises for
        that, and never guesses. It copes with hundreds of offerings in a few calls.
        """

    def disk_size(self, offering: Offering, shape: Shape) -> int:
        """The GB of boot disk that a claim is billed for."""


@dataclass(frozen=True)
class Quota:
    id: str
    """Unique among the account's quotas, those of other regions too."""
    name: str
    """For people, as in "the quota CPUS in us-central1" without its first two words."""
    limit: float
    used: float


@dataclass(frozen=True)
class Allowance:
    """What an account may launch, as far as that could be read."""

    quotas: Sequence[Quota] = ()
    machine_types: Collection[str] | None = None
    """The only ones that it may launch, if its plan has such a list."""
    restriction: str = ""
    """Sentences that say why it has that list, and how to lift it."""
    smaller_types: Sequence[str] = ()
    """General machine types that the default may give way to, best first. Each can run Dask."""
    smaller_disks: Sequence[int] = ()
    """The same for the default boot disk, in GB. Each holds the default image."""


@runtime_checkable
class Quotas(Protocol):
    def allowance(self) -> Allowance:
        """Leaves out what cannot be read, and never raises for that. Needs no ``prepare``."""

    def quota_use(self, offering: Offering, shape: Shape) -> Mapping[str, float]:
        """How much of each quota one claim takes, by ``Quota.id``. Calls nothing."""

    def quota_request(self, quota: Quota, wanted: float) -> str:
        """The shell command that asks the cloud to raise a quota."""


@runtime_checkable
class CapacityAdvice(Protocol):
    def obtainability(
        self, offerings: Sequence[Offering], shape: Shape, count: int
    ) -> Mapping[Offering, float]:
        """From 0 to 1, how likely ``count`` VMs are to be had on the shape's first market.

        Leaves out what the cloud does not say, and never raises for that. Needs no ``prepare``.
        """


@dataclass(frozen=True)
class Bucket:
    regions: tuple[str, ...]
    """Where VMs read it most cheaply, best first."""
    place: str
    """For people, as the end of "it is in"."""


@runtime_checkable
class Buckets(Protocol):
    def locate_bucket(self, url: str) -> Bucket:
        """Raises ``PermissionDeniedError`` if it exists, but the cloud will not say where."""

    def read_price(self, bucket: Bucket, region: str) -> float:
        """About what a GB costs that VMs in a region read from it, in USD. Calls nothing."""

    def bucket_advice(self) -> str:
        """A line, if the VMs' way to this cloud's buckets costs more than it need."""


@runtime_checkable
class Pausing(Protocol):
    def stop(self, vms: Sequence[VM]) -> None:
        """Start stopping the VMs, and keep their disks. They then list as STOPPED."""

    def start(self, vms: Sequence[VM]) -> None:
        """Start stopped VMs, waiting out those that are still stopping."""

    def relabel(self, vms: Sequence[VM], labels: Mapping[str, str | None]) -> None:
        """Set these labels, remove those that are None, and keep the rest."""


@runtime_checkable
class Tunnels(Protocol):
    """For options whose ``route`` uses the cloud's own tunnel."""

    tunnel_resume_seconds: float
    """For how long a tunnel that has dropped may yet resume."""

    def open_tunnel(self, vm: VM, port: int, timeout: float) -> socket.socket:
        """A socket, with that timeout, that leads to the port. Raises ``OSError``."""

    def check_tunnel(self, port: int) -> str:
        """With no VM: raise what is sure to fail, and return a sentence on what may."""


@runtime_checkable
class Admission(Protocol):
    """For ``allow_ingress_from="me"``."""

    def admit(self, cluster: ClusterIdentity, computer: str, ranges: Sequence[str]) -> None:
        """Let these reach the cluster's ports, in place of what that computer had before.

        ``computer`` is eight hexadecimal digits. If the firewall has gone, this makes nothing.
        """


@runtime_checkable
class AutoShutdown(Protocol):
    """For VMs that are billed when powered off, and may not delete themselves."""

    def postpone_shutdown(self, vms: Sequence[VM]) -> float | None:
        """Put off the time at which the cloud stops billing them, and return the earliest.

        Called every few minutes. None, with no call to the cloud, if they have no such time.
        """


@dataclass(frozen=True)
class Image:
    """A machine image that ``bake`` has made."""

    name: str
    id: str
    state: str
    """ready, or unfinished: its bake is under way, or was killed and awaits ``reap``."""
    architecture: str
    owner: str
    created: float
    size: int | None
    """The bytes that are billed."""
    monthly_cost: float | None
    """In USD."""
    option: Mapping[str, str]
    """The keyword that starts a cluster from it."""
    bake: str
    """The id of the cluster that made it."""


@runtime_checkable
class Baking(Protocol):
    def check_image_name(self, name: str) -> None:
        """Raise if it is taken, or if the credentials may not make an image."""

    def create_image(self, cluster: ClusterIdentity, vm: VM, name: str) -> None:
        """Begin an image of a running VM's boot disk, with ``cluster.image_labels()``.

        Until it is finished, it is among the cluster's ``leftovers``.
        """

    def finish_image(self, cluster: ClusterIdentity) -> Image | None:
        """None until the cloud is done. Then take ``CLUSTER_LABEL`` off it."""

    def images(self) -> list[Image]:
        """Those with ``BAKE_LABEL``."""

    def delete_image(self, image: Image) -> None:
        """With its snapshots."""


@dataclass(frozen=True)
class Finding:
    """The result of one of ``doctor``'s checks."""

    check: str
    passed: bool
    detail: str
    fix: str = ""


def run_check(check: str, step: Callable[[], str]) -> Finding:
    """``step`` returns what it found, or raises."""
    try:
        return Finding(check, True, step())
    except VMProviderError as error:
        return Finding(check, False, error.cause, error.remedy)


@runtime_checkable
class Helpdesk(Protocol):
    def diagnose(self) -> list[Finding]:
        """Check credentials, APIs, permissions, network and quota. Creates and raises nothing."""

    def console_url(self, cluster_id: str) -> str:
        """The page of the cloud's web console that lists the cluster's VMs."""

    def ssh_command(self, vm: VM) -> list[str]:
        """The command that opens a shell on the VM, or an error that says what that needs."""


@runtime_checkable
class SelfControl(Protocol):
    """For ``detached=True``, with which ``prepare`` gives the scheduler's VM an identity."""

    def use_vm_identity(self) -> None:
        """From now on take credentials from this VM's metadata service, and from nowhere else.

        Called first of all. ``prepare`` must then only look things up, since the client has
        made the firewall and the identity. ``leftovers`` leaves out what it may not remove.
        """

    def check_control(self, cluster: ClusterIdentity, group: Group, offering: Offering) -> None:
        """Raise ``PermissionDeniedError``, naming all that is missing to run such workers."""


def require(provider: object, ability: type[T], wish: str) -> T:
    if not isinstance(provider, ability):
        raise ConfigurationError(
            f"{wish} is not possible with {type(provider).__name__}.", "Do without it."
        )
    return provider
