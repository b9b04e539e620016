"""The nouns that every layer shares."""

from __future__ import annotations

import getpass
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

SCHEDULER = "scheduler"
"""The group that holds the scheduler's VM."""
WORKER = "worker"
"""The default group of workers."""

LABEL_PREFIX = "dask-vm-"
CLUSTER_LABEL = "dask-vm-cluster"
NAME_LABEL = "dask-vm-name"
OWNER_LABEL = "dask-vm-owner"
GROUP_LABEL = "dask-vm-group"
FORMAT_LABEL = "dask-vm-format"
PAUSED_LABEL = "dask-vm-paused"
BAKE_LABEL = "dask-vm-bake"
"""On an image and its snapshots: the id of the cluster that baked it."""
LABEL_FORMAT = "1"

Architecture = Literal["x86_64", "aarch64"]
SpotPolicy = Literal["on-demand", "spot", "spot_with_fallback"]


def slug(text: str, limit: int = 63) -> str:
    """Reduce text to what every cloud accepts in a label's value and in a name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:limit].rstrip("-")


def vm_name(cluster_id: str, group: str, number: int) -> str:
    """The one name of a claim, of its VM and of its Dask worker."""
    return f"dask-{cluster_id}-{group}-{number}"


def claim_name(worker_name: str) -> str:
    """The claim behind a Dask worker, which is ``CLAIM`` or ``CLAIM.PROCESS``."""
    return worker_name.partition(".")[0]


@dataclass(frozen=True)
class ClusterIdentity:
    """What marks a resource as one cluster's."""

    id: str
    name: str
    owner: str

    @classmethod
    def new(cls, name: str | None = None) -> ClusterIdentity:
        cluster_id = secrets.token_hex(5)
        try:
            owner = getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            owner = ""
        return cls(cluster_id, name or f"dask-{cluster_id}", slug(owner) or "unknown")

    def labels(self, group: str | None = None) -> dict[str, str]:
        labels = {
            CLUSTER_LABEL: self.id,
            NAME_LABEL: slug(self.name) or self.id,
            OWNER_LABEL: self.owner,
            FORMAT_LABEL: LABEL_FORMAT,
        }
        return labels if group is None else {**labels, GROUP_LABEL: group}

    def image_labels(self) -> dict[str, str]:
        """An image keeps ``CLUSTER_LABEL``, and so goes with the cluster, until it is finished."""
        return {**self.labels(), BAKE_LABEL: self.id}


@dataclass(frozen=True)
class Shape:
    """The machines that a group asks for."""

    machine_types: tuple[str, ...]
    """Best first. If there are none, they are picked by ``cpus``, ``memory`` and ``gpus``."""
    spot_policy: SpotPolicy = "on-demand"
    max_spot_price: float | None = None
    """In USD an hour for one VM."""
    cpus: int = 0
    memory: int = 0
    gpus: int = 0
    gpu_type: str | None = None
    arm: bool = False
    disk_size: int | None = None
    """In GB."""
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Settings that only the cloud's own provider understands. JSON."""
    local_ssd: bool | None = None
    """True asks for local NVMe disks, and False leaves alone those that a machine has."""
    disk_throughput: int | None = None
    """The boot disk's, in MiB/s."""
    queue_timeout: float | None = None
    """Seconds for which one request may wait in the cloud's queue."""
    queue_attempts: int = 0
    """How many such requests are made in a row, before the group gives up."""


@dataclass(frozen=True)
class Group:
    """VMs that are alike."""

    name: str
    shape: Shape
    processes: int = 1
    worker_class: str = "distributed.Nanny"
    worker_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    gpus: int = 0
    """How many each VM must show."""

    @property
    def resources(self) -> Mapping[str, float]:
        """The Dask resources of each worker process."""
        return self.worker_options.get("resources") or {}


@dataclass(frozen=True)
class Offering:
    """A machine type in a zone on a market: the unit that runs out."""

    zone: str
    machine_type: str
    architecture: Architecture
    cpus: int
    memory: int
    """In bytes."""
    spot: bool = False
    gpus: int = 0
    """Built in or attached."""
    gpu_type: str = ""
    hosts: int = 1
    """More than one for a TPU slice. The other figures are one host's."""
    burstable: bool = False
    """Its cores are shared or rationed, so it is used only when named."""
    local_ssd: int = 0
    """GB of local NVMe disks, built in or attached."""

    def __str__(self) -> str:
        return f"{'spot ' if self.spot else ''}{self.machine_type} in {self.zone}"


@dataclass(frozen=True)
class Price:
    """One claim's, in USD an hour. None is unknown."""

    machine: float | None = None
    """With its GPUs and all its hosts."""
    disk: float | None = None

    @property
    def total(self) -> float | None:
        return None if self.machine is None or self.disk is None else self.machine + self.disk


@dataclass(frozen=True)
class LaunchRequest:
    """One batch of VMs, numbered ``first`` to ``first + count - 1`` within their group."""

    cluster: ClusterIdentity
    group: Group
    first: int
    count: int
    offering: Offering
    user_data: str = field(repr=False)
    token: str
    """A UUID. The same token never creates a second batch."""
    max_lifetime: float | None = None
    """Seconds from now after which the cloud should delete the VMs, if it can."""

    @property
    def names(self) -> list[str]:
        numbers = range(self.first, self.first + self.count)
        return [vm_name(self.cluster.id, self.group.name, number) for number in numbers]

    @property
    def labels(self) -> dict[str, str]:
        return self.cluster.labels(self.group.name)


class VMState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    """Powered on, which says nothing of the guest's boot."""
    STOPPED = "stopped"
    """Powered off, or on the way there, with its disk still billed."""
    DELETING = "deleting"
    """Certain to go, or gone and still listed, with no further call from us."""


@dataclass(frozen=True)
class VM:
    """A VM as the cloud last described it."""

    id: str
    """What the provider needs to delete it."""
    name: str
    """As given by :func:`vm_name`."""
    labels: Mapping[str, str]
    zone: str
    machine_type: str
    state: VMState
    created: float
    """Seconds since the epoch."""
    spot: bool = False
    private_address: str | None = None
    public_address: str | None = None
    reason: str = ""
    """The cloud's words on why it stopped, if any."""
    hosts: tuple[str, ...] = ()
    """The private address of every host, if there are several."""
    queued: bool = False
    """It is pending in the cloud's queue, neither booting nor billed."""
    remedy: str = ""
    """Set if the cloud ended it for a reason that will last, and so is no preemption."""
    stopped: float | None = None
    """When it was powered off, if it is and the cloud says."""

    @property
    def cluster_id(self) -> str:
        return self.labels[CLUSTER_LABEL]

    @property
    def group(self) -> str:
        return self.labels.get(GROUP_LABEL, "")

    @property
    def alive(self) -> bool:
        return self.state in (VMState.PENDING, VMState.RUNNING)

    def __str__(self) -> str:
        return f"VM {self.name} in {self.zone}"


def newest_scheduler(vms: Iterable[VM]) -> VM | None:
    """A cluster that has passed a region by may still be listed with its scheduler there."""
    return max((vm for vm in vms if vm.group == SCHEDULER), key=lambda vm: vm.created, default=None)


@dataclass(frozen=True)
class Resource:
    """Something of ours that is not a VM: a disk, a firewall rule, a spot request."""

    kind: str
    id: str
    cluster_id: str | None
    """None for firewall rules that clusters share."""
    zone: str = ""
    created: float | None = field(default=None, compare=False)
    """Seconds since the epoch. ``reap`` spares young resources, and takes None for old."""
    prepared: bool = field(default=False, compare=False)
    """It is free, and made by ``prepare``, which may be long before the first VM."""

    def __str__(self) -> str:
        return f"{self.kind} {self.id}" + (f" in {self.zone}" if self.zone else "")


class Stage(StrEnum):
    """Where a claim is on its way from a wish to a working VM, and back."""

    REQUESTED = "requested"
    BOOTING = "booting"
    INSTALLING = "installing"
    STARTING = "starting"
    JOINED = "joined"
    DRAINING = "draining"
    PAUSED = "paused"
    DELETED = "deleted"
