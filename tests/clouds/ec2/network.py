"""VPCs, subnets, routes and security groups."""

import ipaddress
import re
import time
from dataclasses import dataclass, field

from tests.clouds.ec2.capacity import zone_id
from tests.clouds.ec2.listing import by_id, filtered, page, specified_tags, tag_list
from tests.clouds.ec2.wire import Refusal, invalid, new_id, require

_GROUP_TEXT = re.compile(r"[a-zA-Z0-9 ._\-:/()#,@\[\]+=&;{}!$*]{1,255}")


@dataclass(eq=False)
class SecurityGroup:
    name: str
    vpc: str
    description: str = "A group of the user's"
    tags: dict = field(default_factory=dict)
    rules: list = field(default_factory=list)
    """Each is (protocol, first port, last port, an address range or a group's id)."""
    notes: dict = field(default_factory=dict)
    """The descriptions, by rule."""
    created: float = 0.0
    id: str = field(default_factory=lambda: new_id("sg"))

    def describe(self):
        permissions = {}
        for protocol, first, last, source in self.rules:
            blank = {"IpProtocol": protocol, "FromPort": first, "ToPort": last}
            blank |= {"IpRanges": [], "Ipv6Ranges": [], "UserIdGroupPairs": []}
            permission = permissions.setdefault((protocol, first, last), blank)
            if source.startswith("sg-"):
                permission["UserIdGroupPairs"].append({"GroupId": source})
            elif ":" in source:
                permission["Ipv6Ranges"].append({"CidrIpv6": source})
            else:
                note = self.notes.get((protocol, first, last, source))
                permission["IpRanges"].append({"CidrIp": source, "Description": note})
        return {
            "GroupId": self.id,
            "GroupName": self.name,
            "VpcId": self.vpc,
            "Description": self.description,
            "Tags": tag_list(self.tags),
            "IpPermissions": list(permissions.values()),
        }


class Network:
    def __init__(self, cloud):
        self.cloud = cloud
        self.vpcs, self.subnets, self.groups = {}, {}, {}
        self.route_tables, self.endpoints = [], []
        self.default_vpc = self.add_vpc(default=True)
        for zone in reversed(cloud.zones):
            subnet = self.subnets[self.add_subnet(self.default_vpc, zone, route=None)]
            subnet.update(DefaultForAz=True, MapPublicIpOnLaunch=True)

    def add_vpc(self, default=False):
        """A VPC, with the main route table and the default group that EC2 gives each."""
        vpc = new_id("vpc")
        block = "172.31.0.0/16" if default else f"10.{len(self.vpcs)}.0.0/16"
        self.vpcs[vpc] = {"VpcId": vpc, "IsDefault": default, "CidrBlock": block}
        self._add_routes(vpc, {"Main": True}, "internet" if default else None)
        group = self.add_group(vpc, "default")
        group.rules.append(("-1", None, None, group.id))
        return vpc

    def add_subnet(self, vpc, zone, route="internet", addresses=4091):
        """``route`` is "internet", "nat", or None for the VPC's main table."""
        subnet = new_id("subnet")
        number = sum(each["VpcId"] == vpc for each in self.subnets.values())
        self.subnets[subnet] = {
            "SubnetId": subnet,
            "VpcId": vpc,
            "AvailabilityZone": zone,
            "AvailabilityZoneId": zone_id(zone),
            "CidrBlock": self.vpcs[vpc]["CidrBlock"].replace("0.0/16", f"{16 * number}.0/20"),
            "State": "available",
            "DefaultForAz": False,
            "MapPublicIpOnLaunch": False,
            "AvailableIpAddressCount": addresses,
        }
        if route:
            self._add_routes(vpc, {"Main": False, "SubnetId": subnet}, route)
        return subnet

    def add_gateway_endpoint(self, vpc, service):
        tables = [each["RouteTableId"] for each in self.route_tables if each["VpcId"] == vpc]
        name = f"com.amazonaws.{self.cloud.region}.{service}"
        self.endpoints.append({"VpcId": vpc, "ServiceName": name, "RouteTableIds": tables})

    def add_group(self, vpc, name, **fields):
        group = SecurityGroup(name, vpc, **fields)
        self.groups[group.id] = group
        return group

    def remove_default_vpc(self):
        vpc, self.default_vpc = self.default_vpc, None
        del self.vpcs[vpc]
        self.subnets = {k: each for k, each in self.subnets.items() if each["VpcId"] != vpc}
        self.groups = {k: each for k, each in self.groups.items() if each.vpc != vpc}
        self.route_tables = [each for each in self.route_tables if each["VpcId"] != vpc]

    def _add_routes(self, vpc, association, route):
        routes = [{"DestinationCidrBlock": self.vpcs[vpc]["CidrBlock"], "GatewayId": "local"}]
        if route:
            key, prefix = ("NatGatewayId", "nat") if route == "nat" else ("GatewayId", "igw")
            routes.append({"DestinationCidrBlock": "0.0.0.0/0", key: new_id(prefix)})
        routes = [{**each, "State": "active"} for each in routes]
        table = {"VpcId": vpc, "Associations": [association], "Routes": routes}
        self.route_tables.append({"RouteTableId": new_id("rtb"), **table})

    def _faces_internet(self, subnet):
        tables = {
            each["Associations"][0].get("SubnetId"): each["Routes"]
            for each in self.route_tables
            if each["VpcId"] == subnet["VpcId"]
        }
        routes = tables.get(subnet["SubnetId"], tables[None])
        return any(route.get("GatewayId", "").startswith("igw-") for route in routes)

    def admits(self, machine, port, source):
        if isinstance(source, str):
            if not self._faces_internet(machine.subnet):
                return False
            address, groups = ipaddress.ip_address(source), []
        elif source.subnet["VpcId"] == machine.subnet["VpcId"]:
            # A guest's own address is on loopback, so its subnet's stands in for it.
            address = ipaddress.ip_network(source.subnet["CidrBlock"])[4]
            groups = [group.id for group in source.groups]
        else:
            return False
        return any(
            origin in groups if origin.startswith("sg-") else address in _range(origin)
            for group in machine.groups
            for protocol, first, last, origin in group.rules
            if protocol == "-1" or (protocol == "tcp" and first <= port <= last)
        )

    def free_addresses(self, subnet):
        used = sum(m.subnet is subnet and m.state != "deleted" for m in self.cloud.machines)
        return subnet["AvailableIpAddressCount"] - used

    def find_subnets(self, ids):
        return by_id(self.subnets, ids, "InvalidSubnetID.NotFound", "subnet ID")

    def find_groups(self, ids):
        return by_id(self._known_groups(), ids, "InvalidGroup.NotFound", "security group")

    def named_groups(self, names, vpc):
        known = {each.name: each for each in self._known_groups().values() if each.vpc == vpc}
        for name in set(names) - known.keys():
            words = f"The security group '{name}' does not exist in VPC '{vpc}'"
            raise Refusal("InvalidGroup.NotFound", words)
        return [known[name] for name in names]

    def require_default_vpc(self):
        if not self.default_vpc:
            raise Refusal("VPCIdNotSpecified", "No default VPC for this user")
        return self.default_vpc

    def _known_groups(self):
        return {k: group for k, group in self.groups.items() if self.cloud.knows(group.created)}

    def _find_vpcs(self, ids):
        return by_id(self.vpcs, ids, "InvalidVpcID.NotFound", "vpc ID")

    def DescribeVpcs(self, arguments):
        vpcs = self._find_vpcs(arguments.get("VpcIds", self.vpcs))
        paths = {"vpc-id": "VpcId", "is-default": "IsDefault", "isDefault": "IsDefault"}
        return page(self.cloud, "Vpcs", filtered(vpcs, arguments, paths), arguments, "VpcIds")

    def DescribeSubnets(self, arguments):
        subnets = [
            {**each, "AvailableIpAddressCount": self.free_addresses(each)}
            for each in self.find_subnets(arguments.get("SubnetIds", self.subnets))
        ]
        paths = {
            "vpc-id": "VpcId",
            "subnet-id": "SubnetId",
            "availability-zone": "AvailabilityZone",
            "default-for-az": "DefaultForAz",
            "state": "State",
        }
        found = filtered(subnets, arguments, paths)
        return page(self.cloud, "Subnets", found, arguments, "SubnetIds")

    def DescribeRouteTables(self, arguments):
        paths = {"vpc-id": "VpcId", "association.subnet-id": "Associations.SubnetId"}
        found = filtered(self.route_tables, arguments, paths)
        return page(self.cloud, "RouteTables", found, arguments, most=100)

    def DescribeVpcEndpoints(self, arguments):
        paths = {"vpc-id": "VpcId", "service-name": "ServiceName"}
        return page(
            self.cloud, "VpcEndpoints", filtered(self.endpoints, arguments, paths), arguments
        )

    def DescribeSecurityGroups(self, arguments):
        if "GroupNames" in arguments:
            groups = self.named_groups(arguments["GroupNames"], self.require_default_vpc())
        else:
            groups = self.find_groups(arguments.get("GroupIds", self._known_groups()))
        paths = {"vpc-id": "VpcId", "group-id": "GroupId", "group-name": "GroupName"}
        found = filtered([group.describe() for group in groups], arguments, paths)
        return page(self.cloud, "SecurityGroups", found, arguments, "GroupIds")

    def CreateSecurityGroup(self, arguments):
        name, description = require(arguments, "GroupName", "Description")
        if name.startswith("sg-") or not all(map(_GROUP_TEXT.fullmatch, (name, description))):
            raise invalid("Invalid security group name or description")
        vpc = arguments.get("VpcId") or self.require_default_vpc()
        self._find_vpcs([vpc])
        tags = specified_tags(arguments, "security-group").get("security-group", {})
        if any((g.vpc, g.name.lower()) == (vpc, name.lower()) for g in self.groups.values()):
            words = f"The security group '{name}' already exists for VPC '{vpc}'"
            raise Refusal("InvalidGroup.Duplicate", words)
        group = self.add_group(vpc, name, description=description, tags=tags, created=time.time())
        return {"GroupId": group.id, "Tags": tag_list(tags)}

    def AuthorizeSecurityGroupIngress(self, arguments):
        group_id, permissions = require(arguments, "GroupId", "IpPermissions")
        (group,) = self.find_groups([group_id])
        rules = [rule for permission in permissions for rule in self._rules(permission)]
        if len(set(rules)) < len(rules):
            raise invalid("The same permission must not appear multiple times")
        for rule in set(rules) & set(group.rules):
            raise Refusal("InvalidPermission.Duplicate", f"the rule {rule} already exists")
        if len(rules) + len(group.rules) > 60:
            words = "The maximum number of rules per security group has been reached."
            raise Refusal("RulesPerSecurityGroupLimitExceeded", words)
        group.rules += rules
        for permission in permissions:
            for rule, source in zip(
                self._rules(permission), permission.get("IpRanges", []), strict=False
            ):
                group.notes[rule] = source.get("Description")
        return {"Return": True}

    def RevokeSecurityGroupIngress(self, arguments):
        group_id, permissions = require(arguments, "GroupId", "IpPermissions")
        (group,) = self.find_groups([group_id])
        rules = {rule for permission in permissions for rule in self._rules(permission)}
        for rule in rules - set(group.rules):
            raise Refusal("InvalidPermission.NotFound", f"the rule {rule} does not exist")
        group.rules = [rule for rule in group.rules if rule not in rules]
        return {"Return": True}

    def _rules(self, permission):
        protocol = require(permission, "IpProtocol")[0].lower()
        ports = (None, None) if protocol == "-1" else require(permission, "FromPort", "ToPort")
        if protocol in ("tcp", "udp") and not 0 <= ports[0] <= ports[1] <= 65535:
            raise invalid(f"Invalid port range {ports}")
        ranges = [each["CidrIp"] for each in permission.get("IpRanges", [])]
        ranges += [each["CidrIpv6"] for each in permission.get("Ipv6Ranges", [])]
        groups = self.find_groups([p["GroupId"] for p in permission.get("UserIdGroupPairs", [])])
        sources = [str(_range(each)) for each in ranges] + [group.id for group in groups]
        return [(protocol, *ports, source) for source in sources]

    def DeleteSecurityGroup(self, arguments):
        (group,) = self.find_groups(require(arguments, "GroupId"))
        if group.name == "default":
            raise Refusal("CannotDelete", "The default group cannot be deleted by a user")
        attached = any(group in m.groups and m.state != "deleted" for m in self.cloud.machines)
        others = (each for each in self.groups.values() if each is not group)
        if attached or any(rule[3] == group.id for each in others for rule in each.rules):
            raise Refusal("DependencyViolation", f"resource {group.id} has a dependent object")
        del self.groups[group.id]
        return {"Return": True, "GroupId": group.id}


def _range(text):
    try:
        if "/" not in text:
            raise ValueError(text)
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise invalid(f"CIDR block {text} is malformed") from None
