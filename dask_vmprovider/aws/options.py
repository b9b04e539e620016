"""The options of clusters on EC2."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from dask_vmprovider.aws import names, overrides
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.model import LABEL_PREFIX, SCHEDULER, Shape
from dask_vmprovider.options import parse, values
from dask_vmprovider.options.cloud import CloudOptions
from dask_vmprovider.options.declare import Alias, option

_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
MOST_TAGS = 43
"""EC2 allows 50 on a resource, and a VM has seven of ours."""
LOWEST_SPOT_PRICE = 0.001
FREE_THROUGHPUT, FREE_IOPS = 125, 3000
"""What the price of a gp3 volume includes."""


def _like(pattern: str, example: str) -> parse.Parser[str]:
    def read(value: Any) -> str:
        text = parse.text(value)
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must look like {example!r}")
        return text

    return read


def _distinct(item: parse.Parser[str]) -> parse.Parser[tuple[str, ...]]:
    return lambda value: tuple(dict.fromkeys(parse.many(item)(value)))


_instance_types = _distinct(_like(r"[a-z0-9-]+\.[a-z0-9-]+", "m6i.xlarge"))


def _regions(value: Any) -> str | tuple[str, ...]:
    found = _distinct(_like(_REGION, "us-east-2"))(value)
    if not found:
        raise ValueError("must look like 'us-east-2'")
    return found if found[1:] else found[0]


def _reservation(value: Any) -> str:
    return _like(r"cr-[0-9a-f]{8,17}", "cr-0123456789abcdef0")(
        names.resource("capacity-reservation")(value)
    )


def _tags(value: Any) -> dict[str, str]:
    tags = parse.mapping(parse.verbatim)(value)
    if len(tags) > MOST_TAGS:
        raise ValueError(f"may hold at most {MOST_TAGS} tags")
    for key, text in tags.items():
        if key.lower().startswith(("aws:", LABEL_PREFIX)):
            raise ValueError(f"has the key {key!r}, but 'aws:' and {LABEL_PREFIX!r} are reserved")
        if not key.strip() or len(key) > 127 or len(text) > 256:
            raise ValueError(
                f"has the entry {key!r}, but a key takes 1 to 127 characters and a value up to 256"
            )
    return tags


def region_of(zone: str) -> str:
    return re.split(r"(?<=\d)(?=\D)", zone)[0]


def check_spot_price(price: float | None) -> None:
    if price is not None and price <= LOWEST_SPOT_PRICE:
        raise ConfigurationError(
            f"max_spot_price is {price}, and EC2 takes only more than {LOWEST_SPOT_PRICE}.",
            "Raise it, or leave it out to pay at most the on-demand price.",
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EC2Options(CloudOptions):
    """What ``EC2Cluster`` takes."""

    section: ClassVar[str] = "ec2"
    aliases: ClassVar[Mapping[str, Alias]] = {
        **CloudOptions.aliases,
        "security_group": Alias("security_groups"),
        # Coiled's
        "worker_vm_types": Alias("worker_instance_type"),
        "scheduler_vm_types": Alias("scheduler_instance_type"),
        "tags": Alias("instance_tags"),
    }

    region: str | tuple[str, ...] | None = option(
        None,
        _regions,
        """A region, or a list to try in order. By default that of `availability_zone` or `near`,
        then the AWS CLI's, then us-east-1.""",
        locates=True,
        public=True,
    )
    profile: str | None = option(
        None,
        parse.text,
        "The AWS CLI profile to use, which may be one for SSO or for a role.",
        credentials=True,
        of_this_computer=True,
    )
    availability_zone: tuple[str, ...] = option(
        (),
        _distinct(_like(_REGION + "[a-z-][a-z0-9-]*", "us-east-2a")),
        "The permitted zones, best first. By default all that have a subnet and the machine type.",
        locates=True,
        public=True,
    )
    ami: str | None = option(
        None,
        names.resource("image"),
        """The machine image, which needs cloud-init, systemd and Python 3.8 or newer. By default
        the current Ubuntu LTS or, for GPUs, AWS's Ubuntu with NVIDIA's driver.""",
    )
    instance_type: tuple[str, ...] = option(
        "m6i.xlarge",
        _instance_types,
        "The machine type of every VM, or a list to try in order.",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    scheduler_instance_type: tuple[str, ...] = option(
        (),
        _instance_types,
        "`instance_type` for the scheduler alone.",
        narrows="instance_type",
        chooses_machine=True,
        lists_machine_types=True,
    )
    worker_instance_type: tuple[str, ...] = option(
        (),
        _instance_types,
        "`instance_type` for the workers alone.",
        narrows="instance_type",
        per_group=True,
        chooses_machine=True,
        lists_machine_types=True,
    )
    vpc: str | None = option(
        None,
        names.resource("vpc"),
        "The VPC. By default that of `subnet_id`, or the region's default one.",
    )
    subnet_id: tuple[str, ...] = option(
        (),
        _distinct(names.resource("subnet")),
        "A subnet, or one for each zone. By default one is chosen in each zone of the VPC.",
    )
    security_groups: tuple[str, ...] = option(
        (),
        _distinct(names.resource("security-group")),
        "Ids or names of your own security groups. With these, no group is made or changed.",
    )
    key_name: str | None = option(
        None,
        names.resource("key-pair"),
        "An EC2 key pair. To log in, also pass `extra_ports=[22]`.",
    )
    iam_instance_profile: str | None = option(
        None,
        names.instance_profile,
        """The VMs' identity, which tasks inherit: an instance profile's name or ARN,
        `{"Name": ...}` or `{"Arn": ...}`. With `detached`, it is the scheduler's alone.""",
    )
    iam_policies: tuple[str, ...] = option(
        (),
        _distinct(names.policy),
        """Names or ARNs of IAM policies, such as "AmazonS3ReadOnlyAccess". The VMs get a role with
        these, which is made for the cluster and removed with it.""",
        makes_resources=True,
    )
    instance_tags: Mapping[str, str] = option({}, _tags, "More tags for each VM.")
    volume_tags: Mapping[str, str] = option({}, _tags, "More tags for each disk.")
    enable_detailed_monitoring: bool = option(
        False, parse.boolean, "CloudWatch metrics every minute, which AWS charges for."
    )
    disk_type: str | None = option(
        None,
        parse.choice("gp3", "gp2", "standard"),
        "The boot disk's EBS volume type. By default gp3.",
        per_group=True,
        chooses_machine=False,
    )
    disk_throughput: int | None = option(
        None,
        values.throughput(FREE_THROUGHPUT, 2000),
        "The boot disk's speed in MiB/s, from 125, which is the default and free, to 2,000.",
        per_group=True,
    )
    reservation: str | None = option(
        None,
        _reservation,
        "The id or ARN of a capacity reservation for the workers, which get its zone and type.",
        per_group=True,
    )
    extra_ports: tuple[int, ...] = option(
        (),
        lambda value: tuple(sorted(set(parse.many(parse.port)(value)))),
        "More TCP ports to open on every VM, to the same addresses as the mutual-TLS ports.",
    )
    placement_group: str | None = option(
        None,
        names.resource("placement-group"),
        "An existing placement group to launch the VMs in.",
        per_group=True,
    )
    launch_template: str | None = option(
        None,
        names.launch_template,
        """A launch template, as `NAME` or `NAME:VERSION`, for the settings that the other options
        leave open.""",
    )
    instance_overrides: Mapping[str, Any] = option(
        {},
        overrides.fields,
        "Raw fields of EC2's RunInstances, merged over ours.",
        per_group=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_spot_price(self.max_spot_price)
        if not self.instance_type:
            raise ConfigurationError(
                "instance_type is an empty list.", "Name a machine type, or leave it out."
            )
        if self.availability_zone and len(self.named_regions) > 1:
            raise ConfigurationError(
                f"availability_zone={list(self.availability_zone)} is not all in "
                f"{self.region if isinstance(self.region, str) else 'one region'}.",
                "A cluster lives in one region: name only zones of it, or only list regions.",
            )
        self.refuse_beside_regions("ami", "vpc", "subnet_id", "reservation")
        if self.disk_throughput and self.disk_type not in (None, "gp3"):
            raise ConfigurationError(
                f"disk_throughput cannot be set on a {self.disk_type} disk.", "Drop disk_type."
            )
        if self.reservation and self.spot_policy != "on-demand":
            raise ConfigurationError(
                "A reservation holds on-demand VMs, not spot ones.", "Drop one of the two options."
            )
        if self.security_groups and self.allow_ingress_from:
            raise ConfigurationError(
                "allow_ingress_from has no effect with your own security_groups.",
                "Put the ranges in your group's rules, or drop security_groups.",
            )
        if self.extra_ports and not self.makes_security_group:
            raise ConfigurationError(
                "extra_ports has no effect when no security group is made.",
                "Open them in your own group, or drop security_groups and manage_firewall=False.",
            )
        if not self.security and self.inner_scheduler_port in self.extra_ports:
            raise ConfigurationError(
                f"extra_ports would open Dask's port {self.inner_scheduler_port}, which "
                "security=False leaves unprotected.",
                "Drop one of them.",
            )
        if self.iam_policies and self.iam_instance_profile and not self.detached:
            raise ConfigurationError(
                "iam_policies and iam_instance_profile both give the VMs an identity.",
                "Give only one.",
            )

    @property
    def makes_roles(self) -> bool:
        return bool(self.iam_policies) or (self.detached and not self.iam_instance_profile)

    def extras(self, group: str) -> Mapping[str, Any]:
        own = ["disk_type", "placement_group", "instance_overrides"]
        own += [] if group == SCHEDULER else ["reservation"]
        return {name: getattr(self, name) for name in own if getattr(self, name)}

    def shape(self, group: str) -> Shape:
        throughput = self.disk_throughput if self.gets_fast_disks(group) else None
        return replace(super().shape(group), disk_throughput=throughput)

    def has_default_machine(self, role: str) -> bool:
        return super().has_default_machine(role) and "reservation" not in self.extras(role)

    @property
    def needs_worker_vm(self) -> bool:
        return bool(self.reservation)

    @property
    def named_regions(self) -> tuple[str, ...]:
        listed = (self.region,) if isinstance(self.region, str) else self.region or ()
        return tuple(dict.fromkeys([*listed, *map(region_of, self.availability_zone)]))

    def in_region(self, region: str) -> Self:
        return self._with(region=region)

    @property
    def named_zones(self) -> tuple[str, ...]:
        return self.availability_zone

    @property
    def makes_security_group(self) -> bool:
        return self.manage_firewall and not self.security_groups

    @property
    def makes_firewall(self) -> bool:
        return self.makes_security_group

    def machine_types(self, group: str) -> tuple[str, ...]:
        narrow = self.scheduler_instance_type if group == SCHEDULER else self.worker_instance_type
        return narrow or self.instance_type
