"""The options of clusters on Compute Engine, and the combinations that cannot work."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from dask_vmprovider.errors import ConfigurationError, MachineTypeError
from dask_vmprovider.gcp import disks, families, names, overrides, parsers
from dask_vmprovider.gcp.names import NAME, REGION, ZONE
from dask_vmprovider.gcp.parsers import CLOUD_PLATFORM, IN_PROJECT, PRIVATE_KEY
from dask_vmprovider.gcp.tpu import catalog as tpu_catalog
from dask_vmprovider.model import SCHEDULER, WORKER, Shape
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.cloud import CloudOptions
from dask_vmprovider.options.declare import Alias, option
from dask_vmprovider.options.proxies import Route

_VM_EXTRAS = ("disk_type", "source_image", "startup_script", "instance_overrides")
_WAYS_TO_BUY = ("reservation", "flex_start")
_TPU_EXTRAS = ("tpu_runtime", "tpu_queue_timeout", "tpu_accept_leak_risk")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GCPOptions(CloudOptions):
    """What ``GCPCluster`` takes."""

    section: ClassVar[str] = "gcp"
    aliases: ClassVar[Mapping[str, Alias]] = {
        **CloudOptions.aliases,
        "project": Alias("projectid"),
        "project_id": Alias("projectid"),
        # Coiled's
        "worker_vm_types": Alias("worker_machine_type"),
        "scheduler_vm_types": Alias("scheduler_machine_type"),
        "tags": Alias("instance_labels"),
        "region": Alias("zone"),
    }

    projectid: str | None = option(
        None,
        parsers.project,
        "The project. By default that of the credentials, or gcloud's.",
        locates=True,
    )
    zone: tuple[str, ...] = option(
        (),
        parsers.places,
        """A zone or a region, or a list of either to try in order. By default the region of
        `near`, or gcloud's zone or region, or else us-central1.""",
        locates=True,
        public=True,
    )
    network: str | None = option(
        None,
        parsers.matching(rf"(?:{IN_PROJECT}global/networks/)?{NAME}", "a network's name or path"),
        """The VPC network, by name or path. By default the subnetwork's, or else "default".""",
    )
    subnetwork: str | None = option(
        None,
        parsers.matching(
            rf"(?:{IN_PROJECT}regions/{REGION}/subnetworks/)?{NAME}", "a subnet's name or path"
        ),
        """The subnet, by name or path. By default the network's only one in the region, or the
        one that is named after the network.""",
    )
    network_projectid: str | None = option(
        None,
        parsers.project,
        "The host project of a shared VPC, which also holds the firewall rules.",
        locates=True,
    )
    network_tags: tuple[str, ...] = option(
        (), parsers.tags, "More network tags for the VMs, for your own firewall rules and routes."
    )
    tunnel: str | None = option(
        None,
        parse.choice("iap"),
        """With "iap", reach the cluster through Identity-Aware Proxy, so that it needs no public
        address, and the firewall admits only Google's tunnel.""",
    )
    machine_type: tuple[str, ...] = option(
        "e2-standard-4",
        parsers.machine_types,
        """The machine type of every VM, or a list to try in order. Custom types such as
        "n2-custom-4-32768" work too.""",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    scheduler_machine_type: tuple[str, ...] = option(
        (),
        parsers.machine_types,
        "Overrides `machine_type` for the scheduler.",
        narrows="machine_type",
        chooses_machine=True,
        lists_machine_types=True,
    )
    worker_machine_type: tuple[str, ...] = option(
        (),
        parsers.machine_types,
        "Overrides `machine_type` for the workers.",
        narrows="machine_type",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    on_host_maintenance: str | None = option(
        None,
        parse.choice("MIGRATE", "TERMINATE"),
        """What a VM does when its host is serviced: "MIGRATE" or "TERMINATE". By default it
        migrates if its type and market allow.
        "TERMINATE" makes `n2-standard-4` the default type.""",
    )
    source_image: str | None = option(
        None,
        parsers.matching(
            rf"(?:{IN_PROJECT}global/images/)?(?:family/)?{NAME}",
            'an image\'s name, URL or path, such as "projects/P/global/images/family/F"',
        ),
        """The boot image, which needs systemd and Python 3.8 or newer: a name in your project,
        a path or a URL, of an image or a family. By default Ubuntu, with any driver needed.""",
        per_group=True,
    )
    disk_type: str | None = option(
        None,
        parsers.named("diskTypes", r"(?:pd|hyperdisk)-[a-z-]+", 'a disk type such as "pd-ssd"'),
        "The boot disk's type. By default a balanced SSD that suits the machine type.",
        per_group=True,
        chooses_machine=False,
    )
    disk_throughput: int | None = option(
        None,
        values.throughput(disks.FREE_THROUGHPUT, disks.MOST_THROUGHPUT),
        """The boot disk's speed in MiB/s, from 140 to 2,400. It takes a Hyperdisk, so a machine
        type that boots from one is picked.""",
        per_group=True,
    )
    reservation: str | None = option(
        None,
        parsers.matching(
            rf"(?:{IN_PROJECT}(?:zones/{ZONE}/)?reservations/)?{NAME}",
            "a reservation's name or path",
        ),
        "A reservation for the workers, by name or path. They get its zone and machine type.",
        per_group=True,
    )
    flex_start: float | None = option(
        None,
        parsers.flex_start,
        """Ask for the workers as flex-start VMs, which wait for GPUs for up to this long (True: an
        hour), and then run for seven days at most.""",
        per_group=True,
    )
    startup_script: bool | None = option(
        None,
        parse.boolean,
        """Boot by a `startup-script`, for an image without cloud-init. By default only Google's
        Debian images do.""",
        per_group=True,
    )
    instance_template: str | None = option(
        None,
        parsers.matching(
            rf"(?:{IN_PROJECT}(?:global|regions/{REGION})/instanceTemplates/)?{NAME}",
            "an instance template's name or path",
        ),
        "An instance template, which supplies whatever the other options leave at its default.",
    )
    placement_policy: str | None = option(
        None,
        parsers.matching(
            rf"(?:{IN_PROJECT}regions/{REGION}/resourcePolicies/)?{NAME}",
            "a placement policy's name or path",
        ),
        "An existing compact placement policy, which keeps the workers close together.",
        per_group=True,
    )
    instance_overrides: Mapping[str, Any] = option(
        {},
        parse.keywords,
        "Raw fields of Compute Engine's `InstanceProperties`, merged over ours. No secrets.",
        per_group=True,
    )
    ssh_keys: tuple[str, ...] = option(
        (),
        parse.many(parsers.ssh_key, commas=False),
        """Public keys for the VMs: "USER:KEY", or a key or .pub file for the user `dask`. SSH
        also needs `extra_ports=[22]`.""",
    )
    extra_ports: tuple[int, ...] = option(
        (), parsers.ports, "More TCP ports to open on every VM, to those who may reach the cluster."
    )
    tpu_type: str | None = option(
        None,
        parsers.matching(
            r"v\d[a-z]*-\d+|(?:ct|tpu)\d[-a-z0-9]+",
            'a TPU type such as "v5litepod-16" or "ct6e-standard-4t"',
        ),
        'Make each worker a TPU slice, such as "v5litepod-16", or a VM such as "ct6e-standard-4t".',
        per_group=True,
        chooses_machine=True,
    )
    tpu_runtime: str | None = option(
        None,
        parsers.matching(r"[\w.-]+", 'a runtime version such as "v2-alpha-tpuv6e"'),
        "The slices' runtime version. By default the usual one of their generation.",
        per_group=True,
    )
    tpu_queue_timeout: float | None = option(
        None,
        parse.duration,
        "Ask for slices as queued resources, which wait for capacity for up to this long.",
        per_group=True,
    )
    tpu_accept_leak_risk: bool = option(
        False,
        parse.boolean,
        """Allow slices that cannot delete themselves. If the client dies, they are billed until
        `reap()`.""",
        per_group=True,
    )
    instance_labels: Mapping[str, str] = option(
        {}, parsers.labels, "Labels for the VMs and their disks."
    )
    service_account: str | None = option(
        None,
        parsers.named(
            "serviceAccounts",
            r"default|[^@\s/]+@[^@\s/]+",
            'a service account\'s address, or "default"',
        ),
        """The VMs' identity, which tasks share: an address, or "default" for the project's
        default account. By default they have none.""",
    )
    instance_scopes: tuple[str, ...] = option(
        (),
        parsers.distinct(parsers.scope),
        """OAuth scopes that limit `service_account`, or else give the VMs the project's default
        account. By default only the account's roles limit it.""",
    )
    service_account_credentials: Mapping[str, Any] | str | None = option(
        None,
        parsers.key_file,
        """A service account's key, or the path of its file, with which to create the VMs. It
        stays on this computer. By default, Application Default Credentials.""",
        secret=True,
        credentials=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.machine_type:
            raise ConfigurationError("machine_type is an empty list.", "Name a type, or drop it.")
        if self.instance_scopes and not (self.service_account or self.instance_template):
            # As in dask-cloudprovider, where every VM has the default account.
            object.__setattr__(self, "service_account", "default")
        if len(self._named_hosts) > 1:
            raise ConfigurationError(
                "network, subnetwork and network_projectid name different projects: "
                f"{', '.join(sorted(self._named_hosts))}.",
                "Give only the subnetwork's path.",
            )
        region = self.subnet_region
        if region and (outside := [z for z in self.zone if names.region_of(z) != region]):
            raise ConfigurationError(
                f"The subnetwork is in {region}, but {outside[0]} is not.",
                "Drop zone, or choose a subnetwork in its region.",
            )
        if self.tunnel and self.public_ingress:
            raise ConfigurationError(
                "tunnel closes the cluster to the internet, and public_ingress=True opens it.",
                "Drop one of them.",
            )
        self.refuse_beside_regions("reservation", "placement_policy")
        check_options(self)
        for group in (SCHEDULER, WORKER):
            check_shape(self, self.shape(group))

    def for_start(self) -> Self:
        options = super().for_start()
        if self.flex_start and not self.is_stated("start_timeout"):
            return options._with(start_timeout=self.start_timeout + self.flex_start)
        return options

    def for_group(self, arguments: Mapping[str, Any]) -> Self:
        given = self.parsed(arguments)
        # A slice has a placement of its own.
        base = replace(self, placement_policy=None) if "tpu_type" in given else self
        options = super(GCPOptions, base).for_group(arguments)
        is_slice = any(map(tpu_catalog.is_slice, options.shape(WORKER).machine_types))
        for name in given.keys() & {*(_VM_EXTRAS if is_slice else _TPU_EXTRAS)}:
            kind = "TPU slices" if is_slice else "a group that is not of TPU slices"
            raise ConfigurationError(f"{name} has no effect on {kind}.", "Drop it.")
        return options

    def extras(self, group: str) -> Mapping[str, Any]:
        theirs = () if group == SCHEDULER else ("placement_policy", *_WAYS_TO_BUY, *_TPU_EXTRAS)
        given = {name: getattr(self, name) for name in (*_VM_EXTRAS, *theirs)}
        defaults = self.declarations()
        return {name: each for name, each in given.items() if each != defaults[name].default}

    def shape(self, group: str) -> Shape:
        throughput = self.disk_throughput if self.gets_fast_disks(group) else None
        shape = replace(super().shape(group), disk_throughput=throughput)
        if self.flex_start and group != SCHEDULER:
            shape = self._queued(shape, self.flex_start)
        if self.tpu_type and group != SCHEDULER:
            return replace(shape, machine_types=(self.tpu_type,))
        is_default = shape.machine_types == self.default_machine_types
        if is_default and throughput and not self.instance_template:
            return replace(shape, machine_types=())
        if is_default and "reservation" in shape.extras:
            return shape
        if is_default and self.on_host_maintenance == "TERMINATE" and not self.instance_template:
            # Programs for dask-cloudprovider often pass this, and an on-demand E2 refuses it.
            return replace(shape, machine_types=("n2-standard-4",))
        return shape

    def _queued(self, shape: Shape, wait: float) -> Shape:
        """A request outlives a client that is killed, so each ends before the cluster would."""
        idle = None if isinstance(self.idle_timeout, str) else self.idle_timeout
        limits = self.max_lifetime, *(() if self.detached else (self.no_client_timeout, idle))
        longest = min(parsers.LONGEST_QUEUE, *(limit or math.inf for limit in limits))
        attempts = min(math.ceil(wait / longest), int(wait // parsers.SHORTEST_QUEUE))
        return replace(shape, queue_timeout=wait / attempts, queue_attempts=attempts)

    def has_default_machine(self, role: str) -> bool:
        return super().has_default_machine(role) and "reservation" not in self.extras(role)

    @property
    def route(self) -> Route:
        return replace(super().route, uses_cloud_tunnel=bool(self.tunnel))

    @property
    def _has_no_public_way_in(self) -> bool:
        return bool(self.tunnel) or super()._has_no_public_way_in

    @property
    def pipes_scheduler(self) -> bool:
        return bool(self.tunnel) or super().pipes_scheduler

    @property
    def ingress_ranges(self) -> tuple[str, ...]:
        if self.tunnel:
            return (names.IAP_RANGE, *self.allow_ingress_from)
        return super().ingress_ranges

    @property
    def needs_worker_vm(self) -> bool:
        return bool(self.reservation or self.flex_start)

    @property
    def named_regions(self) -> tuple[str, ...]:
        named = (*map(names.region_of, self.zone), self.subnet_region)
        return tuple(dict.fromkeys(filter(None, named)))

    def in_region(self, region: str) -> Self:
        return self._with(zone=(region,))

    @property
    def ssh_metadata(self) -> dict[str, str]:
        return {"ssh-keys": "\n".join(self.ssh_keys)} if self.ssh_keys else {}

    def machine_types(self, group: str) -> tuple[str, ...]:
        own = self.scheduler_machine_type if group == SCHEDULER else self.worker_machine_type
        return own or self.machine_type

    @property
    def named_zones(self) -> tuple[str, ...]:
        return tuple(place for place in self.zone if not names.is_region(place))

    @property
    def subnet_region(self) -> str | None:
        return names.part(self.subnetwork or "", "regions")

    @property
    def host_project(self) -> str | None:
        """The network's project, if an option names it."""
        return next(iter(self._named_hosts), None)

    @property
    def _named_hosts(self) -> set[str]:
        in_paths = (names.part(path or "", "projects") for path in (self.network, self.subnetwork))
        return {project for project in (self.network_projectid, *in_paths) if project}


def check_options(options: GCPOptions) -> None:
    try:
        overrides.check(options.instance_overrides)
    except ValueError as error:
        raise ConfigurationError(f"The option 'instance_overrides' {error}.") from None
    if PRIVATE_KEY in options.ssh_keys:
        raise ConfigurationError(
            "ssh_keys holds a private key, but takes public keys.", "Give the .pub file."
        )
    if options.extra_ports and not options.manage_firewall:
        raise ConfigurationError(
            "extra_ports has no effect with manage_firewall=False.", "Drop one of them."
        )
    if not options.security and options.inner_scheduler_port in options.extra_ports:
        raise ConfigurationError(
            "extra_ports would open a scheduler that has no TLS, and runs anyone's code.",
            f"Drop {options.inner_scheduler_port}: the client gets there through the hub.",
        )
    if options.tpu_type:
        for name in ("worker_machine_type", "worker_cpu", "worker_memory"):
            if getattr(options, name):
                raise ConfigurationError(
                    f"tpu_type and {name} both choose the machine.", "Give only one."
                )
    if options.detached and not _has_identity(options):
        raise ConfigurationError(
            "detached=True needs a service_account that may create and delete VMs, with the "
            "cloud-platform scope if instance_scopes is set.",
            "Make one, and pass its address:\n"
            + _account_commands(options.projectid, "roles/compute.instanceAdmin.v1"),
        )


def check_shape(options: GCPOptions, shape: Shape) -> None:
    if shape.max_spot_price is not None:
        raise ConfigurationError(
            "Compute Engine takes no max_spot_price: its spot prices are fixed.", "Drop it."
        )
    disks.check(shape)
    ways = [name for name in _WAYS_TO_BUY if name in shape.extras]
    ways += ["spot_policy"] * (shape.spot_policy != "on-demand")
    if ways[1:]:
        raise ConfigurationError(
            f"{ways[0]} and {ways[1]} are two ways to buy the workers.", "Give only one."
        )
    if "flex_start" in ways and not (shape.gpus or shape.machine_types):
        raise _no_flex_start("A machine with no GPU")
    for machine_type in shape.machine_types:
        is_slice = tpu_catalog.is_slice(machine_type)
        if (is_slice or families.has_tpus(machine_type)) and (shape.gpus or shape.arm):
            raise MachineTypeError(
                f"{machine_type} has TPUs on x86 hosts, and takes neither GPUs nor arm=True.",
                "Ask for those in a group of their own.",
            )
        if is_slice:
            _check_slice(options, machine_type, shape)
        elif error := objection(options, machine_type, shape.gpus, shape):
            raise error


def objection(
    options: GCPOptions, machine_type: str, gpus: int, shape: Shape
) -> ConfigurationError | None:
    """Why a Compute Engine VM of this type cannot be had with these settings."""
    if machine_type.startswith("ct5l"):
        return MachineTypeError(
            f"Compute Engine lists {machine_type}, but only the TPU API makes v5e TPUs.",
            'Pass a tpu_type such as "v5litepod-4".',
        )
    is_flex = "flex_start" in shape.extras
    if is_flex and not (gpus or families.takes_flex_start(machine_type)):
        return _no_flex_start(machine_type)
    if error := disks.objection(machine_type, shape):
        return error
    if families.is_spot_only(machine_type) and shape.spot_policy == "on-demand" and not is_flex:
        return MachineTypeError(
            f"{machine_type} VMs are not sold on demand.",
            'Pass spot=True or flex_start=True, or choose "a3-highgpu-8g", which has eight GPUs.',
        )
    disk_type = shape.extras.get("disk_type")
    if disk_type and not families.boots_from(machine_type, disk_type):
        return ConfigurationError(
            f"{machine_type} VMs cannot boot from a {disk_type} disk.",
            "Drop disk_type, and each machine type gets an SSD that suits it.",
        )
    if "placement_policy" in shape.extras and not families.takes_placement(machine_type):
        return ConfigurationError(
            f"{machine_type} VMs take no placement_policy.",
            'Drop it, or choose a worker_machine_type such as "n2-standard-8".',
        )
    markets = {shape.spot_policy != "on-demand", shape.spot_policy == "spot"}
    for spot in markets if options.on_host_maintenance else ():
        required = families.required_maintenance(machine_type, spot, gpus)
        if required not in (None, options.on_host_maintenance):
            return ConfigurationError(
                f"{'Spot' if spot else 'On-demand'} {machine_type} VMs{' with GPUs' * bool(gpus)} "
                f"do not allow on_host_maintenance={options.on_host_maintenance!r}.",
                "Drop it, and each VM gets the setting that it needs.",
            )
    return None


def _no_flex_start(machine: str) -> MachineTypeError:
    return MachineTypeError(
        f"{machine} is not sold with flex_start, which is for GPUs, TPU VMs and H4D.",
        "Add worker_gpu=1 and a gpu_type, or drop flex_start.",
    )


def _has_identity(options: GCPOptions) -> bool:
    scopes = options.instance_scopes or [CLOUD_PLATFORM]
    return bool(options.service_account) and CLOUD_PLATFORM in scopes


def _check_slice(options: GCPOptions, tpu_type: str, shape: Shape) -> None:
    tpu_catalog.describe(tpu_type)
    if (shape.disk_size or 0) > tpu_catalog.DISK_GB:
        raise ConfigurationError(
            f"The hosts of a TPU slice have {tpu_catalog.DISK_GB} GB disks, not {shape.disk_size}.",
            "Lower filesystem_size for this group.",
        )
    given = {"disk_throughput": shape.disk_throughput, "local_ssd": shape.local_ssd, **shape.extras}
    for name in ("placement_policy", "disk_throughput", "local_ssd", *_WAYS_TO_BUY):
        if given.get(name):
            raise ConfigurationError(f"TPU slices take no {name}.", "Drop it.")
    if not _has_identity(options) and not shape.extras.get("tpu_accept_leak_risk"):
        raise ConfigurationError(
            "A TPU slice is billed until it is deleted, even when powered off. To delete itself "
            "if this client dies, it needs a service_account with the cloud-platform scope.",
            "Pass tpu_accept_leak_risk=True to do without, or make one and pass its address:\n"
            + _account_commands(options.projectid, "roles/tpu.admin"),
        )


def _account_commands(project: str | None, role: str) -> str:
    """Shell lines that make a service account with this role, which may attach itself to VMs."""
    project = project or "PROJECT"
    email = f"dask-vm@{project}.iam.gserviceaccount.com"
    member = f"--member serviceAccount:{email}"
    return (
        "gcloud services enable cloudresourcemanager.googleapis.com iam.googleapis.com "
        f"--project {project}\n"
        f"gcloud iam service-accounts create dask-vm --project {project}\n"
        f"gcloud projects add-iam-policy-binding {project} {member} --role {role}\n"
        f"gcloud iam service-accounts add-iam-policy-binding {email} {member} "
        "--role roles/iam.serviceAccountUser"
    )
