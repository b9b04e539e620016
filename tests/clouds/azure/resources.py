"""Resource groups, and all in them that is neither a VM nor a deployment."""

import copy
import ipaddress
import re
import time
import uuid

from tests.clouds.azure import catalog, models, wire
from tests.clouds.azure.wire import ArmError, Target, is_within

MODELS = {
    wire.GROUPS: "ResourceGroup",
    wire.NETWORKS: "VirtualNetwork",
    wire.SECURITY_GROUPS: "NetworkSecurityGroup",
    wire.APPLICATION_GROUPS: "ApplicationSecurityGroup",
    wire.IDENTITIES: "Identity",
    wire.SCHEDULES: "Schedule",
}
_DAY, _FROZEN = 86400, 30 * 60


class Resources:
    def __init__(self, cloud):
        self._cloud = cloud
        self.things = {}
        """Each one's JSON, by its id in lower case. Keys that begin with _ are not shown."""
        self.clock_offset = 0.0
        """How far ahead the clock of the shutdown schedules is."""

    def add(self, resource_id, kind, **fields):
        thing = {"id": resource_id, "name": resource_id.rpartition("/")[2], "type": kind, **fields}
        thing.setdefault("properties", {}).setdefault("provisioningState", "Succeeded")
        self.things[resource_id.lower()] = thing
        return thing

    def of_kind(self, kind, scope=wire.ROOT):
        found = (
            each for each in list(self.things.values()) if each["type"].lower() == kind.lower()
        )
        return [each for each in found if is_within(each["id"], scope)]

    def kept(self, kind):
        """But for those whose group is being deleted."""
        return [each for each in self.of_kind(kind) if "_gone_at" not in self.group(each["id"])]

    def get(self, resource_id):
        if found := self.things.get(resource_id.lower()):
            return found
        raise ArmError(404, "ResourceNotFound", f"The resource '{resource_id}' was not found.")

    def group(self, resource_id, to_write=False):
        group = self.things.get(wire.group_of(resource_id).lower())
        if not group:
            name = resource_id.split("/")[4]
            raise ArmError(404, "ResourceGroupNotFound", f"Resource group '{name}' was not found.")
        if to_write and "_gone_at" in group:
            raise ArmError(409, "ResourceGroupBeingDeleted", "The group is being deleted.")
        return group

    def subnet(self, subnet_id):
        network_id, _, name = subnet_id.rsplit("/", 2)
        for each in self.referenced(network_id)["properties"]["subnets"]:
            if each["name"].lower() == name.lower():
                return each
        raise _bad_reference(subnet_id)

    def referenced(self, resource_id, location=None):
        found = self.things.get(resource_id.lower())
        if not found or location not in (None, found["location"]):
            raise _bad_reference(resource_id)
        if found.get("_ready_at", 0) > time.time():
            raise ArmError(400, "ReferencedResourceNotProvisioned", f"{resource_id} is updating.")
        return found

    def describe(self, thing):
        shown = copy.deepcopy({k: v for k, v in thing.items() if not k.startswith("_")})
        if thing.get("_ready_at", 0) > time.time():
            shown["properties"]["provisioningState"] = "Updating"
        users = [{"id": each["id"]} for each in self._users(thing)]
        if thing["type"] == wire.SECURITY_GROUPS and users:
            shown["properties"]["networkInterfaces"] = users
        if thing["type"] == wire.NETWORKS and users:
            shown["properties"]["subnets"][0]["properties"]["ipConfigurations"] = users
        return shown

    def put(self, resource_id, kind, body):
        models.check_body(MODELS[kind], body)
        check_common(body)
        if kind != wire.GROUPS:
            self.group(resource_id, to_write=True)
        before, body = self.things.get(resource_id.lower(), {}), copy.deepcopy(body)
        if before.get("_ready_at", 0) > time.time():
            raise ArmError(409, "AnotherOperationInProgress", "Another operation is in progress.")
        if before.get("location", body["location"]) != body["location"] or "_gone_at" in before:
            raise ArmError(409, "InvalidResourceLocation", f"{resource_id} is somewhere else.")
        properties = body.setdefault("properties", {})
        if kind == wire.IDENTITIES:
            fresh = {"clientId": str(uuid.uuid4()), "principalId": str(uuid.uuid4())}
            body["properties"] = before.get("properties", fresh)
        elif kind == wire.NETWORKS:
            for subnet in properties["subnets"]:
                subnet["id"] = f"{resource_id}/subnets/{subnet['name']}"
                subnet["properties"].setdefault("defaultOutboundAccess", False)
        elif kind == wire.SECURITY_GROUPS:
            self._check_rules(properties.setdefault("securityRules", []))
        elif kind == wire.SCHEDULES:
            body["_due"] = self._due(resource_id, properties, before)
        if kind.startswith("Microsoft.Network"):
            body["_ready_at"] = time.time() + self._cloud.operation_seconds
        return self.add(resource_id, kind, **body)

    def put_rule(self, group_id, name, body):
        models.check_body("SecurityRule", body)
        properties = self.get(group_id)["properties"]
        rules = [each for each in properties["securityRules"] if each["name"] != name]
        self._check_rules([*rules, {**body, "name": name}])
        properties["securityRules"] = [*rules, {**body, "name": name}]
        return body

    def delete(self, resource_id):
        """Whether it was there."""
        thing = self.things.get(resource_id.lower())
        if thing and thing["type"] == wire.GROUPS:
            thing["properties"]["provisioningState"] = "Deleting"
            thing.setdefault("_gone_at", time.time() + self._cloud.deletion_seconds)
            self._cloud.compute.delete_all(resource_id)
        elif thing:
            has = thing["properties"]
            if (
                self._users(thing)
                or thing.get("managedBy")
                or {"virtualMachine", "ipConfiguration"} & {*has}
            ):
                raise ArmError(400, "InUseResourceCannotBeDeleted", f"{resource_id} is in use.")
            self.drop(resource_id)
        return bool(thing)

    def drop(self, resource_id):
        for key in [key for key in self.things if is_within(key, resource_id)]:
            del self.things[key]
        for address in self.of_kind(wire.ADDRESSES):
            if is_within(
                address["properties"].get("ipConfiguration", {}).get("id", ""), resource_id
            ):
                del address["properties"]["ipConfiguration"]

    def settle(self):
        for group in self.of_kind(wire.GROUPS):
            if group.get("_gone_at", float("inf")) <= time.time():
                self.drop(group["id"])
                self._cloud.auth.forget(group["id"])
        for schedule in self.of_kind(wire.SCHEDULES):
            if schedule["_due"] <= self._now():
                schedule["_due"] += _DAY
                if vm := self._cloud.compute.find(schedule["properties"]["targetResourceId"]):
                    self._cloud.compute.deallocate(vm)

    def admits(self, card, port, source):
        """``source`` is another card, or an outside address."""
        group = card["properties"].get("networkSecurityGroup")
        rules = self.get(group["id"])["properties"]["securityRules"] if group else ()
        for rule in sorted((each["properties"] for each in rules), key=lambda r: r["priority"]):
            if rule["direction"] == "Inbound" and _matches(rule, port, source):
                return rule["access"] == "Allow"
        return not isinstance(source, str)  # a Standard address is closed, and a network open

    def _now(self):
        return time.time() + self.clock_offset

    def _due(self, resource_id, properties, before):
        target = Target.of(properties["targetResourceId"])
        if resource_id.rpartition("/")[2] != f"shutdown-computevm-{target.name}":
            raise ArmError(400, "InvalidScheduleId", "It must be named after its VM.")
        if not self._cloud.compute.find(target.id):
            raise ArmError(404, "ComputeVmNotFound", f"{target.id} was not found.")
        if before and before["_due"] - self._now() < _FROZEN:
            return before["_due"]
        hours, minutes = re.fullmatch(
            r"([01]\d|2[0-3])([0-5]\d)", properties["dailyRecurrence"]["time"]
        ).groups()
        return self._now() + (int(hours) * 3600 + int(minutes) * 60 - self._now()) % _DAY

    def _users(self, thing):
        kinds = wire.NETWORKS, wire.SECURITY_GROUPS, wire.APPLICATION_GROUPS
        if thing["type"] not in kinds:
            return []
        others = self.of_kind(wire.CARDS)
        if thing["type"] == wire.APPLICATION_GROUPS:
            others += self.of_kind(wire.SECURITY_GROUPS)
        mention = re.compile(re.escape(thing["id"]) + "['/]", re.IGNORECASE)
        return [each for each in others if mention.search(str(each["properties"]))]

    def _check_rules(self, rules):
        priorities = [each["properties"]["priority"] for each in rules]
        if len(set(priorities)) < len(priorities):
            raise ArmError(400, "SecurityRuleConflict", "Two rules have the same priority.")
        for rule in (each["properties"] for each in rules):
            sources = [
                key for key in rule if re.match("source(Address|Application)", key) and rule[key]
            ]
            ports = [key for key in rule if key.startswith("destinationPort") and rule[key]]
            if len(sources) != 1 or len(ports) != 1 or not 100 <= rule["priority"] <= 4096:
                raise ArmError(400, "SecurityRuleInvalid", f"The rule {rule} is invalid.")
            for each in rule.get("sourceApplicationSecurityGroups", ()):
                self.referenced(each["id"])


def check_common(body):
    if body.get("location") not in catalog.LOCATIONS:
        raise ArmError(400, "LocationNotAvailableForResourceType", "There is no such location.")
    tags = body.get("tags", {})
    if len(tags) > 50 or any(re.search(r"[<>%&\\?/]", k) or len(v) > 256 for k, v in tags.items()):
        raise ArmError(400, "InvalidTagNameCharacters", "The tags are invalid.")


def _bad_reference(resource_id):
    return ArmError(400, "InvalidResourceReference", f"{resource_id} was not found in this region.")


def _matches(rule, port, source):
    spans = rule.get("destinationPortRanges") or [rule["destinationPortRange"]]
    ends = [each.replace("*", "0-65535").split("-") for each in spans]
    if not any(int(each[0]) <= port <= int(each[-1]) for each in ends):
        return False
    ranges = rule.get("sourceAddressPrefixes") or [rule.get("sourceAddressPrefix", "")]
    if "*" in ranges:
        return True
    if isinstance(source, str):
        return any(ipaddress.ip_address(source) in ipaddress.ip_network(r) for r in ranges if r)
    joined = source["properties"]["ipConfigurations"][0]["properties"]
    groups = {each["id"].lower() for each in joined.get("applicationSecurityGroups", ())}
    return any(e["id"].lower() in groups for e in rule.get("sourceApplicationSecurityGroups", ()))
