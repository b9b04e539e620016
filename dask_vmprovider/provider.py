"""What a cloud must do. Providers translate; policy lives above them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from dask_vmprovider.errors import VMProviderError
from dask_vmprovider.model import VM, ClusterIdentity, LaunchRequest, Offering, Resource, Shape


@dataclass(frozen=True)
class Launched:
    """The VMs that a launch made and, if they are too few, why."""

    vms: Sequence[VM]
    shortfall: VMProviderError | None = None


@dataclass(frozen=True)
class Site:
    """What the rest of the library needs to know of the place where the VMs run."""

    description: str
    """For people: the cloud, with its project or region."""
    location: Mapping[str, str] = field(default_factory=dict)
    """The options that find this place again, such as the region. No secrets."""
    guest: Mapping[str, Any] = field(default_factory=dict)
    """For the agent: ``kind`` names a module of ``agent.clouds``, which gets the rest."""
    identity_hint: str = ""
    """If the VMs have no cloud identity: the option that would give them one."""
    firewall_hint: str = ""
    """What to check when the scheduler's ports cannot be reached."""


@dataclass(frozen=True)
class TaskCredentials:
    """A short-lived token for the user's tasks."""

    secret: Mapping[str, Any] = field(repr=False)
    """JSON for this cloud's module of ``agent.clouds``, which serves it to the SDKs."""
    expires: float
    """Seconds since the epoch."""


class Provider(Protocol):
    """One cloud, built from its options with no network call.

    Methods block and are thread-safe. Those that teardown uses also work at interpreter exit,
    when no thread can start (``_support.threads.in_parallel`` does).
    They retry passing faults for a short while (``retry.retrying``), and raise only errors of
    ``dask_vmprovider.errors``. Every method works without an earlier ``prepare``, but ``launch``.
    """

    def site(self) -> Site:
        """Find the credentials and the project or region. Creates nothing."""

    def offerings(self, shape: Shape) -> list[Offering]:
        """The on-demand offerings of the shape's machine types in the permitted zones.

        Best first: by machine type, then by zone. Never empty: a machine type or zone that
        does not exist raises, as does a part of the shape that this cloud cannot honour.
        """

    def prepare(self, cluster: ClusterIdentity, offerings: Sequence[Offering]) -> None:
        """Find the images and the network for these offerings, then make the firewall.

        Creates nothing billable, and nothing at all until every look-up has passed. May be
        called again with more offerings.
        """

    def launch(self, request: LaunchRequest) -> Launched:
        """Create up to ``request.count`` labelled VMs, without waiting for them to boot.

        Repeating a request creates nothing new and returns the same VMs. ``TransientError``
        means that the outcome is unknown; any other error, that nothing was created.
        """

    def list_vms(self, cluster_id: str | None) -> list[VM]:
        """The cluster's VMs, stopped ones too. New VMs may be missing.

        With None, those of all our clusters, in every zone of the project or region.
        """

    def delete(self, vms: Sequence[VM]) -> None:
        """Start deleting the VMs and their disks. One that is already gone is a success.

        A failure for one VM does not spare the others; it is raised after all were tried.
        """

    def leftovers(self, cluster_id: str | None) -> list[Resource]:
        """What bears the cluster's mark, and will not go with a VM.

        With None, that of all our clusters, and the shared firewall rules that no VM uses.
        """

    def remove(self, resource: Resource) -> None:
        """Delete a leftover. Raises ``TransientError`` while something still depends on it."""

    def removal_command(self, things: Sequence[VM | Resource]) -> str:
        """Shell lines with which a person removes these."""

    def console(self, vm: VM) -> str:
        """The end of the serial console, or "" if the cloud will not give it."""

    def task_credentials(self) -> TaskCredentials:
        """A fresh short-lived token of the user's, never a long-lived key."""
