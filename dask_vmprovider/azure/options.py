"""The options of clusters on Azure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dask_vmprovider.azure import names, overrides, parsers
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import SCHEDULER
from dask_vmprovider.options import parse
from dask_vmprovider.options.cloud import CloudOptions
from dask_vmprovider.options.declare import Alias, option

_OWN_NETWORK = ("vnet", "subnet", "security_group")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AzureOptions(CloudOptions):
    """What ``AzureVMCluster`` takes."""

    section: ClassVar[str] = "azure"
    subsections: ClassVar[tuple[str, ...]] = ("azurevm",)
    aliases: ClassVar[Mapping[str, Alias]] = {
        **CloudOptions.aliases,
        "region": Alias("location"),
        "subscription": Alias("subscription_id"),
        "extra_options": Alias("extra_vm_options"),
        # Coiled's
        "worker_vm_types": Alias("worker_vm_size"),
        "scheduler_vm_types": Alias("scheduler_vm_size"),
    }

    subscription_id: str | None = option(
        None,
        parsers.subscription,
        "The subscription. By default `AZURE_SUBSCRIPTION_ID`, then the Azure CLI's.",
        locates=True,
    )
    resource_group: str | None = option(
        None,
        parsers.group_name,
        "An existing resource group to use. By default each cluster gets one, which goes with it.",
        locates=True,
    )
    location: str | tuple[str, ...] | None = option(
        None,
        parsers.locations,
        """A region, or a list to try in order. By default that of `zone`, `near` or
        `resource_group`, then the Azure CLI's, then eastus.""",
        locates=True,
        public=True,
    )
    zone: tuple[str, ...] = option(
        (),
        parsers.zones,
        """The permitted availability zones, best first, such as 1 or "eastus-1". By default Azure
        places the VMs anywhere in the region.""",
        locates=True,
        public=True,
    )
    near: str | None = option(
        None,
        parsers.storage_account,
        """Data in whose region to run, such as "abfs://data@ACCOUNT.dfs.core.windows.net". The
        storage account must be in this subscription.""",
    )
    vm_size: tuple[str, ...] = option(
        ("Standard_D4s_v5", "Standard_D4as_v5", "Standard_D4s_v6", "Standard_D4as_v6"),
        parsers.sizes,
        "The machine type of every VM, or a list to try in order.",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    scheduler_vm_size: tuple[str, ...] = option(
        (),
        parsers.sizes,
        "`vm_size` for the scheduler alone.",
        narrows="vm_size",
        chooses_machine=True,
        lists_machine_types=True,
    )
    worker_vm_size: tuple[str, ...] = option(
        (),
        parsers.sizes,
        "`vm_size` for the workers alone.",
        narrows="vm_size",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    vm_image: str | Mapping[str, str] | None = option(
        None,
        parsers.image,
        """The machine image: an id, "PUBLISHER:OFFER:SKU:VERSION", or a mapping with some of those
        four. It needs cloud-init, systemd and Python 3.8 or newer. By default the current Ubuntu
        LTS or, for GPUs, Microsoft's Ubuntu with NVIDIA's driver.""",
    )
    marketplace_plan: Mapping[str, str] | None = option(
        None,
        parsers.plan,
        "The `name`, `publisher` and `product` of a paid image's plan. It implies `vm_image`.",
    )
    filesystem_size: int | None = option(
        None,
        parsers.disk_size,
        """The boot disk in GB, which takes Dask's spill where there is no local disk. By default 64
        for the default images, and otherwise the image's size. 4,095 at most.""",
        per_group=True,
    )
    disk_type: str | None = option(
        None,
        parse.choice("Premium_LRS", "StandardSSD_LRS", "Standard_LRS"),
        "The boot disk's kind. By default Premium SSD, or Standard SSD if the size takes no other.",
        per_group=True,
        chooses_machine=False,
    )
    vnet: str | None = option(
        None,
        parsers.resource(names.NETWORKS),
        "A virtual network's id, or its name in `resource_group`. By default one is made.",
    )
    subnet: str | None = option(
        None,
        parsers.resource(rf"{names.NETWORKS}/[\w.-]+/subnets"),
        "A subnet's id, or its name in `vnet`. By default the first that can hold VMs.",
    )
    security_group: str | None = option(
        None,
        parsers.resource(names.SECURITY_GROUPS),
        """Your own network security group's id, or its name in `resource_group`. It is not
        changed, and need only open `scheduler_port`.""",
    )
    public_ip: bool = option(
        True,
        parse.boolean,
        "Give the scheduler a public address, unless `public_ingress` is false.",
    )
    worker_public_ip: bool = option(
        False,
        parse.boolean,
        "Give every VM a public address, for a subnet with no other way to the internet.",
    )
    extra_ports: tuple[int, ...] = option(
        (),
        lambda value: tuple(sorted(set(parse.many(parse.port)(value)))),
        "More TCP ports to open on every VM, to the same addresses as the mutual-TLS ports.",
    )
    ssh_keys: tuple[str, ...] = option(
        (),
        parse.many(parsers.public_key, commas=False),
        "Public keys, or their files, for the user `dask`. To log in, add `extra_ports=[22]`.",
        secret=True,
    )
    managed_identity: str | None = option(
        None,
        parsers.resource(names.IDENTITIES),
        """A user-assigned identity's id, or its name in `resource_group`. The VMs get it in place
        of the one that is made for the cluster, and tasks inherit it.""",
    )
    accept_billing_risk: bool = option(
        False,
        parse.boolean,
        "Start even if your rights give no way to end the billing after the client is killed.",
    )
    tags: Mapping[str, str] = option({}, parsers.tags, "More tags for all that is made.")
    extra_vm_options: Mapping[str, Any] = option(
        {},
        overrides.fields,
        "Raw fields of a VM's properties, such as `proximity_placement_group`.",
        per_group=True,
    )

    def __post_init__(self) -> None:
        for name, value in overrides.as_options(self.extra_vm_options).items():
            if getattr(self, name) not in (value, self.declarations()[name].parsed_default()):
                raise ConfigurationError(
                    f"extra_vm_options and {name} disagree.", f"Give only {name}."
                )
            object.__setattr__(self, name, value)
        object.__setattr__(self, "extra_vm_options", overrides.properties(self.extra_vm_options))
        super().__post_init__()
        if not self.vm_size:
            raise ConfigurationError(
                "vm_size is an empty list.", "Name a machine type, or leave it out."
            )
        if self.zone and len(self.named_regions) > 1:
            raise ConfigurationError(
                f"zone={list(self.zone)} is not all in one region.",
                "A cluster lives in one region: name only zones of it, or only list regions.",
            )
        self.refuse_beside_regions(*_OWN_NETWORK)
        self._check_names()
        self._check_firewall()

    def _check_names(self) -> None:
        if self.subnet and not (self.vnet or self.subnet.startswith("/")):
            raise ConfigurationError("subnet is a name, in no vnet.", "Add vnet, or give its id.")
        for name in ("vnet", "security_group", "managed_identity"):
            if not (self.resource_group or (getattr(self, name) or "/").startswith("/")):
                raise ConfigurationError(
                    f"{name} is a name, in no resource group.",
                    "Add resource_group, or give its id.",
                )

    def _check_firewall(self) -> None:
        if self.worker_public_ip and not self.public_ip:
            raise ConfigurationError("worker_public_ip contradicts public_ip=False.", "Drop one.")
        for name in ("allow_ingress_from", "extra_ports"):
            if getattr(self, name) and not self.makes_firewall:
                raise ConfigurationError(
                    f"{name} has no effect when no security group is made.",
                    "Put it in your own group's rules, or drop security_group and "
                    "manage_firewall=False.",
                )
        if not self.security and self.inner_scheduler_port in self.extra_ports:
            raise ConfigurationError(
                f"extra_ports would open Dask's port {self.inner_scheduler_port}, which "
                "security=False leaves unprotected.",
                "Drop one of them.",
            )

    def for_start(self) -> Self:
        is_new_network = not (self.resource_group or self.vnet or self.subnet)
        if is_new_network and (self.connects_privately or not self.has_security_group):
            raise ConfigurationError(
                "The network that is made for this cluster can be reached only by a public address "
                "and with its own security group.",
                "Name your network with vnet or subnet, or leave those settings at their defaults.",
            )
        shared = [name for name in ("resource_group", *_OWN_NETWORK) if getattr(self, name)]
        if self.detached and shared and not self.managed_identity:
            raise ConfigurationError(
                f"detached=True with {shared[0]} would give the scheduler's VM rights over what is "
                "not this cluster's.",
                "Give those rights to an identity yourself, and pass it as managed_identity.",
            )
        options = super().for_start()
        if self.security_group and not self.is_stated("hub_port"):
            # A group that was made for dask-cloudprovider opens no port for the hub.
            return options._with(hub_port=options.scheduler_port)
        return options

    @property
    def owns_extras(self) -> bool:
        return True

    @property
    def makes_firewall(self) -> bool:
        return self.manage_firewall and not self.security_group

    @property
    def has_security_group(self) -> bool:
        return self.manage_firewall or bool(self.security_group)

    @property
    def named_regions(self) -> tuple[str, ...]:
        listed = (self.location,) if isinstance(self.location, str) else self.location or ()
        implied = (zone.rpartition("-")[0] for zone in self.zone)
        return tuple(dict.fromkeys([*listed, *filter(None, implied)]))

    def in_region(self, region: str) -> Self:
        return self._with(location=region)

    @property
    def named_zones(self) -> tuple[str, ...]:
        return self.zone

    def machine_types(self, group: str) -> tuple[str, ...]:
        narrow = self.scheduler_vm_size if group == SCHEDULER else self.worker_vm_size
        return narrow or self.vm_size

    def extras(self, group: str) -> Mapping[str, Any]:
        faces_outside = group == SCHEDULER and self.public_ip and self.public_ingress is not False
        own = {
            "public_ip": faces_outside or self.worker_public_ip,
            "disk_type": self.disk_type,
            "extra_vm_options": self.extra_vm_options,
        }
        return {name: value for name, value in own.items() if value}
