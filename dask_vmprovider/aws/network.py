"""The VPC, and a subnet in each zone. Only reads."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from dask_vmprovider.aws.api import Api, Description, filters
from dask_vmprovider.aws.names import is_id
from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.errors import NetworkError, PermissionDeniedError, VMProviderError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Network:
    vpc: str
    subnets: Mapping[str, str]
    """By zone, best first."""
    zones_by_id: Mapping[str, str] = field(default_factory=dict)


def find_network(api: Api, options: EC2Options) -> Network:
    subnets = _given_subnets(api, options) if options.subnet_id else _chosen_subnets(api, options)
    vpc = subnets[0]["VpcId"]
    by_zone: dict[str, str] = {}
    for subnet in subnets:
        by_zone.setdefault(subnet["AvailabilityZone"], subnet["SubnetId"])
    named = options.availability_zone
    # A named zone with no subnet is a slip, unless subnet_id has narrowed the list on purpose.
    missing = [zone for zone in named if zone not in by_zone]
    if missing and not options.subnet_id:
        raise NetworkError(
            f"{', '.join(missing)} does not exist, or {vpc} has no usable subnet there.",
            f"Choose availability_zone from {', '.join(sorted(by_zone))}.",
        )
    # Local Zones have longer names, higher prices and few machine types, so they come last.
    usual = by_zone if options.subnet_id else sorted(by_zone, key=lambda zone: (len(zone), zone))
    ids = {subnet.get("AvailabilityZoneId", ""): subnet["AvailabilityZone"] for subnet in subnets}
    return Network(vpc, {zone: by_zone[zone] for zone in named or usual if zone in by_zone}, ids)


def nat_advice(api: Api, network: Network) -> str:
    """A line, if the way from these subnets to S3 is a NAT gateway, which bills each GB."""
    service = f"com.amazonaws.{api.region}.s3"
    try:
        by_subnet = _route_tables(api, network.vpc)
        used = (by_subnet.get(each) or by_subnet.get("main") for each in network.subnets.values())
        paying = {
            table["RouteTableId"]
            for table in used
            if table and "NatGatewayId" in _default_route(table)
        }
        if not paying:
            return ""
        wanted = filters({"vpc-id": [network.vpc], "service-name": [service]})
        endpoints = api.pages("describe_vpc_endpoints", "VpcEndpoints", Filters=wanted)
    except VMProviderError as error:
        logger.debug("The way to S3 is unknown: %s", error)
        return ""
    for endpoint in endpoints:
        paying -= paying if endpoint.get("PrivateDnsEnabled") else {*endpoint["RouteTableIds"]}
    if not paying:
        return ""
    return (
        "Traffic to S3 passes a NAT gateway, at about $0.045 a GB. A gateway endpoint is free: "
        f"aws ec2 create-vpc-endpoint --region {api.region} --vpc-id {network.vpc} "
        f"--service-name {service} --route-table-ids {' '.join(sorted(paying))}"
    )


def _given_subnets(api: Api, options: EC2Options) -> list[Description]:
    vpc = options.vpc and _id(api, "vpc", options.vpc)
    within = {"vpc-id": [vpc]} if vpc else {}
    ids = list(dict.fromkeys(_id(api, "subnet", each, within) for each in options.subnet_id))
    subnets = api.pages("describe_subnets", "Subnets", SubnetIds=ids)
    subnets.sort(key=lambda subnet: ids.index(subnet["SubnetId"]))
    vpc = vpc or subnets[0]["VpcId"]
    zones = set()
    for subnet in subnets:
        name, zone = subnet["SubnetId"], subnet["AvailabilityZone"]
        if subnet["VpcId"] != vpc:
            raise NetworkError(
                f"{name} is in {subnet['VpcId']}, not in {vpc}.",
                "Give subnets of one VPC; vpc= can then be left out.",
            )
        if options.availability_zone and zone not in options.availability_zone:
            raise NetworkError(
                f"{name} is in {zone}, which availability_zone does not list.",
                "Leave availability_zone out: the subnet decides it.",
            )
        if zone in zones:
            raise NetworkError(f"subnet_id has two subnets in {zone}.", "Give one for each zone.")
        zones.add(zone)
    return subnets


def _chosen_subnets(api: Api, options: EC2Options) -> list[Description]:
    """The VPC's usable subnets, best first."""
    vpc = _id(api, "vpc", options.vpc) if options.vpc else _default_vpc(api)
    subnets = [
        subnet
        for subnet in api.pages("describe_subnets", "Subnets", Filters=filters({"vpc-id": [vpc]}))
        if subnet["State"] == "available"
        and not (subnet.get("Ipv6Native") or subnet.get("OutpostArn"))
    ]
    if not subnets:
        raise NetworkError(
            f"{vpc} does not exist in {api.region}, or has no IPv4 subnet.",
            "Check vpc= and region=.",
        )
    exits = _exits(api, vpc, subnets)
    # A public address works only behind an internet gateway, and a private one only behind NAT.
    needed = "gateway" if options.public_ip else "nat"
    suited = [subnet for subnet in subnets if exits[subnet["SubnetId"]] == needed]
    if not suited and not options.connects_privately:
        raise NetworkError(
            f"No subnet of {vpc} has a route to an internet gateway, so this computer could not "
            "reach the scheduler.",
            "Add a route, name a subnet with subnet_id=, or pass public_ip=False if this "
            "computer can reach private addresses there.",
        )
    if not options.connects_privately:
        subnets = suited
    elif not options.availability_zone:
        subnets = suited or [s for s in subnets if exits[s["SubnetId"]] == "nat"] or subnets
    return sorted(
        subnets,
        key=lambda subnet: (
            exits[subnet["SubnetId"]] != needed,
            exits[subnet["SubnetId"]] != "nat",
            not subnet["AvailableIpAddressCount"],
            not subnet.get("DefaultForAz"),
            -subnet["AvailableIpAddressCount"],
            subnet["SubnetId"],
        ),
    )


def _id(api: Api, kind: str, given: str, within: Mapping[str, list[str]] | None = None) -> str:
    """The id of a VPC or a subnet that is given by id or by its Name tag."""
    if is_id(given, kind):
        return given
    method = "describe_vpcs" if kind == "vpc" else "describe_subnets"
    wanted = filters({"tag:Name": [given], **(within or {})})
    found = api.pages(method, f"{kind.title()}s", Filters=wanted)
    ids = [str(each[f"{kind.title()}Id"]) for each in found]
    if len(ids) != 1:
        raise NetworkError(
            f"{len(ids) or 'No'} {kind}s in {api.region} are named {given!r}.",
            f"Give an id, such as {ids[0] if ids else kind + '-0123456789abcdef0'}.",
        )
    return ids[0]


def _default_vpc(api: Api) -> str:
    found = api.pages("describe_vpcs", "Vpcs", Filters=filters({"is-default": ["true"]}))
    if not found:
        raise NetworkError(
            f"This account has no default VPC in {api.region}.",
            "Pass vpc= or subnet_id=, or make one with "
            f"`aws ec2 create-default-vpc --region {api.region}`.",
        )
    return str(found[0]["VpcId"])


def _exits(api: Api, vpc: str, subnets: list[Description]) -> dict[str, str]:
    """How each subnet reaches the internet: "gateway", "nat" (or another hop) or ""."""
    try:
        tables = _route_tables(api, vpc)
    except PermissionDeniedError as error:
        logger.debug("Judging subnets by whether they hand out public addresses: %s", error)
        tables = {}
    if not tables:
        public = {s["SubnetId"] for s in subnets if s.get("MapPublicIpOnLaunch")}
        return {
            s["SubnetId"]: "gateway" if s["SubnetId"] in public or not public else "nat"
            for s in subnets
        }
    exits = {key: _exit(table) for key, table in tables.items()}
    return {s["SubnetId"]: exits.get(s["SubnetId"], exits.get("main", "")) for s in subnets}


def _route_tables(api: Api, vpc: str) -> dict[str, Description]:
    """By subnet, and under "main" that of the other subnets."""
    tables = api.pages("describe_route_tables", "RouteTables", Filters=filters({"vpc-id": [vpc]}))
    return {
        "main" if link.get("Main") else link.get("SubnetId", ""): table
        for table in tables
        for link in table.get("Associations", [])
    }


def _default_route(table: Description) -> Description:
    routes = (route for route in table.get("Routes", []) if route.get("State") != "blackhole")
    return next((each for each in routes if each.get("DestinationCidrBlock") == "0.0.0.0/0"), {})


def _exit(table: Description) -> str:
    if not (route := _default_route(table)):
        return ""
    return "gateway" if route.get("GatewayId", "").startswith("igw-") else "nat"
